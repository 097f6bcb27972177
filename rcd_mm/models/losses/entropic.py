"""Losses that train background images towards a uniform prediction."""

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.layers import mean_where
from rcd_runtime.utils.constants import UNKNOWN


@MODELS.register_module()
class EntropicOpenSetLoss(nn.Module):
    """Cross-entropy in which a background image's target is uniform (Dhamija et al., 2018)."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = logits.shape[1]
        one_hot = F.one_hot(labels.clamp_min(0), classes).to(logits.dtype)
        return F.cross_entropy(logits, torch.where(labels[:, None] == UNKNOWN, 1 / classes, one_hot))


@MODELS.register_module()
class OutlierExposureLoss(nn.Module):
    """The known images' mean cross-entropy, plus `outlier_weight` times the others' to a uniform target."""

    def __init__(self, outlier_weight: float = 0.5) -> None:
        super().__init__()
        self.outlier_weight = outlier_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_known = labels != UNKNOWN
        to_label = F.cross_entropy(logits, labels.clamp_min(0), reduction="none")
        to_uniform = logits.logsumexp(1) - logits.mean(1)
        return mean_where(to_label, is_known) + self.outlier_weight * mean_where(to_uniform, ~is_known)
