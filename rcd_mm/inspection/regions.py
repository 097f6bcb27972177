"""Which regions of an image spoke for the closest class.

Each place gets the sum over channels of its activation times the gradient of that class's logit. This is done at the
last layer that still has places, and whose places reach the logit: a CNN's last map, or what the last attention of a
transformer reads. It is a first-order approximation. The members of a joined backbone count alike.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rcd_mm.models.backbones.joined import member_networks
from rcd_mm.models.classifiers.open_set import OpenSetClassifier

_PAINT, _THICKEST = (255, 80, 0), 0.7
"""What covers a region that counted. The photo under it is grey, so none of its own colours can be taken for it."""
_FULL_WEIGHT = 0.98
"""The quantile that is drawn as 1, so that one strong place does not hide all others."""


@dataclass(frozen=True)
class Regions:
    seen: Image.Image
    """The picture as the model saw it."""
    weights: np.ndarray
    """h x w, from 0 to 1: how much each region spoke for the closest class. All are 0 if that cannot be told."""

    def overlay(self) -> Image.Image:
        """`seen` in grey, painted where it counted."""
        smooth = np.asarray(Image.fromarray(self.weights).resize(self.seen.size, Image.Resampling.BICUBIC)).clip(0, 1)
        cover = Image.fromarray((255 * _THICKEST * smooth).round().astype(np.uint8))
        return Image.composite(Image.new("RGB", self.seen.size, _PAINT), self.seen.convert("L").convert("RGB"), cover)


def colour_key(size: tuple[int, int]) -> Image.Image:
    """A bar with the colours of `Regions.overlay` on plain grey, from a weight of 0 on the left to 1 on the right."""
    return Regions(Image.new("RGB", size, "silver"), np.linspace(0, 1, size[0], dtype=np.float32)[None]).overlay()


def region_weights(model: OpenSetClassifier, image: Tensor) -> np.ndarray:
    """`Regions.weights` for one normalised image, 1 x 3 x H x W. No other thread may run the model meanwhile."""
    layers: dict[torch.nn.Module, list[Tensor]] = {network: [] for network in member_networks(model.backbone)}

    def keep(outputs: list[Tensor], module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and len(output) == 1 and output.ndim in (3, 4):
            outputs.append(output)

    with ExitStack() as hooks, torch.enable_grad():
        for network, outputs in layers.items():
            for module in network.modules():
                hooks.callback(module.register_forward_hook(partial(keep, outputs)).remove)
        logit = model.infer(image.clone().requires_grad_()).logits.max()
    maps = [_last_map(logit, outputs, image.shape[2:]) for outputs in layers.values()]
    finest = max(each.shape for each in maps)
    total = torch.cat([F.interpolate(each[None, None], finest, mode="bilinear")[0] for each in maps]).sum(0)
    return (total / (total.max() or 1)).numpy()


def _last_map(logit: Tensor, outputs: list[Tensor], size: torch.Size) -> Tensor:
    """The weights of the places of one network, from 0 to 1."""
    for shares in _shares_by_layer(logit, outputs, size):
        if shares.count_nonzero() > 1:
            gains = shares.clamp(min=0).float().cpu()
            return (gains / (gains.quantile(_FULL_WEIGHT) or gains.max() or 1)).clamp(max=1)
    return torch.zeros(1, 1)


def _shares_by_layer(logit: Tensor, outputs: list[Tensor], size: torch.Size) -> Iterator[Tensor]:
    """Each place's share in the logit, for the layers that have places, the last one first."""
    for output in reversed(outputs):
        if _by_place(output, *size) is not None:
            (gradient,) = torch.autograd.grad(logit, output, retain_graph=True, allow_unused=True)
            if gradient is not None and (shares := _by_place(gradient * output.detach(), *size)) is not None:
                yield shares


def _by_place(values: Tensor, height: int, width: int) -> Tensor | None:
    """The h x w sums over channels, if the values lie on a grid of the image's shape.

    >>> [_by_place(torch.ones(1, *shape), 224, 224).shape[0] for shape in ((512, 7, 7), (7, 7, 768), (257, 384))]
    [7, 7, 16]
    """
    if values.ndim == 3:  # Tokens. Those before the grid's are class tokens and registers.
        rows = math.isqrt(values.shape[1] * height // width)
        columns = rows * width // height
        return values[0, -rows * columns :].sum(1).reshape(rows, columns) if min(rows, columns) > 1 else None
    for sums in (values[0].sum(0), values[0].sum(2)):
        rows, columns = sums.shape
        if 1 < rows <= height and abs(rows * width / height - columns) < 1:
            return sums
    return None
