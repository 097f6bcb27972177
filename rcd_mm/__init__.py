"""Image classifiers that can answer "unknown". Importing this package registers its parts with MMPretrain."""

import importlib
import random
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rcd_mm.bench.outside import evaluate_scores
    from rcd_mm.osr.estimator import KernelClassifier

# The libraries below add warning filters and draw random numbers as they are imported. Both are put back.
_random_state = random.getstate()
with warnings.catch_warnings():
    from rcd_mm import compat  # first: it must act before MMPretrain's models are imported

    compat.ignore_noisy_warnings()

    from rcd_mm import datasets, engine, evaluation, models  # noqa: F401
    from rcd_mm.apis.adopt import adopt
    from rcd_mm.apis.calibrate import calibrate
    from rcd_mm.apis.compare import compare
    from rcd_mm.apis.configs import CONFIGS
    from rcd_mm.apis.discover import discover
    from rcd_mm.apis.evaluate import evaluate
    from rcd_mm.apis.explain import explain
    from rcd_mm.apis.export import export
    from rcd_mm.apis.fit import fit
    from rcd_mm.apis.model import Model, load
    from rcd_mm.apis.update import update
    from rcd_mm.interop.inferencer import OpenSetInferencer
    from rcd_mm.interop.stock_tools import add_to_model_hub
    from rcd_mm.reviewing.review import review
    from rcd_runtime.data.catalogue import Catalogue
    from rcd_runtime.prediction import Prediction
    from rcd_runtime.utils.errors import RCDError
    from rcd_runtime.version import __version__

random.setstate(_random_state)
add_to_model_hub(CONFIGS)

__all__ = [
    "Catalogue",
    "KernelClassifier",
    "Model",
    "OpenSetInferencer",
    "Prediction",
    "RCDError",
    "__version__",
    "adopt",
    "calibrate",
    "compare",
    "discover",
    "evaluate",
    "evaluate_scores",
    "explain",
    "export",
    "fit",
    "load",
    "review",
    "update",
]


def __getattr__(name: str) -> Any:
    """Import these when they are first used, since they are slow to import and prediction needs neither."""
    modules = {"KernelClassifier": "rcd_mm.osr.estimator", "evaluate_scores": "rcd_mm.bench.outside"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(modules[name]), name)
