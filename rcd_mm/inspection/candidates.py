"""Clusters of rejected photos as candidate classes, and the CSV file in which their owner names them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np

from rcd_mm.inspection.inspector import Embedded
from rcd_mm.osr.clustering import Cluster, looks_mixed
from rcd_runtime.data.keys import KEY_COLUMN, key_text
from rcd_runtime.utils.constants import CANDIDATE_PREFIX
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import OutputKind, writing_output
from rcd_runtime.utils.tabular import csv_text, read_table

COLUMNS = ("path", "group", "label")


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
    keys: list[str]
    """What each of the `paths` held, as in `Prediction.key`."""
    looks_mixed: bool
    """Whether its photos fall into two sets, which may be two kinds."""


@dataclass(frozen=True)
class Discovery:
    """What `discover` found."""

    candidates: list[Candidate]
    """The largest and tightest first."""
    photos: int
    """How many were read, the accepted ones included."""
    unreadable: list[str]
    tuned: bool
    """Whether known classes set the cut. Otherwise the photos themselves did, which is less reliable."""


def find_candidates(clusters_of: Callable[[np.ndarray], list[Cluster]], photos: Sequence[Embedded]) -> list[Candidate]:
    """A candidate for each cluster that `clusters_of` makes of the photos' vectors."""
    candidates, vectors = [], np.array([each.vector.numpy() for each in photos])
    for number, cluster in enumerate(clusters_of(vectors), 1):
        members = [photos[row].prediction for row in cluster.rows]
        paths, closest = [str(each.path) for each in members], mode(str(each.closest) for each in members)
        keys, is_mixed = [key_text(photos[row].key) for row in cluster.rows], looks_mixed(vectors[cluster.rows])
        candidates.append(Candidate(f"{CANDIDATE_PREFIX}{number}", paths, cluster.tightness, closest, keys, is_mixed))
    return candidates


def _is_as_written(file: Path) -> bool:
    """Typed labels, renamed groups and added columns are someone's work."""
    try:
        rows = read_table(file, COLUMNS, [KEY_COLUMN], all_columns=True)
    except RCDError:
        return False
    return all(
        tuple(row.cells) == (*COLUMNS, KEY_COLUMN) and row["group"].startswith(CANDIDATE_PREFIX) and not row["label"]
        for row in rows
    )


CANDIDATES_FILE = OutputKind("rcd discover", _is_as_written)


def write_candidates(candidates: Sequence[Candidate], out: Path, overwrite: bool) -> None:
    rows = (
        (path, each.name, None, key) for each in candidates for path, key in zip(each.paths, each.keys, strict=True)
    )
    with writing_output(out, CANDIDATES_FILE, overwrite) as partial:
        partial.write_bytes(csv_text((*COLUMNS, KEY_COLUMN), rows).encode())
