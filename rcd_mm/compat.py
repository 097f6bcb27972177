"""Every workaround for the age of the mm stack. Nothing else in the package patches anything."""

import warnings
from typing import Any

import mmpretrain.utils.dependency
import torch

# mmcv-lite has no compiled operators and says so at each start; nothing here uses them.
warnings.filterwarnings("ignore", message="Fail to import ``MultiScaleDeformableAttention``")
# MMPretrain's ColorJitter passes mmcv an argument that it warns of, on every image.
warnings.filterwarnings("ignore", message="Only use 'alpha' for pillow backend")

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
