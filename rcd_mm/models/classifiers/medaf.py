"""Multi-expert diverse attention fusion (Wang et al., 2024)."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.base import dominant_label
from rcd_mm.models.heads.linear import OpenSetLinearHead
from rcd_mm.models.precision import full_precision
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import Score
from rcd_runtime.utils.errors import RCDError


def attention_overlap(maps: Tensor) -> Tensor:
    """The summed cosines between each pair of N x E x P maps, of which only what lies above their mean counts."""
    peaks = F.normalize((maps - maps.mean(2, keepdim=True)).relu(), dim=2, eps=1e-6)
    return (peaks @ peaks.mT).triu(1).sum((1, 2)).mean()


@MODELS.register_module()
class ExpertMixtureHead(OpenSetLinearHead):
    """The experts' linear layers, side by side, and the gate. It reads their features, each times its gate weight.

    Args:
        experts: How many experts there are, at least 2.
        gate_temperature: Divides the gate's logits. A high one weighs the experts nearly alike.
    """

    needs_map = trains_on_map = True

    def __init__(
        self, in_channels: int, num_classes: int, experts: int = 3, gate_temperature: float = 100.0, **kwargs: Any
    ) -> None:
        if experts < 2:
            raise RCDError(f"model.head.experts must be 2 or more; got {experts}.")
        super().__init__(in_channels, num_classes, bias=False, **kwargs)
        self.fc = nn.Linear(experts * in_channels, num_classes, bias=False)
        self.gate = nn.Sequential(nn.Linear(in_channels, in_channels // 4), nn.Linear(in_channels // 4, experts))
        self.experts, self.gate_temperature = experts, gate_temperature

    def gate_weights(self, features: Tensor) -> Tensor:
        """N x E x 1."""
        return (self.gate(features) / self.gate_temperature).softmax(1)[:, :, None]

    def activation_maps(self, places: Tensor) -> Tensor:
        """N x E x k x P, from the experts' N x E x d x P."""
        return self.fc.weight.unflatten(1, (self.experts, -1)).transpose(0, 1) @ places


@MODELS.register_module()
class ExpertsClassifier(OpenSetClassifier):
    """Several copies of the network learn to look at different places, and the network itself gates their logits.

    Args:
        expert_weight: The weight of the sum of the experts' own cross-entropies.
        overlap_weight: The weight of the overlap between their activation maps for the true class.
    """

    head: ExpertMixtureHead

    def __init__(self, expert_weight: float = 0.7, overlap_weight: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.head, ExpertMixtureHead):
            raise RCDError("ExpertsClassifier needs an ExpertMixtureHead.")
        self.experts = nn.ModuleList(deepcopy(self._trainable_parts()) for _ in range(self.head.experts))
        self.expert_weight, self.overlap_weight = expert_weight, overlap_weight

    def _trainable_parts(self) -> nn.ModuleDict:
        return nn.ModuleDict({"adapter": self.adapter} | ({} if self.frozen_backbone else {"backbone": self.backbone}))

    def score_needs_images(self, score: Score) -> bool:
        return not self.frozen_backbone or super().score_needs_images(score)

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        super().begin_stage(stage, training_features)
        for expert in self.experts:
            expert.load_state_dict(self._trainable_parts().state_dict())

    def _features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The experts' features at each place, as N x E x d x P, and their gate weights."""
        vector, _ = self.encode(inputs)
        experts: list[Any] = list(self.experts)
        maps: list[Any] = [
            vector[:, :, None] if self.frozen_backbone else encode(expert.backbone, inputs, True)[1]
            for expert in experts
        ]
        with full_precision(inputs.device):
            places = [
                expert.adapter(own.flatten(2).transpose(1, 2)).transpose(1, 2)
                for expert, own in zip(experts, maps, strict=True)
            ]
            return torch.stack(places, dim=1), self.head.gate_weights(self.adapter(vector))

    def trace(self, inputs: Tensor) -> tuple[Outputs, list[Tensor]]:
        places, weights = self._features(inputs)
        with full_precision(inputs.device):
            return self.head((weights * places.mean(3)).flatten(1)), []

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        places, weights = self._features(inputs)
        with full_precision(inputs.device):
            maps, class_loss = self.head.activation_maps(places), self.head.class_loss
            logits, rows = maps.mean(3), torch.arange(len(target), device=target.device)
            return {
                "loss_experts": self.expert_weight * sum(class_loss(own, target) for own in logits.unbind(1)),
                "loss_gate": class_loss((weights * logits.detach()).sum(1), target),
                "loss_overlap": self.overlap_weight * attention_overlap(maps[rows, :, dominant_label(target)]),
            }
