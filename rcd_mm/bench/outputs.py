"""A trained network's features and logits for all images of its run, from which most scores can be computed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rcd_mm.features.predictor import Columns, Predictor, labels_of
from rcd_mm.fitting.calibration import score_inputs
from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_mm.osr.scores import FitData, Score
from rcd_mm.store.ownership import claim
from rcd_runtime.data.samples import Sample
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes

OUTPUTS_FILE = "outputs.safetensors"
TRAINING, HELD_OUT, TEST = "training", "held_out", "test"


@dataclass(frozen=True)
class RunOutputs:
    tensors: dict[str, Tensor]
    """`PART.features`, `.logits`, `.labels` and any `.head_score`, and any `layer.weight` and `layer.bias`."""
    tested: list[Sample]

    @classmethod
    def compute(cls, predictor: Predictor, parts: dict[str, Sequence[Sample]]) -> "RunOutputs":
        model, tensors = predictor.model, Columns()

        def outputs_of(inputs: Tensor) -> Columns:
            return {name: each for name, each in model.infer(inputs)._asdict().items() if each is not None}

        for part, samples in parts.items():
            if samples:
                needs_images = part != TRAINING and model.head.needs_map and model.head.has_own_score
                columns = predictor.collect(samples, outputs_of, needs_images) | {"labels": labels_of(samples)}
                tensors |= {f"{part}.{name}": column for name, column in columns.items()}
        if layer := model.head.last_layer():
            tensors |= {f"layer.{name}": each.detach().cpu().clone() for name, each in layer._asdict().items()}
        return cls(tensors, list(parts[TEST]))

    @classmethod
    def read(cls, folder: Path) -> "RunOutputs":
        try:
            tensors = safetensors.torch.load_file(folder / OUTPUTS_FILE)
        except safetensors.SafetensorError as error:
            raise RCDError(f"{folder / OUTPUTS_FILE} is damaged ({error}). Delete it, and it is made again.") from error
        rows = json.loads(tensors.pop("test.images").numpy().tobytes())
        return cls(tensors, [Sample(path, name, label_name=label, tier=tier) for path, name, label, tier in rows])

    def write(self, folder: Path) -> None:
        rows = json.dumps([[each.path or "", each.id, each.label_name, each.tier] for each in self.tested])
        images = torch.frombuffer(bytearray(rows.encode()), dtype=torch.uint8)
        claim(folder, [OUTPUTS_FILE])
        write_bytes(folder / OUTPUTS_FILE, safetensors.torch.save(self.tensors | {"test.images": images}))

    def has(self, part: str) -> bool:
        return f"{part}.logits" in self.tensors

    def of(self, part: str) -> Outputs:
        features, logits = (self.tensors[f"{part}.{name}"] for name in ("features", "logits"))
        return Outputs(features, logits, self.tensors.get(f"{part}.head_score"))

    def suit(self, score: Score) -> bool:
        lacks_layer = score.needs_last_layer and "layer.weight" not in self.tensors
        return not lacks_layer and (not score.needs_head_score or self.of(TEST).head_score is not None)

    def fit_data(self, classes: Sequence[str], seed: int) -> FitData:
        layer = [self.tensors[key] for key in ("layer.weight", "layer.bias") if key in self.tensors]
        labels = self.tensors[f"{TRAINING}.labels"]
        return score_inputs(self.of(TRAINING), labels, classes, LinearLayer(*layer) if layer else None, seed)
