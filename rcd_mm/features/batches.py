"""A model's pipeline and batches of its pixels as tensors, outside any data loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from mmpretrain.registry import TRANSFORMS
from torch import Tensor

from rcd_mm.compat import building_parts
from rcd_mm.store.plain_config import SIZE_KEYS
from rcd_runtime.images import batches
from rcd_runtime.images.batches import BATCH_SIZE

Item = TypeVar("Item")


class Preprocessing:
    """A pipeline without its packing step: from `Sample.info` to an H x W x 3 BGR array."""

    def __init__(self, pipeline: Sequence[dict[str, Any]]) -> None:
        with building_parts():
            self.steps = [TRANSFORMS.build(_with_tuples(step)) for step in pipeline if "Pack" not in step["type"]]

    def __call__(self, info: dict[str, Any]) -> np.ndarray:
        info = dict(info)
        for step in self.steps:
            info = step(info)
        return info["img"]


def _with_tuples(step: dict[str, Any]) -> dict[str, Any]:
    """The step with its pairs as tuples again. JSON turns them into lists, and MMCV takes only tuples."""
    return {
        **step,
        **{key: tuple(step[key]) for key in (*SIZE_KEYS, "scale_factor") if isinstance(step.get(key), list)},
    }


class Batch(batches.Batch[Item]):
    def pixels(self) -> Tensor:
        """The pixels of all items as one tensor. It raises the first fault."""
        return stack_pixels(self.whole())


def read_in_batches(
    prepare: Callable[[Item], np.ndarray], items: Iterable[Item], size: int = BATCH_SIZE, in_threads: bool = True
) -> Iterator[Batch[Item]]:
    """`rcd_runtime.images.batches.read_in_batches`, whose batches can become tensors."""
    return (Batch(**vars(batch)) for batch in batches.read_in_batches(prepare, items, size, in_threads))


def stack_pixels(images: Sequence[np.ndarray]) -> Tensor:
    """N x 3 x H x W, which lies in memory channels last."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
