"""The one image loader, shared by training, calibration and prediction."""

import hashlib
import os
import struct
import time
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmpretrain.datasets.transforms import PackInputs
from mmpretrain.registry import TRANSFORMS
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from rcd_mm.errors import RCDError

ImageSource = str | Path | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
MAX_ASPECT_RATIO = 100
# Not all that Pillow opens: for some formats, such as EPS, it runs another program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000")

_SECONDS_TO_SETTLE = 3
_TOO_LARGE = f"it is larger than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()
# Pillow's own limit refuses a 200-megapixel phone photo. It is global, so changing it around each call would not be
# safe in threads. Past the raised limit Pillow would only warn, where it used to refuse.
if Image.MAX_IMAGE_PIXELS is not None and Image.MAX_IMAGE_PIXELS < MAX_PIXELS:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.simplefilter("error", Image.DecompressionBombWarning)


def load_image(source: ImageSource, short_side: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image from a file, a PIL image or a uint8 array (grey, RGB or RGBA).

    With `short_side`, it is resized (bicubic) to that shorter side and a longer one of round(long * short_side / short)
    after JPEG files are decoded with `draft("RGB", (short_side, short_side))`.

    >>> load_image(np.zeros((30, 50), np.uint8), short_side=12).size
    (20, 12)
    """
    return _load(source, short_side)[0]


def file_digest(path: str | Path) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal."""
    try:
        status = os.stat(path)
        # A file that changed a moment ago could change again within the same tick of its clock.
        settled = time.time() - max(status.st_mtime, status.st_ctime) > _SECONDS_TO_SETTLE
        version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return (_digest if settled else _digest.__wrapped__)(os.fspath(path), version)
    except OSError as error:
        raise RCDError(f"Cannot read {path}: {_cause(error)}.") from error


@lru_cache(maxsize=2**17)
def _digest(path: str, version: tuple[int, ...]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _load(source: ImageSource, short_side: int | None, banner_rows: int = 0) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and its upright height and width before any resizing."""
    if not isinstance(source, ImageSource):
        raise RCDError(f"An image must be a path, a PIL image or a uint8 array; got {type(source).__name__}.")
    try:
        # A reduced decoding is a resize, and a banner must go before any.
        image, (width, height) = _decode(source, None if banner_rows else short_side)
        orientation = _orientation(image)
        if orientation in _TURN_BY_ORIENTATION:
            image = image.transpose(_TURN_BY_ORIENTATION[orientation])
            if orientation >= 5:
                width, height = height, width
        image = _to_rgb(image)
        if banner_rows:
            height -= banner_rows
            if height < 1:
                raise ValueError(f"it is no taller than its banner of {banner_rows} rows")
            image = image.crop((0, 0, width, height))
        if short_side is not None:
            if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
                raise ValueError(f"at {width} x {height} it is over {MAX_ASPECT_RATIO} times as long as wide; crop it")
            short = min(image.size)
            size = (round(image.width * short_side / short), round(image.height * short_side / short))
            image = image.resize(size, Image.Resampling.BICUBIC)
    except Exception as error:  # Decoders answer a damaged file with anything from SyntaxError to struct.error.
        name = source if isinstance(source, str | Path) else getattr(source, "filename", "") or "the given image"
        raise RCDError(f"Cannot read {name}: {_cause(error)}.") from error
    if image is source:
        image = image.copy()
    # Without its metadata, the result cannot be turned a second time.
    image.info = {}
    image.getexif().clear()
    return image, (height, width)


def _decode(source: ImageSource, short_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """The pixels, at a reduced size where that saves time, and the full size."""
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        _check_size(source)
        source.load()
        return source, source.size
    with open(source, "rb") as file:
        if not file.peek(1):
            raise ValueError("the file is empty")
        image = Image.open(file, formats=FORMATS)
        _check_size(image)
        full_size = image.size
        if short_side is not None and image.format in ("JPEG", "MPO"):
            image.draft("RGB", (short_side, short_side))
        image.load()
        return image, full_size


def _orientation(image: Image.Image) -> int:
    """Malformed metadata must not cost a sound photo, as it would in `ImageOps.exif_transpose`."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):
        return 1


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    if 0 in image.size:
        raise ValueError("it has no pixels")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"an array must be uint8 and H x W, H x W x 3 (RGB) or H x W x 4 (RGBA); got {array.dtype} {array.shape}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("its floating-point or 32-bit values have no fixed range; save it with 8 or 16 bits")
        # Pillow's own conversion clips at 255, which turns nearly every pixel white.
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or not an image in a supported format"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """`load_image` on `img` (a PIL image or an RGB array) or else `img_path`, giving BGR as MMPretrain's loaders do.

    A data set may ask for the bottom `banner_rows` of an image to be cut off first.
    """

    def __init__(self, short_side: int | None = None) -> None:
        if short_side is not None and short_side < 1:
            raise RCDError(f"short_side must be at least 1; got {short_side}.")
        self.short_side = short_side

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        source = results["img"] if results.get("img") is not None else results["img_path"]
        image, results["ori_shape"] = _load(source, self.short_side, results.get("banner_rows", 0))
        bgr = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
        results["img"] = bgr.reshape(image.height, image.width, 3).copy()
        results["img_shape"] = (image.height, image.width)
        return results

    def __repr__(self) -> str:
        return f"LoadPhoto(short_side={self.short_side})"


@TRANSFORMS.register_module()
class PackOpenSetInputs(PackInputs):
    """`PackInputs` that also carries an image's id, tier and class name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.meta_keys: tuple[str, ...] = tuple(
            dict.fromkeys((*self.meta_keys, "sample_id", "tier", "label_name", "img_path", "sample_idx"))
        )
