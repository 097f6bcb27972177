"""A classifier's parts as graphs. Each takes N x 3 x H x W pixels in RGB, as float32 from 0 to 255."""

from copy import copy

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rcd_mm.exporting.graphs import traced
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_runtime.predict.onnx_model import PLAIN_OUTPUTS, PORTABLE_OUTPUTS


class Normalise(nn.Module):
    def __init__(self, classifier: OpenSetClassifier) -> None:
        super().__init__()
        # The preprocessor is written for BGR.
        self.preprocessor = copy(classifier.data_preprocessor)
        self.preprocessor.to_rgb = not self.preprocessor.to_rgb

    def forward(self, pixels: Tensor) -> Tensor:
        return self.preprocessor.normalise(pixels)


class Encode(nn.Module):
    """From pixels to the backbone's vector, or to its map if the head needs one."""

    def __init__(self, classifier: OpenSetClassifier) -> None:
        super().__init__()
        self.normalise, self.classifier = Normalise(classifier), classifier

    def forward(self, pixels: Tensor) -> Tensor:
        vector, feature_map = self.classifier.encode(self.normalise(pixels))
        return vector if feature_map is None else feature_map


class Predict(nn.Module):
    """From the backbone's input to the outputs of a file."""

    def __init__(self, classifier: OpenSetClassifier, portable: bool) -> None:
        super().__init__()
        # The score is no part of the classifier's modules, and the exporter must find its tensors.
        self.classifier, self.score, self.portable = classifier, classifier.decision.score, portable

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        batch = self.classifier.predict_batch(inputs)
        if self.portable and batch.confidences is None:
            batch = batch._replace(confidences=batch.scores * torch.nan)
        return tuple(batch) if self.portable else batch[: len(PLAIN_OUTPUTS)]


def predict_graph(module: nn.Module, example: Tensor, portable: bool) -> ir.Model:
    return traced(module, example, "inputs", PORTABLE_OUTPUTS if portable else PLAIN_OUTPUTS)
