"""Saving a model together with what it says of itself."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rcd_mm.fitting.assessment import NOT_MEASURED, Assessment, assess, describe
from rcd_mm.fitting.survey import HeadFit
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.thresholds import fit_threshold
from rcd_mm.store.model_folder import ASSESSMENT_FIGURES_FILE, ASSESSMENT_FILE, Origin, save_model
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.levels import images_needed

LINE_WIDTH = 100


def assessment_of(model: OpenSetClassifier) -> Assessment | None:
    """How good the model is, by its evidence. A model of format 1 kept no labels, and has none."""
    decision, provenance = model.decision, model.provenance
    labelled = decision.evidence.labelled()
    if labelled is None:
        return None if decision.threshold else Assessment(NOT_MEASURED, not_measured=list(model.classes))
    answers, labels, groups = labelled
    answered = decision.apply(answers.scores, answers.best_logits).labels != UNKNOWN if decision.error_cap else None
    absent = None
    if (
        decision.score.needs_head_score
        and provenance.absent_scores is not None
        and provenance.absent_labels is not None
    ):
        absent = provenance.absent_scores, provenance.absent_labels
    threshold = decision.threshold_value
    return assess(model.classes, answers, labels, groups, threshold, answered=answered, class_left_out=absent)


def save_assessed(
    model: OpenSetClassifier,
    folder: str | Path,
    origin: Origin,
    beside: Mapping[str, bytes | None],
    remarks: Sequence[str] = (),
) -> None:
    """Write the model, the files `beside` it and its assessment, which ends with the `remarks`."""
    files: dict[str, bytes | None] = dict.fromkeys((ASSESSMENT_FILE, ASSESSMENT_FIGURES_FILE))
    if assessment := assessment_of(model):
        text = "".join(f"{textwrap.fill(each, LINE_WIDTH)}\n" for each in (*describe(assessment), *remarks))
        files[ASSESSMENT_FILE] = text.encode()
        files[ASSESSMENT_FIGURES_FILE] = json.dumps(asdict(assessment), indent=1, allow_nan=False).encode()
    save_model(model, folder, origin, {**beside, **files})


def rejection_by_stand_in(head_fit: HeadFit, classes: Sequence[str], level: float) -> list[str]:
    """A remark for a model whose classes cannot be left out, since each would take a training of its own."""
    evidence = head_fit.evidence()
    labelled = evidence.labelled()
    if labelled is None or len(evidence) < images_needed(level):
        return []
    threshold = fit_threshold(labelled[0].scores.numpy(), level).value
    absent = head_fit.kernel.class_left_out(), head_fit.table.labels
    rejected = assess(classes, *labelled, threshold, class_left_out=absent).unknown_rejected
    return [
        f"How often this model rejects an unknown class was not measured. As a rough guide, the kernel head on the "
        f"backbone before training would reject about {rejected:.0%} of the photos of a class like yours."
    ]
