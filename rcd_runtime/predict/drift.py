"""Noticing that photos score lower than a model's calibration photos, by a test that may be read after every photo.

The calibration scores give a few cuts, below which 5%, 20% and 50% of them lie. A stream is steady if, at each cut, a
photo falls below it with a probability of at most p0: that share, plus an allowance for their finite number, plus
the tolerance. For an alternative p1 > p0, a photo multiplies a bet by p1 / p0 if it falls below the cut, and by
(1 - p1) / (1 - p0) otherwise. In a steady stream no bet grows on average, so by Ville's inequality a mixture of bets,
over cuts, alternatives and starting photos, ever grows K-fold with a probability of at most 1 / K.

The allowance is exact for independent photos. Where they come in groups, it rests on an estimate of how alike the
scores of a group are.
"""

import math
import os
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from rcd_runtime.predict.answer_files import read_scores
from rcd_runtime.predict.loading import load
from rcd_runtime.utils.errors import RCDError

if TYPE_CHECKING:
    from rcd_runtime.predict.base_model import BaseModel

TOLERANCE = 0.05
FALSE_ALARMS = 0.05
"""The most that the chance of ever flagging a steady stream can be. Half is for a misleading reference."""
RECENT = 200
"""How many of the last photos a report describes."""
CAUSES = "Other light, another camera or another place can cause this, and so can photos of new classes."

_SHARES = (0.05, 0.2, 0.5)
_ODDS_RATIOS = np.array([1.5, 2.5, 5, 15])
_HIGHEST_USEFUL_SHARE = 0.95
# The other half is split between the bets on the whole stream and those that start at each photo.
_LOG_ALARM = math.log(4 / FALSE_ALARMS)
_HALF_OF_THE_STARTS = 1000
# A bet that is cut back is still valid, and lets the flag go down soon after the stream recovers.
_LOG_CAP, _CAP_EVERY = _LOG_ALARM + 8, 100


@dataclass(frozen=True)
class Drift:
    """What the test says of the photos so far."""

    photos: int
    recent: bool
    """Whether the latest photos are flagged. It goes down again once they score like the calibration photos."""
    overall: bool
    """Whether all photos together are flagged. Their order plays no part in this."""
    first_flagged: int | None
    """After how many photos `recent` first went up."""
    strength: float
    """The logarithm of the bets behind `recent`, over that of their alarm level. The flag is up from 1."""
    cut: float
    """The score for which the shares below are given: the cut at which the photos depart most from the reference."""
    evidence_share: float
    """The share of the calibration scores that lie below the cut."""
    tolerated_share: float
    recent_share: float
    overall_share: float

    @property
    def is_flagged(self) -> bool:
        return self.recent or self.overall

    def summary(self) -> str:
        """Whether there is drift, and the shares that show it."""
        if self.recent:
            return f"Drift, first flagged at photo {self.first_flagged:,} of {self.photos:,}. {self.sentence()}"
        if self.overall:
            return f"Drift in the photos as a whole, though not in the latest ones. {self.sentence(overall=True)}"
        return f"No drift is flagged. {self.sentence(overall=True)}" if self.photos else "No photo has been scored yet."

    def sentence(self, overall: bool = False) -> str:
        """The shares below the cut, of the last photos or of all."""
        share = self.overall_share if overall else self.recent_share
        photos = f"all {self.photos:,}" if overall else f"the last {min(self.photos, RECENT)}"
        return (
            f"{share:.0%} of {photos} photos score below {self.cut:.4g}, as {self.evidence_share:.0%} of the model's "
            f"calibration photos do; up to {self.tolerated_share:.0%} is tolerated in the long run."
        )


class NoReferenceError(RCDError):
    """The model has too few calibration scores for any stream to be flagged."""


class DriftMonitor:
    """Takes scores as they come, in constant memory.

    Args:
        reference: The scores of known photos that the model had not seen.
        groups: For each, a number that it shares with its near-duplicates, which count for less if they score alike.
        tolerance: By how much the share of photos below a cut may exceed the true share of the reference's kind.

    >>> monitor = DriftMonitor(np.linspace(0, 1, 1000))
    >>> monitor.update([0.3, 0.9, 0.6, 0.1] * 50).recent, monitor.update([0.01] * 20).recent
    (False, True)
    """

    def __init__(
        self, reference: np.ndarray | None, groups: np.ndarray | None = None, tolerance: float = TOLERANCE
    ) -> None:
        check_tolerance(tolerance)
        if reference is None or not len(reference):
            raise NoReferenceError("The model keeps no scores of known photos to compare with. Run `rcd calibrate`.")
        scores = np.asarray(reference, dtype=float)
        ranked, ranks = np.sort(scores), (np.array(_SHARES) * len(scores)).astype(int)
        sizes = [len(scores) if groups is None else effective_size(scores, groups, share) for share in _SHARES]
        risk = FALSE_ALARMS / 2 / len(ranks)
        bounds = [upper_share(rank / len(scores), size, risk) for rank, size in zip(ranks, sizes, strict=True)]
        tolerated = np.array(bounds) + tolerance
        useful = tolerated < _HIGHEST_USEFUL_SHARE
        if not useful.any():
            raise NoReferenceError(
                f"The model's calibration photos count as only {max(sizes):.0f} independent ones, which is too few "
                "to show drift. Run `rcd calibrate` on more."
            )
        self._cuts, self._tolerated = ranked[ranks[useful]], tolerated[useful]
        self._reference_shares = np.searchsorted(ranked, self._cuts) / len(ranked)
        # With p1 as p0 at r times the odds, the factors are r / (1 - p0 + r p0) below the cut and 1 / (...) above it.
        self._log_miss = -np.log1p(np.outer(self._tolerated, _ODDS_RATIOS - 1))
        self._log_bets = np.full_like(self._log_miss, -np.inf)
        self._below = np.zeros(len(self._cuts), int)
        self._last: deque[float] = deque(maxlen=RECENT)
        self._photos = 0
        self._first_flagged: int | None = None

    def update(self, scores: Sequence[float] | np.ndarray) -> Drift:
        """Take the next scores, in order. The result does not depend on how they are divided among calls."""
        values = np.asarray(scores, dtype=float)
        while len(values):
            room = _CAP_EVERY - self._photos % _CAP_EVERY
            self._bet(values[:room])
            values = values[room:]
        return self.report()

    def report(self) -> Drift:
        whole = self._below[:, None] * np.log(_ODDS_RATIOS) + self._photos * self._log_miss
        log_recent, is_overall = float(_log_mean(self._log_bets)), bool(_log_mean(whole) >= _LOG_ALARM)
        is_recent = log_recent >= _LOG_ALARM
        recent_shares = (np.array(self._last)[:, None] < self._cuts).sum(axis=0) / max(1, len(self._last))
        worst = (recent_shares - self._tolerated if is_recent and not is_overall else whole.max(axis=1)).argmax()
        return Drift(
            self._photos,
            is_recent,
            is_overall,
            self._first_flagged,
            max(0.0, log_recent / _LOG_ALARM),
            float(self._cuts[worst]),
            float(self._reference_shares[worst]),
            float(self._tolerated[worst]),
            float(recent_shares[worst]),
            float(self._below[worst] / max(1, self._photos)),
        )

    def _bet(self, scores: np.ndarray) -> None:
        """Apply B <- (B + stake) * factor for each score, in logarithms. All the stakes that ever come add up to 1."""
        is_below = scores[:, None] < self._cuts
        steps = is_below[..., None] * np.log(_ODDS_RATIOS) + self._log_miss
        gains = steps.cumsum(axis=0)
        starts = _HALF_OF_THE_STARTS + self._photos + np.arange(len(scores), dtype=float)
        stakes = np.log(_HALF_OF_THE_STARTS / (starts * (starts + 1)))[:, None, None]
        bets = gains + np.logaddexp(self._log_bets, np.logaddexp.accumulate(stakes - (gains - steps)))
        if self._first_flagged is None and len(flagged := np.flatnonzero(_log_mean(bets) >= _LOG_ALARM)):
            self._first_flagged = self._photos + int(flagged[0]) + 1
        self._photos += len(scores)
        self._below += is_below.sum(axis=0)
        self._last.extend(scores.tolist())
        self._log_bets = bets[-1] if self._photos % _CAP_EVERY else np.minimum(bets[-1], _LOG_CAP)


def monitor(
    model: "BaseModel | str | Path", answers: str | Path | Iterable[str | Path], tolerance: float = TOLERANCE
) -> Drift:
    """Test whether the photos behind saved answers score lower than the model's calibration photos.

    Args:
        model: A loaded model, a model folder or an ONNX file. Rows that another model gave are left out.
        answers: One or more CSV or JSON files from `rcd predict` or folders of `rcd serve --keep`, the oldest first.
        tolerance: By how much the share of low scores may grow before it counts as drift, from 0 to below 0.5.

    Returns:
        The test's result. Its `recent` flags the latest photos, and its `overall` all of them together.
    """
    model = load(model) if isinstance(model, str | os.PathLike) else model
    test = model.drift_monitor(tolerance)
    files = [Path(file).expanduser() for file in ([answers] if isinstance(answers, str | Path) else answers)]
    for file in files:
        test.update(read_scores(file, model.id, model.threshold_value))
    if not (drift := test.report()).photos:
        raise RCDError(f"There are no scores of the model {model.id} in {', '.join(map(str, files))}.")
    return drift


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 0.5:
        raise RCDError(f"The tolerance is a share from 0 to below 0.5, such as 0.05; got {tolerance:g}.")


def effective_size(scores: np.ndarray, groups: np.ndarray, share: float = _SHARES[0]) -> float:
    """How many independent photos would fix the cut below which `share` of the scores lie as well as these do.

    >>> effective_size(np.array([1, 1, 2, 2, 3, 3]), np.array([0, 0, 1, 1, 2, 2]))
    3.0
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count, pairs = len(scores), float(sizes @ sizes)
    ranks = np.searchsorted(np.sort(scores), scores) / count
    if len(sizes) in (1, count) or not ranks.any():
        return float(len(sizes))
    # The scores' correlation within groups, from the squared differences of pairs in one group and in two.
    inside = sizes[groups] @ (ranks - (np.bincount(groups, ranks) / sizes)[groups]) ** 2
    unlike = inside / (pairs - count) / ((count**2 * ranks.var() - inside) / (count**2 - pairs))
    # A few groups can look unlike by chance, so one of Kish's number of groups is taken to score all alike.
    correlation = 1 - min(unlike, 1) * (1 - pairs / count**2)
    # Falling below a cut is less correlated than the score is. For Gaussian scores, Mehler's formula gives this bound.
    linear = NormalDist().pdf(NormalDist().inv_cdf(share)) ** 2 / (share * (1 - share))
    expected = 1 + (pairs / count - 1) * (linear * correlation + (1 - linear) * correlation**2)
    # Whole groups may also fall below the cut while the others show no correlation.
    is_below = ranks < share
    seen = (np.bincount(groups, is_below - is_below.mean()) ** 2).sum() / count / (share * (1 - share))
    return float(count / min(max(expected, seen), pairs / count))


def upper_share(seen: float, photos: float, risk: float) -> float:
    """The Clopper-Pearson bound on a share that was `seen` among so many photos. It is too low with at most `risk`."""
    shares = np.linspace(0, 1, 20_001)[1:-1]
    log_density = seen * photos * np.log(shares) + ((1 - seen) * photos - 1) * np.log1p(-shares)
    mass = np.exp(log_density - log_density.max()).cumsum()
    return float(shares[np.searchsorted(mass, (1 - risk) * mass[-1])])


def _log_mean(log_bets: np.ndarray) -> np.ndarray:
    """The logarithm of the mean over cuts and alternatives, which are the last two axes."""
    flat = log_bets.reshape(*log_bets.shape[:-2], -1)
    return np.logaddexp.reduce(flat, axis=-1) - math.log(flat.shape[-1])
