"""Cross-entropy, and its variants for open sets."""

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.layers import mean_where
from rcd_runtime.utils.constants import UNKNOWN


@MODELS.register_module()
class SmoothedCELoss(nn.Module):
    """Cross-entropy over all outputs (Eq. 4), with label smoothing.

    Args:
        smoothing: The share of the target that is spread evenly.
        spare_true_class: Spreads it over the wrong outputs alone, as Cross-Entropy+ does.
        loss_weight: A factor on the loss.
    """

    def __init__(self, smoothing: float = 0.0, spare_true_class: bool = False, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.spare_true_class = spare_true_class
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        outputs = logits.shape[1]
        smoothing = self.smoothing * outputs / (outputs - 1) if self.spare_true_class else self.smoothing
        return self.loss_weight * F.cross_entropy(logits, target, label_smoothing=smoothing)


@MODELS.register_module()
class EntropicOpenSetLoss(nn.Module):
    """Cross-entropy in which a background image's target is uniform (Dhamija et al., 2018)."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = logits.shape[1]
        one_hot = F.one_hot(labels.clamp_min(0), classes).to(logits.dtype)
        return F.cross_entropy(logits, torch.where(labels[:, None] == UNKNOWN, 1 / classes, one_hot))


@MODELS.register_module()
class OutlierExposureLoss(nn.Module):
    """The known images' mean cross-entropy, plus the background images' to a uniform target.

    Args:
        outlier_weight: The weight of the second term.
    """

    def __init__(self, outlier_weight: float = 0.5) -> None:
        super().__init__()
        self.outlier_weight = outlier_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_known = labels != UNKNOWN
        to_label = F.cross_entropy(logits, labels.clamp_min(0), reduction="none")
        to_uniform = logits.logsumexp(1) - logits.mean(1)
        return mean_where(to_label, is_known) + self.outlier_weight * mean_where(to_uniform, ~is_known)


@MODELS.register_module()
class LogitNormLoss(nn.Module):
    """Cross-entropy on z / (T |z|), which longer logits cannot lower (Wei et al., 2022).

    Args:
        temperature: T. The normalised logits have the length 1 / T.
    """

    def __init__(self, temperature: float = 0.04) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        length = logits.norm(dim=1, keepdim=True) + 1e-7
        return F.cross_entropy(logits / (self.temperature * length), target)
