"""A data set that yields a frozen backbone's cached vectors in the place of images."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import DATASETS
from mmpretrain.structures import DataSample
from torch import Tensor

from rcd_mm.datasets.base import samples_of
from rcd_mm.features.batches import Preprocessing, read_in_batches
from rcd_mm.features.predictor import Columns, Predictor, over_ranks
from rcd_runtime.data.samples import Sample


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
            DataSample(metainfo={"sample_idx": at, "tier": sample.tier}, gt_label=torch.tensor([sample.label]))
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
    small = [F.interpolate(batch.pixels().float(), side, mode="area").round().byte() for batch in batches]
    return torch.cat(small).flip(1)


def with_cached_features(dataloader_cfg: dict[str, Any], views: int = 1) -> dict[str, Any]:
    """The loader's config, on cached vectors. They are in memory, so worker processes would only slow them down."""
    dataset = CachedFeatures(dataloader_cfg["dataset"], views)
    return {**dataloader_cfg, "dataset": dataset, "num_workers": 0, "persistent_workers": False}
