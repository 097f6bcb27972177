"""Recursive Counterfactual Deconfounding: what each stage of a step computes."""

from itertools import accumulate
from operator import sub
from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.base import dominant_label
from rcd_mm.models.heads.linear import ExpandedLinearHead
from rcd_mm.models.necks.pool import CounterfactualBranch, CounterfactualPoolNeck
from rcd_mm.models.stage import Stage, TrainingFeatures
from rcd_runtime.utils.errors import RCDError


@MODELS.register_module()
class RCDClassifier(OpenSetClassifier):
    """An `OpenSetClassifier` with RCD's losses. `RCDTrainLoop` takes it through the stages.

    Args:
        loss_me, loss_nc, loss_pcl: The options of `MaxEntropyLoss`, `NegativeCorrelationLoss` and
            `PotentialConfounderLoss`, such as `dict(loss_weight=0.5)`.
    """

    neck: CounterfactualPoolNeck
    head: ExpandedLinearHead

    def __init__(
        self,
        loss_me: dict[str, Any] | None = None,
        loss_nc: dict[str, Any] | None = None,
        loss_pcl: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (isinstance(self.neck, CounterfactualPoolNeck) and isinstance(self.head, ExpandedLinearHead)):
            raise RCDError("RCDClassifier needs a CounterfactualPoolNeck and an ExpandedLinearHead.")
        self.loss_me = MODELS.build({"type": "mmpretrain.MaxEntropyLoss", **(loss_me or {})})
        self.loss_nc = MODELS.build({"type": "mmpretrain.NegativeCorrelationLoss", **(loss_nc or {})})
        self.loss_pcl = MODELS.build({"type": "mmpretrain.PotentialConfounderLoss", **(loss_pcl or {})})
        self.learning_counterfactual: bool | None = None

    def enter_stage(self, stage: Stage) -> None:
        super().enter_stage(stage)
        if "pool_size" in stage.settings:
            self.neck.resize_pool(stage.settings["pool_size"])
            self.learning_counterfactual = stage.settings["learning_counterfactual"]

    def begin_counterfactual(self, stage: Stage, causal_features: TrainingFeatures) -> None:
        """Give the new counterfactual's source its first weights."""
        # A random branch's logits are nearly equal under any classifier, which would leave ME nothing to do.
        if stage.settings.get("starts_as_feature") and isinstance(first := self.neck.sources[0], CounterfactualBranch):
            first.imitate(causal_features()[0])

    def store_counterfactual(self, causal_features: TrainingFeatures) -> TrainingFeatures:
        """Fix the pool's newest counterfactual at its mean, and return the causal features that this leaves."""
        size = self.neck.pool_size
        branch: Any = self.neck.sources[size - 1]
        self.neck.resize_pool(size - 1)
        features, labels = causal_features()
        self.neck.resize_pool(size)
        branch.become_constant(features)
        return lambda: (features - branch(features), labels)

    def is_learning_counterfactual(self) -> bool:
        if self.learning_counterfactual is None:
            raise RCDError("RCDClassifier trains in stages: set train_cfg.type='RCDTrainLoop'.")
        return self.learning_counterfactual

    def feature_loss(self, features: Tensor, target: Tensor, images: Tensor | None) -> dict[str, Tensor]:
        pool, causal = self.neck.trace(features)
        if self.is_learning_counterfactual():
            pool.append(self.neck.sources[len(pool)](causal[-1]))
        return self.stage_loss(self.head, pool, causal, target)

    def stage_loss(
        self, head: ExpandedLinearHead, pool: list[Tensor], causal: list[Tensor], target: Tensor
    ) -> dict[str, Tensor]:
        """The stage's loss terms. `pool` is x_1 .. x_t with the one being learnt, and `causal` is c_0 onwards."""
        if self.learning_counterfactual:
            losses = self.counterfactual_loss(head, pool[-1], pool[:-1], target)
        elif not pool:
            return head.loss(causal[0], target)
        else:
            # Eq. 9. The gradient reaches the backbone through the frozen branches as well.
            losses = {**head.loss(causal[-1], target), "loss_nc": self.loss_nc(pool, causal[1:])}
        # ME is satisfied by x_1 = 0 too; |x_t| / |x| shows whether that happened.
        length = causal[0].detach().norm(dim=1).mean()
        return losses | {f"norm_ratio_{n}": x.detach().norm(dim=1).mean() / length for n, x in enumerate(pool, 1)}

    def counterfactual_loss(
        self, head: ExpandedLinearHead, newest: Tensor, pool: list[Tensor], target: Tensor
    ) -> dict[str, Tensor]:
        """The first stage's loss terms: Eq. 7, with the new counterfactual in the place of the image's feature."""
        if not pool:
            return {"loss_me": self.loss_me(head.all_logits(newest))}
        _, *remainders = accumulate(pool, sub, initial=newest)
        return {
            **head.loss(remainders[-1], target),
            "loss_nc": self.loss_nc(pool, remainders),
            "loss_pcl": self.loss_pcl(head.all_logits(remainders[-1]), dominant_label(target)),
        }
