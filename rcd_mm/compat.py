"""Every workaround for the age of the mm stack. Nothing else in the package patches anything."""

import warnings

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
