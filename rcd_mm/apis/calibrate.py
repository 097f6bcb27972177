"""A new threshold, and perhaps a new score, for a saved model. Nothing is trained."""

from pathlib import Path

from rcd_mm.apis.model import Model, load_classifier
from rcd_mm.apis.photos import KnownPhotos, print_notes
from rcd_mm.datasets.folders import listing_data_once
from rcd_mm.engine import calibration
from rcd_mm.engine.model_folder import refuse_to_overwrite, save_model
from rcd_mm.engine.processes import exclusive
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.thresholds import Threshold, fit_threshold, highest_level


@listing_data_once()
def calibrate(
    model: str | Path,
    data: str | Path | None = None,
    *,
    accept: float | None = None,
    score: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Model:
    """Set a conformal threshold from the known images in `data`, and save the model in `out` or in its place.

    Without `data`, the scores of the images that set the present threshold serve again, for another `accept`.
    Without `accept`, the model keeps its level, as far as the images can promise it. A level that too few images had
    held down returns to the default.
    """
    classifier, description = load_classifier(model, device)
    folder = Path(out or model).expanduser()
    refuse_to_overwrite(folder, overwrite or folder.resolve() == Path(model).expanduser().resolve())
    decision = classifier.decision
    if data is not None:
        calibrate_on(classifier, data, accept, score)
    elif score is not None or "held_out_scores" not in decision.evidence:
        need = "Another score needs a new threshold" if score else f"The model in {model} has no threshold yet"
        raise RCDError(f"{need}, so name DATA: photos of the model's classes that it was not trained on.")
    elif accept is None:
        raise RCDError("Name DATA for a threshold from new photos, or --accept for another level, or both.")
    else:
        decision.threshold = fit_threshold(decision.evidence["held_out_scores"].numpy(), accept)
    with exclusive(folder):
        save_model(classifier, folder, description["model"], description["record"])
    return Model(folder, device)


def calibrate_on(classifier: OpenSetClassifier, data: str | Path, accept: float | None, score: str | None) -> None:
    decision, training = classifier.decision, None
    if score is not None:
        decision.score = classifier.build_score(score)
    print_notes(data)
    photos = KnownPhotos(classifier, data)
    if score is not None:
        training = photos.for_fitting_a_score() if decision.score.needs_training_images else []
    usual = _usual_level(decision.threshold)
    calibration.calibrate(classifier, photos.for_a_new_threshold(), training, accept, usual=usual)


def _usual_level(present: Threshold | None) -> float:
    if present is None:
        return calibration.DEFAULT_ACCEPT
    was_capped = present.level == highest_level(present.images)
    return max(present.level, calibration.DEFAULT_ACCEPT) if was_capped else present.level
