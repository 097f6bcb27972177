"""The randomness of a data loader: which images an epoch draws, and the seeds of its workers."""

import math
import random
from collections.abc import Iterator

import numpy as np
import torch
from mmengine.dist import get_dist_info, sync_random_seed
from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATA_SAMPLERS
from torch.utils.data import Sampler

from rcd_mm.datasets.base import OpenSetDataset
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.errors import RCDError


@DATA_SAMPLERS.register_module()
class EvenClassSampler(Sampler[int]):
    """Draws equally from every class, about `len(dataset)` times an epoch. Unknown images count as one class.

    Each class is an endless series of permutations of its images, and an epoch takes the next stretch of it. So a
    large class shows all its images before any comes again, even when that takes several epochs.
    """

    def __init__(self, dataset: OpenSetDataset, shuffle: bool = True, seed: int | None = None) -> None:
        """Both samplers take these arguments.

        Args:
            dataset: An open-set data set. The data loader passes it.
            shuffle: Whether to draw in a random order, which is new each epoch.
            seed: The seed of that order. By default all processes agree on a random one.
        """
        self.rank, self.world_size = get_dist_info()
        self.shuffle = shuffle
        self.seed = sync_random_seed() if seed is None else seed
        self.epoch = 0
        labels = np.asarray(dataset.labels())
        self._members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self._draws_per_class = round(len(dataset) / max(len(self._members), 1))

    def __len__(self) -> int:
        return math.ceil(self._draws_per_class * len(self._members) / self.world_size)

    def __iter__(self) -> Iterator[int]:
        draws = np.array([self._draw(index) for index in range(len(self._members))], dtype=np.int64).T.ravel()
        if self.shuffle:
            draws = np.random.default_rng([self.seed, 0, self.epoch]).permutation(draws)
        # Every rank must take the same number of steps, so the first draws fill the last round.
        padded = np.resize(draws, len(self) * self.world_size)
        return iter(padded[self.rank :: self.world_size].tolist())

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _draw(self, class_index: int) -> np.ndarray:
        members = self._members[class_index]
        first_cycle, offset = divmod(self.epoch * self._draws_per_class, len(members))
        cycles = range(first_cycle, first_cycle + math.ceil((offset + self._draws_per_class) / len(members)))
        series = [
            np.random.default_rng([self.seed, 1 + class_index, cycle]).permutation(members) if self.shuffle else members
            for cycle in cycles
        ]
        return np.concatenate(series)[offset : offset + self._draws_per_class]


@DATA_SAMPLERS.register_module()
class PairedBackgroundSampler(EvenClassSampler):
    """Draws each known image once an epoch, and a background image after each, so that half a batch is known."""

    def __init__(self, dataset: OpenSetDataset, shuffle: bool = True, seed: int | None = None) -> None:
        super().__init__(dataset, shuffle, seed)
        is_known = np.asarray(dataset.labels()) != UNKNOWN
        if is_known.all():
            raise RCDError("PairedBackgroundSampler needs background images. Pass --background FOLDER.")
        self._members = [np.flatnonzero(is_known), np.flatnonzero(~is_known)]
        self._draws_per_class = int(is_known.sum())

    def __len__(self) -> int:
        return 2 * math.ceil(self._draws_per_class / self.world_size)

    def __iter__(self) -> Iterator[int]:
        pairs = np.resize(np.stack([self._draw(0), self._draw(1)], axis=1), (len(self) // 2 * self.world_size, 2))
        return iter(pairs[self.rank :: self.world_size].ravel().tolist())


@FUNCTIONS.register_module()
def seed_worker(worker_id: int) -> None:
    """Seed NumPy and `random` from the seed that PyTorch gave this worker, which is new each epoch.

    MMEngine's default gives a worker the same seed every epoch, and so the same augmentations.

    Args:
        worker_id: The worker's index, which the data loader passes. PyTorch's seed depends on it already.
    """
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)
