"""The loop that tests a model under a `Runner`."""

from typing import Any

from mmengine.runner import Runner, TestLoop
from mmpretrain.registry import LOOPS

from rcd_mm.engine.cached_dataset import CachedFeatures, with_cached_features
from rcd_mm.engine.run_state import bare_model, predictor_of, state_of


@LOOPS.register_module()
class OpenSetTestLoop(TestLoop):
    """MMEngine's test loop, on cached features where the backbone is frozen and the score needs no more.

    Args:
        runner: The runner, which MMEngine passes.
        dataloader: The config's `test_dataloader`.
        evaluator: The config's `test_evaluator`.
        fp16: Run the backbone in mixed precision.
    """

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        state_of(runner)  # Under a stock script, this is where the data is listed.
        model = bare_model(runner)
        if model.frozen_backbone and not model.score_needs_images(model.decision.score):
            dataloader = with_cached_features(dataloader)
        super().__init__(runner, dataloader, evaluator, fp16)

    def run(self) -> dict[str, float]:
        if isinstance(self.dataloader.dataset, CachedFeatures):
            self.dataloader.dataset.fill(predictor_of(self.runner))
        return super().run()
