"""What a network hands to a score."""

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
