"""The largest logit, corrected by what the features say."""

import torch
from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import FitData, Score, register_score
from rcd_mm.osr.scores.statistics import FLOOR, chunks, class_means, class_sizes, labels_if_correct, length, unit
from rcd_runtime.utils.errors import RCDError


@register_score("postmax")
class PostMax(Score):
    """z_m / |h|. The authors then apply one generalised Pareto CDF, which keeps the order and can only add ties."""

    summary = "The largest logit over the length of the features"
    source = "Cruz et al., ECCV 2024"
    fidelity = "the ratio alone, as the COSTARR paper describes it"

    def compute(self, outputs: Outputs) -> Tensor:
        return outputs.logits.amax(1).double() / length(outputs.features.double()).clamp(min=FLOOR)


@register_score("ghost")
class Ghost(Score):
    """z_m / sum_c (|h_c - e_mc| / sd_mc), with the mean e_k and deviation sd_k of the correct images of class k.

    Channels that are constant in a class are left out. The authors' code adds a generalised Pareto CDF a class.
    """

    summary = "The largest logit over the features' summed z-scores in the predicted class"
    source = "Rabinowitz et al., AAAI 2025"
    fidelity = "the ratio in the authors' code, without its Pareto mapping"
    needs_training_images = True
    state_names = ("means", "inverse_deviations")
    means: Tensor
    inverse_deviations: Tensor

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        features, correct_labels = data.outputs.features, labels_if_correct(data)
        sizes = class_sizes(self.name, data, correct_labels, minimum=2)
        means = class_means(self.name, data, features, correct_labels)
        squares = means.new_zeros(len(means) + 1, means.shape[1])  # The last row takes the misclassified images.
        for chunk, labels, groups in chunks(features, data.labels, correct_labels):
            squares.index_add_(0, groups, means[labels].sub_(chunk).square_())
        deviations = (squares[:-1] / (sizes[:, None] - 1)).sqrt()
        varying = deviations > 1e-12 * means.abs()  # The mean of a constant can be off by a rounding error.
        return {"means": means, "inverse_deviations": (1 / deviations).where(varying, 0)}

    def compute(self, outputs: Outputs) -> Tensor:
        top, predicted = outputs.logits.max(1)
        offsets = self.means.index_select(0, predicted).sub_(outputs.features.double()).abs_()
        return top.double() / offsets.mul_(self.inverse_deviations.index_select(0, predicted)).sum(1).clamp(min=FLOOR)


@register_score("costarr")
class Costarr(Score):
    """clip((z_m - lo) / (hi - lo), 0, 1) (1 + cos(C_m(h), C_m(e_m))) / 2, with C_k(h) = concat(h, h * w_k).

    Over the correct training images, e_k is the mean feature of class k, and lo and hi are the extreme logits.
    """

    summary = "The rescaled largest logit times a cosine to the class mean, before and after weighting"
    source = "Rabinowitz et al., ICCV 2025"
    fidelity = "from the paper"
    needs_training_images = True
    needs_last_layer = True
    state_names = ("stretches", "directions", "lowest", "highest")
    stretches: Tensor
    directions: Tensor
    lowest: Tensor
    highest: Tensor

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        logits, correct_labels = data.outputs.logits, labels_if_correct(data)
        means = class_means(self.name, data, data.outputs.features, correct_labels)
        correct = correct_labels == data.labels
        lowest, highest = logits.amin(1)[correct].min().double(), logits.amax(1)[correct].max().double()
        if lowest == highest:
            raise RCDError(f"The score {self.name!r} needs logits that differ, and all are equal. Train the model.")
        # C_k(a) . C_k(b) = sum_c a_c b_c (1 + w_kc^2), so stretching each channel does for the concatenation.
        stretches = torch.sqrt(1 + data.linear.weight.square())
        return {"stretches": stretches, "directions": unit(means * stretches), "lowest": lowest, "highest": highest}

    def compute(self, outputs: Outputs) -> Tensor:
        top, predicted = outputs.logits.max(1)
        stretched = self.stretches.index_select(0, predicted).mul_(outputs.features.double())
        products = self.directions.index_select(0, predicted).mul_(stretched).sum(1)
        cosine = products / length(stretched).clamp(min=FLOOR)
        return ((top.double() - self.lowest) / (self.highest - self.lowest)).clamp(0, 1) * (1 + cosine) / 2
