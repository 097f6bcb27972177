"""What a model answered on a test set, and its file, `predictions.csv`."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rcd_mm.osr.metrics import auroc
from rcd_runtime.data.names import portable, spelling_key
from rcd_runtime.prediction import VERDICTS, verdict_names, verdicts_at
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import Row, read_numbers, read_table, write_csv

COLUMNS = ("id", "tier", "label", "closest", "score")
MERGED_TIER = "medium+hard"
GRADED_TIERS = ("easy", "medium", "hard")


@dataclass
class Predictions:
    """A test set's answers beside its true labels: the columns of `predictions.csv`, with one entry an image.

    Args:
        ids: The images' names, by which two runs are paired.
        tiers: "known", or for an unknown image its tier, which is "all" if it has none.
        labels: The true classes.
        closest: The best known classes, before any rejection.
        scores: Higher for known images.
        verdicts: "known", "unsure" or "unknown", as the model gave them. None without a threshold.
        attributes: Such as each image's background, for the worst-group accuracy. None if the data has none.
    """

    ids: list[str]
    tiers: list[str]
    labels: list[str]
    closest: list[str]
    scores: np.ndarray
    verdicts: list[str] | None = None
    attributes: list[str] | None = None

    def __post_init__(self) -> None:
        self.scores = np.asarray(self.scores, dtype=np.float64)
        self.attributes = self.attributes if any(self.attributes or ()) else None
        lengths = {name: len(column) for name, column in vars(self).items() if column is not None}
        if len(set(lengths.values())) > 1:
            raise RCDError(f"The columns must be equally long; got {lengths}.")

    def at_threshold(self, threshold: float) -> "Predictions":
        """With the verdicts of a model that has this threshold and no cap on errors."""
        return replace(self, verdicts=verdict_names(verdicts_at(self.scores, threshold)))

    def have_verdict(self, verdict: str) -> np.ndarray:
        """Whether each image has this verdict. Without a threshold, all are "known"."""
        return np.array(self.verdicts or ["known"] * len(self.ids)) == verdict

    def known_rows(self) -> np.ndarray:
        return np.flatnonzero([tier == KNOWN_TIER for tier in self.tiers])

    def correct(self) -> np.ndarray:
        """Whether the closest class is right, for each of `known_rows`."""
        return np.array([self.labels[row] == self.closest[row] for row in self.known_rows().tolist()], dtype=bool)

    def group_accuracies(self) -> dict[tuple[str, str], float]:
        """The accuracy on the known images of each class and attribute. An image without an attribute is in none."""
        hits = defaultdict(list)
        for row, is_right in zip(self.known_rows().tolist(), self.correct(), strict=True):
            if self.attributes and (attribute := " ".join(self.attributes[row].casefold().split())):
                hits[self.labels[row], attribute].append(is_right)
        return {group: float(np.mean(each)) for group, each in sorted(hits.items())}

    def mistakes(self) -> dict[str, np.ndarray]:
        """The rows of each kind of mistake, the worst first, under the keys of the examples in `run.json`.

        These are the unknown images that get a class, and the known ones that get a wrong class, are rejected or are
        unsure. Without a threshold, the third kind is every known image.
        """
        falling, known = np.argsort(-self.scores, kind="stable"), np.array(self.tiers) == KNOWN_TIER
        answered, wrong = self.have_verdict("known"), np.array(self.labels) != np.array(self.closest)
        rising, rejected = np.argsort(self.scores, kind="stable"), self.have_verdict("unknown") | (not self.verdicts)
        return {
            "highest_unknown": falling[(~known & answered)[falling]],
            "highest_wrong": falling[(known & answered & wrong)[falling]],
            "lowest_known": rising[(known & rejected)[rising]],
            "unsure_known": rising[(known & self.have_verdict("unsure"))[rising]],
        }

    def rows_by_class(self) -> dict[tuple[str, str], list[int]]:
        """The rows of each tier and true class, in the order of those names."""
        members: dict[tuple[str, str], list[int]] = {}
        for row, key in enumerate(zip(self.tiers, self.labels, strict=True)):
            members.setdefault(key, []).append(row)
        return dict(sorted(members.items()))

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

    def separate_tiers(self) -> dict[str, np.ndarray]:
        """`unknown_rows` without the unions of tiers, though `all` stays when some images have no other tier."""
        present = set(self.tiers)
        return {tier: rows for tier, rows in self.unknown_rows().items() if tier in present}

    def sorted_by_id(self) -> "Predictions":
        """The same images in an order that two runs on one test set share."""
        images = list(zip(self.ids, self.tiers, self.labels, strict=True))
        order = sorted(range(len(images)), key=images.__getitem__)
        columns: list[Any] = [each if each is None else [each[row] for row in order] for each in vars(self).values()]
        return Predictions(*columns)

    def require_same_images(self, other: "Predictions") -> None:
        """Refuse predictions that are not of the same images.

        Two programs may label an unknown image differently, so only its id and tier must agree.
        """

        def images_of(side: Predictions) -> list[tuple[str, str, str]]:
            rows = zip(side.ids, side.tiers, side.labels, strict=True)
            return sorted((image, tier, label if tier == KNOWN_TIER else "") for image, tier, label in rows)

        ours, theirs = images_of(self), images_of(other)
        if ours != theirs:
            unmatched = sorted(set(ours) ^ set(theirs))
            fault = "is missing from one, or has another tier or label"
            example = f" The image {unmatched[0][0]!r} {fault}." if unmatched else ""
            raise RCDError(
                f"A paired test needs the same images in both files; got {len(ours)} and {len(theirs)} rows.{example}"
            )

    def fingerprint(self) -> str:
        """A digest of the test set, equal for two runs on the same images with the same tiers and labels."""
        images = sorted(zip(self.ids, self.tiers, self.labels, strict=True))
        return hashlib.sha256(json.dumps(images).encode()).hexdigest()[:16]


def write_predictions(path: str | Path, predictions: Predictions) -> None:
    """Write the file. Without verdicts or attributes it has no such column."""
    ids, tiers, labels, closest, scores, verdicts, attributes = vars(predictions).values()
    columns = dict(zip(COLUMNS, (ids, tiers, labels, closest, scores.tolist()), strict=True))
    columns |= {"verdict": verdicts} if verdicts else {}
    columns |= {"attribute": attributes} if attributes else {}
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def read_predictions(path: str | Path) -> Predictions:
    """Read a predictions file from any program. Its columns `verdict` and `attribute` are optional."""
    rows = read_table(path, COLUMNS, ["verdict", "attribute"])
    if not rows:
        raise RCDError(f"{path} has a header and no predictions.")
    ids, labels, closest = ([clean_name(row[column]) for row in rows] for column in ("id", "label", "closest"))
    tiers = clean_tiers(row["tier"] for row in rows)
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
    attributes = [row["attribute"] for row in rows]
    return Predictions(ids, tiers, labels, closest, np.array(scores), _verdicts(path, rows), attributes)


def read_with_notices(path: str | Path) -> Predictions:
    """Read another program's file, and warn of each sign that its columns mean something else."""
    predictions = read_predictions(path)
    known, scores = predictions.known_rows(), predictions.scores
    pairs = [(predictions.labels[row], predictions.closest[row]) for row in known.tolist()]
    near_misses = [pair for pair in pairs if pair[0] != pair[1] and spelling_key(pair[0]) == spelling_key(pair[1])]
    if near_misses:
        log.warning(f"{path}: {near_misses[0][0]!r} and {near_misses[0][1]!r} count as two classes.")
    elif pairs and not predictions.correct().any():
        log.warning(f"{path}: `closest` never equals `label`. Do both columns name the classes in the same way?")
    known_labels = {label for label, _ in pairs}
    for tier, label in zip(predictions.tiers, predictions.labels, strict=True):
        if tier != KNOWN_TIER and label in known_labels:
            log.warning(f"{path}: an image of the known class {label!r} has the tier {tier!r}, so it is unknown.")
            break
    if 0 < len(known) < len(scores) and auroc(scores[known], np.delete(scores, known)) < 0.5:
        log.warning(f"{path}: AUROC is below 0.5. Scores must rise for known images; negate them if yours fall.")
    return predictions


def _verdicts(path: str | Path, rows: Sequence[Row]) -> list[str] | None:
    verdicts = [row["verdict"].casefold() for row in rows]
    odd = next((row for row, verdict in zip(rows, verdicts, strict=True) if verdict not in VERDICTS), None)
    if odd and any(verdicts):
        log.warning(
            f"{path}, line {odd.line}: the verdict {odd['verdict']!r} is none of {', '.join(VERDICTS)}, so that "
            "column is not used."
        )
    return None if odd else verdicts


def clean_name(name: str) -> str:
    """A name as `read_predictions` gives it."""
    return portable(name.strip())


def clean_tiers(tiers: Iterable[str]) -> list[str]:
    """Tiers with one `spelling_key` are one tier, under our spelling or else the file's first."""
    spellings = {tier: tier for tier in (KNOWN_TIER, ALL_TIERS, *GRADED_TIERS)}
    return [spellings.setdefault(spelling_key(tier), clean_name(tier)) for tier in tiers]
