"""What trains in the place of a frozen backbone."""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.layers import dense_layers
from rcd_mm.models.stage import Stage, StagedPart, TrainingFeatures


@MODELS.register_module()
class FeatureAdapter(nn.Module, StagedPart):
    """Adapts a frozen backbone's vector x as x + MLP(x), after centring x and scaling it to unit variance.

    The scaling lets one learning rate suit any backbone.

    Args:
        in_channels: The width of the features. The classifier fills it in.
        hidden_channels: The MLP's width. With 0, the adapter only centres and scales.
    """

    centre: Tensor
    scale: Tensor
    measured: Tensor

    def __init__(self, in_channels: int, hidden_channels: int = 512) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(in_channels))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("measured", torch.tensor(False))
        self.residual = None
        if hidden_channels:
            self.residual = nn.Sequential(
                nn.Linear(in_channels, hidden_channels), nn.GELU(), nn.Linear(hidden_channels, in_channels)
            )

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        if self.measured:
            return
        features, _ = training_features()
        self.centre.copy_(features.mean(0))
        # One scale for all channels: a scale for each would blow up the nearly dead ones.
        self.scale.copy_((features - self.centre).square().mean().sqrt().clamp_min(1e-12))
        self.measured.fill_(True)

    def forward(self, features: Tensor) -> Tensor:
        features = (features - self.centre) / self.scale
        return features if self.residual is None else features + self.residual(features)


@MODELS.register_module()
class DeepAdapter(FeatureAdapter):
    """Scales as `FeatureAdapter` does, then applies two layers with BatchNorm and ReLU and no shortcut.

    Args:
        in_channels: The width of the features. The classifier fills it in.
        width: That of the two layers, which are those of MoEP-AE-OSR's encoder.
    """

    def __init__(self, in_channels: int, width: int = 768) -> None:
        super().__init__(in_channels, hidden_channels=0)
        self.layers = nn.Sequential(*dense_layers(in_channels, width, width), nn.Linear(width, in_channels))

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(super().forward(features))
