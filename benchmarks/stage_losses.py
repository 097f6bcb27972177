"""Train RCD and print how the loss moved in each of its stages."""

from mmengine.config import Config
from mmpretrain.registry import LOOPS

from rcd_mm.apis import runs
from rcd_mm.engine.rcd_loop import RCDTrainLoop
from rcd_mm.models.stage import Stage
from rcd_runtime.utils.tabular import markdown_table

_HEADER = "Stage", "Steps", "Loss at the first step", "In the first tenth", "In the last tenth"
_ROWS: list[list[str]] = []


@LOOPS.register_module()
class StageNotingLoop(RCDTrainLoop):
    def review_stage(self, stage: Stage) -> None:
        super().review_stage(stage)
        losses = self.stage_losses[0], *self.first_and_last_loss()
        _ROWS.append([f"`{stage.name}`", str(len(self.stage_losses)), *(f"{loss:.2f}" for loss in losses)])


def train_and_print_stages(cfg: Config) -> dict[str, float]:
    """Returns the test metrics."""
    _ROWS.clear()
    cfg.train_cfg.type = StageNotingLoop.__name__
    metrics = runs.train(cfg, quiet=True)
    print(markdown_table(_HEADER, _ROWS))
    return metrics
