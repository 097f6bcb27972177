"""A new threshold, and perhaps a new score or a cap on errors, for a saved model. Nothing is trained."""

from dataclasses import replace
from pathlib import Path

from rcd_mm.apis.model import Model
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import Predictor
from rcd_mm.fitting.calibration import DEFAULT_ACCEPT, CalibrationTargets, decide
from rcd_mm.fitting.evidence import fit_score, folded_evidence, held_out_evidence
from rcd_mm.fitting.photos import KnownPhotos, among, list_with_warnings
from rcd_mm.fitting.saving import save_assessed
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.decision import Decision
from rcd_mm.osr.thresholds import Threshold
from rcd_mm.store.model_files import writing_model
from rcd_mm.store.model_folder import FEATURES_FILE, FIT_FILES, Origin, read_features, require_model
from rcd_mm.store.ownership import locked
from rcd_runtime.data.catalogue import Catalogue
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.levels import highest_level

NO_CAP = 1
"""The `max_error` that takes a model's cap away."""


def calibrate(
    model: str | Path,
    data: Data | None = None,
    *,
    accept: float | None = None,
    score: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    device: str | None = None,
    max_error: float | None = None,
    columns: Columns = None,
) -> Model:
    """Set a conformal threshold from the known images in `data`, and save the model in `out` or in its place.

    Without `data`, the evidence that set the present threshold serves again, for another `accept` or `max_error`.
    Without those two, the model keeps its cap and its level, as far as the images can promise it. If `fit` lowered the
    level because there were too few photos, 0.95 is tried again.
    """
    source, folder = Path(model).expanduser(), Path(out or model).expanduser()
    in_place = folder.resolve() == source.resolve()
    require_model(source)
    # The model is read under the lock, or it could replace a newer one that was written meanwhile.
    with locked(folder) if in_place else writing_model(folder, overwrite):
        classifier, description = load_classifier(source, device)
        present = classifier.decision
        cap = present.error_cap.max_error if max_error is None and present.error_cap else max_error
        promise = CalibrationTargets(
            accept, max_error=None if cap == NO_CAP else cap, usual=usual_level(present.threshold)
        )
        if data is not None:
            classifier.decision = _recalibrated(classifier, list_with_warnings(data, columns), promise, score)
        elif score is not None or present.threshold is None:
            need = "Another score needs a new threshold" if score else f"The model in {model} has no threshold yet"
            raise RCDError(f"{need}, so name DATA: photos of the model's classes that it was not trained on.")
        elif accept is None and max_error is None:
            raise RCDError("Name DATA for a threshold from new photos, or --accept for another level, or --max-error.")
        else:
            classifier.decision = _on_the_same_evidence(present, promise)
        origin = Origin(description["model"], description["record"], description.get("recipe"))
        beside = {} if in_place else dict.fromkeys(FIT_FILES)
        save_assessed(classifier, folder, origin, beside | {FEATURES_FILE: read_features(source, description)})
        return Model(folder, device)


def _on_the_same_evidence(present: Decision, promise: CalibrationTargets) -> Decision:
    is_exact = present.threshold is not None and present.threshold.exact
    return decide(present.score, present.evidence, promise, is_exact, present.confidence)


def _recalibrated(
    classifier: OpenSetClassifier, catalogue: Catalogue, promise: CalibrationTargets, name: str | None
) -> Decision:
    """The model's decision on these photos, with the named score if there is one."""
    present, predictor, photos = classifier.decision, Predictor(classifier), KnownPhotos(classifier, catalogue)
    photos.warn_of_other_classes()
    score = classifier.build_score(name) if name else present.score
    training = photos.for_fitting_a_score() if name and score.needs_training_images else []
    if photos.repeat_the_evidence():
        if not name:
            return _on_the_same_evidence(present, promise)
        fit_score(predictor, score, training)
        evidence = folded_evidence(predictor, [score], training or photos.for_fitting_a_score())[score.name]
        return decide(score, evidence, promise, exact=False)

    held_out = photos.for_a_new_threshold()
    promise.check(len(held_out))
    if name:
        fit_score(predictor, score, training)
    evidence = held_out_evidence(predictor, [score], held_out)[score.name]
    # A cap is exact only with a temperature from other photos. Without one, it is best fitted to these.
    kept = None
    if promise.max_error is not None and present.confidence:
        shares_photos = present.confidence.from_evidence and among(present.evidence.held_out_images, held_out)
        kept = None if shares_photos else replace(present.confidence, from_evidence=False)
    return decide(score, evidence, promise, exact=True, confidence=kept)


def usual_level(present: Threshold | None) -> float:
    if present is None:
        return DEFAULT_ACCEPT
    was_capped = present.level == highest_level(present.images)
    return max(present.level, DEFAULT_ACCEPT) if was_capped else present.level
