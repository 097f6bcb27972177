"""Seeding the processes that load data."""

import random

import numpy as np
import torch
from mmengine.registry import FUNCTIONS


@FUNCTIONS.register_module()
def seed_worker(worker_id: int) -> None:
    """Seed NumPy and `random` from the seed that PyTorch gave this worker, which is new each epoch.

    MMEngine's default gives a worker the same seed every epoch, and so the same augmentations.
    """
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)
