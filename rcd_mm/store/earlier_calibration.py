"""What a calibration replaces, as one file beside the model. The network and the training vectors stay out of it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from pydantic_core import to_json
from torch import Tensor

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.store.description import ModelDescription
from rcd_mm.store.model_folder import (
    EARLIER_CALIBRATION_FILE,
    decision_settings,
    model_tensors,
    restore_decision,
    tensor_bytes,
    under,
)
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

_CHECK = "calibration_crc32"
"""Of the file's other tensors and the network's, so it shows both damage and a file of another model."""


def calibration_bytes(model: OpenSetClassifier, features: bytes | None) -> bytes:
    """The file's contents for the model as it is now. `features` are those of its `features.safetensors`."""
    settings = to_json(decision_settings(model.decision) | {"score": model.decision.score.spec()})
    tensors = model_tensors(model) | {"settings": torch.frombuffer(bytearray(settings), dtype=torch.uint8)}
    stored = safetensors.torch.load(features) if features else {}
    tensors |= {f"features.{name}": value for name, value in stored.items() if name != "vectors"}
    kept = {name: value for name, value in tensors.items() if not name.startswith("network.")}
    return tensor_bytes(kept | {_CHECK: _checksum(tensors)})


def restore_calibration(
    model: OpenSetClassifier, description: ModelDescription, folder: Path, features: bytes | None
) -> bytes | None:
    """Give the model the earlier calibration in its folder. Returns its `features` as they were then."""
    path = folder / EARLIER_CALIBRATION_FILE
    if not path.is_file():
        raise RCDError(f"The model in {folder} has no calibration to undo: none was replaced since its fit or update.")
    network = {name: value for name, value in model_tensors(model).items() if name.startswith("network.")}
    try:
        tensors = safetensors.torch.load(limits.ARRAY_FILE.read(path))
    except safetensors.SafetensorError:
        tensors = {}
    if _CHECK not in tensors or tensors.pop(_CHECK) != _checksum(tensors | network):
        raise RCDError(f"{path} is damaged, or belongs to another model. Calibrate on the earlier photos instead.")
    settings = json.loads(tensors["settings"].numpy().tobytes())
    model.decision = replace(model.decision, score=model.build_score(settings.pop("score")))
    restore_decision(model, ModelDescription.model_validate(description.model_dump() | settings), tensors)
    if not (features and (earlier := under("features.", tensors))):
        return None
    return tensor_bytes(earlier | {"vectors": safetensors.torch.load(features)["vectors"]})


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor(zlib.crc32(tensor_bytes(tensors)))
