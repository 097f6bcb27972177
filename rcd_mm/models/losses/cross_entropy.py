"""Cross-entropy for hard and soft targets."""

import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class SmoothedCELoss(nn.Module):
    """Cross-entropy over all outputs (Eq. 4), with the share `smoothing` of the target spread evenly.

    It is spread over every output, or with `spare_true_class` over the wrong ones alone, as Cross-Entropy+ does.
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
