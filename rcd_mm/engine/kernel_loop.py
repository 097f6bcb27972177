"""The kernel head under MMEngine, for `rcd train` and `rcd bench`."""

from typing import Any

import torch
from mmengine.runner import Runner
from mmpretrain.registry import LOOPS

from rcd_mm.compat import simulated_config
from rcd_mm.engine.run_state import predictor_of, state_of
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.fitting.head import fit_head
from rcd_runtime.utils.errors import RCDError


@LOOPS.register_module()
class KernelTrainLoop(StagedTrainLoop):
    """Solves for a `KernelHead` in one step. It has no epochs, so it writes no checkpoint.

    Args:
        runner: The runner, which passes itself.
        dataloader: The config of the training loader.
        epochs, precision, cached_views, val_interval: A recipe brings these, and they have no effect here.
        max_epochs: Refused, as in `StagedTrainLoop`.
    """

    has_epochs = False

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        epochs: int = 0,
        precision: str = "fp32",
        cached_views: int = 0,
        val_interval: int | None = None,
        max_epochs: int | None = None,
    ) -> None:
        if simulated_config():
            raise RCDError("The kernel head is solved in one step, so it has no schedule to draw.")
        runner.param_schedulers = None
        super().__init__(runner, {**dataloader, "drop_last": False}, stages=(), precision="fp32", max_epochs=max_epochs)

    def run(self) -> torch.nn.Module:
        runner, state = self.runner, state_of(self.runner)
        runner.call_hook("before_train")
        predictor, partition = predictor_of(runner), state.data.partition
        state.head = fit_head(predictor, partition.training + partition.background)
        runner.call_hook("after_train")
        return runner.model
