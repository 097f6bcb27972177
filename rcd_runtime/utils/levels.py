"""How many held-out images it takes to guarantee a level, which is the share of known images to accept."""

import math
from fractions import Fraction

from rcd_runtime.utils.errors import RCDError


def images_needed(level: float) -> int:
    """The fewest held-out images from which the conformal rule can guarantee `level`.

    >>> images_needed(0.9), images_needed(0.95), images_needed(0.99)
    (9, 19, 99)
    """
    share = as_fraction(level)
    return math.ceil(share / (1 - share))


def highest_level(images: int) -> float:
    """The highest level, in whole hundredths, that the conformal rule can guarantee from this many images.

    >>> highest_level(12)
    0.92
    """
    return 100 * images // (images + 1) / 100


def as_fraction(level: float) -> Fraction:
    """The level as an exact fraction, since (1 - 0.9) * 10 is below 1 in floats."""
    if not 0 < level < 1:
        raise RCDError(f"The share of known images to accept must be above 0 and below 1, such as 0.95; got {level:g}.")
    return Fraction(str(level))
