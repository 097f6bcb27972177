"""The folder that one test of one model leaves behind, from which every table and plot is made."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from rcd_mm.evaluation.predictions import Predictions, clean_name, read_predictions, write_predictions
from rcd_mm.evaluation.summary import summarise
from rcd_mm.osr.thresholds import Threshold
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes, write_json
from rcd_runtime.utils.tabular import write_csv

FORMAT_VERSION = 1
METRICS_FILE = "metrics.json"
RUN_FILE = "run.json"
PREDICTIONS_FILE = "predictions.csv"
PER_CLASS_FILE = "per_class.csv"
EMBEDDINGS_FILE = "embeddings.safetensors"
PER_CLASS_COLUMNS = ("class", "tier", "images", "accuracy", "accept_rate", "confused_with", "confusions")
EXAMPLES_OF_A_KIND = 8


@dataclass(frozen=True)
class Example:
    """An image that the report shows."""

    path: str
    tier: str
    label: str
    closest: str
    score: float


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    record: dict
    classes: list[str]
    threshold: Threshold | None
    fingerprint: str
    losses: list[dict]
    highest_unknown: list[Example]
    lowest_known: list[Example]
    predictions: Predictions
    highest_wrong: list[Example] = field(default_factory=list)
    """Known images whose closest class is wrong. Runs of the first release have none."""

    @property
    def threshold_value(self) -> float | None:
        return self.threshold.value if self.threshold else None

    @property
    def data_title(self) -> str:
        """What its plan called the data, or else the data's own name."""
        return str(self.record.get("data_title") or self.record["data"])

    @property
    def settings(self) -> dict[str, str] | None:
        """All that shaped it, other than its seed, as flat text. The first release recorded none."""
        if "settings" not in self.record:
            return None
        holdout = json.dumps(self.record.get("holdout", {}).get("holdout"))
        score = {f"score.{key}": json.dumps(value) for key, value in self.record.get("score_options", {}).items()}
        return self.record["settings"] | score | {"holdout": holdout}

    @cached_property
    def metrics(self) -> dict[str, float]:
        return summarise(self.predictions, self.threshold_value, self.classes)

    def read_embeddings(self) -> dict[str, np.ndarray]:
        """The sample of features that `write_results` was given, or nothing."""
        path = self.folder / EMBEDDINGS_FILE
        try:
            return safetensors.numpy.load_file(path) if path.exists() else {}
        except safetensors.SafetensorError as error:
            raise RCDError(f"{path} is damaged ({error}). Delete it, or test the model again.") from error


def write_results(
    out_dir: str | Path,
    predictions: Predictions,
    *,
    classes: Sequence[str],
    threshold: Threshold | None,
    record: dict,
    image_paths: Sequence[str | None],
    embeddings: dict[str, np.ndarray] | None = None,
    losses: list[dict] | None = None,
) -> dict[str, float]:
    """Write a run's files and return its metrics. `metrics.json` comes last, so it marks a finished run.

    `record` is plain data that says how the model was made. `embeddings` holds "rows", which index `predictions`,
    and one matrix of features for each other key. `losses` has one dictionary an epoch.
    """
    folder = Path(out_dir)
    value = threshold.value if threshold else None
    metrics = summarise(predictions, value, classes)

    (folder / METRICS_FILE).unlink(missing_ok=True)
    write_predictions(folder / PREDICTIONS_FILE, predictions)
    write_csv(folder / PER_CLASS_FILE, PER_CLASS_COLUMNS, _per_class_rows(predictions, classes, value))
    unknown_rows = predictions.unknown_rows().get(ALL_TIERS, np.array([], dtype=int))
    wrong_rows = predictions.known_rows()[~predictions.correct()]
    description = {
        "format_version": FORMAT_VERSION,
        "record": record,
        "classes": list(classes),
        "threshold": asdict(threshold) if threshold else None,
        "fingerprint": predictions.fingerprint(),
        "losses": [_finite_entries(epoch) for epoch in losses or []],
        "highest_unknown": _examples(predictions, image_paths, unknown_rows, highest=True),
        "lowest_known": _examples(predictions, image_paths, predictions.known_rows(), highest=False),
        "highest_wrong": _examples(predictions, image_paths, wrong_rows, highest=True),
    }
    write_json(folder / RUN_FILE, description)
    if embeddings:
        arrays = {name: np.ascontiguousarray(array) for name, array in embeddings.items()}
        write_bytes(folder / EMBEDDINGS_FILE, safetensors.numpy.save(arrays))
    else:
        (folder / EMBEDDINGS_FILE).unlink(missing_ok=True)
    write_json(folder / METRICS_FILE, metrics)
    return metrics


def read_run(folder: str | Path) -> Run:
    folder = Path(folder)
    path = folder / RUN_FILE
    if not (path.is_file() and (folder / METRICS_FILE).is_file()):
        raise RCDError(f"{folder} is not a finished run: it needs {RUN_FILE} and {METRICS_FILE}.")
    predictions = read_predictions(folder / PREDICTIONS_FILE)
    try:
        description = json.loads(path.read_bytes())
        if description["format_version"] == FORMAT_VERSION:
            return Run(
                folder=folder,
                record=_with_method(description["record"]),
                classes=[clean_name(str(name)) for name in description["classes"]],
                threshold=Threshold(**description["threshold"]) if description["threshold"] else None,
                # Taken afresh, so that a run whose predictions were edited is not paired with the others.
                fingerprint=predictions.fingerprint(),
                losses=description["losses"],
                highest_unknown=[Example(**example) for example in description["highest_unknown"]],
                lowest_known=[Example(**example) for example in description["lowest_known"]],
                predictions=predictions,
                highest_wrong=[Example(**example) for example in description.get("highest_wrong", [])],
            )
    except (ValueError, KeyError, TypeError) as error:
        raise RCDError(f"{path} is damaged or was not written by rcd ({error!r}). Test the model again.") from error
    raise RCDError(
        f"{path} has format {description['format_version']}, and this version reads {FORMAT_VERSION}. Upgrade rcd_mm."
    )


def find_runs(folders: Iterable[str | Path]) -> list[Run]:
    """The finished runs in and below `folders`, each once."""
    found: dict[Path, Path] = {}
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise RCDError(f"{folder} is not a folder. Name a folder that holds results, at any depth.")
        for marker in sorted(folder.rglob(METRICS_FILE)):
            if marker.with_name(RUN_FILE).is_file():
                found.setdefault(marker.parent.resolve(), marker.parent)
    return [read_run(folder) for folder in found.values()]


def _with_method(record: dict) -> dict:
    """The record with a name and a title for its method, which a table needs and a user's config may lack."""
    method = dict(record).get("method") or {}
    name = method.get("name") or method.get("title") or "unnamed"
    return record | {"method": {"name": name, "title": name} | method}


def _per_class_rows(predictions: Predictions, classes: Sequence[str], threshold: float | None) -> Iterator[tuple]:
    """A row for each known class in the model's order, then for each unknown class.

    For an unknown class, every closest class counts as a confusion.
    """
    members: dict[tuple[str, str], list[int]] = {(KNOWN_TIER, name): [] for name in classes}
    for tier, label, row in sorted(
        zip(predictions.tiers, predictions.labels, range(len(predictions.ids)), strict=True)
    ):
        members.setdefault((tier, label), []).append(row)
    for (tier, label), rows in members.items():
        mistakes = Counter(sorted(predictions.closest[row] for row in rows))
        accuracy = mistakes.pop(label, 0) / len(rows) if rows and tier == KNOWN_TIER else None
        accept_rate = float(np.mean(predictions.scores[rows] >= threshold)) if rows and threshold is not None else None
        confused_with, confusions = mistakes.most_common(1)[0] if mistakes else (None, 0)
        yield label, tier, len(rows), accuracy, accept_rate, confused_with, confusions


def _examples(
    predictions: Predictions, image_paths: Sequence[str | None], rows: np.ndarray, highest: bool
) -> list[dict]:
    order = np.argsort(-predictions.scores[rows] if highest else predictions.scores[rows], kind="stable")
    return [
        asdict(
            Example(
                path=os.path.abspath(image_paths[row] or ""),
                tier=predictions.tiers[row],
                label=predictions.labels[row],
                closest=predictions.closest[row],
                score=float(predictions.scores[row]),
            )
        )
        for row in rows[order[:EXAMPLES_OF_A_KIND]].tolist()
        if image_paths[row]  # An image in memory cannot be shown later.
    ]


def _finite_entries(epoch: dict) -> dict:
    """The epoch's entries without NaN and infinity, which JSON cannot hold."""
    return {name: value for name, value in epoch.items() if not isinstance(value, float) or math.isfinite(value)}
