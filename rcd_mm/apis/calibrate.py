"""A new threshold, and perhaps a new score or a cap on errors, for a saved model. Nothing is trained."""

from dataclasses import replace
from pathlib import Path

from rcd_mm.apis.model import Model
from rcd_mm.features.loading import load_classifier
from rcd_mm.features.predictor import Predictor
from rcd_mm.features.stored import StoredFeatures
from rcd_mm.fitting.calibration import calibrate_scores, fit_scores
from rcd_mm.fitting.photos import KnownPhotos, list_with_warnings
from rcd_mm.fitting.saving import save_assessed
from rcd_mm.osr.calibration import retarget
from rcd_mm.store.model_files import writing_model
from rcd_mm.store.model_folder import FEATURES_FILE, FIT_FILES, require_model
from rcd_mm.store.ownership import locked
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.utils.errors import RCDError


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
    """Set a model's threshold again by the conformal rule, from new photos or for another level.

    Args:
        model: The folder that `fit` or `train` wrote.
        data: Photos of the model's classes that it was not trained on: all of the data, or its `val/`. Without them,
            the scores that set the present threshold serve again.
        accept: The share of known photos to accept. By default it is the model's, as far as the photos allow.
        score: Another score. One that is fitted needs the model's training photos in `data`.
        out: The folder to write. By default the model is replaced.
        overwrite: Whether to replace a model that is in `out`.
        device: Such as "cpu" or "cuda:1". By default it is a GPU, if there is one.
        max_error: A cap on the share of wrong answers. By default it is the model's, and 1 takes that away.
        columns: How to read a label file, as `--columns` says it.

    Returns:
        The saved model.
    """
    source, folder = Path(model).expanduser(), Path(out or model).expanduser()
    in_place = folder.resolve() == source.resolve()
    require_model(source)
    # The model is read under the lock, or it could replace a newer one that was written meanwhile.
    with locked(folder) if in_place else writing_model(folder, overwrite):
        classifier, description = load_classifier(source, device)
        present, stored = classifier.decision, StoredFeatures.read(source, description)
        targets = replace(present.targets, rule="conformal").changed(accept, max_error)
        if data is None and (score is not None or present.threshold is None):
            need = "Another score needs a new threshold" if score else f"The model in {model} has no threshold yet"
            raise RCDError(f"{need}, so name DATA: photos of the model's classes that it was not trained on.")
        if data is None and accept is None and max_error is None:
            raise RCDError("Name DATA for a threshold from new photos, or --accept for another level, or --max-error.")

        photos = None if data is None else KnownPhotos(classifier, list_with_warnings(data, columns))
        if photos:
            photos.warn_of_other_classes()
        if photos is None or (photos.repeat_the_calibration and score is None):
            classifier.decision = retarget(present, targets)
        else:
            predictor, scores = Predictor(classifier), [classifier.build_score(score) if score else present.score]
            held_out, in_turn = photos.for_a_threshold()
            targets.check(len(held_out) + len(in_turn))
            training = photos.for_fitting_a_score() if in_turn or (score and scores[0].needs_training_images) else []
            if score:
                fit_scores(predictor, scores, training)
            (classifier.decision,) = calibrate_scores(predictor, scores, targets, held_out, in_turn, training)
            stored = stored and stored.holding_out(predictor, held_out)
        beside: dict[str, bytes | None] = {} if in_place else dict.fromkeys(FIT_FILES)
        beside[FEATURES_FILE] = stored.to_bytes() if stored else None
        save_assessed(classifier, folder, description.origin, beside)
        return Model(folder, device)
