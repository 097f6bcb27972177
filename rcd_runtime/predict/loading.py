"""Loading a model folder or an ONNX file. Each engine is imported only when a model needs it."""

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
    """Load a model, whose `predict` then answers for images.

    Args:
        path: A file from `rcd export`, which needs only onnxruntime, or a folder from `rcd fit` or `rcd train`,
            which needs rcd_mm and torch.
        device: For a folder, such as "cpu", "cuda:1" or "mps". The default is a GPU if there is one.
        precision: For a folder, "fp32", or "bf16", which is faster on recent hardware and moves the scores a little.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise RCDError(f"There is no model {path}. Name the folder that `rcd fit` wrote, or an .onnx file.")
    if is_onnx(path):
        if device not in (None, "cpu") or precision != "fp32":
            raise RCDError("An ONNX file runs on the CPU as it was exported. Leave out the device and the precision.")
        from rcd_runtime.predict.onnx_model import OnnxModel

        return OnnxModel(path)
    from importlib.metadata import entry_points

    try:
        load_folder = entry_points(group="rcd.loaders")["folder"].load()
    except (KeyError, ModuleNotFoundError) as error:
        raise RCDError(
            f"{path} is no .onnx file, and a model folder needs rcd_mm and torch. Install them with pip."
        ) from error
    return load_folder(path, device, precision)
