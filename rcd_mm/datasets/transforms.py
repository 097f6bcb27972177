"""The steps of a pipeline: loading, packing, and the augmentations of Vaze et al. (ICLR 2022).

Those augmentations differ from MMPretrain's of the same names.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmpretrain.datasets.transforms import PackInputs, SolarizeAdd
from mmpretrain.registry import TRANSFORMS
from PIL import Image, ImageEnhance, ImageOps

from rcd_mm.datasets.borders import with_border
from rcd_runtime.images.decoding import PhotoRule, decode_image
from rcd_runtime.utils.errors import RCDError

Operation = Callable[[Image.Image, float], Image.Image]
"""It takes an RGB image and a strength from 0 to 1."""
STRONGEST = 30
_CUT_OUT_COLOUR = (125, 123, 114)


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Loads `img` (a PIL image or an RGB array) or else `img_path`, and gives BGR as MMPretrain's loaders do.

    A data set may ask for the bottom `banner_rows` of an image to be cut off first, or for a border of `border_hue`.

    Args:
        short_side: Resize (bicubic) to this shorter side. By default the image keeps its size.
        whole: Squeeze the picture to a square of `short_side` instead.
        **rule: The other arguments of `PhotoRule`, which `rcd fit` chooses from the images: `levels` (the values at
            which images of more than 8 bits are black, and just past white), `backdrop` (the grey level on which
            transparent images are laid, or None to ignore their alpha channel) and `decoding` (2 reduces every large
            image before the resize, 1 only JPEGs).
    """

    def __init__(self, short_side: int | None = None, whole: bool = False, **rule: Any) -> None:
        self.rule = PhotoRule(short_side, whole, **rule)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        source = next(results[key] for key in ("img", "img_bytes", "img_path") if results.get(key) is not None)
        name = results.get("img_path") or results.get("sample_id")
        image, results["ori_shape"] = decode_image(source, self.rule, results.get("banner_rows", 0), name)
        if "border_hue" in results:
            image = with_border(image, results["border_hue"])
        bgr = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
        results["img"] = bgr.reshape(image.height, image.width, 3).copy()
        results["img_shape"] = (image.height, image.width)
        return results

    def __repr__(self) -> str:
        return repr(self.rule).replace(PhotoRule.__name__, type(self).__name__)


@TRANSFORMS.register_module()
class PackOpenSetInputs(PackInputs):
    """`PackInputs` that also carries an image's id, tier, class name and attribute.

    Args:
        **options: The arguments of `PackInputs`: `input_key`, `algorithm_keys` and `meta_keys`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.meta_keys: tuple[str, ...] = tuple(
            dict.fromkeys((*self.meta_keys, "sample_id", "tier", "label_name", "attribute", "img_path", "sample_idx"))
        )


def _add_then_solarize(pixels: np.ndarray, addition: float, threshold: float = 128) -> np.ndarray:
    brighter = np.minimum(pixels + np.float64(addition), 255).astype(np.uint8)
    return np.where(brighter >= threshold, 255 - brighter, brighter)


@TRANSFORMS.register_module()
class AddThenSolarize(SolarizeAdd):
    """Adds the magnitude to every pixel, and then inverts those from `thr` up. `SolarizeAdd` only lifts dark pixels.

    Args:
        magnitude: What to add, from 0 to 255. If it is None, it is drawn as `**kwargs` say.
        thr: The value from which pixels are inverted.
        prob: The probability of applying the transform.
        **kwargs: `magnitude_range` and the other arguments of MMPretrain's `BaseAugTransform`.
    """

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if not self.random_disable():
            addition = self.random_magnitude() if self.magnitude is None else self.magnitude
            results["img"] = _add_then_solarize(results["img"], addition, self.thr)
        return results


def _either_way(amount: float) -> float:
    return -amount if np.random.rand() < 0.5 else amount


def _enhancing(kind: Any) -> Operation:
    return lambda image, strength: kind(image).enhance(0.1 + 1.8 * strength)


def _warping(place: int, most: float) -> Operation:
    """Change one coefficient of the affine map that does nothing."""

    def warp(image: Image.Image, strength: float) -> Image.Image:
        coefficients = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        coefficients[place] = _either_way(most * strength)
        return image.transform(image.size, Image.Transform.AFFINE, coefficients)

    return warp


def _cut_out(image: Image.Image, strength: float) -> Image.Image:
    side, result = 40 * strength, image.copy()
    left, top = (int(max(0, np.random.uniform(1, length) - side / 2)) for length in image.size)
    result.paste(_CUT_OUT_COLOUR, (left, top, left + int(side) + 1, top + int(side) + 1))
    return result


IN_PLACE: dict[str, Operation] = {
    "auto_contrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
    "posterize": lambda image, strength: ImageOps.posterize(image, max(1, int(4 * strength))),
    "solarize": lambda image, strength: ImageOps.solarize(image, int(np.ceil(256 * strength))),
    "solarize_add": lambda image, strength: Image.fromarray(_add_then_solarize(np.asarray(image), 110 * strength)),
    "colour": _enhancing(ImageEnhance.Color),
    "contrast": _enhancing(ImageEnhance.Contrast),
    "brightness": _enhancing(ImageEnhance.Brightness),
    "sharpness": _enhancing(ImageEnhance.Sharpness),
    "shear_x": _warping(1, 0.3),
    "shear_y": _warping(3, 0.3),
    "cut_out": _cut_out,
}
MOVING: dict[str, Operation] = {
    "rotate": lambda image, strength: image.rotate(_either_way(30 * strength)),
    "translate_x": _warping(2, 100),
    "translate_y": _warping(5, 100),
}


@TRANSFORMS.register_module()
class VazeRandAugment(BaseTransform):
    """RandAugment with the operations and ranges of Vaze et al.

    Args:
        count: How many operations to apply. They are drawn with replacement.
        magnitude: Their strength, from 0 to 30.
        moving: Whether rotation and translation are among them. They are not for digits.
    """

    def __init__(self, count: int = 1, magnitude: float = 9, moving: bool = True) -> None:
        if not 0 <= magnitude <= STRONGEST:
            raise RCDError(f"RandAugment's magnitude must be from 0 to {STRONGEST}; got {magnitude}.")
        self.count, self.magnitude, self.moving = count, magnitude, moving

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        operations = [*IN_PLACE.values(), *(MOVING.values() if self.moving else ())]
        image = Image.fromarray(results["img"][..., ::-1])
        for choice in np.random.randint(len(operations), size=self.count):
            image = operations[choice](image, self.magnitude / STRONGEST)
        results["img"] = np.ascontiguousarray(np.asarray(image)[..., ::-1])
        return results

    def __repr__(self) -> str:
        return f"{type(self).__name__}(count={self.count}, magnitude={self.magnitude}, moving={self.moving})"
