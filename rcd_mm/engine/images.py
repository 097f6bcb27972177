"""Running images through a model's own preprocessing, outside any data loader."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from mmpretrain.registry import TRANSFORMS
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")
Sample = dict[str, Any]

BATCH_SIZE = 32
SIZE_KEYS = ("short_side", "crop_size", "scale", "size")
_MAX_THREADS = 8


def _build_step(step: dict[str, Any]) -> Any:
    """Under any default scope. JSON turns pairs into lists, and MMCV takes only tuples."""
    pairs = {key: tuple(step[key]) for key in (*SIZE_KEYS, "scale_factor") if isinstance(step.get(key), list)}
    return TRANSFORMS.build({**step, **pairs, "_scope_": "mmpretrain"})


class Preprocessing:
    """A pipeline without its packing step: from a sample to an H x W x 3 BGR array."""

    def __init__(self, pipeline: Sequence[dict[str, Any]]) -> None:
        self.steps = [_build_step(step) for step in pipeline if "Pack" not in step["type"]]

    def __call__(self, sample: Sample) -> np.ndarray:
        sample = dict(sample)
        for step in self.steps:
            sample = step(sample)
        return sample["img"]


def stack_pixels(images: Sequence[np.ndarray]) -> Tensor:
    """N x 3 x H x W, which lies in memory channels last."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def prefetched(work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 2 * BATCH_SIZE) -> Iterator[Result]:
    """`map` in threads, so that images decode while the network runs. At most `ahead` results wait in memory."""
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
