"""A saved model, ready to answer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import IOBase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device

from rcd_mm.datasets.images import ImageSource, load_image
from rcd_mm.engine.folding import fold_batch_norms
from rcd_mm.engine.images import BATCH_SIZE, Preprocessing, batched, prefetched, stack_pixels
from rcd_mm.engine.model_folder import load_model
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.thresholds import Threshold

PRECISIONS = ("fp32", "bf16")
CANDIDATES = 3

Images = ImageSource | Iterable[ImageSource]


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that was given in memory."""
    prediction: str | None = None
    """The class, or None when the image is rejected or unreadable."""
    known: bool = False
    closest: str | None = None
    """The best known class, before any rejection."""
    candidates: tuple[str, ...] = ()
    score: float | None = None
    threshold: float | None = None
    error: str | None = None


def load_classifier(folder: str | Path, device: str | None = None) -> tuple[OpenSetClassifier, dict[str, Any]]:
    """The stored network and the contents of its `model.json`. By default it goes to a GPU if there is one."""
    classifier, description = load_model(Path(folder).expanduser())
    try:
        # Apple's GPUs have no float64, in which scores are computed.
        target = torch.device(device or get_device().replace("mps", "cpu"))
        classifier.to(target)
    except (RuntimeError, AssertionError) as error:
        raise RCDError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
    classifier.decision.score.to(target)
    return classifier, description


class Model:
    """Takes paths, PIL images and uint8 RGB arrays, singly or in any iterable. A model without a threshold accepts all.

    Args:
        precision: "bf16" runs the backbone faster on hardware that has it, and moves scores a little.
    """

    def __init__(self, folder: str | Path, device: str | None = None, precision: str = "fp32") -> None:
        if precision not in PRECISIONS:
            raise RCDError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}.")
        self.folder, self.precision = Path(folder).expanduser(), precision
        self.classifier, self.description = load_classifier(folder, device)
        self.classifier.requires_grad_(False)
        self.classes: list[str] = self.classifier.classes
        self.threshold: Threshold | None = self.classifier.decision.threshold
        self._preprocess = Preprocessing(self.classifier.pipeline)
        probe = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
        self.classifier.backbone = fold_batch_norms(self.classifier.backbone, self._inputs([self._pixels(probe)]))

    def __repr__(self) -> str:
        return f"Model({str(self.folder)!r}, {len(self.classes)} classes, {self.classifier.decision.score.name})"

    def predict(self, images: Images, batch_size: int = BATCH_SIZE) -> list[Prediction]:
        """One `Prediction` an image, in order. An unreadable image gets one with an `error`."""
        return list(self.stream(images, batch_size))

    def stream(self, images: Images, batch_size: int = BATCH_SIZE) -> Iterator[Prediction]:
        """`predict` for any number of images: it holds only a few batches at a time."""
        _check_batch_size(batch_size)
        return self._stream(images, batch_size)

    def _stream(self, images: Images, batch_size: int) -> Iterator[Prediction]:
        for batch in batched(prefetched(self._read, _each(images), 2 * batch_size), batch_size):
            answers = iter(self._answer([pixels for _, pixels in batch if not isinstance(pixels, RCDError)]))
            for path, pixels in batch:
                if isinstance(pixels, RCDError):
                    yield Prediction(path, error=str(pixels))
                else:
                    yield self._prediction(path, *next(answers))

    def predict_boxes(self, image: ImageSource, boxes: Any, margin: float = 0.0) -> list[Prediction]:
        """One `Prediction` a box. `boxes` is N x 4 in pixels of the upright image: left, top, right, bottom.

        Each box grows by `margin` times its size on every side, and is then cut to the image.
        """
        corners = np.asarray(boxes.tolist() if isinstance(boxes, torch.Tensor) else boxes, dtype=float)
        if corners.size == 0:
            return []
        if corners.ndim != 2 or corners.shape[1] != 4 or not np.isfinite(corners).all():
            raise RCDError(f"boxes must be N x 4 finite numbers (left, top, right, bottom); got shape {corners.shape}.")
        if (corners[:, 2:] < corners[:, :2]).any():
            raise RCDError("A box ends before it starts. Give left, top, right and bottom, not a width and a height.")
        if 0 < corners.max() <= 1:
            raise RCDError("The boxes look like shares of the image. Multiply them by its width and height.")
        whole = load_image(image)
        growth = margin * (corners[:, 2:] - corners[:, :2])
        cut = (corners + np.hstack([-growth, growth])).clip(0, whole.size * 2).round().astype(int)
        return self.predict(whole.crop(tuple(box)) for box in cut.tolist())

    def embed(self, images: Images, batch_size: int = BATCH_SIZE) -> np.ndarray:
        """N x d: the features from which the head computes its logits. An unreadable image raises `RCDError`."""
        _check_batch_size(batch_size)
        features = []
        for batch in batched(prefetched(self._pixels, _each(images), 2 * batch_size), batch_size):
            with self._autocast():
                features.append(self.classifier.infer(self._inputs(batch)).outputs.features.cpu().numpy())
        return np.concatenate(features) if features else np.zeros((0, 0), np.float32)

    def _pixels(self, image: ImageSource | RCDError) -> np.ndarray:
        if isinstance(image, RCDError):
            raise image
        return self._preprocess({"img": image, "img_path": None})

    def _read(self, image: ImageSource | RCDError) -> tuple[str | None, np.ndarray | RCDError]:
        path = str(image) if isinstance(image, str | Path) else None
        try:
            return path, self._pixels(image)
        except RCDError as error:
            return path, error

    def _inputs(self, images: Sequence[np.ndarray]) -> torch.Tensor:
        return self.classifier.data_preprocessor.normalise(stack_pixels(images))

    def _autocast(self) -> AbstractContextManager:
        device = torch.device(self.classifier.data_preprocessor.device)
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def _answer(self, images: Sequence[Any]) -> Iterable[tuple[list[int], float]]:
        """The best classes and the score of each image."""
        if not images:
            return []
        inputs = self._inputs(images)
        with torch.no_grad(), self._autocast():
            outputs, _ = self.classifier.infer(inputs)
            scores = self.classifier.known_scores(self.classifier.decision.score, inputs, outputs)
        best = outputs.logits.argsort(dim=1, descending=True, stable=True)[:, :CANDIDATES]
        return zip(best.tolist(), scores.tolist(), strict=True)

    def _prediction(self, path: str | None, best: list[int], score: float) -> Prediction:
        names = tuple(self.classes[index] for index in best)
        threshold = self.threshold.value if self.threshold else None
        known = threshold is None or score >= threshold
        return Prediction(path, names[0] if known else None, known, names[0], names, score, threshold)


def load(folder: str | Path, device: str | None = None, precision: str = "fp32") -> Model:
    """The model that `fit` or `train` wrote into `folder`."""
    return Model(folder, device, precision)


def _each(images: Any) -> Iterator[ImageSource | RCDError]:
    """Images in memory are copied at once: threads read them later, when a video reader has refilled its frame."""
    if isinstance(images, np.ndarray):
        is_many = images.ndim == 4 or images.dtype.kind in "UO"
    else:
        is_many = isinstance(images, Iterable) and not isinstance(images, str | bytes | torch.Tensor | IOBase)
    for image in images if is_many else [images]:
        try:
            yield image if isinstance(image, str | Path) else load_image(image)
        except RCDError as error:
            yield error


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise RCDError(f"The batch size must be 1 or more; got {batch_size}.")
