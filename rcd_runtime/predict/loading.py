"""Loading a model folder or an ONNX file. Each engine is imported only when a model needs it."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rcd_runtime.utils.errors import RCDError

if TYPE_CHECKING:
    from rcd_runtime.predict.base_model import BaseModel

PRECISIONS = ("fp32", "bf16")
FOLDER_FILES = ("model.safetensors", "model.json")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def load(path: str | Path, device: str | None = None, precision: str = "fp32") -> "BaseModel":
    """The model in an ONNX file, which needs no torch, or in a folder that `fit` or `train` wrote."""
    path = Path(path).expanduser()
    if not path.exists():
        raise RCDError(f"There is no model {path}. Name the folder that `rcd fit` wrote, or an .onnx file.")
    if is_onnx(path):
        if device not in (None, "cpu") or precision != "fp32":
            raise RCDError("An ONNX file runs on the CPU as it was exported. Leave out the device and the precision.")
        return importlib.import_module("rcd_runtime.predict.onnx_model").OnnxModel(path)
    if not (find_spec("rcd_mm") and find_spec("torch")):
        raise RCDError(f"{path} is no .onnx file, and a model folder needs rcd_mm and torch, which are not installed.")
    return importlib.import_module("rcd_mm").load(path, device, precision)
