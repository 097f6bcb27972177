"""The first and the last step of a pipeline."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmpretrain.datasets.transforms import PackInputs
from mmpretrain.registry import TRANSFORMS

from rcd_runtime.images.decoding import PhotoRule, decode_image


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Loads `img` (a PIL image or an RGB array) or else `img_path`, and gives BGR as MMPretrain's loaders do.

    A data set may ask for the bottom `banner_rows` of an image to be cut off first.

    Args:
        short_side: Resize (bicubic) to this shorter side. By default the image keeps its size.
        whole: Squeeze the picture to a square of `short_side` instead.
        **rule: The other arguments of `PhotoRule`, which `rcd fit` chooses from the images: `levels` (the values at
            which images of more than 8 bits are black, and just past white), `backdrop` (the grey level on which
            transparent images are laid) and `decoding` (2 reduces every large image before the resize, 1 only JPEGs).
    """

    def __init__(self, short_side: int | None = None, whole: bool = False, **rule: Any) -> None:
        self.rule = PhotoRule(short_side, whole, **rule)
        self.short_side = short_side

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        source = next(results[key] for key in ("img", "img_bytes", "img_path") if results.get(key) is not None)
        name = results.get("img_path") or results.get("sample_id")
        image, results["ori_shape"] = decode_image(source, self.rule, results.get("banner_rows", 0), name)
        bgr = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
        results["img"] = bgr.reshape(image.height, image.width, 3).copy()
        results["img_shape"] = (image.height, image.width)
        return results

    def __repr__(self) -> str:
        return repr(self.rule).replace(PhotoRule.__name__, type(self).__name__)


@TRANSFORMS.register_module()
class PackOpenSetInputs(PackInputs):
    """`PackInputs` that also carries an image's id, tier and class name.

    Args:
        **options: The arguments of `PackInputs`: `input_key`, `algorithm_keys` and `meta_keys`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.meta_keys: tuple[str, ...] = tuple(
            dict.fromkeys((*self.meta_keys, "sample_id", "tier", "label_name", "img_path", "sample_idx"))
        )
