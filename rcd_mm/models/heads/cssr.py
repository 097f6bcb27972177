"""Class-specific semantic reconstruction (Huang et al., 2022), in its prototype form."""

import math
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.outputs import Outputs

_LARGEST_ERROR = 100
_CLASSES_AT_ONCE = 16
_AUTHORS_WIDTH = 512


def _weights(*shape: int) -> nn.Parameter:
    """Drawn as those of a convolution with `shape[-1]` inputs are."""
    return nn.Parameter((2 * torch.rand(shape) - 1) / math.sqrt(shape[-1]))


@MODELS.register_module()
class ReconstructionHead(OpenSetHead):
    """Gives each class an autoencoder, and each place of the map votes for the class that rebuilds it best.

    At a place f, a_c = -min(100, gamma |f - V_c tanh(U_c f)|_1). The logits are the logarithm of the mean of
    softmax(a) over the places. The score is the mean of a_c / mean(|f|)^2 for the predicted class.

    Args:
        latent: The width of each autoencoder's code.
        gamma: The factor on the errors, for 512 channels. It shrinks for more, so that they stay under their cap.
    """

    needs_map = trains_on_map = has_own_score = True

    def __init__(self, in_channels: int, num_classes: int, latent: int = 32, gamma: float = 0.1, **kwargs: Any) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.encoders = _weights(num_classes, latent, in_channels)
        self.decoders = _weights(num_classes, in_channels, latent)
        self.gamma = gamma * _AUTHORS_WIDTH / in_channels

    def _closeness(self, places: Tensor) -> Tensor:
        """a, as N x k x P, from N x d x P."""
        errors = []
        for start in range(0, self.num_classes, _CLASSES_AT_ONCE):
            classes = slice(start, start + _CLASSES_AT_ONCE)
            rebuilt = self.decoders[classes] @ (self.encoders[classes] @ places[:, None]).tanh()
            errors.append((rebuilt - places[:, None]).abs().sum(2))
        return -(self.gamma * torch.cat(errors, dim=1)).clamp(max=_LARGEST_ERROR)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        places = features[:, :, None] if feature_map is None else feature_map.flatten(2)
        closeness = self._closeness(places)
        logits = closeness.log_softmax(1).logsumexp(2) - math.log(places.shape[2])
        own = closeness.gather(1, logits.argmax(1)[:, None, None].expand(-1, 1, places.shape[2]))[:, 0]
        return Outputs(features, logits, (own / places.abs().mean(1).square().clamp_min(1e-12)).mean(1))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        outputs = self(features.mean((2, 3)), features) if features.ndim == 4 else self(features)
        return {"loss_ce": self.class_loss(outputs.logits, target)}
