"""Adversarial reciprocal points (Chen et al., 2021)."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead, dominant_label, squared_distances
from rcd_mm.osr.outputs import Outputs


@MODELS.register_module()
class ReciprocalPointHead(OpenSetHead):
    """Gives an image the class whose reciprocal point is farthest: z_c = |x - P_c|^2 / d - x . P_c.

    Args:
        temperature: Divides the logits in the cross-entropy.
        radius_weight: The weight of a hinge that holds the true class's distance within a learnt radius.
    """

    def __init__(
        self, in_channels: int, num_classes: int, temperature: float = 1.0, radius_weight: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.points = nn.Parameter(0.1 * torch.randn(num_classes, in_channels))
        self.radius = nn.Parameter(torch.zeros(1))
        self.temperature = temperature
        self.radius_weight = radius_weight

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        distances = squared_distances(features, self.points) / self.in_channels
        return Outputs(features, distances - features @ self.points.T)

    def certainty(self, features: Tensor) -> Tensor:
        """exp(-entropy) of the softmax of the distances: 1 / k for features that are equally far from all points."""
        log_p = (squared_distances(features, self.points) / self.in_channels).log_softmax(1)
        return (log_p.exp() * log_p).sum(1).mean().exp()

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        own_distance = (features - self.points[dominant_label(target)]).square().mean(1)
        return {
            "loss_ce": self.class_loss(self(features).logits / self.temperature, target),
            "loss_radius": self.radius_weight * (own_distance - self.radius + 1).relu().mean(),
        }
