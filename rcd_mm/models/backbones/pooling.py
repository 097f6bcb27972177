"""One way to run the backbones of timm, transformers and MMPretrain, and to read a vector or a map from them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcd_mm.compat import cpu_autocast_enabled
from rcd_mm.models.backbones.timm_encoder import TimmEncoder
from rcd_mm.models.backbones.transformers_encoder import TransformersEncoder
from rcd_mm.models.precision import true_float32
from rcd_mm.osr.scores.base import is_exporting
from rcd_runtime.utils.errors import RCDError, cause_of

_PROBE_SIDE = 64


def encode(backbone: nn.Module, images: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    """The N x d vector in float32 and, if asked for, the N x d x h x w map of which it is the mean.

    Outside training the backbone computes in true float32, unless the caller has autocast on.
    """
    with fast_linear(images), nullcontext() if backbone.training else true_float32(images.device):
        if with_map and isinstance(backbone, TimmEncoder | TransformersEncoder):
            output = backbone.feature_map(images)
        else:
            output = backbone(images)
    return vector_and_map(output, with_map)


def vector_and_map(output: Any, with_map: bool) -> tuple[Tensor, Tensor | None]:
    """`encode`, from what the backbone returned."""
    if isinstance(output, tuple | list):
        output = output[-1]
    output = output.float()
    if output.ndim == 4:
        return output.mean((2, 3)), output if with_map else None
    if with_map:
        raise RCDError(
            "This head needs a feature map, but the backbone pools it. Set model.backbone.out_type='featmap' "
            "(ViT) or model.backbone.gap_before_final_norm=False (ConvNeXt)."
        )
    return (output.mean(1) if output.ndim == 3 else output), None


def feature_channels(backbone: nn.Module, with_map: bool) -> int:
    """The length of the backbone's vector. One that does not state it is run once on a blank image."""
    if stated := getattr(backbone, "map_channels" if with_map else "vector_channels", None):
        return stated
    height, width = _image_size(backbone)
    backbone.eval()
    try:
        with torch.no_grad():
            vector, _ = encode(backbone, torch.zeros(1, 3, height, width), with_map)
    except RCDError:
        raise
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RCDError(
            f"The backbone cannot take images of {width} x {height} pixels ({cause_of(error, 300)}). "
            "Choose another image size or backbone."
        ) from error
    backbone.train()
    return vector.shape[1]


def _image_size(backbone: nn.Module) -> tuple[int, int]:
    """The size that it was built for, if any. Swin keeps it only in its patch embedding."""
    stated = (getattr(part, name, None) for part in backbone.modules() for name in ("img_size", "init_input_size"))
    return to_2tuple(next(filter(None, stated), _PROBE_SIDE))


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is F.linear and len(args) == 3 and args[0].dtype == torch.float32:
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def fast_linear(inputs: Tensor) -> AbstractContextManager:
    """Send linear layers to oneDNN in float32 inference on x86. That operator has no gradient and no ONNX form.

    Torch sends them to MKL, which uses a fraction of an AMD processor's speed.
    """
    applies = (
        inputs.is_cpu
        and not (torch.is_grad_enabled() or is_exporting() or cpu_autocast_enabled())
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )
    return _OneDnnLinear() if applies else nullcontext()
