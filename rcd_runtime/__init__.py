"""The part of rcd_mm that needs no torch and no mm package: files, images, ONNX models, the server and `rcd` itself."""

import importlib
from typing import TYPE_CHECKING, Any

from rcd_runtime.utils.errors import RCDError
from rcd_runtime.version import __version__

if TYPE_CHECKING:
    from rcd_runtime.predict.drift import monitor
    from rcd_runtime.predict.loading import load
    from rcd_runtime.predict.sorting import sort_into
    from rcd_runtime.prediction import Prediction
    from rcd_runtime.server import serve

__all__ = ["Prediction", "RCDError", "__version__", "load", "monitor", "serve", "sort_into"]

_HOMES = {
    "Prediction": "prediction",
    "load": "predict.loading",
    "monitor": "predict.drift",
    "serve": "server",
    "sort_into": "predict.sorting",
}


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that `rcd --help` loads no large library."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
