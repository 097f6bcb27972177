"""What a network hands to a score."""

from typing import NamedTuple

from torch import Tensor

from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER, UNKNOWN

__all__ = ["ALL_TIERS", "KNOWN_TIER", "UNKNOWN", "LinearLayer", "Outputs"]


class Outputs(NamedTuple):
    """A head's outputs for N images."""

    features: Tensor
    """N x d: what enters the head's last layer."""
    logits: Tensor
    """N x k: the known classes alone."""
    head_score: Tensor | None = None
    """N: the method's own score, if it has one."""


class LinearLayer(NamedTuple):
    """A last layer for which logits = features @ weight.T + bias."""

    weight: Tensor
    bias: Tensor
