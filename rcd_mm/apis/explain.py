"""Why a model answered as it did for one photo."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from rcd_mm.apis.embedding import as_model
from rcd_mm.apis.explanation_picture import draw_explanation, refuse_to_replace, save_picture
from rcd_mm.apis.model import Model
from rcd_mm.apis.training_photos import Neighbour, TrainingPhotos
from rcd_mm.features.batches import stack_pixels
from rcd_mm.features.regions import Regions, region_weights
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.data.samples import Sample
from rcd_runtime.images.decoding import ImageSource
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError

NEIGHBOURS = 5
MOST_NEIGHBOURS = 50


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    words: str
    """The verdict and its reason."""
    percentile: float | None
    """The percentage of known photos that score lower. None for a model without evidence."""
    neighbours: list[Neighbour]
    """The nearest training photos. There are none if the model stores no features and `train` was not given."""
    regions: Regions
    model: Model = field(repr=False)

    def picture(self) -> Image.Image:
        """What the model saw, the regions that counted, and those nearest training photos whose files are known."""
        return draw_explanation(self.prediction, self.regions, self.neighbours, partial(_as_seen, self.model))


def explain(
    model: Model | str | Path,
    photo: ImageSource,
    *,
    train: Data | None = None,
    out: str | Path | None = None,
    neighbours: int = NEIGHBOURS,
    device: str | None = None,
    columns: Columns = None,
) -> Explanation:
    """Explain the answer for one photo, and write the picture to `out`, a PNG file, if that is given.

    `train` is the model's training data, in which the nearest photos are found by their digests.
    """
    if not 0 <= neighbours <= MOST_NEIGHBOURS:
        raise RCDError(f"The number of neighbours must be 0 to {MOST_NEIGHBOURS}; got {neighbours}.")
    if isinstance(photo, str | Path) and Path(photo).is_dir():
        raise RCDError(f"{photo} is a folder. Name one photo; `rcd predict` and `rcd review` take folders.")
    if out is not None:
        refuse_to_replace(Path(out).expanduser())
    model = as_model(model, device)
    training, batches = TrainingPhotos(model, train, columns), list(model.batches(photo))
    if [len(batch.items) for batch in batches] != [1]:
        raise RCDError("Give one photo at a time to explain.")
    (pixels,), (prediction,) = batches[0].whole(), model.answer(batches[0])
    with torch.no_grad():
        vector, _ = model.classifier.encode(_normalised(model, pixels))
    words, trained_on = verdict_in_words(model, prediction), model.classifier.provenance.training_images
    if prediction.path and trained_on is not None and Sample(prediction.path).key() in trained_on:
        words += " The model was trained on this very photo, so a new one like it may score lower."
    explanation = Explanation(
        prediction,
        words,
        score_percentile(model, prediction.score),
        training.nearest(vector, neighbours) if neighbours else [],
        _regions(model, pixels),
        model,
    )
    if out is not None:
        save_picture(explanation.picture(), Path(out).expanduser())
    return explanation


def score_percentile(model: Model, score: float | None) -> float | None:
    """The percentage of the model's evidence that scores lower: known photos that it had not seen. Ties count half."""
    known = model.calibration_scores
    if score is None or known is None or not len(known):
        return None
    return float(50 * (np.mean(known < score) + np.mean(known <= score)))


def verdict_in_words(model: Model, prediction: Prediction) -> str:
    """The answer and its reason, for someone who is no expert."""
    if prediction.score is None:
        return f"The photo could not be read: {prediction.error}"
    closest, threshold = repr(prediction.closest), model.threshold
    standing = _standing(score_percentile(model, prediction.score), prediction.score, model.calibration_scores)
    if prediction.verdict == "unknown" and threshold:
        return (
            f"The answer is unknown: the photo is too unlike the model's classes. {standing}The model rejects about "
            f"the lowest {100 - threshold.level * 100:.3g}%. The closest class is {closest}."
        )
    rival = f" The next class is {prediction.candidates[1]!r}." if len(prediction.candidates) > 1 else ""
    chance = ""
    if prediction.confidence is not None and rival:
        share = "over 99%" if prediction.confidence > 0.99 else f"{prediction.confidence:.0%}"
        chance = f"If it is of a known class, the chance that {closest} is right is {share}."
    if prediction.verdict == "unsure" and model.error_cap:
        return (
            f"The answer is unsure: the photo looks like a known class, but not clearly like one. {standing}{chance} "
            f"The cap on errors asks for {model.error_cap.value:.1%}.{rival}"
        )
    if threshold is None:
        standing = "The model has no threshold, so it would accept any photo. "
    return " ".join(f"The answer is {closest}. {standing}{chance}{rival}".split())


def _standing(percentile: float | None, score: float, known: np.ndarray | None) -> str:
    if percentile is None or known is None:
        return ""
    if not known.min() <= score <= known.max():
        side = "lower" if score < known.min() else "higher"
        return f"It scores {side} than all {len(known):,} known photos that set the threshold. "
    share = f"{percentile:.0f}" if 10 <= percentile <= 99 else f"{min(max(percentile, 0.1), 99.9):.1f}"
    return f"It scores higher than {share}% of known photos. "


def find_regions(model: Model, photo: ImageSource) -> Regions:
    """What the model saw of the photo, and which regions spoke for the closest class."""
    return _regions(model, model.prepare(photo))


def _regions(model: Model, pixels: np.ndarray) -> Regions:
    return Regions(_in_rgb(pixels), region_weights(model.classifier, _normalised(model, pixels)))


def _as_seen(model: Model, photo: ImageSource) -> Image.Image:
    return _in_rgb(model.prepare(photo))


def _in_rgb(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[..., ::-1]).astype(np.uint8))


def _normalised(model: Model, pixels: np.ndarray) -> torch.Tensor:
    return model.classifier.data_preprocessor.normalise(stack_pixels([pixels]))
