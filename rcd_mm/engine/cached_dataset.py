"""A frozen backbone's cached vectors in the place of images: the data set, and the test loop that chooses it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.runner import Runner, TestLoop
from mmpretrain.registry import DATASETS, LOOPS
from mmpretrain.structures import DataSample
from torch import Tensor

from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.run_state import bare_model, predictor_of, state_of
from rcd_mm.features.batches import Preprocessing, stack_pixels
from rcd_mm.features.predictor import Columns, Predictor, over_ranks
from rcd_runtime.data.samples import Sample
from rcd_runtime.images.batches import read_in_batches


class CachedFeatures(torch.utils.data.Dataset):
    """Yields each image's vector, or a random one of its `views`. Call `fill` once the model has its weights."""

    def __init__(self, dataset_cfg: dict[str, Any], views: int = 1) -> None:
        self.dataset = DATASETS.build(dataset_cfg)
        self.pipeline = dataset_cfg["pipeline"]
        self.views = views
        self.metainfo = self.dataset.metainfo
        self.labels, self.describe = self.dataset.labels, self.dataset.describe
        self.get_data_info = self.dataset.get_data_info
        self.samples = samples_of(self.dataset)
        self.columns: Columns = {}
        # Making these anew at each read would take a sixth of a training step.
        self._data_samples = [
            DataSample(
                metainfo={"sample_idx": at, "tier": sample.tier, "attribute": sample.attribute},
                gt_label=torch.tensor([sample.label]),
            )
            for at, sample in enumerate(self.samples)
        ]

    def fill(self, predictor: Predictor, thumbnail_side: int | None = None) -> None:
        def work(samples: Sequence[Sample]) -> Columns:
            columns = {"vectors": predictor.cache.vectors(samples, self.pipeline, self.views)}
            if thumbnail_side:
                columns["thumbnails"] = _thumbnails(samples, predictor.model.pipeline, thumbnail_side)
            return columns

        self.columns = over_ranks(work, self.samples)
        for data_sample, thumbnail in zip(self._data_samples, self.columns.get("thumbnails", ()), strict=False):
            data_sample.thumbnail = thumbnail

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        view = int(torch.randint(self.views, ())) if self.views > 1 else 0
        return {"inputs": self.columns["vectors"][index, view], "data_samples": self._data_samples[index]}


def _thumbnails(samples: Sequence[Sample], pipeline: Sequence[dict[str, Any]], side: int) -> Tensor:
    """N x 3 x side x side in RGB, for a head that reconstructs its image."""
    batches = read_in_batches(Preprocessing(pipeline), map(Sample.info, samples))
    small = [F.interpolate(stack_pixels(batch.whole()).float(), side, mode="area").round().byte() for batch in batches]
    return torch.cat(small).flip(1)


def with_cached_features(dataloader_cfg: dict[str, Any], views: int = 1) -> dict[str, Any]:
    """The loader's config, on cached vectors. They are in memory, so worker processes would only slow them down."""
    dataset = CachedFeatures(dataloader_cfg["dataset"], views)
    return {**dataloader_cfg, "dataset": dataset, "num_workers": 0, "persistent_workers": False}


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
