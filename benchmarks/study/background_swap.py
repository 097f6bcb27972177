"""RCD on counterfactual images: each keeps the evidence for its class, and gets the rest from another image.

It is no part of the package, since it missed the target in docs/results.md. The study needs it to rerun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.classifiers.rcd import RCDClassifier
from rcd_mm.models.heads.base import dominant_label


def with_swapped_backgrounds(images: Tensor, evidence: Tensor, kept: float) -> Tensor:
    """Each image keeps that share of its pixels where its N x h x w `evidence` is largest.

    The other pixels are those of the image before it, with zeros where that image keeps its own.
    """
    at_pixels = F.interpolate(evidence[:, None], images.shape[2:], mode="bilinear")
    ranked = at_pixels.flatten(1).sort(1).values
    foreground = at_pixels >= ranked[:, int((1 - kept) * ranked.shape[1]), None, None, None]
    return torch.where(foreground, images, (images * ~foreground).roll(1, 0))


@contextmanager
def _only_looking(model: nn.Module) -> Iterator[None]:
    """No gradient, no dropout and no change to BatchNorm's statistics. Each module then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
        # An older torch's autocast may go on using the copies of the weights made here, which have no gradient.
        torch.clear_autocast_cache()


@MODELS.register_module()
class BackgroundSwapRCDClassifier(RCDClassifier):
    """RCD whose backbone trains on images with swapped backgrounds. It is not in the paper, and predicts as RCD does.

    Args:
        kept: The share of each image that stays its own. A smaller one removes more of a confounder, and more of
            the object.
    """

    def __init__(self, kept: float = 0.55, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kept = kept

    def evidence(self, images: Tensor, labels: Tensor) -> Tensor:
        """The activation map of each image's own class, before any counterfactual feature is subtracted."""
        with _only_looking(self):
            _, feature_map = encode(self.backbone, images, with_map=True)
            assert feature_map is not None
            count, channels, height, width = feature_map.shape
            places = self.adapter(feature_map.movedim(1, -1).flatten(0, 2)).view(count, height, width, channels)
            return torch.einsum("nhwd,nd->nhw", places, self.head.fc.weight[labels])

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if not self.is_learning_counterfactual():
            inputs = with_swapped_backgrounds(inputs, self.evidence(inputs, dominant_label(target)), self.kept)
        return super().batch_loss(inputs, target, images)
