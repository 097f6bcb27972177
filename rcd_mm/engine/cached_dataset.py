"""A data set that yields a frozen backbone's cached vectors in the place of images."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import DATASETS
from mmpretrain.structures import DataSample
from torch import Tensor

from rcd_mm.engine.collect import Columns, over_ranks, samples_of
from rcd_mm.engine.feature_cache import cached_vectors
from rcd_mm.engine.images import Preprocessing, Sample, prefetched, stack_pixels
from rcd_mm.models.classifiers.open_set import OpenSetClassifier


class CachedFeatures(torch.utils.data.Dataset):
    """Call `fill` once the model has its weights. With several `views`, each read draws one of them."""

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
            DataSample(metainfo={"sample_idx": at, "tier": sample["tier"]}, gt_label=torch.tensor([sample["gt_label"]]))
            for at, sample in enumerate(self.samples)
        ]

    def fill(self, model: OpenSetClassifier, thumbnail_side: int | None = None) -> None:
        def work(samples: Sequence[Sample]) -> Columns:
            columns = {"vectors": cached_vectors(model, samples, self.pipeline, self.views)}
            if thumbnail_side:
                columns["thumbnails"] = _thumbnails(samples, model.pipeline, thumbnail_side)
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
    images = prefetched(Preprocessing(pipeline), samples)
    small = [F.interpolate(stack_pixels([image]).float(), side, mode="area").round().byte() for image in images]
    return torch.cat(small).flip(1)


def with_cached_features(dataloader_cfg: dict[str, Any], views: int = 1) -> dict[str, Any]:
    """The vectors are in memory, so worker processes would only slow them down."""
    dataset = CachedFeatures(dataloader_cfg["dataset"], views)
    return {**dataloader_cfg, "dataset": dataset, "num_workers": 0, "persistent_workers": False}
