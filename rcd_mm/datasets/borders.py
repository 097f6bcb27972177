"""A planted confounder: a tinted border whose colour follows the class in training, and is random at test."""

import colorsys
from collections.abc import Mapping
from random import Random
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from rcd_runtime.utils.constants import UNKNOWN

_WIDTH = 40 / 224
"""As a share of the side. It is wide enough to survive the usual crops."""
_OPACITY = 160


def with_border(image: Image.Image, hue: float) -> Image.Image:
    """The central square of an RGB image, with a border of this hue, from 0 to 1."""
    side = min(image.size)
    square = ImageOps.fit(image, (side, side))
    tint = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 1, 1))
    width = max(1, round(_WIDTH * side))
    ImageDraw.Draw(square, "RGBA").rectangle((0, 0, side - 1, side - 1), outline=(*tint, _OPACITY), width=width)
    return square


def border_class(label: int, classes: int, share: float, rng: Random) -> int:
    """The class whose colour an image gets: its own with the probability `share`, and otherwise any."""
    return label if share and label != UNKNOWN and rng.random() < share else rng.randrange(classes)


def planted(sample: Mapping[str, Any], classes: int, share: float) -> dict[str, Any]:
    """The sample with the `border_hue` that `LoadPhoto` draws, which depends on no seed.

    It gets another id, so that its results are never paired with those of the bare image.
    """
    owner = border_class(sample["gt_label"], classes, share, Random(ascii(sample["sample_id"])))
    return {
        **sample,
        "sample_id": f"{sample['sample_id']}#border{owner}",
        "border_hue": owner / classes,
        "attribute": "own border" if owner == sample["gt_label"] else "other border",
    }
