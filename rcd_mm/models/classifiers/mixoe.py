"""Mixture outlier exposure (Zhang et al., 2023)."""

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.layers import mean_where
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError


def cut_in(images: Tensor, others: Tensor, kept: float) -> tuple[Tensor, float]:
    """CutMix: the images with a random box from the others, and the share that is kept once the edges clip the box."""
    box = []
    for side in images.shape[2:]:
        centre, reach = np.random.randint(side), int(side * math.sqrt(1 - kept)) // 2
        box.append(slice(max(centre - reach, 0), min(centre + reach, side)))
    mixed, (rows, columns) = images.clone(), box
    mixed[:, :, rows, columns] = others[:, :, rows, columns]
    return mixed, 1 - math.prod(each.stop - each.start for each in box) / math.prod(images.shape[2:])


@MODELS.register_module()
class MixOEClassifier(OpenSetClassifier):
    """Also trains on known images mixed with background ones, towards the same mix of the label and a uniform target.

    Args:
        cut: Whether to paste in a box (CutMix) or to blend (Mixup). Cached vectors are always blended.
        alpha, beta: The known image's share is drawn from this beta distribution.
        mixed_weight: The weight of the loss on the mixed images.
    """

    def __init__(
        self, cut: bool = True, alpha: float = 0.1, beta: float = 1.0, mixed_weight: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.cut, self.alpha, self.beta, self.mixed_weight = cut, alpha, beta, mixed_weight

    def batch_loss(self, inputs: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        if target.ndim == 2 or len(target) < 2:
            raise RCDError("MixOE mixes pairs itself, so it needs batches of 2 or more, and no model.train_cfg.")
        # Fixed halves spare the host from waiting for the labels. Rows that lie in the wrong half do not count.
        order, pairs = target.argsort(descending=True, stable=True), len(target) // 2
        known, others = order[:pairs], order[-pairs:]
        is_known = target[known] != UNKNOWN
        share = np.random.beta(self.alpha, self.beta)
        if self.cut and inputs.ndim == 4:
            mixed, share = cut_in(inputs[known], inputs[others], share)
        else:
            mixed = inputs[others].lerp(inputs[known], share)
        labels = F.one_hot(target[known].clamp_min(0), self.head.num_classes).float()
        blended = share * labels + (1 - share) / self.head.num_classes
        plain_loss = F.cross_entropy(self.infer(inputs[known]).logits, labels, reduction="none")
        mixed_loss = F.cross_entropy(self.infer(mixed).logits, blended, reduction="none")
        return {
            "loss_ce": mean_where(plain_loss, is_known),
            "loss_mixed": self.mixed_weight * mean_where(mixed_loss, is_known & (target[others] == UNKNOWN)),
        }
