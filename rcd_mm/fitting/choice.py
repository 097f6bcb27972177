"""Whether one model is clearly better than another, on photos that neither was fitted to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rcd_mm.features.predictor import Predictor
from rcd_mm.features.table import FeatureTable
from rcd_mm.fitting.comparison import Fold, resampled_figures_of, with_interval
from rcd_runtime.data.samples import Sample


class PairedFigures(NamedTuple):
    """Each pair holds the baseline's figure, and then the candidate's."""

    accuracy: tuple[float, float]
    oscr: tuple[float, float] | None
    """None without photos of no class."""
    is_loss: bool
    """Whether the candidate is worse by either figure."""
    is_clear_gain: bool
    """Whether it is worse by neither, and the 95% interval of its gain in one lies above 0."""


class PairedTest:
    """Asks the `baseline` about the photos at once, and keeps only its answers. Its backbone finds their groups."""

    def __init__(self, baseline: Predictor, known: Sequence[Sample], unknowns: Sequence[Sample]) -> None:
        self._photos = [*known, *unknowns]
        self._table, rows = FeatureTable.of(baseline, self._photos), torch.arange(len(self._photos))
        self._fold = Fold(torch.arange(len(baseline.model.classes)), rows[:0], rows[: len(known)], rows[len(known) :])
        self._baseline = self._resampled(baseline)

    def against(self, candidate: Predictor) -> PairedFigures:
        return paired_figures(self._baseline, self._resampled(candidate))

    def _resampled(self, predictor: Predictor) -> np.ndarray:
        (answers,) = predictor.answers(self._photos, [predictor.model.decision.score])
        return resampled_figures_of(self._table, [self._fold], [(answers.scores.numpy(), answers.closest.numpy())])


def paired_figures(baseline: np.ndarray, candidate: np.ndarray) -> PairedFigures:
    """Compare two models by what `resampled_figures_of` gave for each."""
    oscr, accuracy = zip(baseline[0].tolist(), candidate[0].tolist(), strict=True)
    gains = [with_interval(gain) for gain in (candidate - baseline).T if not np.isnan(gain[0])]
    is_loss = any(gain.value < 0 for gain in gains)
    is_clear = not is_loss and any(gain.interval.low > 0 for gain in gains)
    return PairedFigures(accuracy, None if np.isnan(oscr[0]) else oscr, is_loss, is_clear)
