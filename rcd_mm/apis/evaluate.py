"""Testing a saved model on a user's photos, with its own score or with others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.record import result_settings
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import Predictor, keys_of
from rcd_mm.fitting.photos import KnownPhotos, among, list_with_warnings, readable
from rcd_mm.fitting.rescoring import ALL_SCORES, decisions_under
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.decision import Decision
from rcd_mm.osr.thresholds import fit_threshold
from rcd_mm.store.ownership import locked, refuse_foreign
from rcd_mm.store.results import RESULT_FILES, plotted_rows, predictions_of, write_test
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.names import quoted
from rcd_runtime.data.reading import Data, data_name
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import ALL_TIERS, UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.levels import images_needed
from rcd_runtime.utils.progress import log

OWN_TIER = "own"
"""Beside added tiers, the tier of the test data's own unknown images, unless a split gives them one."""
LEVELS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99)


class Level(NamedTuple):
    """What the threshold for `accept`, set on the held-out images, does to the test images."""

    accept: float
    threshold: float
    known_accepted: float | None
    unknown_rejected: float
    wrong_among_accepted: float | None = None
    """The share of the accepted images of known classes that get the wrong class."""


class Capped(NamedTuple):
    """What a model's cap on errors does to the test images of known classes."""

    answered: float
    wrong_among_answered: float | None


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    predictions: Predictions
    levels: list[Level]
    unreadable: int
    capped: Capped | None = None


def evaluate(
    model: str | Path,
    data: Data,
    *,
    split: str | Path | None = None,
    unknown: Mapping[str, str | Path] | None = None,
    score: str | None = None,
    out: str | Path | None = None,
    device: str | None = None,
    columns: Columns = None,
) -> dict[str, Evaluation]:
    """Test a saved model, and return the results by the name of the score.

    That is the model's own score, the one named, or with "all" each one that suits the model.
    Another score gets its threshold from the model's held-out images, if `data` holds them.
    """
    classifier, description = load_classifier(model, device)
    catalogue, predictor = list_with_warnings(data, columns), Predictor(classifier)
    test_set = partial(OpenSetFolders, catalogue, "test", split=split, classes=classifier.classes, unknown=unknown)
    listed = samples_of(test_set())
    samples = readable(_with_own_tier(listed, unknown), classifier.pipeline)
    if not samples:
        raise RCDError(f"None of the test images in {catalogue.source} can be read.")
    unreadable = {sample.id for sample in listed} - {sample.id for sample in samples}
    _describe(classifier, samples)
    record = {**description.record, "data": data_name(catalogue), "paper_protocol": False}
    record.pop("data_title", None)
    record["settings"] = result_settings(description.recipe or {}, classifier)
    record["dataset"] = test_set(exclude=unreadable).describe()

    decisions = decisions_under(predictor, KnownPhotos(classifier, catalogue), score)
    names = [decision.score.name for decision in decisions]
    folders = {name: Path(out, name if score == ALL_SCORES else "").expanduser() for name in names if out}
    for folder in folders.values():
        refuse_foreign(folder, RESULT_FILES)
    kept_rows = plotted_rows(len(samples)) if out else []
    outputs = predictor.scores(samples, [decision.score for decision in decisions], kept_rows)
    results = {}
    for name, decision in zip(names, decisions, strict=True):
        predictions = predictions_of(classifier.classes, samples, outputs["closest"], outputs[name])
        metrics = summarise(predictions, decision.threshold_value, classifier.classes)
        capped = _capped(decision, predictions, outputs["best_logits"])
        results[name] = Evaluation(metrics, predictions, _levels(decision, predictions), len(unreadable), capped)
        if out:
            with locked(folders[name]):
                write_test(
                    folders[name], classifier.classes, decision, samples, predictions, outputs["features"], record
                )
    return results


def _with_own_tier(samples: list[Sample], added_tiers: Mapping[str, str | Path] | None) -> list[Sample]:
    """Give the data's own unknown images a row of the results too, if other unknown images have theirs."""
    names = sorted({sample.label_name for sample in samples if sample.tier == ALL_TIERS})
    if not (added_tiers and names):
        return samples
    taken = {sample.tier for sample in samples}
    tier = next(name for number in count(1) if (name := f"{OWN_TIER}{number if number > 1 else ''}") not in taken)
    log.info(f"The test data's own unknown images ({quoted(names)}) are reported as the tier {tier!r}.")
    return [replace(sample, tier=tier) if sample.tier == ALL_TIERS else sample for sample in samples]


def _describe(model: OpenSetClassifier, samples: list[Sample]) -> None:
    """Say what is tested. The unknown classes are named, since a misspelt known one would hide among them."""
    unknown = [sample.label_name for sample in samples if sample.label == UNKNOWN]
    names = f" ({quoted(sorted(set(unknown)))})" if unknown else ""
    log.info(f"Testing on {len(samples) - len(unknown):,} known images and {len(unknown):,} unknown ones{names}.")
    known_keys = keys_of([sample for sample in samples if sample.label != UNKNOWN])
    if both := among(known_keys, [sample for sample in samples if sample.label == UNKNOWN]):
        log.warning(
            f"The same images count as known and as unknown, which no model can tell apart ({len(both)}): "
            f"{quoted(sample.id for sample in both)}. Take them out of one of the two."
        )
    threshold = model.decision.threshold
    for keys, use in (
        (model.provenance.training_images, "the model was trained on"),
        (
            model.decision.evidence.held_out_images if threshold and threshold.exact else None,
            "set the model's threshold",
        ),
    ):
        if seen := len(among(keys, samples)):
            log.warning(f"{seen:,} of the {len(samples):,} test images are ones that {use}.")


def _levels(decision: Decision, predictions: Predictions) -> list[Level]:
    scores = decision.evidence.held_out_scores
    held_out = np.zeros(0) if scores is None else scores.numpy()
    known = predictions.scores[predictions.known_rows()]
    unknown = np.delete(predictions.scores, predictions.known_rows())
    levels = []
    for accept in LEVELS if len(unknown) else ():
        if images_needed(accept) <= len(held_out):
            value = fit_threshold(held_out, accept).value
            accepted = _share(known >= value)
            wrong = _share(~predictions.correct()[known >= value])
            levels.append(Level(accept, value, accepted, float(np.mean(unknown < value)), wrong))
    return levels


def _capped(decision: Decision, predictions: Predictions, best_logits: torch.Tensor) -> Capped | None:
    known = predictions.known_rows()
    if decision.error_cap is None or not len(known):
        return None
    is_answered = decision.apply(torch.from_numpy(predictions.scores), best_logits).labels.numpy()[known] != UNKNOWN
    return Capped(float(is_answered.mean()), _share(~predictions.correct()[is_answered]))


def _share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if len(flags) else None
