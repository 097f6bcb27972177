"""Scores of where the features lie relative to the origin, the class means or the last layer."""

import torch
from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import (
    AGREES_WITH_OPENOOD,
    AGREES_WITH_PYTORCH_OOD,
    FitData,
    Score,
    count_option,
    real_option,
    register_score,
)
from rcd_mm.osr.scores.logits import energy, require_two_classes
from rcd_mm.osr.scores.statistics import (
    FLOOR,
    above_rounding,
    chunks,
    class_means,
    labels_if_correct,
    length,
    mean_row,
    network_precision,
    second_moment,
    unit,
)
from rcd_runtime.utils.errors import RCDError


@register_score("feature_norm")
class FeatureNorm(Score):
    """|h|. Some networks give unknown images the longer features, and then the AUROC is below 0.5."""

    summary = "The length of the feature vector"
    source = "Common practice"
    fidelity = "the usual definition"

    def compute(self, outputs: Outputs) -> Tensor:
        return length(outputs.features.double())


@register_score("class_cosine")
class ClassCosine(Score):
    """max_k cos(h, mu_k)."""

    summary = "The cosine to the nearest class mean"
    source = "Common practice"
    fidelity = "the usual definition"
    needs_training_images = True
    state_names = ("directions",)
    directions: Tensor

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        return {"directions": unit(class_means(self.name, data, data.outputs.features))}

    def compute(self, outputs: Outputs) -> Tensor:
        features = outputs.features.double()
        return (features @ self.directions.T).amax(1) / length(features).clamp(min=FLOOR)


@register_score("she")
class SimplifiedHopfieldEnergy(Score):
    """h . e_m, where e_k is the mean feature of the correct images of class k."""

    summary = "The inner product with the predicted class's mean feature"
    source = "Zhang et al., ICLR 2023"
    fidelity = AGREES_WITH_PYTORCH_OOD
    needs_training_images = True
    state_names = ("patterns",)
    patterns: Tensor

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        return {"patterns": class_means(self.name, data, data.outputs.features, labels_if_correct(data))}

    def compute(self, outputs: Outputs) -> Tensor:
        return self.patterns.index_select(0, outputs.logits.argmax(1)).mul_(outputs.features.double()).sum(1)


@register_score("vim")
class VirtualLogitMatching(Score):
    """E(z) - a res(h), where res is the distance from the principal subspace of the training features.

    The subspace passes through o = -W^+ b, and a = mean max_k z_k / mean res(h) over the training images.
    Its `dimension` defaults to the authors' 1000 for d >= 2048, 512 for d >= 768 and d / 2 below that. For small
    data the default is cut to half the number of images, and to half their rank if it would span them all.
    """

    summary = "The energy, less the features' distance from their principal subspace"
    source = "Wang et al., CVPR 2022, arXiv 2203.10807"
    fidelity = AGREES_WITH_PYTORCH_OOD
    needs_training_images = True
    needs_last_layer = True
    state_names = ("residual_basis", "residual_origin", "residual_weight")
    residual_basis: Tensor
    residual_origin: Tensor
    residual_weight: Tensor

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()
        self.dimension = None if dimension is None else count_option("dimension", dimension)

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        features = data.outputs.features
        origin = -torch.linalg.pinv(data.linear.weight) @ data.linear.bias
        variances, directions = torch.linalg.eigh(second_moment(features, lambda rows: features[rows] - origin))
        dimension = self._dimension(len(features), len(variances), rank=int(above_rounding(variances, origin).sum()))
        basis = directions[:, : len(variances) - dimension].float()  # The variances are in rising order.
        origin = origin @ basis.double()
        residuals = torch.cat([_residual(chunk, basis, origin) for (chunk,) in chunks(features)])
        weight = data.outputs.logits.amax(1).double().mean() / residuals.mean()
        return {"residual_basis": basis, "residual_origin": origin, "residual_weight": weight}

    def compute(self, outputs: Outputs) -> Tensor:
        residual = _residual(outputs.features, self.residual_basis, self.residual_origin)
        return energy(outputs.logits) - self.residual_weight * residual

    def _dimension(self, images: int, width: int, rank: int) -> int:
        usual = min(1000 if width >= 2048 else 512 if width >= 768 else width // 2, images // 2)
        dimension = self.dimension or (usual if usual < rank else rank // 2)
        if dimension >= rank:
            raise RCDError(
                f"The option 'dimension' of the score {self.name!r} is {dimension}, but the training features span "
                f"only {rank} dimensions, which leaves no residual. Lower it or add images."
            )
        return dimension


@register_score("residual")
class Residual(VirtualLogitMatching):
    """-res(h), which is the second term of `vim` without its weight."""

    summary = "Minus the features' distance from their principal subspace"
    fidelity = AGREES_WITH_OPENOOD

    def compute(self, outputs: Outputs) -> Tensor:
        return -_residual(outputs.features, self.residual_basis, self.residual_origin)


def _residual(features: Tensor, basis: Tensor, origin: Tensor) -> Tensor:
    features = network_precision(features)
    return length((features @ basis.to(features.dtype)).double().sub_(origin))


@register_score("fdbd")
class DecisionBoundaryDistance(Score):
    """The mean over k != m of (z_m - z_k) / |w_m - w_k|, divided by |h - g|."""

    summary = "The mean distance to the decision boundaries, relative to that from the mean feature"
    source = "Liu and Qin, ICML 2024, arXiv 2312.11536"
    fidelity = AGREES_WITH_PYTORCH_OOD
    needs_training_images = True
    needs_last_layer = True
    state_names = ("mean", "gap_weights")
    mean: Tensor
    gap_weights: Tensor

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        require_two_classes(self, data.outputs.logits)
        weight = data.linear.weight
        inverse_distances = (1 / torch.cdist(weight, weight).clamp(min=FLOOR)).fill_diagonal_(0)
        return {"mean": mean_row(data.outputs.features), "gap_weights": inverse_distances / (len(weight) - 1)}

    def compute(self, outputs: Outputs) -> Tensor:
        top, predicted = outputs.logits.max(1)
        gaps = top.double()[:, None] - outputs.logits.double()
        to_boundaries = gaps.mul_(self.gap_weights.index_select(0, predicted)).sum(1)
        return to_boundaries / length(outputs.features.double() - self.mean).clamp(min=FLOOR)


@register_score("nci")
class NeuralCollapse(Score):
    """w_m . unit(h - g) + alpha |h|_1. The second term's weight grows with d and with the scale of the features."""

    summary = "How well the centred features align with the predicted class's weights"
    source = "Liu and Qin, CVPR 2025, arXiv 2311.01479"
    fidelity = AGREES_WITH_PYTORCH_OOD
    needs_training_images = True
    needs_last_layer = True
    state_names = ("mean", "weight")
    mean: Tensor
    weight: Tensor

    def __init__(self, alpha: float = 1e-4) -> None:
        super().__init__()
        self.alpha = real_option("alpha", alpha)

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        return {"mean": mean_row(data.outputs.features), "weight": data.linear.weight}

    def compute(self, outputs: Outputs) -> Tensor:
        features = outputs.features.double()
        centred = features - self.mean
        alignment = self.weight.index_select(0, outputs.logits.argmax(1)).mul_(centred).sum(1)
        return alignment / length(centred).clamp(min=FLOOR) + self.alpha * features.abs().sum(1)
