"""A stored pipeline's resizes and crop as plain values, so that NumPy or an ONNX graph can follow them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from rcd_runtime.images.decoding import ImageSource, load_image
from rcd_runtime.utils.errors import RCDError

_FILTERS = ("bilinear", "bicubic")


@dataclass(frozen=True)
class Resize:
    """A resize to a fixed `size` (height, width), or else to a `short_side` with the same proportions."""

    size: tuple[int, int] | None
    short_side: int
    cubic: bool
    antialias: bool
    """Whether the filter widens as the image shrinks, as Pillow's does and OpenCV's does not."""
    rounds_down: bool = False
    """How the longer side becomes a whole number."""
    reduces: bool = False
    """Whether blocks of 2, 4 or 8 pixels a side are averaged first, as the loader does it."""

    @property
    def sharpness(self) -> float:
        """The parameter a of the cubic kernel (Keys, 1981)."""
        return -0.5 if self.antialias else -0.75

    def __call__(self, pixels: np.ndarray, in_opencv: bool = False) -> np.ndarray:
        """Unless `in_opencv` is set, a resize of OpenCV's is followed without it, to within a grey level."""
        whole, shape = int if self.rounds_down else round, pixels.shape[:2]
        height, width = self.size or (whole(length * self.short_side / min(shape)) for length in shape)
        if self.antialias:
            resampling = Image.Resampling.BICUBIC if self.cubic else Image.Resampling.BILINEAR
            return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))
        if in_opencv:
            import cv2

            kind = cv2.INTER_CUBIC if self.cubic else cv2.INTER_LINEAR
            return cv2.resize(pixels, (width, height), interpolation=kind)
        resized = self._sampled(self._sampled(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)
        return resized.round().clip(0, 255).astype(np.uint8)

    def _sampled(self, rows: np.ndarray, count: int) -> np.ndarray:
        centres = (np.arange(count) + 0.5) * len(rows) / count - 0.5
        taps = np.floor(centres)[:, None] + np.arange(-1, 3)
        distances, a = np.abs(taps - centres[:, None]), self.sharpness
        near, far = distances.clip(0, 1), distances.clip(1, 2)
        cubic = ((a + 2) * near - (a + 3)) * near**2 + 1 + a * (((far - 5) * far + 8) * far - 4)
        weights = (cubic if self.cubic else 1 - near).astype(np.float32)
        return np.einsum("nt,nt...->n...", weights, rows[taps.clip(0, len(rows) - 1).astype(int)])


@dataclass(frozen=True)
class Framing:
    """What a pipeline does to a photo: it is loaded, resized once or more, and then its centre is cut out."""

    loader: dict[str, Any]
    """The arguments of `load_image`."""
    resizes: list[Resize]
    """The first is the loader's own, if it has a `short_side`."""
    size: tuple[int, int]
    """The height and width that the network sees."""

    @classmethod
    def of(cls, pipeline: Sequence[Mapping[str, Any]], size: Sequence[int]) -> "Framing":
        """The framing of a pipeline that ends at this size. One with any other step raises `RCDError`."""
        loader, *steps = (dict(step) for step in pipeline if "Pack" not in step["type"])
        if steps and _name(steps[-1]) == "CenterCrop" and not steps[-1].get("auto_pad"):
            steps.pop()
        if _name(loader) != "LoadPhoto":
            raise _unsupported(loader)
        del loader["type"]
        resizes = [_resize(step) for step in steps]
        if side := loader.get("short_side"):
            square = (side, side) if loader.get("whole") else None
            resizes.insert(0, Resize(square, side, cubic=True, antialias=True, reduces=loader.get("decoding", 1) > 1))
        least = (resizes[-1].size or (resizes[-1].short_side,) * 2) if resizes else (0, 0)
        if least[0] < size[0] or least[1] < size[1]:
            raise RCDError("its pipeline does not resize every photo to the size of its crop, or larger")
        return cls(loader, resizes, (size[0], size[1]))

    def shrunk(self, image: ImageSource, in_opencv: bool = False) -> np.ndarray:
        """A photo after the first resize, which a second time changes nothing."""
        loaded = np.asarray(load_image(image, **self.loader))
        return loaded if self.loader.get("short_side") else self.resizes[0](loaded, in_opencv)

    def pixels(self, image: ImageSource, in_opencv: bool = False) -> np.ndarray:
        """The pixels that the network sees."""
        shrunk = self.shrunk(image, in_opencv)
        for resize in self.resizes[1:]:
            shrunk = resize(shrunk, in_opencv)
        top, left = (round((length - kept) / 2) for length, kept in zip(shrunk.shape, self.size, strict=False))
        return shrunk[top : top + self.size[0], left : left + self.size[1]]


def _name(step: Mapping[str, Any]) -> str:
    return step["type"].rpartition(".")[2]


def _unsupported(step: Mapping[str, Any]) -> RCDError:
    return RCDError(f"its pipeline has the step {dict(step)}, which is no plain resize or centre crop")


def _resize(step: Mapping[str, Any]) -> Resize:
    scale, interpolation = step.get("scale"), step.get("interpolation", "bilinear")
    if scale and interpolation in _FILTERS:
        cubic, antialias = interpolation == "bicubic", step.get("backend") == "pillow"
        if _name(step) == "ResizeEdge" and step.get("edge", "short") == "short":
            return Resize(None, scale, cubic, antialias, rounds_down=True)
        if _name(step) == "Resize" and not step.get("keep_ratio"):
            width, height = (scale, scale) if isinstance(scale, int) else scale
            return Resize((height, width), min(height, width), cubic, antialias)
    raise _unsupported(step)
