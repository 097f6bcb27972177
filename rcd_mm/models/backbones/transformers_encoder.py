"""A vision model of `transformers` as a backbone."""

import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.utils import to_2tuple
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rcd_mm.models.backbones.transformers_library import build_network, fill_network, published_weights
from rcd_mm.models.backbones.weights import WithoutRandomWeights, read_weights, reading_weights_file
from rcd_runtime.utils.errors import RCDError, cause_of


@MODELS.register_module()
class TransformersEncoder(nn.Module):
    """Gives the model's pooled output. If it has none, that is its class token, or else the mean of its last layer.

    `choose_backbone` writes this config from a model's name.

    Args:
        architecture: The `model_type` and its settings. They are all that a stored model needs to be built.
        hub_name: The model on the hub, or its folder. A stored model does not keep it.
        pretrained: True for the published weights, a file's path, or False for random weights.
            They are read when training starts.
        img_size: The image side.
        bgr: Whether the model was trained on blue, green and red, in that order.
        with_cp: Gradient checkpointing, which saves memory by computing each block again in the backward pass.
    """

    def __init__(
        self,
        architecture: Mapping[str, Any],
        hub_name: str | None = None,
        pretrained: bool | str = True,
        img_size: int = 224,
        bgr: bool = False,
        with_cp: bool = False,
    ) -> None:
        super().__init__()
        self.hub_name, self.pretrained, self.img_size, self.bgr = hub_name, pretrained, img_size, bgr
        with WithoutRandomWeights() if pretrained else nullcontext():
            self.network = build_network(architecture)
        if with_cp:
            if not self.network.supports_gradient_checkpointing:
                raise RCDError("transformers has no gradient checkpointing for this backbone. Remove with_cp.")
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        # ViT's pooler is a layer that its classifier skips, and most published files have no weights for it.
        if hasattr(getattr(self.network, "pooler", None), "dense"):
            self.network.pooler = None
        weights = {name.rpartition(".")[2]: weight for name, weight in self.network.named_parameters()}
        if "mask_token" in weights:  # It gets no gradient, for which distributed training would wait.
            weights["mask_token"].requires_grad_(False)
        self.has_class_token = "cls_token" in weights
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        self.table_size = to_2tuple(architecture.get("image_size")) if can_resize else None

    def init_weights(self) -> None:
        """Read the first weights."""
        if not self.pretrained:
            print_log(f"{self.hub_name or 'The backbone'} starts from random weights, as asked.", "current")
            return
        if isinstance(self.pretrained, str):
            with reading_weights_file(self.pretrained):
                source, fault = self.pretrained, fill_network(self.network, read_weights(self.pretrained))
        elif self.hub_name:
            source, fault = self.hub_name, fill_network(self.network, published_weights(self.hub_name))
        else:
            raise RCDError("The backbone names no weights. Set model.backbone.hub_name or model.backbone.pretrained.")
        if fault:
            raise RCDError(f"{source} does not hold weights for this backbone: {fault}. Check --backbone.")

    def _outputs(self, images: Tensor) -> Any:
        resizes = self.table_size is not None and tuple(self.table_size) != tuple(images.shape[2:])
        options = {"interpolate_pos_encoding": True} if resizes else {}
        return self.network(pixel_values=images.flip(1) if self.bgr else images, **options)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._outputs(images)
        if outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.has_class_token else last.mean(1)

    def feature_map(self, images: Tensor) -> Tensor:
        """The last layer as N x d x h x w, less any class and register tokens."""
        last = self._outputs(images).last_hidden_state
        if last.ndim == 4:
            return last
        side, patch = math.isqrt(last.shape[1]), getattr(self.network.config, "patch_size", None)
        if self.has_class_token and isinstance(patch, int):
            side = min(side, images.shape[2] // patch)
        return last[:, -side * side :].mT.unflatten(2, (side, side))

    def channels(self, with_map: bool) -> int:
        """d, measured on a blank image, since the library's configs have no one name for it."""
        blank, was_training = torch.zeros(1, 3, self.img_size, self.img_size), self.training
        try:
            with torch.no_grad():
                self.eval()
                return (self.feature_map(blank) if with_map else self(blank)).shape[1]
        except RCDError:
            raise
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            raise RCDError(
                f"The backbone cannot encode an image of {self.img_size} x {self.img_size} pixels "
                f"({cause_of(error, 120)}). Choose another image size or backbone."
            ) from error
        finally:
            self.train(was_training)
