"""The head of MCM (Ming et al., NeurIPS 2022), which knows the classes only by their names."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.heads.base import OpenSetHead
from rcd_mm.osr.outputs import LinearLayer, Outputs


@MODELS.register_module()
class ZeroShotHead(OpenSetHead):
    """Its logits are the cosines between a photo's vector and each class's text vector. Their `msp` is MCM's score.

    It has no weights to train: `ZeroShotLoop` or `rcd fit` reads the class names with the backbone's text tower.
    """

    text_vectors: Tensor
    projection: Tensor | None
    """From the backbone's vector to the space of the texts, where those differ, as in CLIP."""

    def __init__(self, in_channels: int, num_classes: int, **kwargs: Any) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        self.register_buffer("text_vectors", torch.zeros(num_classes, in_channels))
        self.register_buffer("projection", None)

    def adopt(self, text_vectors: Tensor, projection: Tensor | None) -> None:
        """Take over the k x m unit vectors of the texts, and any m x d projection."""
        device = self.text_vectors.device
        self.text_vectors = text_vectors.to(device, copy=True)
        self.projection = None if projection is None else projection.to(device, copy=True)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (projection := state.get(f"{prefix}projection")) is not None:
            self.adopt(torch.zeros(self.num_classes, len(projection)), torch.zeros(len(projection), self.in_channels))
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        unit = F.normalize(features if self.projection is None else F.linear(features, self.projection))
        return Outputs(unit, F.linear(unit, self.text_vectors))

    def last_layer(self) -> LinearLayer:
        return LinearLayer(self.text_vectors, self.text_vectors.new_zeros(self.num_classes))
