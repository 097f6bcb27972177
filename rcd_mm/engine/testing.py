"""Testing a model under a `Runner`, and the files that a test leaves."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import collect_results, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner, TestLoop
from mmpretrain.engine import VisualizationHook
from mmpretrain.registry import HOOKS, LOOPS
from mmpretrain.structures import DataSample

from rcd_mm.datasets.images import load_image
from rcd_mm.datasets.names import UNKNOWN_NAME
from rcd_mm.engine.binding import bare_model, bound_model
from rcd_mm.engine.cached_dataset import CachedFeatures, with_cached_features
from rcd_mm.engine.collect import samples_of
from rcd_mm.engine.images import Sample
from rcd_mm.engine.record import training_record
from rcd_mm.evaluation.predictions import Predictions
from rcd_mm.evaluation.results import write_results
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.outputs import UNKNOWN

_PLOTTED_IMAGES = 600


def predictions_of(classes: Sequence[str], samples: Sequence[Sample], closest: Any, scores: Any) -> Predictions:
    return Predictions(
        ids=[sample["sample_id"] for sample in samples],
        tiers=[sample["tier"] for sample in samples],
        labels=[sample["label_name"] for sample in samples],
        closest=[classes[index] for index in closest],
        scores=np.asarray(scores, dtype=np.float64),
    )


def plotted_rows(images: int) -> list[int]:
    """The images whose features are kept for the report, evenly spaced."""
    return np.linspace(0, images - 1, min(images, _PLOTTED_IMAGES)).round().astype(int).tolist()


def write_test(
    folder: str | Path,
    model: OpenSetClassifier,
    dataset: Any,
    predictions: Predictions,
    features: torch.Tensor,
    record: dict[str, Any],
    losses: list[dict] | None = None,
) -> dict[str, float]:
    """`features` holds, for each of the `plotted_rows`, the causal feature and then any counterfactual ones."""
    names = ["causal", *(f"counterfactual_{step}" for step in range(1, features.shape[1]))]
    embeddings = dict(zip(names, features.numpy().swapaxes(0, 1), strict=True))
    return write_results(
        folder,
        predictions,
        classes=model.classes,
        threshold=model.decision.threshold,
        record={**record, "score": model.decision.score.name, "dataset": dataset.describe()},
        image_paths=[sample["img_path"] for sample in samples_of(dataset)],
        embeddings={"rows": np.array(plotted_rows(len(dataset))), **embeddings},
        losses=losses,
    )


@LOOPS.register_module()
class OpenSetTestLoop(TestLoop):
    """MMEngine's test loop, on cached features where the backbone is frozen and the score needs no more."""

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        model = bare_model(runner)
        if model.frozen_backbone and not model.score_needs_images(model.decision.score):
            dataloader = with_cached_features(dataloader)
        super().__init__(runner, dataloader, evaluator, fp16)

    def run(self) -> dict[str, float]:
        if isinstance(self.dataloader.dataset, CachedFeatures):
            self.dataloader.dataset.fill(bound_model(self.runner))
        return super().run()


@HOOKS.register_module()
class ResultsHook(Hook):
    """Writes `metrics.json`, `predictions.csv` and the rest of a test's files into the work directory."""

    def before_test_epoch(self, runner: Runner) -> None:
        self._rows: list[tuple[int, int, float, torch.Tensor | None]] = []
        self._plotted = set(plotted_rows(len(runner.test_dataloader.dataset)))
        self._started = time.perf_counter()

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence[DataSample] = ()
    ) -> None:
        for sample in outputs:
            features = None
            if sample.sample_idx in self._plotted:
                features = torch.stack([sample.features, *sample.get("counterfactuals", ())]).cpu()
            self._rows.append((sample.sample_idx, int(sample.pred_label), sample.known_score, features))

    def after_test_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        seconds, dataset = time.perf_counter() - self._started, runner.test_dataloader.dataset
        rows = collect_results(self._rows, len(dataset), "cpu", str(Path(runner.work_dir, ".gathering")))
        if not is_main_process():
            return
        model = bound_model(runner)
        _, closest, scores, features = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
        record = training_record(runner.cfg, model)
        if not isinstance(dataset, CachedFeatures):
            record["images_per_second"] = len(dataset) / seconds / runner.world_size
        predictions = predictions_of(model.classes, samples_of(dataset), closest, scores)
        plotted = torch.stack([each for each in features if each is not None])
        write_test(
            runner.work_dir, model, dataset, predictions, plotted, record, runner.message_hub.get_info("history")
        )
        runner.logger.info(f"Wrote metrics.json and predictions.csv in {runner.work_dir}")


@HOOKS.register_module()
class OpenSetVisualizationHook(VisualizationHook):
    """Draws every `interval`-th photo, for `--show-dir` of MMPretrain's `tools/test.py`.

    The stock hook shows no rejection, gives unknown images the last class's name, and cannot draw cached features.
    """

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[DataSample]) -> None:
        self._draw(runner, "val", outputs, step=runner.epoch)

    def after_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[DataSample]) -> None:
        self._draw(runner, "test", outputs, step=0)

    def _draw(self, runner: Runner, part: str, outputs: Sequence[DataSample], step: int) -> None:
        if not self.enable:
            return
        dataset, classes = getattr(runner, f"{part}_dataloader").dataset, [*bound_model(runner).classes, UNKNOWN_NAME]
        for sample in outputs:
            if sample.sample_idx % self.interval:
                continue
            path = dataset.get_data_info(sample.sample_idx)["img_path"]
            name = f"{part}_{sample.sample_idx}_{Path(path).stem}"
            rejected = DataSample(gt_label=sample.gt_label).set_pred_label(UNKNOWN)
            self._visualizer.visualize_cls(
                np.array(load_image(path)),
                sample if sample.get("accepted", True) else rejected,
                classes,
                name=name,
                step=step,
                out_file=self.out_dir and str(Path(self.out_dir, f"{name}_{step}.png")),
                **self.draw_args,
            )
