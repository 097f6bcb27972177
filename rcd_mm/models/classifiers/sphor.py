"""SpHOR (Bahavan et al., 2025): features are learnt on a sphere, and then a linear classifier on them."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.base import class_means
from rcd_mm.models.heads.linear import OpenSetLinearHead
from rcd_mm.models.stage import Stage, TrainingFeatures

SPHERE_STAGE = "sphere"
_LINEAR_TEMPERATURE = 2


@MODELS.register_module()
class SphereHead(OpenSetLinearHead):
    """A linear head. In the stage "sphere" it draws projected features to class directions that repel each other.

    Args:
        channels: The width of the projection.
        temperature: Divides the cosines on the sphere.
        repulsion: The weight of the loss that pushes the class directions apart.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        channels: int = 32,
        temperature: float = 0.1,
        repulsion: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.projection = nn.Linear(in_channels, channels)
        self.directions = nn.Parameter(torch.randn(num_classes, channels))
        self.temperature = temperature
        self.repulsion = repulsion
        self.on_sphere = False

    def enter_stage(self, stage: Stage) -> None:
        self.on_sphere = stage.name == SPHERE_STAGE

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        if stage.name == SPHERE_STAGE:
            features, labels = training_features()
            means = class_means(F.normalize(self.projection(features)), labels, self.num_classes)
            self.directions.copy_(F.normalize(means))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if not self.on_sphere:
            return {"loss_ce": F.cross_entropy(self.fc(features) / _LINEAR_TEMPERATURE, target, reduction="sum")}
        directions = F.normalize(self.directions)
        logits = F.normalize(self.projection(features)) @ directions.T / self.temperature
        is_self = torch.eye(self.num_classes, dtype=torch.bool, device=features.device)
        crowding = (directions @ directions.T / self.temperature).masked_fill(is_self, -torch.inf).logsumexp(1)
        return {
            "loss_sphere": self.class_loss(logits, target),
            "loss_repulsion": self.repulsion * (crowding.mean() - math.log(self.num_classes - 1)),
        }


@MODELS.register_module()
class SphereClassifier(OpenSetClassifier):
    """Joins each batch by a Mixup copy while its `SphereHead` learns on the sphere."""

    head: SphereHead

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if self.head.on_sphere:
            if target.ndim == 1:
                target = F.one_hot(target, self.head.num_classes).float()
            share, partners = np.random.uniform(), torch.randperm(len(inputs), device=inputs.device)
            inputs, target = (torch.cat([each, each[partners].lerp(each, share)]) for each in (inputs, target))
        return super().batch_loss(inputs, target, images)
