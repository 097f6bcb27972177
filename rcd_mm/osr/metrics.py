"""Open-set metrics. Scores rise for known images, known is the positive class, and `score >= threshold` accepts.

Tied scores move together, so no figure depends on the order of the images.
"""

import math
import warnings
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from rcd_runtime.utils.errors import RCDError

__all__ = ["Curves", "auroc", "macro_f1", "oscr", "threshold_free_metrics"]


def as_scores(scores: ArrayLike, kind: str) -> np.ndarray:
    """`scores` as a float64 vector that is finite and not empty. `kind` names the images in a message."""
    vector = np.asarray(scores, dtype=np.float64)
    if vector.ndim != 1 or len(vector) == 0:
        raise RCDError(f"Expected one score for each of one or more {kind} images; got shape {vector.shape}.")
    if not np.isfinite(vector).all():
        raise RCDError(
            f"{np.count_nonzero(~np.isfinite(vector))} of {len(vector)} {kind} images have a score that is not "
            "finite. If training diverged, lower the learning rate."
        )
    return vector


def as_flags(correct: ArrayLike, scores: np.ndarray) -> np.ndarray:
    """`correct` as booleans, one for each of `scores`."""
    flags = np.asarray(correct, dtype=bool)
    if flags.shape != scores.shape:
        raise RCDError(f"Expected `correct` to have the scores' shape {scores.shape}; got {flags.shape}.")
    return flags


@dataclass(frozen=True)
class Curves:
    """How many images of each kind are accepted as the threshold falls from infinity through every distinct score.

    Each threshold-free metric is a sum over these counts, so all of them share one sort.

    Args:
        known, correct, unknown: The counts of known images, of those with the right class, and of unknown images.
            `from_scores` computes them.
    """

    known: np.ndarray
    correct: np.ndarray
    unknown: np.ndarray

    @classmethod
    def from_scores(cls, known: ArrayLike, correct: ArrayLike, unknown: ArrayLike) -> "Curves":
        """Count the accepted images at every threshold.

        Args:
            known, unknown: The scores of the known and of the unknown test images.
            correct: Whether each known image has the right closest class.
        """
        known, unknown = as_scores(known, "known"), as_scores(unknown, "unknown")
        # Negated, the scores sort in the order in which they are accepted.
        groups = [np.sort(-scores) for scores in (known, known[as_flags(correct, known)], unknown)]
        # A stable sort merges the two sorted runs.
        merged = np.sort(np.concatenate([[-np.inf], groups[0], groups[2]]), kind="stable")
        thresholds = merged[np.append(True, merged[1:] != merged[:-1])]
        return cls(*(np.searchsorted(group, thresholds, side="right") for group in groups))

    @property
    def tpr(self) -> np.ndarray:
        """The share of known images accepted."""
        return self.known / self.known[-1]

    @property
    def ccr(self) -> np.ndarray:
        """The share of known images accepted with the right class."""
        return self.correct / self.known[-1]

    @property
    def fpr(self) -> np.ndarray:
        """The share of unknown images accepted."""
        return self.unknown / self.unknown[-1]

    def auroc(self) -> float:
        return self._area_over_fpr(self.known)

    def oscr(self) -> float:
        return self._area_over_fpr(self.correct)

    def ccr_at_fpr(self, fpr: float) -> float:
        """The largest CCR among the thresholds that keep to a false-positive rate.

        Args:
            fpr: The largest share of unknown images that may be accepted.
        """
        if not 0 <= fpr <= 1:
            raise RCDError(f"A false-positive rate lies between 0 and 1; got {fpr}.")
        allowed = math.floor(Fraction(str(fpr)) * int(self.unknown[-1]))
        if fpr > 0 and allowed == 0:
            warnings.warn(f"{self.unknown[-1]} unknown images cannot resolve an FPR of {fpr}.", stacklevel=2)
        return float(self.correct[np.searchsorted(self.unknown, allowed, side="right") - 1] / self.known[-1])

    def fpr95(self) -> float:
        """The smallest FPR among the thresholds that accept at least 95% of known images."""
        needed = math.ceil(Fraction(95, 100) * int(self.known[-1]))
        return float(self.unknown[np.searchsorted(self.known, needed)] / self.unknown[-1])

    def fpr95_out(self) -> float:
        """OpenOOD's FPR@95: the smallest share of known images rejected while at least 95% of unknown ones are."""
        accepted = int(self.unknown[-1]) - math.ceil(Fraction(95, 100) * int(self.unknown[-1]))
        return float(1 - self.known[np.searchsorted(self.unknown, accepted, "right") - 1] / self.known[-1])

    def aupr_in(self) -> float:
        """Average precision of acceptance."""
        return _mean_share(self.known, self.known, self.known + self.unknown)

    def aupr_out(self) -> float:
        """Average precision of rejection: the one figure for which unknown is the positive class."""
        known, unknown = self._rejected()
        return _mean_share(unknown, unknown, known + unknown)

    def aupr_trapezoids(self) -> tuple[float, float]:
        """AUPR-in and AUPR-out as OpenOOD and pytorch-ood take them: by trapezoids, from a precision of 1."""

        def area(hits: np.ndarray, misses: np.ndarray) -> float:
            precision = np.append(1, hits[1:] / (hits + misses)[1:])
            return float(np.diff(hits) @ (precision[1:] + precision[:-1]) / (2 * hits[-1]))

        known, unknown = self._rejected()
        return area(self.known, self.unknown), area(unknown, known)

    def aurc(self) -> float:
        """The share of errors among accepted images, averaged over every image's score as the threshold."""
        accepted = self.known + self.unknown
        return _mean_share(accepted, accepted - self.correct, accepted)

    def aurc_known(self) -> float:
        """AURC over the known images alone, where only a wrong class is an error."""
        return _mean_share(self.known, self.known - self.correct, np.maximum(self.known, 1))

    def metrics(self) -> dict[str, float]:
        return {
            "acc": float(self.correct[-1] / self.known[-1]),
            "auroc": self.auroc(),
            "oscr": self.oscr(),
            "fpr95": self.fpr95(),
            "aupr_in": self.aupr_in(),
            "aupr_out": self.aupr_out(),
            "aurc": self.aurc(),
        }

    def _rejected(self) -> tuple[np.ndarray, np.ndarray]:
        """How many known and unknown images are rejected as the threshold rises."""
        return self.known[-1] - self.known[::-1], self.unknown[-1] - self.unknown[::-1]

    def _area_over_fpr(self, counts: np.ndarray) -> float:
        twice_area = np.diff(self.unknown) @ (counts[1:] + counts[:-1])
        return int(twice_area) / (2 * int(self.known[-1]) * int(self.unknown[-1]))


def _mean_share(images: np.ndarray, part: np.ndarray, whole: np.ndarray) -> float:
    """The mean of part / whole over `images`, each taken at the threshold at which it enters the count."""
    return float(np.sum(np.diff(images) * (part[1:] / whole[1:])) / images[-1])


def threshold_free_metrics(known: ArrayLike, correct: ArrayLike, unknown: ArrayLike) -> dict[str, float]:
    """Compute the figures that need no threshold: `acc`, `auroc`, `oscr`, `fpr95`, `aupr_in`, `aupr_out` and `aurc`.

    Args:
        known, unknown: The scores of the known and of the unknown test images.
        correct: Whether each known image has the right closest class.
    """
    return Curves.from_scores(known, correct, unknown).metrics()


def auroc(known: ArrayLike, unknown: ArrayLike) -> float:
    """The chance that a known image outscores an unknown one, a tie counting half.

    Args:
        known, unknown: The scores of the known and of the unknown test images.

    >>> auroc([5, 2], [2, 0])
    0.875
    """
    return oscr(known, np.ones(np.shape(known), dtype=bool), unknown)


def oscr(known: ArrayLike, correct: ArrayLike, unknown: ArrayLike) -> float:
    """The chance that a known image has the right class and outscores an unknown one. Also called OpenAUC.

    Args:
        known, unknown: The scores of the known and of the unknown test images.
        correct: Whether each known image has the right closest class.

    >>> oscr([5, 2], [False, True], [2, 0])
    0.375
    """
    return Curves.from_scores(known, correct, unknown).oscr()


def macro_f1(labels: ArrayLike, predictions: ArrayLike, num_classes: int) -> float:
    """The mean F1 of the known classes and of -1, which stands for unknown labels and rejected predictions.

    A class that is neither present nor predicted counts as 0.

    Args:
        labels, predictions: One class number an image, or -1.
        num_classes: How many known classes there are.

    >>> macro_f1([0, 0, 0, -1], [0, -1, -1, -1], num_classes=1)
    0.5
    """
    return float(class_f1(labels, predictions, num_classes)[0].mean())


def class_f1(labels: ArrayLike, predictions: ArrayLike, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's F1, and its denominator 2 TP + FP + FN (or 1). Unknown comes last, so that labels index both."""
    if np.shape(labels) != np.shape(predictions):
        raise RCDError(f"Expected one prediction for each label; got {np.size(predictions)} for {np.size(labels)}.")
    both = np.array([labels, predictions], dtype=np.int64)
    if len(invalid := both[(both < -1) | (both >= num_classes)]):
        raise RCDError(f"Labels and predictions run from -1 to {num_classes - 1}; got {invalid[0]}.")
    truth, answers = both % (num_classes + 1)
    hits, present, predicted = (
        np.bincount(values, minlength=num_classes + 1) for values in (truth[truth == answers], truth, answers)
    )
    denominators = np.maximum(present + predicted, 1)
    return 2 * hits / denominators, denominators
