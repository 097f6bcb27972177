"""The hook that draws test photos with their answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.runner import Runner
from mmpretrain.engine import VisualizationHook
from mmpretrain.registry import HOOKS
from mmpretrain.structures import DataSample

from rcd_mm.engine.run_state import bound_model
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.constants import UNKNOWN


@HOOKS.register_module()
class OpenSetVisualizationHook(VisualizationHook):
    """Draws every `interval`-th photo, for `--show-dir` of MMPretrain's `tools/test.py`.

    The stock hook shows no rejection, gives unknown images the last class's name, and cannot draw cached features.

    Args:
        enable: Whether to draw at all. `--show-dir` and `--show` turn it on.
        interval: Draw one photo in this many.
        show: Open a window for each drawing.
        out_dir: The folder for the drawings. With None they go to the visualizer's backends.
        **kwargs: Options of MMPretrain's `visualize_cls`, such as `resize`.
    """

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[DataSample]) -> None:
        self._draw(runner, "val", outputs, step=runner.epoch)

    def after_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[DataSample]) -> None:
        self._draw(runner, "test", outputs, step=0)

    def _draw(self, runner: Runner, part: str, outputs: Sequence[DataSample], step: int) -> None:
        if not self.enable:
            return
        dataset, classes = getattr(runner, f"{part}_dataloader").dataset, bound_model(runner).classes
        for sample in outputs:
            if sample.sample_idx % self.interval:
                continue
            photo = Sample.from_info(dataset.get_data_info(sample.sample_idx))
            name = f"{part}_{sample.sample_idx}_{Path(photo.path or photo.id).stem}"
            verdict, shown = sample.get("verdict", "known"), sample
            if verdict != "known":  # The labels -1 and -2 draw the last two names.
                shown = DataSample(gt_label=sample.gt_label).set_pred_label(-2 if verdict == "unsure" else UNKNOWN)
            self._visualizer.visualize_cls(
                np.array(photo.open()),
                shown,
                [*classes, "unsure", "unknown"],
                name=name,
                step=step,
                out_file=self.out_dir and str(Path(self.out_dir, f"{name}_{step}.png")),
                **self.draw_args,
            )
