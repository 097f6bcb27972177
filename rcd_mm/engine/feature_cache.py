"""The vectors of a frozen backbone, kept on disk under keys that change with anything that could change them."""

import hashlib
import json
import os
import random
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcd_mm.datasets import file_digest
from rcd_mm.engine.images import BATCH_SIZE, Preprocessing, Sample, batched, prefetched, stack_pixels
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.progress import track

# Raise this when a change to the loader or the pooling changes the vectors.
_RECIPE_VERSION = 1
_SECONDS_TO_WAIT_FOR_OTHER_WRITERS = 600


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RCD_CACHE") or home / "rcd_mm") / "features"


def _recipe_digest(model: OpenSetClassifier, pipeline: Sequence[dict[str, Any]]) -> str:
    preprocessor = model.data_preprocessor
    recipe = [
        _RECIPE_VERSION,
        {key: value for key, value in model.backbone_config.items() if key not in ("pretrained", "init_cfg")},
        pipeline,
        [preprocessor.mean.tolist(), preprocessor.std.tolist(), preprocessor.to_rgb, preprocessor.pad_size_divisor],
        [model.head.needs_map, preprocessor.mean.device.type, version("pillow"), version("timm")],
    ]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True, default=repr).encode())
    for weight in model.backbone.state_dict().values():
        digest.update(weight.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


@contextmanager
def _open_table(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=_SECONDS_TO_WAIT_FOR_OTHER_WRITERS)) as table:
            table.execute("CREATE TABLE IF NOT EXISTS vectors (image TEXT PRIMARY KEY, vector BLOB)")
            yield table
    except sqlite3.Error as error:
        raise RCDError(
            f"Cannot use the feature cache {path} ({error}). Delete it, or set RCD_CACHE to another folder."
        ) from error


def cached_digests() -> set[str]:
    """The files that some backbone has read. They need not be decoded again just to see that they can be."""
    digests = set()
    for path in cache_folder().glob("*.sqlite"):
        with _open_table(path) as table:
            digests |= {key.partition("/")[0] for (key,) in table.execute("SELECT image FROM vectors")}
    return digests


def _seed_augmentation(key: str) -> None:
    """An augmented view is a function of its key, so that it does not depend on what else was in the cache."""
    random.seed(key)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(int(hashlib.sha256(key.encode()).hexdigest()[:15], 16))


def cached_vectors(
    model: OpenSetClassifier, samples: Sequence[Sample], pipeline: Sequence[dict[str, Any]], views: int = 1
) -> Tensor:
    """N x views x d, on the CPU. More than one view is for a pipeline that draws random numbers."""
    digests = [file_digest(sample["img_path"]) for sample in samples]
    keyed = [
        (f"{digest}/{sample.get('banner_rows', 0)}/{view}", sample)
        for sample, digest in zip(samples, digests, strict=True)
        for view in range(views)
    ]
    preprocess = Preprocessing(pipeline)

    def augment(key: str) -> np.ndarray:
        _seed_augmentation(key)
        return preprocess(missing[key])

    with _open_table(cache_folder() / f"{_recipe_digest(model, pipeline)}.sqlite") as table:
        rows = (table.execute("SELECT * FROM vectors WHERE image = ?", (key,)).fetchone() for key, _ in keyed)
        stored = dict(row for row in rows if row)
        missing = {key: sample for key, sample in keyed if key not in stored}
        # Only the model's own pipeline is sure to draw no random numbers. Threads would share the generators.
        fixed = views == 1 and pipeline == model.pipeline
        images = prefetched(preprocess, missing.values()) if fixed else map(augment, missing)
        pairs = track(zip(missing, images, strict=True), "Computing features", len(missing))
        for batch in batched(pairs, BATCH_SIZE):
            keys, pixels = zip(*batch, strict=True)
            with torch.no_grad():
                vectors, _ = model.encode(model.data_preprocessor.normalise(stack_pixels(pixels)))
            computed = {key: vector.tobytes() for key, vector in zip(keys, vectors.cpu().numpy(), strict=True)}
            with table:
                table.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", computed.items())
            stored |= computed
    flat = bytearray().join(stored[key] for key, _ in keyed)
    return torch.frombuffer(flat, dtype=torch.float32).view(len(samples), views, -1)
