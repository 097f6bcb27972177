"""A model's pipeline and its pixels as tensors, outside any data loader."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from mmpretrain.registry import TRANSFORMS
from torch import Tensor, nn

from rcd_mm.compat import building_parts
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.store.plain_config import SIZE_KEYS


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


def stack_pixels(images: Sequence[np.ndarray]) -> Tensor:
    """N x 3 x H x W, which lies in memory channels last."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


class Normalise(nn.Module):
    """From N x 3 x H x W pixels in RGB, as float32 from 0 to 255, to the backbone's input."""

    def __init__(self, classifier: OpenSetClassifier) -> None:
        super().__init__()
        # The preprocessor is written for BGR.
        self.preprocessor = copy(classifier.data_preprocessor)
        self.preprocessor.to_rgb = not self.preprocessor.to_rgb

    def forward(self, pixels: Tensor) -> Tensor:
        return self.preprocessor.normalise(pixels)
