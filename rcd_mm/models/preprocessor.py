"""Normalisation, which cached features skip."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.models import ClsDataPreprocessor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


@MODELS.register_module()
class OpenSetDataPreprocessor(ClsDataPreprocessor):
    """MMPretrain's preprocessor, with ImageNet's statistics by default. It takes BGR, as the loaders give it.

    Args:
        mean: What to subtract from each channel, from 0 to 255, in the order that the backbone reads them.
        std: What to divide by then.
        to_rgb: Whether the backbone reads red, green and blue.
        kwargs: The other arguments of MMPretrain's `ClsDataPreprocessor`.
    """

    def __init__(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        to_rgb: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(mean=mean, std=std, to_rgb=to_rgb, **kwargs)

    def normalise(self, images: Tensor) -> Tensor:
        """Turn N x 3 x H x W pixels in BGR into the input that the backbone wants."""
        return super().forward({"inputs": images})["inputs"]

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        if isinstance(data["inputs"], Tensor) and data["inputs"].ndim == 2:
            return {"inputs": self.cast_data(data["inputs"]), "data_samples": data.get("data_samples")}
        # MMPretrain would one-hot encode at test too, where unknown images have the label -1.
        self.to_onehot = training and self.batch_augments is not None
        if training and self.device.type == "cuda":
            self._send_labels(data.get("data_samples") or [])
        return super().forward(data, training)

    def _send_labels(self, samples: Sequence[Any]) -> None:
        """Move the labels in one copy that does not wait for the GPU, as MMPretrain's would."""
        if samples and isinstance(samples[0], DataSample) and "gt_label" in samples[0]:
            labels = [sample.gt_label for sample in samples]
            moved = torch.cat(labels).to(self.device, non_blocking=True)
            for sample, label in zip(samples, moved.split([len(each) for each in labels]), strict=True):
                sample.gt_label = label
