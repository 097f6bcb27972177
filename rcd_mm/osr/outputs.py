"""What a network hands to a score."""

import math
from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """A head's outputs for N images.

    Args:
        features: N x d: what enters the head's last layer.
        logits: N x k: the known classes alone.
        head_score: N: the method's own score, if it has one.
    """

    features: Tensor
    logits: Tensor
    head_score: Tensor | None = None


class LinearLayer(NamedTuple):
    """A last layer for which logits = features @ weight.T + bias.

    Args:
        weight, bias: k x d and k, with a row for each known class.
    """

    weight: Tensor
    bias: Tensor

    def gives(self, outputs: Outputs) -> bool:
        """Whether it maps the features to the logits, in a sample of the images."""
        features, logits, _ = outputs
        if self.weight.shape != (logits.shape[1], features.shape[1]):
            return False
        sample = slice(None, None, math.ceil(len(features) / 128))
        error = features[sample].double() @ self.weight.double().T + self.bias - logits[sample]
        return bool(error.abs().max() <= 0.02 * logits[sample].abs().max())  # Room for a bfloat16 forward pass.
