"""Generalised convolutional prototype learning (Yang et al., 2018)."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead, class_means, dominant_label, squared_distances
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_mm.osr.outputs import Outputs


@MODELS.register_module()
class PrototypeHead(OpenSetHead):
    """Gives an image the class of the nearest prototype: z_c = -|v - m_c|^2, for a projection v of its feature.

    Args:
        channels: The width of v.
        temperature: Divides the logits in the cross-entropy.
        pull_weight: The weight of the loss that pulls v towards its class's prototype.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        channels: int = 128,
        temperature: float = 1.0,
        pull_weight: float = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.projection = nn.Linear(in_channels, channels)
        self.prototypes = nn.Parameter(torch.zeros(num_classes, channels))
        self.temperature = temperature
        self.pull_weight = pull_weight

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        # Prototypes left at zero move too slowly: the score would stay near -|v|^2.
        if not self.prototypes.any():
            features, labels = training_features()
            self.prototypes.copy_(class_means(self.projection(features), labels, self.num_classes))

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        projected = self.projection(features)
        return Outputs(projected, -squared_distances(projected, self.prototypes))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        logits = self(features).logits
        own_distance = -logits.gather(1, dominant_label(target)[:, None])
        return {
            "loss_ce": self.class_loss(logits / self.temperature, target),
            "loss_pull": self.pull_weight * own_distance.mean() / 2,
        }
