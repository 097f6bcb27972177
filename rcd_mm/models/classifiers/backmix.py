"""BackMix (Wang et al., 2025): another image's background is pasted into each training image."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.base import dominant_label
from rcd_mm.models.precision import full_precision
from rcd_runtime.utils.errors import RCDError

_GRID = 8


def without_foreground(images: Tensor, evidence: Tensor, share: float) -> Tensor:
    """The images, with zeros in that share of an 8 x 8 grid where their N x h x w `evidence` is largest."""
    cells = F.interpolate(evidence[:, None], _GRID, mode="bilinear").flatten(1)
    kept = torch.ones_like(cells).scatter_(1, cells.topk(int(share * _GRID**2)).indices, 0)
    return images * F.interpolate(kept.view(-1, 1, _GRID, _GRID), images.shape[2:])


def with_patches(images: Tensor, donors: Tensor, side_share: float) -> Tensor:
    """Each image with a patch from a random place of its donor, at another random place."""
    mixed, sides = images.clone(), [max(int(side_share * side), 1) for side in images.shape[2:]]

    def boxes() -> list[tuple[slice, ...]]:
        starts = [
            np.random.randint(whole - side + 1, size=len(images)).tolist()
            for whole, side in zip(images.shape[2:], sides, strict=True)
        ]
        return [(slice(None), slice(y, y + sides[0]), slice(x, x + sides[1])) for y, x in zip(*starts, strict=True)]

    for image, donor, place, origin in zip(mixed, donors, boxes(), boxes(), strict=True):
        image[place] = donor[origin]
    return mixed


@MODELS.register_module()
class BackMixClassifier(OpenSetClassifier):
    """Trains on images that hold a patch of another one, from which its class's strongest places were removed.

    Args:
        patch_side: The patch's side, as a share of the image's.
        masked: The share of the other image that counts as its foreground.
    """

    def __init__(self, patch_side: float = 0.25, masked: float = 0.25, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not (0 < patch_side <= 1 and 0 <= masked <= 1):
            raise RCDError(f"model.patch_side and model.masked are shares up to 1; got {patch_side} and {masked}.")
        self.patch_side, self.masked = patch_side, masked

    def evidence(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """At each place of the map, the softmax of the image's own class."""
        (_, feature_map), layer = self.encode(inputs), self.head.last_layer()
        if feature_map is None or layer is None:
            raise RCDError("BackMix needs images and an ActivationMapHead. Set train_cfg.cached_views=0.")
        with full_precision(inputs.device):
            shares = F.linear(self.adapt_map(feature_map).movedim(1, -1), *layer).softmax(3)
        return shares[torch.arange(len(labels), device=labels.device), :, :, labels]

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        # Detached, and not under no_grad: autocast would keep copies of the weights that have no gradient.
        evidence = self.evidence(inputs, dominant_label(target)).detach()
        donors = without_foreground(inputs, evidence, self.masked).roll(1, 0)
        return super().batch_loss(with_patches(inputs, donors, self.patch_side), target, images)
