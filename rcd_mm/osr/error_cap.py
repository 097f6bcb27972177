"""A cut-off on confidence that caps the share of wrong answers, by Learn then Test (Angelopoulos et al., 2021)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, bdtrik, bdtrin

from rcd_runtime.utils.errors import RCDError

RISK = 0.1
"""The chance that the calibration photos are so lucky that the cap does not hold: one less the 90% confidence."""

_MOST_CUT_OFFS = 100
_CAPS_TO_OFFER = [tenths / 1000 for tenths in range(1, 100)] + [percent / 100 for percent in range(10, 100)]


@dataclass(frozen=True)
class ErrorCap:
    value: float
    """The least confidence that is answered; 0 if every accepted photo is."""
    max_error: float
    groups: int
    """How many groups of the calibration photos have an answer at this cut-off."""
    exact: bool
    """False if those photos also fitted the head or the temperature, which makes the cap approximate."""


class _GroupConfidences(NamedTuple):
    """The highest confidence of each group, in rising order."""

    answers: np.ndarray
    """Among its accepted photos."""
    errors: np.ndarray
    """Among its accepted photos that have the wrong class."""


class _Trials(NamedTuple):
    """One entry a cut-off, from the strictest to the mildest."""

    cut_offs: np.ndarray
    answered: np.ndarray
    wrong: np.ndarray
    passed: np.ndarray


def photos_needed(max_error: float) -> int:
    """The fewest answered photos, each of another group and none wrong, that can support this cap.

    >>> photos_needed(0.05), photos_needed(0.02), photos_needed(0.01)
    (45, 114, 230)
    """
    if not 0 < max_error < 1:
        raise RCDError(
            f"The cap on wrong answers must be a share above 0 and below 1, such as 0.02; got {max_error:g}."
        )
    return math.ceil(math.log(RISK) / math.log1p(-max_error))


def fit_error_cap(
    confidences: ArrayLike, correct: ArrayLike, accepted: ArrayLike, groups: ArrayLike, max_error: float, exact: bool
) -> ErrorCap:
    """The mildest cut-off at which, with 90% confidence, at most `max_error` of the answers are wrong.

    Photos of a group may err together, so a group is one trial: it counts if any of its photos is answered, and as
    wrong if any of those is wrong. The cap therefore holds for new groups, each counted once, whichever of its answers
    is used. It holds photo by photo too, unless the groups with an error have more answers than the others.

    Cut-offs are tried from strict to mild, each by an exact binomial test, until one fails. They are placed by rank of
    confidence, without a look at which answers are wrong. That keeps the 90% as long as a milder cut-off does not add
    answers that are more often right.

    Args:
        confidences: One for each photo of a known class. A photo is answered if it is accepted and this reaches the
            cut-off.
        correct: Whether its closest class is right.
        accepted: Whether its score reaches the threshold.
        groups: Its group's number.
        max_error: The cap, as a share of the answers.
        exact: False if these photos also fitted the head or the temperature.

    >>> fit_error_cap([0.9] * 114, [True] * 114, [True] * 114, range(114), 0.02, exact=True)
    ErrorCap(value=0.0, max_error=0.02, groups=114, exact=True)
    """
    needed = photos_needed(max_error)
    values, ids = np.asarray(confidences, dtype=np.float64), np.asarray(groups)
    is_accepted = np.asarray(accepted, dtype=bool) & ~np.isnan(values)
    is_wrong = is_accepted & ~np.asarray(correct, dtype=bool)
    highest = _GroupConfidences(*(_highest_of_groups(values[rows], ids[rows]) for rows in (is_accepted, is_wrong)))
    if len(highest.answers) < needed:
        photos, found = int(is_accepted.sum()), len(highest.answers)
        grouped = f" (the {photos} photos count as {found}, since a group counts once)" if photos > found else ""
        raise RCDError(
            f"A cap of {max_error:g} on wrong answers needs at least {needed} accepted photos of known classes; "
            f"got {found}{grouped}. Add photos{_offer(highest, max_error)}."
        )
    trials = _try_cut_offs(highest, max_error)
    if not trials.passed[0]:
        wrong, answered = int(trials.wrong[0]), int(trials.answered[0])
        raise RCDError(
            f"The model errs too often for a cap of {max_error:g} on wrong answers: it is wrong on {wrong} of its "
            f"{answered} most confident photos, counting a group once, and the cap needs at least "
            f"{int(_answers_needed(wrong, max_error))} photos with no more errors than that. "
            f"Correct wrong labels or improve the model{_offer(highest, max_error)}."
        )
    last = int(np.logical_and.accumulate(trials.passed).sum()) - 1
    return ErrorCap(float(trials.cut_offs[last]), float(max_error), int(trials.answered[last]), exact)


def _highest_of_groups(confidences: np.ndarray, groups: np.ndarray) -> np.ndarray:
    falling = np.argsort(-confidences)
    _, firsts = np.unique(groups[falling], return_index=True)
    return np.sort(confidences[falling][firsts])


def _try_cut_offs(highest: _GroupConfidences, max_error: float, most: int = _MOST_CUT_OFFS) -> _Trials:
    needed, total = photos_needed(max_error), len(highest.answers)
    # A start at the fewest answers would end on one confident error, and a late one would refuse a weak model.
    sizes = np.geomspace(math.sqrt(needed * total), total, most)
    # Of the sizes that allow the same number of errors, the smallest is the likeliest to pass.
    allowed = np.floor(np.nan_to_num(bdtrik(RISK, np.floor(sizes), max_error))).clip(min=0)
    ranks = np.unique(_answers_needed(allowed, max_error).astype(int))
    cut_offs = np.append(highest.answers[total - ranks[ranks < total]], 0.0)
    answered, wrong = (len(each) - np.searchsorted(each, cut_offs) for each in highest)
    return _Trials(cut_offs, answered, wrong, bdtr(wrong, answered, max_error) <= RISK)


def _answers_needed(errors: ArrayLike, max_error: float) -> np.ndarray:
    return np.ceil(bdtrin(errors, RISK, max_error))


def _offer(highest: _GroupConfidences, max_error: float) -> str:
    """The end of a sentence that names the lowest higher cap that the photos support, if there is one."""
    for cap in _CAPS_TO_OFFER:
        if cap <= max_error or photos_needed(cap) > len(highest.answers):
            continue
        if _try_cut_offs(highest, cap, most=1).passed[0]:
            return f", or raise the cap to {cap:g}, the lowest that these photos support"
    return ""
