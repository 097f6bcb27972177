"""From a trained stock `ImageClassifier` to a calibrated open-set model. Nothing is trained."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rcd_mm.apis.calibrate import calibrate
from rcd_mm.apis.configs import read_config
from rcd_mm.apis.model import Model
from rcd_mm.datasets.folders import OpenSetFolders
from rcd_mm.datasets.names import UNKNOWN_NAME, portable
from rcd_mm.engine.adoption import rebuild
from rcd_mm.engine.collect import samples_of
from rcd_mm.engine.model_folder import refuse_to_overwrite, save_model
from rcd_mm.engine.record import image_size
from rcd_mm.engine.stock_checkpoint import read_checkpoint, stated_classes
from rcd_mm.errors import RCDError
from rcd_mm.progress import console
from rcd_mm.version import __version__

DEFAULT_SCORE = "msp"
_SPOT_CHECKS = 100
_SUSPICIOUS_ACCURACY = 0.5


def adopt(
    config: str | Path,
    checkpoint: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str] | str | Path | None = None,
    score: str = DEFAULT_SCORE,
    accept: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Model:
    """Give the classifier a score and a threshold from the known images in `data`, and save it in `out`.

    The threshold is set on `val/`, or on all of `data` if it has no parts: images that it was not trained on.
    `classes` names the logits in order, as a list or a file of lines; by default the checkpoint or the config does.
    """
    config, out = Path(config).expanduser(), Path(out).expanduser()
    refuse_to_overwrite(out, overwrite)
    if not config.is_file():
        raise RCDError(f"There is no config {config}. MMPretrain leaves a copy of it beside the checkpoints.")
    cfg = read_config(config)
    weights, meta = read_checkpoint(Path(checkpoint).expanduser())
    with redirect_stdout(sys.stderr):  # Some backbones log as they are built, and MMEngine logs to standard output.
        classifier, model_cfg = rebuild(cfg, weights)
    classifier.classes = _names(stated_classes(cfg, meta) if classes is None else classes, classifier.head.num_classes)

    # Calibrating the stored form shows that it loads, before anything is written to `out`.
    with TemporaryDirectory() as uncalibrated:
        save_model(classifier, uncalibrated, model_cfg, _record(model_cfg, classifier.pipeline, data))
        model = calibrate(uncalibrated, data, accept=accept, score=score, out=out, overwrite=overwrite, device=device)
    _warn_if_mostly_wrong(model, data)
    return model


def _names(source: Any, logits: int) -> list[str]:
    advice = "Pass --classes with one name for each logit, in order."
    if source is None:
        raise RCDError(f"Neither the checkpoint nor the config names the classes. {advice}")
    if isinstance(source, str | Path):
        try:
            source = filter(None, map(str.strip, Path(source).expanduser().read_text("utf-8-sig").splitlines()))
        except (OSError, UnicodeError) as error:
            raise RCDError(f"Cannot read the class names in {source} ({type(error).__name__}). {advice}") from error
    names = [portable(str(name)) for name in source]
    if len(names) != logits:
        raise RCDError(f"The model has {logits} logits, but {len(names)} classes are named. {advice}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RCDError(f"Two classes are named {repeated[0]!r}. {advice}")
    if UNKNOWN_NAME in map(str.casefold, names):
        raise RCDError(f"A class is named {UNKNOWN_NAME!r}, which here means no class. Rename it with --classes.")
    return names


def _record(model_cfg: dict[str, Any], pipeline: list[dict[str, Any]], data: str | Path) -> dict[str, Any]:
    backbone = model_cfg["backbone"]["backbone"]
    return {
        "method": {"name": "adopted", "title": "Adopted classifier"},
        "data": Path(data).resolve().stem,
        "backbone": backbone.get("model_name", backbone["type"]),
        "pretraining": "a checkpoint",
        "frozen": False,
        "image_size": image_size(pipeline),
        "approximations": [],
        "versions": {"rcd_mm": __version__},
        "paper_protocol": False,
    }


def _warn_if_mostly_wrong(model: Model, data: str | Path) -> None:
    """Names in the wrong order pass every other check, and MMPretrain's `CustomDataset` can store them so."""
    samples = samples_of(OpenSetFolders(data, part="all", classes=model.classes))
    samples = samples[:: -(-len(samples) // _SPOT_CHECKS)]
    answers = model.predict(sample["img_path"] for sample in samples)
    hits = [
        answer.closest == sample["label_name"]
        for answer, sample in zip(answers, samples, strict=True)
        if answer.error is None
    ]
    if sum(hits) < _SUSPICIOUS_ACCURACY * len(hits):
        console.print(
            f"Warning: the model names the right class for only {sum(hits)} of {len(hits)} photos. If it should do "
            "better, its class names are out of order: pass --classes. CustomDataset numbers its folders as sorted."
        )
