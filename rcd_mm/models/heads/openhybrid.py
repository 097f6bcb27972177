"""OpenHybrid (Zhang et al., 2020). An approximation: a coupling flow stands in for their residual flow."""

import math
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_runtime.utils.errors import RCDError


class CouplingFlow(nn.Module):
    """Affine couplings on alternating halves. It starts as the identity."""

    def __init__(self, channels: int, hidden_channels: int, depth: int) -> None:
        super().__init__()
        self.couplings = nn.ModuleList()
        for _ in range(depth):
            last = nn.Linear(hidden_channels, channels)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.couplings.append(nn.Sequential(nn.Linear(channels // 2, hidden_channels), nn.SiLU(), last))

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and the log-determinant of its Jacobian."""
        kept, moved = embedding.chunk(2, dim=1)
        log_determinant = torch.zeros_like(embedding[:, 0])
        for coupling in self.couplings:
            raw_scale, shift = coupling(kept).chunk(2, dim=1)
            log_scale = 2 * torch.tanh(raw_scale / 2)
            kept, moved = moved * log_scale.exp() + shift, kept
            log_determinant = log_determinant + log_scale.sum(1)
        return torch.cat([kept, moved], dim=1), log_determinant

    def log_density(self, embedding: Tensor) -> Tensor:
        latent, log_determinant = self(embedding)
        return log_determinant - (latent.square() + math.log(2 * math.pi)).sum(1) / 2


@MODELS.register_module()
class FlowHead(OpenSetHead):
    """One embedding feeds a linear classifier and a flow, whose log-density is the score.

    The embedding has a fixed scale and gets noise in training, or the encoder would raise the density by collapsing.

    Args:
        channels: The embedding's width, which must be even.
        flow_channels, flow_depth: The hidden width of each coupling, and how many couplings there are.
        noise: The standard deviation of that noise.
        density_weight: The weight of the flow's loss, which is in bits a channel.
    """

    has_own_score = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        channels: int = 256,
        flow_channels: int = 512,
        flow_depth: int = 8,
        noise: float = 0.05,
        density_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if channels % 2:
            raise RCDError(f"model.head.channels must be even, since the flow halves the embedding; got {channels}.")
        super().__init__(in_channels, num_classes, **kwargs)
        self.embed = nn.Sequential(nn.Linear(in_channels, channels), nn.BatchNorm1d(channels, affine=False))
        self.fc = nn.Linear(channels, num_classes)
        self.flow = CouplingFlow(channels, flow_channels, flow_depth)
        self.noise = noise
        self.density_weight = density_weight

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        embedding = self.embed(features)
        return Outputs(embedding, self.fc(embedding), self.flow.log_density(embedding))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        embedding = self.embed(features)
        log_density = self.flow.log_density(embedding + self.noise * torch.randn_like(embedding))
        bits_per_channel = -log_density.mean() / (embedding.shape[1] * math.log(2))
        return {
            "loss_ce": self.class_loss(self.fc(embedding), target),
            "loss_density": self.density_weight * bits_per_channel,
        }

    def last_layer(self) -> LinearLayer:
        return LinearLayer(self.fc.weight, self.fc.bias)
