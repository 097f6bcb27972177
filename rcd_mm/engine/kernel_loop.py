"""The kernel head under MMEngine, for `rcd train` and `rcd bench`."""

from typing import Any

import torch
from mmengine.runner import Runner
from mmpretrain.registry import LOOPS

from rcd_mm.engine.run_state import bare_model, predictor_of, state_of
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.features.table import FeatureTable
from rcd_mm.fitting.survey import HeadFit, guarded_against_blanks
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.kernel import KernelHead
from rcd_runtime.utils.errors import RCDError


@LOOPS.register_module()
class KernelTrainLoop(StagedTrainLoop):
    """Solves for a `KernelHead` in one step. It has no epochs, so it writes no checkpoint.

    The recipe's `epochs`, `precision`, `cached_views` and `val_interval` are accepted, and have no effect.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        epochs: int = 0,
        precision: str = "fp32",
        cached_views: int = 0,
        val_interval: int | None = None,
    ) -> None:
        check_kernel_model(bare_model(runner))
        runner.param_schedulers = None
        super().__init__(runner, {**dataloader, "drop_last": False}, stages=(), precision="fp32")

    def run(self) -> torch.nn.Module:
        runner, state = self.runner, state_of(self.runner)
        runner.call_hook("before_train")
        predictor, partition = predictor_of(runner), state.data.partition
        table = FeatureTable.of(predictor, partition.training + partition.background)
        state.head_fit = guarded_against_blanks(predictor, HeadFit(predictor.model, table))
        bare_model(runner).head.adopt(state.head_fit.kernel.state)
        runner.call_hook("after_train")
        return runner.model


def check_kernel_model(model: OpenSetClassifier) -> KernelHead:
    """The model's kernel head, once it is certain that nothing before it would need training."""
    is_bare = all(isinstance(part, torch.nn.Identity) for part in (model.adapter, model.neck))
    if not (isinstance(model.head, KernelHead) and model.frozen_backbone and is_bare):
        raise RCDError(
            "The kernel method fits a KernelHead on a frozen backbone, with no adapter or neck. To train the backbone, "
            "choose another method, and use the kernel as its score with --score kernel."
        )
    return model.head
