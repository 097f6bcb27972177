"""A classifier's parts as graphs. Each takes N x 3 x H x W pixels in RGB, as float32 from 0 to 255."""

from copy import copy

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rcd_mm.exporting.graphs import traced
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_runtime.predict.onnx_model import PLAIN_OUTPUTS, PORTABLE_OUTPUTS
from rcd_runtime.utils.constants import UNKNOWN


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


class Judge(nn.Module):
    """From the backbone's input to the outputs of a file."""

    def __init__(self, classifier: OpenSetClassifier, portable: bool) -> None:
        super().__init__()
        # The score is no part of the classifier's modules, and the exporter must find its tensors.
        self.classifier, self.score, self.portable = classifier, classifier.decision.score, portable

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        (outputs, _), scores, (labels, accepted, confidences) = self.classifier.predict_batch(inputs)
        if not self.portable:
            return labels, scores, outputs.logits
        verdicts = (accepted.float() + (labels != UNKNOWN).float()).long()
        return labels, scores, outputs.logits, scores * torch.nan if confidences is None else confidences, verdicts


def judge_graph(judge: nn.Module, example: Tensor, portable: bool) -> ir.Model:
    return traced(judge, example, "inputs", PORTABLE_OUTPUTS if portable else PLAIN_OUTPUTS)
