"""A head and a score from outside the package."""

from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import FitData, Score, register_score


@MODELS.register_module()
class CosineHead(OpenSetHead):
    """z_c = scale * cos(x, w_c)."""

    def __init__(self, in_channels: int, num_classes: int, scale: float = 16.0, **kwargs: Any) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.directions = nn.Parameter(0.1 * torch.randn(num_classes, in_channels))
        self.scale = scale

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        return Outputs(features, self.scale * F.normalize(features) @ F.normalize(self.directions).T)


@register_score("above_usual")
class AboveUsual(Score):
    """The largest logit, less that logit's mean over the training images of its class."""

    needs_training_images = True
    state_names = ("usual",)

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        logits, classes = data.outputs.logits, range(len(data.class_names))
        return {"usual": torch.stack([logits[data.labels == label, label].mean() for label in classes])}

    def compute(self, outputs: Outputs) -> Tensor:
        largest, closest = outputs.logits.max(1)
        return largest - self.usual[closest]
