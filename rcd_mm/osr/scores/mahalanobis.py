"""Distances under Gaussians fitted to the features."""

import warnings
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import AGREES_WITH_PYTORCH_OOD, FitData, Score, real_option, register_score
from rcd_mm.osr.scores.statistics import (
    above_rounding,
    class_sizes,
    group_sums,
    second_moment,
    twice_the_products,
    unit,
)
from rcd_runtime.utils.errors import RCDError


@register_score("mahalanobis")
class Mahalanobis(Score):
    """-min_k (h - mu_k)^T S^+ (h - mu_k), where S is the covariance within classes, pooled over all of them.

    A `shrinkage` l replaces S by (1 - l) S + l (trace S / d) I, which helps when images are few.
    """

    summary = "Minus the squared Mahalanobis distance to the nearest class mean"
    source = "Lee et al., NeurIPS 2018, arXiv 1807.03888"
    fidelity = AGREES_WITH_PYTORCH_OOD
    needs_training_images = True
    state_names: ClassVar[tuple[str, ...]] = ("mean", "whitening", "white_centres")
    mean: Tensor
    whitening: Tensor
    white_centres: Tensor

    def __init__(self, shrinkage: float = 0.0) -> None:
        super().__init__()
        self.shrinkage = real_option("shrinkage", shrinkage, maximum=1)

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        features, labels = data.outputs.features, data.labels
        sizes = class_sizes(self.name, data)
        centres = group_sums(features, labels, len(sizes), self._prepare) / sizes[:, None]
        within = second_moment(features, lambda rows: self._prepare(features[rows]) - centres[labels[rows]])
        state = self._state(centres, sizes.double() / len(labels), within)
        if self.shrinkage == 0 and len(labels) - len(sizes) < features.shape[1]:
            warnings.warn(
                f"The score {self.name!r} has too few images ({len(labels)} in {len(sizes)} classes) for the "
                f"covariance of {features.shape[1]} features, and is blind in the directions that they do not span. "
                "Set its option 'shrinkage', say to 0.1.",
                stacklevel=2,
            )
        return state

    def compute(self, outputs: Outputs) -> Tensor:
        return -self._to_nearest_class(self._prepare(outputs.features) - self.mean)

    def _prepare(self, features: Tensor) -> Tensor:
        return features.double()

    def _state(self, centres: Tensor, shares: Tensor, within: Tensor) -> dict[str, Tensor]:
        mean = shares @ centres
        whitening = self._whitening(within, mean)
        return {"mean": mean, "whitening": whitening, "white_centres": (centres - mean) @ whitening}

    def _whitening(self, covariance: Tensor, mean: Tensor) -> Tensor:
        """A matrix A with A A^T = S^+: after it, every class's distance is a Euclidean one."""
        variances, directions = torch.linalg.eigh(covariance)
        variances = variances.lerp(variances.mean(), self.shrinkage)
        kept = above_rounding(variances, mean)
        if not kept.any():
            raise RCDError(
                f"The score {self.name!r} needs features that vary within a class. "
                "Add differing images, or use the score 'msp'."
            )
        return directions[:, kept] * variances[kept].rsqrt()

    def _to_nearest_class(self, centred: Tensor) -> Tensor:
        white, centres = centred @ self.whitening, self.white_centres
        return (white * white).sum(1) + ((centres * centres).sum(1) - twice_the_products(white, centres)).amin(1)


@register_score("relative_mahalanobis")
class RelativeMahalanobis(Mahalanobis):
    """d_0 - min_k d_k: d_k is the squared Mahalanobis distance to class k, d_0 that under one Gaussian for all."""

    summary = "The Mahalanobis score, relative to one Gaussian fitted to all classes"
    source = "Ren et al., 2021, arXiv 2106.09022"
    state_names = (*Mahalanobis.state_names, "overall_whitening")
    overall_whitening: Tensor

    def compute(self, outputs: Outputs) -> Tensor:
        centred = self._prepare(outputs.features) - self.mean
        white = centred @ self.overall_whitening
        return (white * white).sum(1) - self._to_nearest_class(centred)

    def _state(self, centres: Tensor, shares: Tensor, within: Tensor) -> dict[str, Tensor]:
        state = super()._state(centres, shares, within)
        offsets = centres - state["mean"]
        overall = within + (offsets.T * shares) @ offsets  # The law of total variance saves a pass over the images.
        return {**state, "overall_whitening": self._whitening(overall, state["mean"])}


@register_score("mahalanobis_pp")
class MahalanobisPlusPlus(Mahalanobis):
    """The Mahalanobis score of unit(h). The class means are those of unit(h), and are not rescaled."""

    summary = "The Mahalanobis score of features scaled to length 1"
    source = "Mueller and Hein, 2025, arXiv 2505.18032"
    fidelity = "checked against the authors' code"

    def _prepare(self, features: Tensor) -> Tensor:
        return unit(features.double())


@register_score("ssd")
class OneGaussian(MahalanobisPlusPlus):
    """The Mahalanobis score of unit(h) under one Gaussian for all training images. It reads no label."""

    summary = "Minus the squared Mahalanobis distance to the mean of all unit features (SSD)"
    source = "Sehwag et al., ICLR 2021, arXiv 2103.12051"
    fidelity = "from the paper, with one cluster"

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        return super().estimate(replace(data, labels=torch.zeros_like(data.labels), class_names=["all"]))
