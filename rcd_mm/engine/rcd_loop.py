"""RCD's recursion as a list of stages."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mmengine.runner import Runner
from mmpretrain.registry import LOOPS

from rcd_mm.engine.run_state import bare_model
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.models.classifiers.rcd import RCDClassifier
from rcd_mm.models.stage import Stage
from rcd_runtime.utils.errors import RCDError

_LEAST_FALL = 0.02
"""A counterfactual stage whose loss fell by less has learnt nothing. In ME, that is 2% of the perplexity."""


def rcd_stages(
    steps: int, counterfactual_epochs: int, deconfound_epochs: int | Sequence[int], warmup_epochs: int = 0
) -> list[Stage]:
    """Any plain stage, and two for each step: the new branch trains alone, then joins the pool as the rest trains."""
    lengths = deconfound_epochs if isinstance(deconfound_epochs, Sequence) else [deconfound_epochs] * steps
    if len(lengths) != steps:
        raise RCDError(f"train_cfg.deconfound_epochs has {len(lengths)} lengths, but model.neck.num_steps is {steps}.")
    plain = {"pool_size": 0, "learning_counterfactual": False}
    stages = [Stage("plain", warmup_epochs, freezes=("neck",), settings=plain)] if warmup_epochs else []
    for step, length in enumerate(lengths, 1):
        learning = {"pool_size": step - 1, "learning_counterfactual": True}
        if step == 1 and warmup_epochs:
            learning["starts_as_feature"] = True
        subtracting = {"pool_size": step, "learning_counterfactual": False}
        new_branch = f"neck.sources.{step - 1}"
        stages += [
            Stage(f"step{step}/counterfactual", counterfactual_epochs, (new_branch,), settings=learning),
            Stage(f"step{step}/deconfound", length, freezes=("neck",), settings=subtracting),
        ]
    return stages


@LOOPS.register_module()
class RCDTrainLoop(StagedTrainLoop):
    """Trains RCD in 2T stages, where T is `model.neck.num_steps`, after a plain stage if there is one.

    Args:
        epochs: The budget: how long the backbone trains in all, as that of a plain classifier does.
        counterfactual_epochs: The length of each step's first stage.
        deconfound_epochs: The length of each step's second stage, or a list with one for each step.
            By default the steps share what the plain stage leaves of the budget.
        warmup_epochs: The length of the plain stage, which trains the classifier that ME then works against.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        epochs: int = 100,
        counterfactual_epochs: int = 1,
        deconfound_epochs: int | Sequence[int] | None = None,
        warmup_epochs: int = 0,
        **kwargs: Any,
    ) -> None:
        model = bare_model(runner)
        if not isinstance(model, RCDClassifier):
            raise RCDError(f"RCDTrainLoop trains an RCDClassifier, but model.type is {type(model).__name__}.")
        if not isinstance(warmup_epochs, int) or warmup_epochs < 0:
            raise RCDError(f"train_cfg.warmup_epochs must be a whole number from 0; got {warmup_epochs}.")
        steps = model.neck.num_steps
        if deconfound_epochs is None:
            if warmup_epochs >= epochs > 0:
                raise RCDError(
                    f"train_cfg.warmup_epochs ({warmup_epochs}) is a part of train_cfg.epochs ({epochs}), and leaves "
                    "nothing for RCD's steps. Lower the first, or raise the second."
                )
            deconfound_epochs = math.ceil((epochs - warmup_epochs) / steps)
        stages = rcd_stages(steps, counterfactual_epochs, deconfound_epochs, warmup_epochs)
        super().__init__(runner, dataloader, stages=stages, **kwargs)

    def first_and_last_loss(self) -> tuple[float, float]:
        """The stage's mean loss over the first tenth of its steps, and over the last."""
        tenth = math.ceil(len(self.stage_losses) / 10)
        return fmean(self.stage_losses[:tenth]), fmean(self.stage_losses[-tenth:])

    def review_stage(self, stage: Stage) -> None:
        """Warn of a counterfactual stage whose last tenth of steps did no better than its first."""
        first, last = self.first_and_last_loss()
        if stage.settings["learning_counterfactual"] and first - last < _LEAST_FALL:
            advice = (
                "ME needs a trained classifier to work against: set train_cfg.warmup_epochs."
                if stage is self.stages[0]
                else "Raise train_cfg.counterfactual_epochs, or the rate."
            )
            self.runner.logger.warning(
                f"The stage {stage.name} has learnt nothing: its loss went from {first:.3f} to {last:.3f}. {advice}"
            )
