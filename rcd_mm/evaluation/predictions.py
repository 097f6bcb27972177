"""What a model answered on a test set, and its file, `predictions.csv`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rcd_runtime.data.names import portable, spelling_key
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.tabular import Row, read_numbers, read_table, write_csv

COLUMNS = ("id", "tier", "label", "closest", "score")
MERGED_TIER = "medium+hard"
GRADED_TIERS = ("easy", "medium", "hard")


@dataclass
class Predictions:
    """A test set's answers beside its true labels, as columns from which the metrics are computed.

    `rcd_runtime.prediction.Prediction`, in contrast, is a model's answer for one image, and has no true label. Each
    column has one entry an image. A tier is "known", a tier's name, or "all" for an unknown image without one.
    """

    ids: list[str]
    tiers: list[str]
    labels: list[str]
    closest: list[str]
    scores: np.ndarray

    def __post_init__(self) -> None:
        self.scores = np.asarray(self.scores, dtype=np.float64)
        lengths = [len(column) for column in (self.ids, self.tiers, self.labels, self.closest, self.scores)]
        if len(set(lengths)) > 1:
            raise RCDError(f"The columns {', '.join(COLUMNS)} must be equally long; got {lengths}.")

    def known_rows(self) -> np.ndarray:
        return np.flatnonzero([tier == KNOWN_TIER for tier in self.tiers])

    def correct(self) -> np.ndarray:
        """Whether the closest class is right, for each of `known_rows`."""
        return np.array([self.labels[row] == self.closest[row] for row in self.known_rows().tolist()], dtype=bool)

    def unknown_rows(self) -> dict[str, np.ndarray]:
        """The rows of each tier, of medium and hard together, and of all unknown images, in the order to show them."""
        present = set(self.tiers) - {KNOWN_TIER}
        members = {tier: {tier} for tier in GRADED_TIERS if tier in present}
        if {"medium", "hard"} <= present:
            members[MERGED_TIER] = {"medium", "hard"}
        members |= {tier: {tier} for tier in sorted(present - {*GRADED_TIERS, ALL_TIERS})}
        if present:
            members[ALL_TIERS] = present
        return {name: np.flatnonzero([tier in tiers for tier in self.tiers]) for name, tiers in members.items()}

    def sorted_by_id(self) -> "Predictions":
        """The same images in an order that two runs on one test set share."""
        images = list(zip(self.ids, self.tiers, self.labels, strict=True))
        order = sorted(range(len(images)), key=images.__getitem__)
        ids, tiers, labels, closest = (
            [column[row] for row in order] for column in (self.ids, self.tiers, self.labels, self.closest)
        )
        return Predictions(ids, tiers, labels, closest, self.scores[order])

    def fingerprint(self) -> str:
        """A digest of the test set, equal for two runs on the same images with the same tiers and labels."""
        images = sorted(zip(self.ids, self.tiers, self.labels, strict=True))
        return hashlib.sha256(json.dumps(images).encode()).hexdigest()[:16]


def write_predictions(path: str | Path, predictions: Predictions) -> None:
    columns = predictions.ids, predictions.tiers, predictions.labels, predictions.closest, predictions.scores.tolist()
    write_csv(path, COLUMNS, zip(*columns, strict=True))


def read_predictions(path: str | Path) -> Predictions:
    rows = read_table(path, COLUMNS)
    if not rows:
        raise RCDError(f"{path} has a header and no predictions.")
    ids, labels, closest = ([clean_name(row[column]) for row in rows] for column in ("id", "label", "closest"))
    tiers = _tiers(rows)
    first_lines: dict[tuple[str, str, str], int] = {}
    for row, tier in zip(rows, tiers, strict=True):
        for column in ("id", "tier", "score", *(("label", "closest") if tier == KNOWN_TIER else ())):
            if not row[column]:
                hint = " Write 'known', or a tier's name for an unknown image." if column == "tier" else " Fill it in."
                raise RCDError(f"{path}, line {row.line}: the {column!r} cell is empty.{hint}")
        first_line = first_lines.setdefault((row["id"], tier, row["label"]), row.line)
        if first_line != row.line:
            raise RCDError(
                f"{path}, line {row.line}: the image {row['id']!r} is already on line {first_line}. "
                "Give each image one row and an id of its own."
            )
    scores = read_numbers(((f"{path}, line {row.line}", row["score"]) for row in rows), "score")
    return Predictions(ids, tiers, labels, closest, np.array(scores))


def clean_name(name: str) -> str:
    """A name as `read_predictions` gives it."""
    return portable(name.strip())


def _tiers(rows: Sequence[Row]) -> list[str]:
    """Tiers with one `spelling_key` are one tier, under our spelling or else the file's first."""
    spellings = {tier: tier for tier in (KNOWN_TIER, ALL_TIERS, *GRADED_TIERS)}
    return [spellings.setdefault(spelling_key(row["tier"]), clean_name(row["tier"])) for row in rows]
