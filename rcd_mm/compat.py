"""Every workaround for the age of the mm stack. Nothing else in the package patches anything."""

import pkgutil
import sys
import warnings
from importlib.util import find_spec
from typing import Any

import mmpretrain.utils.dependency
import numpy as np
import torch

# Torch declares no such limit, so pip upgrades NumPy under it for the sake of OpenCV.
if torch.__version__ < "2.3" and not np.__version__.startswith("1."):
    raise ImportError(f'torch {torch.__version__} cannot use NumPy {np.__version__}. Run: pip install "numpy<2"')

# mmcv-lite has no compiled operators and says so at each start; nothing here uses them.
warnings.filterwarnings("ignore", message="Fail to import ``MultiScaleDeformableAttention``")
# MMPretrain's ColorJitter passes mmcv an argument that it warns of, on every image.
warnings.filterwarnings("ignore", message="Only use 'alpha' for pillow backend")
# MMEngine passes this argument, and every rank would warn of it at every stage.
warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
# From Python 3.12, MMPretrain's regular expressions warn whenever they are compiled from source.
warnings.filterwarnings("ignore", category=SyntaxWarning, module=".*mmpretrain")

if sys.version_info >= (3, 14):
    # Python dropped this function, with which every MMEngine runner asks whether mmcv has its compiled operators.
    pkgutil.find_loader = lambda name: getattr(find_spec(name), "loader", None)

if mmpretrain.utils.dependency.WITH_MULTIMODAL:
    import transformers.modeling_utils

    # MMPretrain's BLIP needs this function. Where transformers has dropped it, importing any model would crash.
    if not hasattr(transformers.modeling_utils, "apply_chunking_to_forward"):
        mmpretrain.utils.dependency.WITH_MULTIMODAL = False


def cpu_autocast_enabled() -> bool:
    """Torch 2.4 changed how this is asked."""
    return torch.is_autocast_enabled("cpu") if torch.__version__ >= "2.4" else torch.is_autocast_cpu_enabled()


def excuse_rebuilt_tables(module: torch.nn.Module, keys: Any) -> None:
    """A hook for after `load_state_dict`. SwinV2 drops these tables as it loads, and torch then finds them missing."""
    tables = ("relative_position_index", "relative_coords_table")
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(tables)]
