"""Other readings of the paper, and ideas beyond it. They are no part of the package; the study needs them to rerun."""

import hashlib
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmpretrain.registry import LOOPS, MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from rcd_mm.engine.rcd_loop import rcd_stages
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.models.backbones.pooling import encode
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from rcd_mm.models.classifiers.open_set import target_of
from rcd_mm.models.classifiers.rcd import RCDClassifier
from rcd_mm.models.heads.base import class_means
from rcd_mm.models.heads.linear import ExpandedLinearHead
from rcd_mm.models.losses.rcd import NegativeCorrelationLoss
from rcd_mm.models.necks.adapter import FeatureAdapter
from rcd_mm.models.necks.pool import CounterfactualBranch
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_mm.osr.outputs import Outputs


@MODELS.register_module()
class NewestAloneRCD(RCDClassifier):
    """The first stage's logits are A x_t, with nothing subtracted. NC then has no gradient, and is left out."""

    def counterfactual_loss(self, head: Any, newest: Tensor, pool: list[Tensor], target: Tensor) -> dict[str, Tensor]:
        if not pool:
            return super().counterfactual_loss(head, newest, pool, target)
        return {**head.loss(newest, target), "loss_pcl": self.loss_pcl(head.all_logits(newest), target)}


@LOOPS.register_module()
class BackboneTooLoop(StagedTrainLoop):
    """The first stage of each step trains the backbone, or its adapter, beside the new branch."""

    def __init__(self, runner: Any, dataloader: Any, epochs: int, counterfactual_epochs: int, **kwargs: Any) -> None:
        stages = rcd_stages(2, counterfactual_epochs, epochs // 2)
        stages[::2] = [replace(stage, trains=(*stage.trains, "backbone", "adapter")) for stage in stages[::2]]
        super().__init__(runner, dataloader, stages=stages, **kwargs)


@MODELS.register_module()
class BatchCorrelationLoss(NegativeCorrelationLoss):
    """Pearson's correlation across the batch, for each channel."""

    def forward(self, counterfactuals: Any, remainders: Any) -> Tensor:
        return super().forward([each.T for each in counterfactuals], [each.T for each in remainders])


@MODELS.register_module()
class AttendingBranch(nn.Module):
    """Pools the feature map under an attention of its own, so that it could pick out the background."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.attention, self.branch = nn.Linear(in_channels, 1, bias=False), CounterfactualBranch(in_channels)

    def forward(self, positions: Tensor) -> Tensor:
        return self.branch((self.attention(positions).softmax(1) * positions).sum(1))


@MODELS.register_module()
class AttendingRCD(RCDClassifier):
    def _trace(self, inputs: Tensor, branches: int) -> tuple[list[Tensor], list[Tensor]]:
        vector, feature_map = encode(self.backbone, inputs, with_map=True)
        assert feature_map is not None
        pool, causal, positions = [], [vector], feature_map.flatten(2).mT
        with torch.autocast(inputs.device.type, enabled=False):
            for source in list(self.neck.sources)[:branches]:
                pool.append(source(positions))
                causal.append(causal[-1] - pool[-1])
                positions = positions - pool[-1][:, None]
        return pool, causal

    def trace(self, inputs: Tensor) -> tuple[Outputs, list[Tensor]]:
        pool, causal = self._trace(inputs, self.neck.pool_size)
        return self.head(causal[-1]), pool

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict[str, Tensor]:
        pool, causal = self._trace(inputs, self.neck.pool_size + self.is_learning_counterfactual())
        with torch.autocast(inputs.device.type, enabled=False):
            return self.stage_loss(self.head, pool, causal, target_of(data_samples).to(inputs.device))


@MODELS.register_module()
class BlendHead(ExpandedLinearHead):
    """The reserved logits learn blends of two classes' features. Smoothing goes to the known outputs alone.

    Its own score is the largest probability of a known class, in a softmax over all k + u outputs.
    """

    has_own_score = True

    def __init__(self, blend_weight: float = 0.2, smoothing: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blend_weight, self.smoothing = blend_weight, smoothing

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Outputs:
        log_p = self.all_logits(features).log_softmax(1)
        return super().forward(features)._replace(head_score=log_p[:, : self.num_classes].amax(1))

    def loss(self, features: Tensor, target: Tensor, images: Tensor | None = None) -> dict[str, Tensor]:
        soft = (1 - self.smoothing) * F.one_hot(target, self.num_classes) + self.smoothing / self.num_classes
        share = torch.empty_like(features[:, :1]).uniform_(0.35, 0.65)
        log_p = self.all_logits(features.lerp(features.roll(1, 0), share)).log_softmax(1)
        missed = -log_p[:, self.num_classes :].logsumexp(1) * (target != target.roll(1))
        return {
            "loss_ce": F.cross_entropy(self.all_logits(features), F.pad(soft, (0, self.num_reserved))),
            "loss_blend": self.blend_weight * missed.mean(),
        }


@MODELS.register_module()
class WhiteningAdapter(FeatureAdapter):
    """First shrinks the directions in which images of one class differ, such as pose and background."""

    whitening: Tensor

    def __init__(self, in_channels: int, shrinkage: float = 0.5, **kwargs: Any) -> None:
        super().__init__(in_channels, **kwargs)
        self.shrinkage = shrinkage
        self.register_buffer("whitening", torch.eye(in_channels))

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        if self.measured:
            return
        features, labels = training_features()
        spread, axes = torch.linalg.eigh(
            (features - class_means(features, labels, int(labels.max()) + 1)[labels]).T.cov()
        )
        self.whitening.copy_(axes * spread.lerp(spread.mean(), self.shrinkage).rsqrt() @ axes.T)
        super().begin_stage(stage, lambda: (features @ self.whitening, labels))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features @ self.whitening)


@MODELS.register_module()
class NoisyAdapter(FeatureAdapter):
    """Dropout on the backbone's vector, in the place of the augmentation that cached features lack."""

    def __init__(self, in_channels: int, dropout: float = 0.3, **kwargs: Any) -> None:
        super().__init__(in_channels, **kwargs)
        self.dropout = dropout

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.centre + F.dropout(features - self.centre, self.dropout, self.training))


@MODELS.register_module()
class RememberingEncoder(TimmEncoder):
    """Keeps the one frozen backbone's maps in memory across runs. CAMV would otherwise compute them in each."""

    maps: ClassVar[dict[bytes, Tensor]] = {}

    def feature_map(self, images: Tensor) -> Tensor:
        keys = [hashlib.sha256(image.contiguous().cpu().numpy()).digest() for image in images]
        if new := [at for at, key in enumerate(keys) if key not in self.maps]:
            self.maps.update(zip((keys[at] for at in new), super().feature_map(images[new]), strict=True))
        return torch.stack([self.maps[key] for key in keys])
