"""MoEP-AE-OSR (Sun, Wang and Dong, 2022): an autoencoder over mixtures of exponential power distributions."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead, dominant_label
from rcd_mm.models.layers import dense_layers
from rcd_mm.osr.outputs import LinearLayer, Outputs

_SEED_SHAPE = (64, 4, 4)


def sample_exponential_power(mean: Tensor, scale: Tensor, power: Tensor) -> Tensor:
    """One draw from the density proportional to exp(-|h - mean|^power / (power scale^power))."""
    with torch.no_grad():
        gamma = torch.distributions.Gamma(1 + 1 / power, torch.ones_like(power), validate_args=False).sample()
    return mean + scale * (power * gamma) ** (1 / power) * torch.empty_like(mean).uniform_(-1, 1)


def within_over_between(values: Tensor, labels: Tensor) -> Tensor:
    """The summed distance of same-class pairs over that of other pairs; 0 if the batch lacks either kind."""
    first, second = torch.triu_indices(len(labels), len(labels), offset=1, device=labels.device)
    same = labels[first] == labels[second]
    distances = (F.pdist(values).square() + 1e-12).sqrt()
    # Masks, and no branch or selection, since those would make each step wait for the GPU.
    within, between = (distances * same).sum(), (distances * ~same).sum()
    return within * ~same.all() / between.masked_fill(same.all(), 1)


def _decoder(channels: int, target_size: int) -> nn.Sequential:
    """Build a decoder that doubles a 4 x 4 seed until it covers the target: six times for the authors' 224 px."""
    doublings, side = 0, _SEED_SHAPE[1]
    while side < target_size or doublings < 2:
        doublings, side = doublings + 1, 2 * side + 1
    layers = [*dense_layers(channels, 768, 1024), nn.Unflatten(1, _SEED_SHAPE)]
    for a, b in pairwise([64] * (doublings - 1) + [32, 3]):
        layers += [nn.ConvTranspose2d(a, b, 3, stride=2), nn.BatchNorm2d(b), nn.ReLU()]
    return nn.Sequential(*layers[:-1], nn.Sigmoid(), nn.Upsample(target_size, mode="bilinear"))


@MODELS.register_module()
class MoEPAutoencoderHead(OpenSetHead):
    """A linear classifier on the component means. The sampler and the decoder run only in training.

    Args:
        components: How many distributions an image's mixture has.
        channels: The width of each.
        target_size: The side in pixels of the image that the decoder rebuilds.
        pair_weight: The weight of the loss that makes mixtures alike within a class, and unlike between classes.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        components: int = 4,
        channels: int = 256,
        target_size: int = 224,
        pair_weight: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.encoder = nn.Sequential(*dense_layers(in_channels, 768, 768))
        self.mean, self.scale, self.power = (nn.Linear(768, components * channels) for _ in range(3))
        self.fc = nn.Linear(components * channels, num_classes)
        self.decoder = _decoder(channels, target_size)
        self.components = components
        self.target_size = target_size
        self.pair_weight = pair_weight

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        mean = self.mean(self.encoder(features))
        return Outputs(mean, self.fc(mean))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        assert images is not None
        hidden = self.encoder(features)
        mean = self.mean(hidden)
        mixture = (
            mean,
            F.softplus(self.scale(hidden)).clamp(0.001, 4),
            (F.softplus(self.power(hidden)) + 0.1).clamp_max(10),
        )
        rows = torch.arange(len(mean), device=mean.device)
        chosen = torch.randint_like(rows, self.components)
        latent = sample_exponential_power(*(part.unflatten(1, (self.components, -1))[rows, chosen] for part in mixture))
        spread = torch.stack([within_over_between(part, dominant_label(target)) for part in mixture])
        return {
            "loss_ce": self.class_loss(self.fc(mean), target),
            "loss_reconstruction": F.mse_loss(self.decoder(latent), images),
            "loss_pairs": self.pair_weight * spread.sum(),
        }

    def last_layer(self) -> LinearLayer:
        return LinearLayer(self.fc.weight, self.fc.bias)
