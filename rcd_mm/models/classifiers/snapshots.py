"""The most literal reading of RCD: each counterfactual comes from a copy of the whole network."""

from copy import deepcopy
from itertools import accumulate
from operator import sub
from typing import Any

from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.classifiers.open_set import target_of
from rcd_mm.models.classifiers.rcd import RCDClassifier
from rcd_mm.models.precision import full_precision
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores import Score
from rcd_runtime.utils.errors import RCDError


@MODELS.register_module()
class SnapshotRCDClassifier(RCDClassifier):
    """RCD in which a copy of the network computes each counterfactual.

    A step's first stage trains a copy of all that is trainable. Frozen, that copy's feature is then x_t.

    An image takes T + 1 backbone passes. The features nearly cancel at first, so short schedules can collapse.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.frozen_backbone and not any(True for _ in self.adapter.parameters()):
            raise RCDError("Snapshots of a frozen backbone would all be equal. Give the model an adapter.")
        self.neck.sources = nn.ModuleList(deepcopy(self._trainable_parts()) for _ in self.neck.sources)

    def score_needs_images(self, score: Score) -> bool:
        return not self.frozen_backbone or super().score_needs_images(score)

    def _trainable_parts(self) -> nn.ModuleDict:
        parts = {"adapter": self.adapter, "head": self.head}
        return nn.ModuleDict(parts if self.frozen_backbone else {"backbone": self.backbone, **parts})

    def begin_counterfactual(self, stage: Stage, causal_features: TrainingFeatures) -> None:
        self.neck.sources[self.neck.pool_size].load_state_dict(self._trainable_parts().state_dict())

    def _features(self, inputs: Tensor, snapshots: int) -> list[Tensor]:
        """The image's feature x, and then the counterfactual features x_1 .. x_t."""
        vector, _ = self.encode(inputs)
        copies: list[Any] = list(self.neck.sources)[:snapshots]
        vectors = [vector if self.frozen_backbone else encode(copy.backbone, inputs, False)[0] for copy in copies]
        with full_precision(inputs.device):
            return [self.adapter(vector), *(copy.adapter(own) for copy, own in zip(copies, vectors, strict=True))]

    def trace(self, inputs: Tensor) -> tuple[Outputs, list[Tensor]]:
        features, *pool = self._features(inputs, self.neck.pool_size)
        with full_precision(inputs.device):
            return self.head(features - sum(pool)), pool

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        features, *pool = self._features(inputs, self.neck.pool_size + self.is_learning_counterfactual())
        head: Any = self.neck.sources[len(pool) - 1].head if self.learning_counterfactual else self.head
        with full_precision(inputs.device):
            causal = list(accumulate(pool, sub, initial=features))
            return self.stage_loss(head, pool, causal, target_of(data_samples).to(inputs.device, non_blocking=True))
