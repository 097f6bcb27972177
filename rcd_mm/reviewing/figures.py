"""What the page shows of a model itself: its levels, its evidence and its audit."""

import copy
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from rcd_mm.apis.model import Model
from rcd_mm.fitting.assessment import NOT_MEASURED, Assessment, describe
from rcd_mm.fitting.saving import assessment_of
from rcd_mm.osr.calibration import retarget
from rcd_mm.osr.decision import Decision
from rcd_mm.reviewing.album import Album
from rcd_mm.store.model_folder import AUDIT_FILE
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import read_table

LEVELS = (*(percent / 100 for percent in range(50, 100)), 0.995, 0.999)
_FIGURES_AT_A_LEVEL = ("accepted", "answered", "wrong_among_accepted", "unknown_rejected")

Json = dict[str, Any]


def decision_at(model: Model, level: float | None) -> Decision:
    """The decision that `rcd calibrate --accept LEVEL` would give the model."""
    own = model.classifier.decision
    if own.threshold is None or level is None or level == own.threshold.level:
        return own
    return retarget(own, own.targets.changed(level, None))


def levels_of(model: Model) -> list[Json]:
    """The model's own level and each other that its evidence supports, with the cut-offs and figures that follow."""
    rows, trial = [], copy.copy(model.classifier)
    for level in sorted({*LEVELS, model.threshold.level}) if model.threshold else [None]:
        with suppress(RCDError):
            decision = trial.decision = decision_at(model, level)
            assessment = assessment_of(trial)
            cut_offs = {
                "threshold": decision.threshold_value,
                "least_confidence": decision.error_cap.value if decision.error_cap else None,
            }
            rows.append(
                {"level": level, **cut_offs, **{key: getattr(assessment, key, None) for key in _FIGURES_AT_A_LEVEL}}
            )
    return rows


def figures_of(model: Model) -> Json:
    levels, assessment = levels_of(model), model.assessment or Assessment(NOT_MEASURED)
    scores = np.zeros(0) if model.calibration_scores is None else model.calibration_scores
    spread = float(np.median(scores) - np.quantile(scores, 0.05)) if len(scores) else 0.0
    unmeasured = "This model kept no labelled evidence. Run rcd calibrate on photos of its classes to measure it."
    return {
        "classes": model.classes,
        "levels": levels,
        "own_level": [row["level"] for row in levels].index(model.threshold.level if model.threshold else None),
        "assessment": asdict(assessment),
        "headline": describe(assessment)[0] if model.assessment else unmeasured,
        "known_scores": scores.tolist(),
        "score_spread": spread or 1.0,
    }


def evidence_of(model: Model, album: Album) -> Json:
    """As columns, the answers for known photos that the model had not seen. `id` is None for one that is not here."""
    decision = model.classifier.decision
    labelled, keys = decision.evidence.labelled(), decision.evidence.held_out_images
    if labelled is None or keys is None:
        return {"id": []}
    is_known = labelled[1] != UNKNOWN
    answers = labelled[0].take(is_known)
    confidences = decision.apply(answers.scores, answers.best_logits).confidences
    ids, shown = [], set()
    for photo in map(album.with_key, keys[is_known].tolist()):
        ids.append(None if photo in shown else photo)  # A photo can have only one tile.
        shown.add(photo)
    return {
        "id": ids,
        "name": [None if photo is None else album.names[photo] for photo in ids],
        "label": labelled[1][is_known].tolist(),
        "best": answers.best_classes[:, :3].tolist(),
        "score": answers.scores.tolist(),
        "confidence": [None] * len(ids) if confidences is None else confidences.tolist(),
    }


def suspects_of(model: Model, album: Album) -> list[Json] | None:
    """The rows of the model's audit, or None if it has none. Their paths are never opened: photos are found by key."""
    if not (model.folder / AUDIT_FILE).is_file():
        return None
    strays = model.classifier.provenance.stray_images
    left_out, suspects = set(() if strays is None else strays.tolist()), {}
    try:
        for row in read_table(model.folder / AUDIT_FILE, ("label", "finding", "suggested", "key"), ("twin_key",)):
            key, twin_key = int(row["key"], 16), int(row["twin_key"], 16) if row["twin_key"] else None
            photo = album.with_key(key)
            suspects[key] = {
                "id": photo,
                "name": None if photo is None else album.names[photo],
                "label": row["label"],
                "kind": row["finding"],
                "suggested": row["suggested"] if row["suggested"] in model.classes else None,
                "twin": album.with_key(twin_key),
                "left_out": key in left_out,
            }
    except ValueError as error:
        log.warning(f"The suspects are not shown, since {model.folder / AUDIT_FILE} cannot be read: {error}")
        return None
    return list(suspects.values())
