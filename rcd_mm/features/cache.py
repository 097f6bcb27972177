"""The vectors of a frozen backbone, kept on disk under keys that change with anything that could change them."""

import hashlib
import json
import math
import os
import random
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcd_mm.features.batches import Preprocessing, stack_pixels
from rcd_mm.models.backbones.joined import JoinedBackbone, Member
from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.backbones.transformers_encoder import TransformersEncoder
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_runtime.data.samples import Sample
from rcd_runtime.images.batches import BATCH_SIZE, read_in_batches
from rcd_runtime.images.decoding import header_of, reduction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log, track
from rcd_runtime.utils.threads import batched

# Raise this when a change to the loader or the pooling changes the vectors.
_RECIPE_VERSION = 2
_SECONDS_TO_WAIT_FOR_OTHER_WRITERS = 600
# The weights themselves are hashed, and a stored model has none of these keys.
_SOURCES_OF_WEIGHTS = ("pretrained", "init_cfg", "hub_name")


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("RCD_CACHE") or home / "rcd_mm") / "features"


class CacheTable:
    """One file of the cache. If it cannot be used, that costs a warning, and vectors are kept in memory instead."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_usable, self._in_memory = True, dict[str, bytes]()

    def _use(self, work: Callable[[sqlite3.Connection], Any]) -> Any:
        """What `work` makes of the file in one transaction, or None if the file cannot be used."""
        if not self._is_usable:
            return None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=_SECONDS_TO_WAIT_FOR_OTHER_WRITERS)) as table, table:
                table.execute("CREATE TABLE IF NOT EXISTS vectors (image TEXT PRIMARY KEY, vector BLOB)")
                return work(table)
        except (sqlite3.Error, OSError) as error:
            self._is_usable = False
            log.warning(
                f"Cannot use the feature cache {self.path} ({error}), so the work goes on without it. "
                "Delete it, or set RCD_CACHE to another folder."
            )

    def stored_keys(self) -> list[str]:
        return self._use(lambda table: [key for (key,) in table.execute("SELECT image FROM vectors")]) or []

    def read(self, keys: Iterable[str]) -> dict[str, bytes]:
        query = "SELECT * FROM vectors WHERE image = ?"
        stored = self._use(lambda table: dict(row for key in keys for row in table.execute(query, (key,))))
        return stored or dict(self._in_memory)

    def write(self, vectors: Mapping[str, bytes]) -> None:
        self._use(lambda table: table.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", vectors.items()))
        if not self._is_usable:
            self._in_memory.update(vectors)


def cached_digests() -> set[str]:
    """The images that some backbone has read. They need not be decoded again just to see that they can be."""
    return {key.partition("/")[0] for path in cache_folder().glob("*.sqlite") for key in CacheTable(path).stored_keys()}


class FeatureCache:
    """The cached vectors of one model. It hashes the backbone on first use, so make another after changing that.

    Each member of a joined backbone has the table that it would have alone.
    """

    def __init__(self, model: OpenSetClassifier) -> None:
        self.model = model
        self._tables: dict[str, CacheTable] = {}
        self._digests: dict[Member | None, str] = {}

    def vectors(self, samples: Sequence[Sample], pipeline: Sequence[dict[str, Any]], views: int = 1) -> Tensor:
        """N x views x d, on the CPU. More than one view is for a pipeline that draws random numbers."""
        wanted = [(_key(sample, view, pipeline), sample, view) for sample in samples for view in range(views)]
        backbone, parts = self.model.backbone, [self._read(wanted, pipeline, views, each) for each in self._members()]
        vectors = backbone.join(parts) if isinstance(backbone, JoinedBackbone) else parts[0]
        return vectors.view(len(samples), views, -1)

    def _members(self) -> Sequence[Member | None]:
        """None stands for a backbone that is not joined."""
        return self.model.backbone.members if isinstance(self.model.backbone, JoinedBackbone) else [None]

    def _read(
        self,
        wanted: list[tuple[str, Sample, int]],
        pipeline: Sequence[dict[str, Any]],
        views: int,
        member: Member | None,
    ) -> Tensor:
        """A row for each key, sample and view. Those that the table lacks are computed."""
        table = self._table(pipeline, member)
        found = table.read(key for key, _, _ in wanted)
        missing = {key: (sample, view) for key, sample, view in wanted if key not in found}
        # Only the model's own pipeline is sure to draw no random numbers.
        is_random = views > 1 or pipeline != self.model.pipeline
        preprocess, key_as_read = Preprocessing(pipeline), {}

        def prepare(key: str) -> np.ndarray:
            sample, view = missing[key]
            sample = sample.snapshot()
            # The file may have changed since it was hashed, and its vector must be kept under what was decoded.
            key_as_read[key] = _key(sample, view, pipeline)
            if is_random:
                _seed_augmentation(key_as_read[key])
            return preprocess(sample.info())

        # Threads would share the random generators.
        batches = read_in_batches(prepare, missing, in_threads=not is_random)
        for batch in track(batches, "Computing features", math.ceil(len(missing) / BATCH_SIZE)):
            with torch.no_grad():
                inputs = self.model.data_preprocessor.normalise(stack_pixels(batch.whole()))
                vectors, _ = encode(member, inputs, with_map=False) if member else self.model.encode(inputs)
            computed = {key: vector.tobytes() for key, vector in zip(batch.items, vectors.cpu().numpy(), strict=True)}
            table.write({key_as_read[key]: vector for key, vector in computed.items()})
            found |= computed
        if changed := [missing[key][0].path for key in missing if key_as_read[key] != key]:
            log.warning(f"Images changed while they were being read ({len(changed)}), such as {changed[0]}.")
        flat = bytearray().join(found[key] for key, _, _ in wanted)
        return torch.frombuffer(flat, dtype=torch.float32).view(len(wanted), -1)

    def holds(self, samples: Sequence[Sample], pipeline: Sequence[dict[str, Any]]) -> list[bool]:
        """For each sample, whether its vector is stored already. That of an unreadable file never is."""

        def key(sample: Sample) -> str:
            try:
                return _key(sample, 0, pipeline)
            except RCDError:
                return ""

        keys = list(map(key, samples))
        stored = set(keys)
        for table in (self._table(pipeline, member) for member in self._members()):
            stored = {key for some in batched(stored, 1024) for key in table.read(some)} & stored
        return [key in stored for key in keys]

    def _table(self, pipeline: Sequence[dict[str, Any]], member: Member | None = None) -> CacheTable:
        model, preprocessor = self.model, self.model.data_preprocessor
        owner, normaliser = member or model, member or preprocessor
        if member not in self._digests:
            self._digests[member] = weights_digest(owner.backbone)
        recipe = [
            _RECIPE_VERSION,
            self._digests[member],
            {key: value for key, value in owner.backbone_config.items() if key not in _SOURCES_OF_WEIGHTS},
            # The revision of the decoding rule changes few images, and is part of their keys.
            [{key: value for key, value in step.items() if key != "decoding"} for step in pipeline],
            [normaliser.mean.tolist(), normaliser.std.tolist(), preprocessor.to_rgb, preprocessor.pad_size_divisor],
            [model.head.needs_map, preprocessor.mean.device.type, version("pillow"), version("timm")],
        ]
        if isinstance(owner.backbone, TransformersEncoder):
            recipe.append(version("transformers"))
        name = hashlib.sha256(json.dumps(recipe, sort_keys=True, default=repr).encode()).hexdigest()[:32]
        return self._tables.setdefault(name, CacheTable(cache_folder() / f"{name}.sqlite"))


def weights_digest(network: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _key(sample: Sample, view: int, pipeline: Sequence[dict[str, Any]]) -> str:
    """What a vector is kept under: the image's digest, all else that the pipeline is told of it, and the view."""
    extras = dict(sample.extras)
    key = f"{sample.digest()}/{extras.pop('banner_rows', 0)}/{view}"
    if (decoding := pipeline[0].get("decoding", 1)) > 1:
        header, side = header_of(sample.source), pipeline[0].get("short_side")
        if header.is_deep or (side and not header.is_jpeg and reduction(header.size, side) > 1):
            extras["decoding"] = decoding
    if extras:
        key += json.dumps(extras, sort_keys=True, default=lambda value: str(np.asarray(value).tolist()))
    return key


def _seed_augmentation(key: str) -> None:
    """Make an augmented view a function of its key, so that it does not depend on what else was in the cache."""
    random.seed(key)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(int(hashlib.sha256(key.encode()).hexdigest()[:15], 16))
