"""Folds in which known classes play unknown, and each candidate's figures on them with their intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcd_mm.features.table import FeatureTable
from rcd_mm.osr.intervals import Interval
from rcd_mm.osr.metrics import oscr
from rcd_runtime.utils.errors import RCDError

COMPARISON_FOLDS = 4
LEAST_CLASSES_TO_SPARE_ONE = 3
_RESAMPLES = 300


class Fold(NamedTuple):
    classes: Tensor
    """The classes that stay known, in the order of their labels in this fold."""
    training: Tensor
    known: Tensor
    unknown: Tensor
    """Rows of the table: those to train on, those to validate on, and those of the classes that play unknown."""

    @property
    def asked(self) -> Tensor:
        return torch.cat([self.known, self.unknown])


class Figure(NamedTuple):
    value: float
    interval: Interval


def open_set_folds(table: FeatureTable, num_classes: int) -> list[Fold]:
    """In each fold a quarter of the classes play unknown, and a quarter of the other classes' groups validate."""
    classes, turns, folds = torch.arange(num_classes), min(num_classes, COMPARISON_FOLDS), []
    for number, is_asked in enumerate(table.folds(COMPARISON_FOLDS)):
        spared = (classes % turns == number % turns) & (num_classes >= LEAST_CLASSES_TO_SPARE_ONE)
        is_known = ~spared[table.labels]
        rows = (each.nonzero().flatten() for each in (is_known & ~is_asked, is_known & is_asked, ~is_known))
        if (is_known & is_asked).any():
            folds.append(Fold(classes[~spared], *rows))
    if not folds:
        raise RCDError("Comparing needs two or more photos of a class that are in different groups.")
    return folds


def resampled_figures_of(table: FeatureTable, folds: Sequence[Fold], answers: Sequence[tuple]) -> np.ndarray:
    """The mean OSCR and accuracy over the folds: in the first row as measured, and then on resamples of the groups.

    `answers` holds, for each fold, the scores and the closest labels of the rows that it asks about. Every candidate
    gets the same resamples, so their differences are paired. With two classes the OSCR is NaN.
    """
    rng, groups, group_count = np.random.default_rng(0), table.groups.numpy(), int(table.groups.max()) + 1
    resamples = (rng.integers(group_count, size=group_count) for _ in range(_RESAMPLES))
    draws = [np.bincount(drawn, minlength=group_count) for drawn in (np.arange(group_count), *resamples)]
    figures = np.full((len(draws), len(folds), 2), np.nan)
    for column, (fold, (scores, closest)) in enumerate(zip(folds, answers, strict=True)):
        known_scores, unknown_scores = np.split(scores, [len(fold.known)])
        correct = closest[: len(fold.known)] == table.labels[fold.known].numpy()
        for row, times in enumerate(draws):
            known_times, unknown_times = (times[groups[rows.numpy()]] for rows in (fold.known, fold.unknown))
            hits = correct.repeat(known_times)
            if len(hits):
                figures[row, column, 1] = hits.mean()
            if len(hits) and unknown_times.any():
                figures[row, column, 0] = oscr(
                    known_scores.repeat(known_times), hits, unknown_scores.repeat(unknown_times)
                )
    return np.ma.masked_invalid(figures).mean(axis=1).filled(np.nan)


def with_interval(values: np.ndarray) -> Figure:
    """The measured value, which comes first, and the middle 95% of the resampled ones."""
    low, high = np.nanquantile(values[1:], [0.025, 0.975]).tolist()
    return Figure(float(values[0]), Interval(low, high))
