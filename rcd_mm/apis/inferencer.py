"""A saved model behind MMPretrain's inferencer interface."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import default_collate
from mmpretrain.apis import ImageClassificationInferencer
from mmpretrain.structures import DataSample

from rcd_mm.apis.model import load_classifier
from rcd_mm.datasets import find_images, load_image
from rcd_mm.datasets.names import UNKNOWN_NAME
from rcd_mm.engine.images import Preprocessing, batched, prefetched, stack_pixels
from rcd_mm.osr.outputs import UNKNOWN


class OpenSetInferencer(ImageClassificationInferencer):
    """As in MMPretrain, arrays are BGR and each result is a dictionary. A rejected image has the `pred_label` -1 and
    the `pred_class` "unknown". Results also hold `known`, `closest`, `known_score` and `threshold`.
    """

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        classifier, _ = load_classifier(model, device)
        classifier._config = Config({"test_pipeline": classifier.pipeline})
        # The last name is the one that the label -1 draws.
        super().__init__(classifier, pretrained=False, classes=[*classifier.classes, UNKNOWN_NAME])

    def _init_pipeline(self, cfg: Config) -> Callable:
        return Preprocessing(cfg.test_pipeline)

    def _inputs_to_list(self, inputs: Any) -> list:
        if isinstance(inputs, str | Path):
            return find_images([inputs])
        return list(inputs) if isinstance(inputs, list | tuple) else [inputs]

    def preprocess(self, inputs: list, batch_size: int = 1) -> Iterator[dict[str, Any]]:
        images = prefetched(lambda image: self.pipeline({"img": _swap_channels(image)}), inputs)
        for batch in batched(images, batch_size):
            yield default_collate([{"inputs": pixels} for pixels in stack_pixels(batch)])

    @torch.no_grad()
    def forward(self, inputs: dict[str, Any], **kwargs: Any) -> list[DataSample]:
        samples = self.model.test_step(inputs)
        for sample in samples:
            sample.closest_label = int(sample.pred_label)
            if not sample.get("accepted", True):
                sample.pred_label = torch.full_like(sample.pred_label, UNKNOWN)
        return samples

    def visualize(self, ori_inputs: list, preds: list[DataSample], **options: Any) -> Any:
        if not (options.get("show") or options.get("show_dir")):
            return None
        # The stock method reads files with OpenCV, and would print the last class's probability beside "unknown".
        images = [np.array(load_image(_swap_channels(image))) for image in ori_inputs]
        return super().visualize(images, [DataSample(pred_label=sample.pred_label) for sample in preds], **options)

    def postprocess(self, preds: list[DataSample], visualization: Any, return_datasamples: bool = False) -> list:
        if return_datasamples:
            return preds
        return [
            {
                "pred_scores": sample.pred_score.cpu().numpy(),
                "pred_label": int(sample.pred_label),
                "pred_score": float(sample.pred_score.max()),
                "pred_class": self.classes[int(sample.pred_label)],
                "known": sample.get("accepted", True),
                "closest": self.classes[sample.closest_label],
                "known_score": sample.known_score,
                "threshold": sample.get("threshold"),
            }
            for sample in preds
        ]


def _swap_channels(image: Any) -> Any:
    is_colour = isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] >= 3
    return image[..., [2, 1, 0, *range(3, image.shape[2])]] if is_colour else image
