"""RCD on counterfactual images: each keeps the evidence for its class, and gets the rest from another image."""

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
from rcd_mm.models.precision import full_precision
from rcd_runtime.errors import RCDError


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
        # Autocast would go on using the copies of the weights that it made here, which have no gradient.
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
        if not (isinstance(kept, int | float) and 0 < kept <= 1):
            raise RCDError(f"model.kept is a share above 0 and up to 1; got {kept!r}.")
        self.kept = kept

    def evidence(self, images: Tensor, labels: Tensor) -> Tensor:
        """The activation map of each image's own class, before any counterfactual feature is subtracted."""
        with _only_looking(self):
            _, feature_map = encode(self.backbone, images, with_map=True)
            assert feature_map is not None
            count, channels, height, width = feature_map.shape
            if height * width == 1:
                raise RCDError("The backbone's map has one place, so it shows no background. Use larger images.")
            if channels != self.head.in_channels:
                raise RCDError(
                    f"The backbone's map has {channels} channels and its vector {self.head.in_channels}, so the head "
                    "cannot read the map. Choose another backbone, or set model.type=RCDClassifier."
                )
            with full_precision(images.device):
                places = self.adapter(feature_map.movedim(1, -1).flatten(0, 2)).view(count, height, width, channels)
                return torch.einsum("nhwd,nd->nhw", places, self.head.fc.weight[labels])

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if inputs.ndim == 2:
            raise RCDError("Cached features have no background to swap. Set train_cfg.cached_views=0.")
        if len(inputs) == 1:
            raise RCDError("Backgrounds are swapped within a batch. Set train_dataloader.batch_size to 2 or more.")
        if not self.is_learning_counterfactual():
            inputs = with_swapped_backgrounds(inputs, self.evidence(inputs, dominant_label(target)), self.kept)
        return super().batch_loss(inputs, target, images)
