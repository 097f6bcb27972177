"""A CAMV-style score (after Dai et al., 2021). An approximation: the formula is ours."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.heads.linear import OpenSetLinearHead
from rcd_mm.osr.outputs import Outputs
from rcd_runtime.utils.errors import RCDError


@MODELS.register_module()
class ActivationMapHead(OpenSetLinearHead):
    """A linear head whose score is the mean of the largest values in the predicted class's activation map.

    Args:
        peaks: How many values are averaged. With as many as the map has positions, or more, the score is the max logit.
    """

    needs_map = True
    has_own_score = True

    def __init__(self, in_channels: int, num_classes: int, peaks: int = 1, **kwargs: Any) -> None:
        if peaks < 1:
            raise RCDError(f"model.head.peaks must be 1 or more; got {peaks}.")
        super().__init__(in_channels, num_classes, **kwargs)
        self.peaks = peaks

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        outputs = super().forward(features)
        if feature_map is None:
            return outputs
        weight, bias = self.last_layer()
        closest = outputs.logits.argmax(1)
        activation = torch.einsum("nd,ndp->np", weight[closest], feature_map.flatten(2)) + bias[closest, None]
        peaks = activation.topk(min(self.peaks, activation.shape[1]), dim=1).values
        return outputs._replace(head_score=peaks.mean(1))
