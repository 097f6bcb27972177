"""Why a model answered as it did for one photo."""

from pathlib import Path

from rcd_mm.apis.model import Model, as_model
from rcd_mm.inspection.explanation import PICTURE_FILE, Explanation, save_picture, score_percentile, verdict_in_words
from rcd_mm.inspection.inspector import ModelInspector
from rcd_runtime.data.labels.columns import Columns
from rcd_runtime.data.reading import Data
from rcd_runtime.data.samples import Sample
from rcd_runtime.images.decoding import ImageSource
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import check_output

NEIGHBOURS = 5


def explain(
    model: Model | str | Path,
    photo: ImageSource,
    *,
    train: Data | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    neighbours: int = NEIGHBOURS,
    device: str | None = None,
    columns: Columns = None,
) -> Explanation:
    """Say why a model answers as it does for one photo.

    Args:
        model: A `Model`, or its folder.
        photo: A path, a file's bytes, a PIL image or a uint8 RGB array.
        train: The model's training photos, to name and show the nearest. They are matched by digest, so they may move.
        out: A PNG file to write the picture to.
        overwrite: Whether to replace `out` even if it was edited after `explain` wrote it. A photo is never replaced.
        neighbours: How many of the nearest training photos to find, from 0 to 50.
        device: Where a model that is given as a folder runs, such as "cpu". By default a GPU if there is one.
        columns: How to read `train` if it is a label file, as in "path=file,label=species".

    Returns:
        An `Explanation`: the `prediction`, its reason in `words`, its score's `percentile` among known photos, the
        `neighbours`, and roughly which `regions` spoke for the closest class. Its `picture()` draws the last two.
    """
    limits.NEIGHBOURS.check(neighbours)
    if isinstance(photo, str | Path) and Path(photo).is_dir():
        raise RCDError(f"{photo} is a folder. Name one photo; `rcd predict` and `rcd review` take folders.")
    if file := None if out is None else Path(out).expanduser():
        if file.suffix.lower() != PICTURE_FILE.suffix:
            raise RCDError(f"The picture is a PNG file, so its name must end in .png; got {out}.")
        check_output(file, PICTURE_FILE, overwrite)
    model = as_model(model, device)
    inspector, batches = ModelInspector(model, train, columns), list(model.batches(photo))
    if [len(batch.items) for batch in batches] != [1]:
        raise RCDError("Give one photo at a time to explain.")
    (pixels,), (prediction,) = batches[0].whole(), model.answer(batches[0])
    if file and file.is_file():
        if prediction.path and file.samefile(prediction.path):
            raise RCDError(f"The picture would replace {out}, the photo to explain. Choose another name with --out.")
        if inspector.is_training_photo(file):
            raise RCDError(f"The picture would replace {out}, a training photo. Choose another name with --out.")
    decision, trained_on = model.classifier.decision, model.classifier.provenance.training_images
    words, percentile = verdict_in_words(decision, prediction), score_percentile(decision, prediction.score)
    if prediction.path and trained_on is not None and Sample(prediction.path).key() in trained_on:
        words += " The model was trained on this very photo, so a new one like it may score lower."
    nearest = inspector.nearest(inspector.vector(pixels), neighbours)
    explanation = Explanation(prediction, words, percentile, nearest, inspector.regions(pixels), inspector)
    if file:
        save_picture(explanation.picture(), file, overwrite)
    return explanation
