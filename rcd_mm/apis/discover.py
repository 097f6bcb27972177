"""Grouping the photos that a model rejects into candidate classes, for their owner to name."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rcd_mm.apis.embedding import as_model, embed
from rcd_mm.apis.model import Model
from rcd_mm.apis.training_photos import TrainingPhotos
from rcd_mm.osr.clustering import Cluster, Clustering
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.scan import IMAGE_SUFFIXES, find_images
from rcd_runtime.utils.constants import CANDIDATE_PREFIX, UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import is_descriptor
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import read_table, write_csv

COLUMNS = ("path", "group", "label")
_NAMED_FAULTS = 5


class Grouper:
    """Groups vectors of a model's backbone. It is tuned once, on the model's known classes."""

    def __init__(self, model: Model, train: Data | None = None, columns: Columns = None) -> None:
        # A trained backbone draws its own classes together, so they say nothing of how far apart new ones lie.
        table = TrainingPhotos(model, train, columns).table if model.classifier.frozen_backbone else None
        self.clustering = Clustering()
        if table is not None:
            known = table.labels != UNKNOWN
            self.clustering = Clustering.tuned(table.vectors[known].numpy(), table.labels[known].numpy())

    def groups(self, vectors: Tensor) -> list[Cluster]:
        """Every row in one group, the largest and tightest group first."""
        return self.clustering.clusters(vectors.cpu().numpy())


@dataclass(frozen=True)
class Candidate:
    """Photos that may be one class."""

    name: str
    """Its `group` in the CSV."""
    paths: list[str]
    """The most typical photo first."""
    tightness: float
    """The mean cosine of its pairs of photos, and 0 for a single photo."""
    resembles: str
    """The known class that is closest to most of its photos."""


@dataclass(frozen=True)
class Discovery:
    candidates: list[Candidate]
    """The largest and tightest first."""
    photos: int
    """How many were read, the accepted ones included."""
    unreadable: list[str]
    tuned: bool
    """Whether known classes set the cut. Otherwise the photos themselves did, which is less reliable."""


def discover(
    model: Model | str | Path,
    photos: str | Path | Iterable[str | Path],
    *,
    out: str | Path | None = None,
    train: Data | None = None,
    all_photos: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    columns: Columns = None,
) -> Discovery:
    """Group the rejected ones among `photos`, which are files or folders, and write the CSV `out` if that is given.

    The arguments are the options of `rcd discover`. `all_photos` groups the accepted photos too.
    """
    file = None if out is None else Path(out).expanduser()
    if file:
        _refuse_to_replace(file, overwrite)
    places = [Path(each).expanduser() for each in ([photos] if isinstance(photos, str | Path) else photos)]
    if not (paths := list(dict.fromkeys(map(os.path.abspath, find_images(places))))):
        raise RCDError(f"There are no images in {', '.join(map(str, places)) or 'the empty list'}.")
    model = as_model(model, device)
    if model.threshold is None and not all_photos:
        raise RCDError("The model has no threshold, so it rejects nothing. Run `rcd calibrate`, or pass --all.")
    grouper, looked = Grouper(model, train, columns), embed(model, paths)
    faults = [each for each in looked.predictions if each.error]
    if len(faults) == len(paths):
        raise RCDError(f"No image could be read. {faults[0].error}")
    for fault in faults[:_NAMED_FAULTS]:
        log.warning(f"{fault.error} It is left out.")
    rows = [
        row
        for row, each in enumerate(looked.predictions)
        if each.verdict == "unknown" or (all_photos and not each.error)
    ]
    candidates = []
    for number, group in enumerate(grouper.groups(looked.vectors[rows]), 1):
        members = [rows[row] for row in group.rows]
        ((closest, _),) = Counter(str(looked.predictions[row].closest) for row in members).most_common(1)
        files = [paths[row] for row in members]
        candidates.append(Candidate(f"{CANDIDATE_PREFIX}{number}", files, group.tightness, closest))
    if file:
        _refuse_to_replace(file, overwrite)  # Someone may have typed labels meanwhile.
        write_csv(file, COLUMNS, ((path, each.name, None) for each in candidates for path in each.paths))
    unreadable = [str(fault.path) for fault in faults]
    return Discovery(candidates, len(paths) - len(faults), unreadable, grouper.clustering.cut is not None)


def _refuse_to_replace(out: Path, overwrite: bool) -> None:
    """Stop unless `out` is new or an earlier file of groups. Typed labels are someone's work, and need `overwrite`."""
    if out.is_dir() or out.suffix.lower() in IMAGE_SUFFIXES:
        raise RCDError(f"--out must name a CSV file, such as groups.csv; {out} is a folder or an image.")
    if is_descriptor(out) or not out.is_file() or not out.stat().st_size:
        return
    try:
        rows = read_table(out, COLUMNS)
    except RCDError as error:
        raise RCDError(f"{out} exists, and is no file of groups. Choose another name with --out.") from error
    is_as_written = all(row["group"].startswith(CANDIDATE_PREFIX) and not row["label"] for row in rows)
    if not (is_as_written or overwrite):
        raise RCDError(f"{out} holds labels or groups that would be lost. Choose another name, or pass --overwrite.")
