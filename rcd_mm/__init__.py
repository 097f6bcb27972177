"""Image classifiers that can answer "unknown". Importing this package registers its parts with MMPretrain."""

from rcd_mm import compat  # noqa: F401  (first: it must act before MMPretrain's models are imported)

# isort: split
from rcd_mm import datasets, engine, evaluation, models  # noqa: F401
from rcd_mm.apis.adopt import adopt
from rcd_mm.apis.calibrate import calibrate
from rcd_mm.apis.evaluate import evaluate
from rcd_mm.apis.export import export
from rcd_mm.apis.fit import fit
from rcd_mm.apis.inferencer import OpenSetInferencer
from rcd_mm.apis.model import Model, Prediction, load
from rcd_mm.errors import RCDError
from rcd_mm.version import __version__

__all__ = [
    "Model",
    "OpenSetInferencer",
    "Prediction",
    "RCDError",
    "__version__",
    "adopt",
    "calibrate",
    "evaluate",
    "export",
    "fit",
    "load",
]
