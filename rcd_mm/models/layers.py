"""Layers that several parts share."""

from itertools import pairwise

from torch import nn


def dense_layers(*widths: int) -> list[nn.Module]:
    """Linear, BatchNorm and ReLU from each width to the next."""
    return [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU())]
