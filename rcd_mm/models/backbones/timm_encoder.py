"""Any timm model as a backbone."""

import re
from typing import Any

import timm
import torch
from mmengine.logging import print_log
from mmpretrain.registry import MODELS
from timm.models import PretrainedCfg, get_pretrained_cfg
from torch import Tensor, nn

from rcd_mm.models.backbones.weights import (
    DINOV2_ARCHITECTURES,
    WithoutRandomWeights,
    fetching_weights,
    load_weights_file,
    model_file,
)
from rcd_runtime.utils.errors import RCDError, suggest


def timm_settings(model_name: str) -> PretrainedCfg:
    """What timm knows of a model: its normalisation, and whether it fixes its image size."""
    name = DINOV2_ARCHITECTURES.get(model_name, model_name)
    if not timm.is_model(name):
        choices = [*timm.list_models(), *DINOV2_ARCHITECTURES]
        raise RCDError(f"timm has no model called {model_name!r}.{suggest(model_name, choices)}")
    try:
        return get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tags = timm.list_pretrained(name.split(".")[0] + ".*")
        raise RCDError(f"timm has no weights called {model_name!r}.{suggest(model_name, tags)}") from error


def timm_name(name: str) -> str:
    """A name less the prefix that timm's own models have on the hub. timm knows these without the network.

    >>> [timm_name(name) for name in ("hf-hub:timm/resnet18.a1_in1k", "timm/resnet18", "facebook/dinov2-base")]
    ['resnet18.a1_in1k', 'resnet18', 'facebook/dinov2-base']
    """
    bare = re.sub(r"^(hf[-_]hub:)?timm/", "", name)
    if re.match(r"hf[-_]hub:", bare):
        raise RCDError(
            f"{name} is not published by timm. If it is a timm model, name its architecture and pass its weights "
            "with --weights FILE; if it is a model of transformers, leave out the prefix."
        )
    return bare


@MODELS.register_module()
class TimmEncoder(nn.Module):
    """Gives timm's own pooled vector, which is right for CNNs, Swin and ViT alike, or an N x d x h x w map.

    Args:
        model_name: A timm name, or `facebook/dinov2-small`, `-base`, `-large` or `-giant`.
        pretrained: True for the published weights, a file's path, or False for random weights.
            They are read when training starts, so loading a trained model needs no network.
        img_size: The image side, for the models that fix it when they are built.
        fused_attention: Uses torch's fused attention also where timm does not by default, as in Swin.
        with_cp: Gradient checkpointing, which saves memory by computing each block again in the backward pass.
        options: Passed to `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool | str = True,
        img_size: int = 224,
        fused_attention: bool = False,
        with_cp: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model_name = model_name = timm_name(model_name)
        self.pretrained = pretrained
        self.options = {**options, "img_size": img_size} if timm_settings(model_name).fixed_input_size else options
        if pretrained and model_name in DINOV2_ARCHITECTURES:
            with WithoutRandomWeights():
                network = self._create(pretrained=False, weight_init="skip")
        else:
            network = self._create(pretrained=False)
        # Convolutions run faster in this layout, on CPUs and on tensor cores.
        self.network = network.to(memory_format=torch.channels_last)
        for module in network.modules():
            if fused_attention and hasattr(module, "fused_attn"):
                module.fused_attn = True
        if with_cp:
            try:
                network.set_grad_checkpointing()
            except (AssertionError, AttributeError) as error:
                raise RCDError(f"timm has no gradient checkpointing for {model_name}. Remove with_cp.") from error
        self.map_channels: int = self.network.num_features
        self.vector_channels: int = getattr(self.network, "head_hidden_size", None) or self.map_channels

    def _create(self, pretrained: bool, **options: Any) -> Any:
        name = DINOV2_ARCHITECTURES.get(self.model_name, self.model_name)
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **self.options | options)

    def init_weights(self) -> None:
        # DINOv2's position table is resized as transformers does it.
        resizing = {"antialias": False} if self.model_name in DINOV2_ARCHITECTURES else {}
        if not self.pretrained:
            print_log(f"{self.model_name} starts from random weights, as asked.", "current")
        elif isinstance(self.pretrained, str):
            load_weights_file(self.network, self.pretrained, **resizing)
        else:
            with fetching_weights(self.model_name):
                if self.model_name in DINOV2_ARCHITECTURES:
                    load_weights_file(self.network, model_file(self.model_name, ["model.safetensors"]), **resizing)
                else:
                    self.network.load_state_dict(self._create(pretrained=True).state_dict())

    def forward(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(images.contiguous(memory_format=torch.channels_last))
        return self.network.forward_head(features, pre_logits=True)

    def feature_map(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        maps = self.network.forward_intermediates(
            images, indices=1, norm=True, output_fmt="NCHW", intermediates_only=True
        )
        return maps[0]
