"""Judging kernel heads by their training photos alone, each as if its group, or its whole class, had been left out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcd_mm.features.predictor import labels_of
from rcd_mm.fitting.assessment import LEAST_UNKNOWN_PHOTOS
from rcd_mm.fitting.choice import PairedFigures, paired_figures
from rcd_mm.fitting.comparison import Fold, resampled_figures_of
from rcd_mm.fitting.head import FittedHead
from rcd_mm.osr.decision import CalibrationTargets
from rcd_mm.osr.thresholds import fit_threshold
from rcd_runtime.utils.constants import UNKNOWN


class _LeftOut(NamedTuple):
    """A row for each photo. A score that was not computed, as for an outlier, is NaN."""

    labels: Tensor
    closest: Tensor
    scores: Tensor
    without_class: Tensor

    @classmethod
    def of(cls, head: FittedHead) -> "_LeftOut":
        calibration, kept = head.estimator.calibration_, torch.from_numpy(head.estimator.kept_rows_)
        labels = labels_of(head.samples)
        closest, (scores, without_class) = torch.full_like(labels, UNKNOWN), torch.full((2, len(labels)), torch.nan)
        if labelled := calibration.labelled():
            rows = calibration.held_out_images
            scores[rows], closest[rows] = labelled[0].scores.float(), labelled[0].closest.long()
        if calibration.unknown_scores is not None:
            scores[kept[head.table.labels == UNKNOWN]] = calibration.unknown_scores.float()
        if len(head.classes) > 1:
            without_class[kept] = head.class_left_out()[0]
        return cls(labels, closest, scores, without_class)

    def scored_rows(self, other: "_LeftOut") -> tuple[Tensor, Tensor, Tensor]:
        """The rows that both scored: as photos of their class, without their class, and as photos of no class."""
        is_scored, is_known = (self.scores + other.scores).isfinite(), self.labels != UNKNOWN
        masks = is_scored & is_known, (self.without_class + other.without_class).isfinite(), is_scored & ~is_known
        known, without_class, unknown = (mask.nonzero().flatten() for mask in masks)
        return known, without_class, unknown if len(unknown) >= LEAST_UNKNOWN_PHOTOS else unknown[:0]


def accuracy_and_rejection(head: FittedHead, targets: CalibrationTargets) -> tuple[float, float]:
    """Both at the targets' level, and NaN where the photos cannot tell.

    As in the verdict, the photos of no class measure the rejection if there are enough, and otherwise the classes do.
    """
    own = _LeftOut.of(head)
    known, without_class, negatives = own.scored_rows(own)
    if not len(known):
        return torch.nan, torch.nan
    threshold = fit_threshold(own.scores[known].numpy(), replace(targets, strict=False).level(len(known)))
    unknown_scores = own.scores[negatives] if len(negatives) else own.without_class[without_class]
    is_right, is_rejected = (own.closest == own.labels)[known], unknown_scores < threshold.value
    return float(is_right.double().mean()), float(is_rejected.double().mean())


def compare_heads(baseline: FittedHead, candidate: FittedHead) -> PairedFigures:
    """Two heads that were given the same photos. The OSCR is the mean of that against each kind of unknown photo."""
    kept = torch.from_numpy(candidate.estimator.kept_rows_)
    first, second = (_LeftOut(*(column[kept] for column in _LeftOut.of(head))) for head in (baseline, candidate))
    known, *unknowns = first.scored_rows(second)
    folds = [Fold(torch.arange(len(candidate.classes)), known[:0], known, rows) for rows in unknowns]

    def resampled(own: _LeftOut) -> np.ndarray:
        unknown_scores = own.without_class[unknowns[0]], own.scores[unknowns[1]]
        answers = [
            (torch.cat([own.scores[known], each]).numpy(), own.closest[known].numpy()) for each in unknown_scores
        ]
        return resampled_figures_of(candidate.table, folds, answers)

    return paired_figures(resampled(first), resampled(second))
