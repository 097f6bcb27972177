"""Testing a saved model on a user's photos, with its own score or with others."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcd_mm.apis.model import load_classifier
from rcd_mm.apis.photos import KnownPhotos, print_notes, readable, seen_in
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.folders import listing_data_once
from rcd_mm.datasets.names import quoted
from rcd_mm.engine.calibration import fit_data, score_images
from rcd_mm.engine.collect import labels_of, samples_of
from rcd_mm.engine.images import Sample
from rcd_mm.engine.testing import plotted_rows, predictions_of, write_test
from rcd_mm.errors import RCDError
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.summary import summarise
from rcd_mm.models.classifiers.open_set import Decision, OpenSetClassifier
from rcd_mm.osr.outputs import UNKNOWN
from rcd_mm.osr.scores import SCORES, Score
from rcd_mm.osr.scores.trained import TrainedScore
from rcd_mm.osr.thresholds import fit_threshold, images_needed
from rcd_mm.progress import console, track

ALL_SCORES = "all"
LEVELS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99)


class Level(NamedTuple):
    """What the threshold for `accept`, set on the held-out images, does to the test images."""

    accept: float
    threshold: float
    known_accepted: float | None
    unknown_rejected: float


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    predictions: Predictions
    levels: list[Level]
    unreadable: int


@listing_data_once()
def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    split: str | Path | None = None,
    unknown: Mapping[str, str | Path] | None = None,
    score: str | None = None,
    out: str | Path | None = None,
    device: str | None = None,
) -> dict[str, Evaluation]:
    """The results by the name of the score: the model's own, the one named, or with "all" each that suits the model.

    Another score gets its threshold from the model's held-out images, if `data` holds them.
    """
    classifier, description = load_classifier(model, device)
    source = {"data_root": data, "part": "test", "split": split, "classes": classifier.classes, "unknown": unknown}
    listed = samples_of(OpenSetFolders(**source))  # type: ignore[arg-type]
    print_notes(data)
    samples = readable(listed)
    if not samples:
        raise RCDError(f"None of the test images in {data} can be read.")
    unreadable = {sample["sample_id"] for sample in listed} - {sample["sample_id"] for sample in samples}
    _describe(classifier, samples)

    decisions = _decisions(classifier, data, score)
    kept_rows = plotted_rows(len(samples)) if out else []
    columns = score_images(classifier, samples, [decision.score for decision in decisions], kept_rows)
    dataset = OpenSetFolders(**source, exclude=unreadable)  # type: ignore[arg-type]
    record = {**description["record"], "data": Path(data).resolve().stem, "paper_protocol": False}
    results = {}
    for decision in decisions:
        name, threshold = decision.score.name, decision.threshold
        predictions = predictions_of(classifier.classes, samples, columns["closest"], columns[name])
        metrics = summarise(predictions, threshold.value if threshold else None, classifier.classes)
        results[name] = Evaluation(metrics, predictions, _levels(decision, predictions), len(unreadable))
        if out:
            classifier.decision = decision
            folder = Path(out, name if score == ALL_SCORES else "").expanduser()
            write_test(folder, classifier, dataset, predictions, columns["features"], record)
    return results


def _describe(model: OpenSetClassifier, samples: list[Sample]) -> None:
    """The unknown classes are named, since a misspelt known one would otherwise hide among them."""
    unknown = [sample["label_name"] for sample in samples if sample["gt_label"] == UNKNOWN]
    names = f" ({quoted(sorted(set(unknown)))})" if unknown else ""
    console.print(f"Testing on {len(samples) - len(unknown):,} known images and {len(unknown):,} unknown ones{names}.")
    for role, use in (("training", "the model was trained on"), ("held_out", "set the model's threshold")):
        if seen := sum(seen_in(model, role, samples)):
            console.print(f"Warning: {seen:,} of the {len(samples):,} test images are ones that {use}.")


def _decisions(model: OpenSetClassifier, data: str | Path, score: str | None) -> list[Decision]:
    own = model.decision
    if score in (None, own.score.name):
        return [own]
    photos = KnownPhotos(model, data)
    if score == ALL_SCORES:
        scores = _fit_all(model, photos)
    else:
        scores = [model.build_score(str(score))]
        scores[0].fit(fit_data(model, photos.for_fitting_a_score() if scores[0].needs_training_images else []))
    decisions = [Decision(each) for each in scores]
    if own.threshold and (held_out := photos.held_out()):
        columns = score_images(model, held_out, scores)
        correct = (columns["closest"] == labels_of(held_out)).numpy()
        for decision in decisions:
            values = decision.evidence["held_out_scores"] = columns[decision.score.name]
            decision.threshold = fit_threshold(values.numpy(), own.threshold.level, own.threshold.rule, correct)
    elif own.threshold:
        console.print(f"{data} lacks the images that set the model's threshold, so other scores get none.")
    return [own, *decisions] if score == ALL_SCORES else decisions


def _fit_all(model: OpenSetClassifier, photos: KnownPhotos) -> list[Score]:
    """Every other score that suits the head and needs neither training nor a pass over the images of its own."""
    try:
        training = photos.for_fitting_a_score()
    except RCDError:
        console.print(f"{photos.data} lacks the model's training images, so scores fitted on them are left out.")
        training = []
    data, fitted = fit_data(model, training), []
    for name, kind in track(sorted(SCORES.items()), "Fitting scores"):
        if name == model.decision.score.name or not model.suits(kind) or (kind.needs_training_images and not training):
            continue
        if kind.perturbs_input or issubclass(kind, TrainedScore):
            console.print(f"Left out {name}, which takes minutes: ask for it with --score {name}.")
            continue
        try:
            (score := kind()).fit(data)
            fitted.append(score)
        except RCDError as error:
            console.print(f"Left out {name}: {error}")
    return fitted


def _levels(decision: Decision, predictions: Predictions) -> list[Level]:
    held_out = np.asarray(decision.evidence.get("held_out_scores", []))
    known = predictions.scores[predictions.known_rows()]
    unknown = np.delete(predictions.scores, predictions.known_rows())
    levels = []
    for accept in LEVELS if len(unknown) else ():
        if images_needed(accept) <= len(held_out):
            value = fit_threshold(held_out, accept).value
            accepted = float(np.mean(known >= value)) if len(known) else None
            levels.append(Level(accept, value, accepted, float(np.mean(unknown < value))))
    return levels
