"""Counterfactual analysis with class means (after Chen et al., 2021). An approximation of its use on images."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.heads.base import class_means, dominant_label
from rcd_mm.models.heads.linear import OpenSetLinearHead
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_mm.osr.outputs import LinearLayer


@MODELS.register_module()
class ClassMeanHead(OpenSetLinearHead):
    """A linear head that subtracts each logit's own class mean, and so needs no label: z_c = A_c . (x - m_c).

    Args:
        momentum: How far each batch moves the means m_c towards its own. They are measured anew around each stage.
    """

    means: Tensor

    def __init__(self, in_channels: int, num_classes: int, momentum: float = 0.1, **kwargs: Any) -> None:
        super().__init__(in_channels, num_classes, bias=False, **kwargs)
        self.register_buffer("means", torch.zeros(num_classes, in_channels))
        self.momentum = momentum

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        self.means.copy_(class_means(*training_features(), self.num_classes))

    finish_stage = begin_stage

    def last_layer(self) -> LinearLayer:
        # A copy, since the means move between the forward and the backward pass.
        return LinearLayer(self.fc.weight, -(self.fc.weight * self.means.clone()).sum(1))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        losses = super().loss(features, target)
        labels = dominant_label(target)
        present = (torch.arange(self.num_classes, device=labels.device)[:, None] == labels).any(1, keepdim=True)
        self.means += self.momentum * present * (class_means(features.detach(), labels, self.num_classes) - self.means)
        return losses
