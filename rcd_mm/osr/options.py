"""The kinds of number that an option takes. Each type carries the function that checks a value."""

import math
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any

from rcd_runtime.utils.errors import RCDError


def count_option(option: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise RCDError(f"The option {option!r} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)


def real_option(option: str, value: Any, *, positive: bool = False, maximum: float = math.inf) -> float:
    """`value` as a finite float from 0 to `maximum`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and 0 <= number <= maximum) or (positive and number == 0):
        bounds = ("above 0" if positive else "of at least 0") + (f" and at most {maximum}" * (maximum < math.inf))
        raise RCDError(f"The option {option!r} must be a number {bounds}; got {value!r}.")
    return number


Count = Annotated[int, count_option]
TwoOrMore = Annotated[int, partial(count_option, minimum=2)]
OptionalCount = Annotated[int | None, lambda option, value: None if value is None else count_option(option, value)]
NonNegative = Annotated[float, real_option]
Positive = Annotated[float, partial(real_option, positive=True)]
Share = Annotated[float, partial(real_option, maximum=1)]
PositiveShare = Annotated[float, partial(real_option, positive=True, maximum=1)]
