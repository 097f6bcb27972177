"""Clusters of rejected photos as candidate classes, and the CSV file in which their owner names them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np

from rcd_mm.inspection.inspector import Embedded
from rcd_mm.osr.clustering import Clustering
from rcd_runtime.scan import IMAGE_SUFFIXES
from rcd_runtime.utils.constants import CANDIDATE_PREFIX
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import is_descriptor
from rcd_runtime.utils.tabular import read_table, write_csv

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


def find_candidates(clustering: Clustering, photos: Sequence[Embedded]) -> list[Candidate]:
    """Every photo in one candidate, the largest and tightest first."""
    candidates = []
    for number, cluster in enumerate(clustering.clusters(np.array([each.vector.numpy() for each in photos])), 1):
        members = [photos[row].prediction for row in cluster.rows]
        paths, closest = [str(each.path) for each in members], mode(str(each.closest) for each in members)
        candidates.append(Candidate(f"{CANDIDATE_PREFIX}{number}", paths, cluster.tightness, closest))
    return candidates


def write_candidates(candidates: Sequence[Candidate], out: Path, overwrite: bool) -> None:
    check_candidates_file(out, overwrite)  # Someone may have typed labels while the photos were read.
    write_csv(out, COLUMNS, ((path, each.name, None) for each in candidates for path in each.paths))


def check_candidates_file(out: Path, overwrite: bool) -> None:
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
