"""Blank and noise images, such as a covered lens or a dead camera gives. No model should accept them."""

from itertools import product

import numpy as np

from rcd_runtime.data.samples import Sample

_SIDE = 224
_GREYS = (64, 128, 192)
_NOISES = ((10, 8), (128, 8), (245, 8), (128, 40), (128, 100))
"""The mean level and the deviation of each."""
_COARSE_SIDE = 32


def blanks_and_noise() -> list[Sample]:
    """The same few images every time, as samples of no class."""
    rng = np.random.default_rng(0)
    colours = [*product((0, 255), repeat=3), *((grey,) * 3 for grey in _GREYS)]
    images = [np.full((_SIDE, _SIDE, 3), colour) for colour in colours]
    images += [rng.normal(level, deviation, (_SIDE, _SIDE, 3)) for level, deviation in _NOISES]
    images += [rng.integers(256, size=shape) for shape in ((_SIDE, _SIDE), (_COARSE_SIDE, _COARSE_SIDE, 3))]
    return [Sample(image.clip(0, 255).astype(np.uint8), f"blank/{number}") for number, image in enumerate(images)]
