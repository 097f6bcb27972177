"""From a backbone's usual name to its config, its normalisation and its image size."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import nn

from rcd_mm.models.backbones.timm_encoder import timm_name, timm_settings
from rcd_mm.models.backbones.transformers_encoder import read_model
from rcd_mm.models.backbones.weights import DINOV2_ARCHITECTURES
from rcd_runtime.utils.errors import RCDError

__all__ = ["BackboneChoice", "choose_backbone"]

USUAL_IMAGE_SIZE = 224


@dataclass(frozen=True)
class BackboneChoice:
    """A backbone, and the images that it expects.

    Args:
        config: The value of `model.backbone`.
        mean, std: Of red, green and blue, from 0 to 255, as `model.data_preprocessor` takes them.
        image_size: The side in pixels of the images that `config` is built for.
    """

    config: dict[str, Any]
    mean: list[float]
    std: list[float]
    image_size: int

    @property
    def preprocessor(self) -> dict[str, Any]:
        """The value of `model.data_preprocessor`."""
        return {"mean": self.mean, "std": self.std}

    @cached_property
    def has_batch_norm(self) -> bool:
        """Whether the network has a BatchNorm layer. The first use builds it, and fetches no weights."""
        with torch.random.fork_rng(devices=[]):
            network = MODELS.build(self.config)
        return any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def choose_backbone(name: str, weights: str | Path | None = None, image_size: int | None = None) -> BackboneChoice:
    """Look a backbone up. Only a model of `transformers` needs the network, the first time, for two small files.

    Args:
        name: A model of timm, bare or after `timm/` or `hf-hub:timm/`; or one of `transformers`, or its folder.
            "A+B" joins several into one backbone.
        weights: A file, "none" for random weights, or None for the published ones.
        image_size: Defaults to the model's own where it fixes one, and otherwise to 224.

    >>> choice = choose_backbone("hf-hub:timm/cait_xxs24_384.fb_dist_in1k")
    >>> choice.config["model_name"], choice.image_size
    ('cait_xxs24_384.fb_dist_in1k', 384)
    """
    pretrained: bool | str = weights is None
    if weights is not None and str(weights).lower() != "none":
        pretrained = str(Path(weights).expanduser().absolute())
    names = member_names(name)
    if len(names) > 1 and isinstance(pretrained, str):
        raise RCDError("A file of weights fits one backbone. To join several from files, give each one's folder.")
    choices = [_single(each, pretrained, image_size) for each in names]
    return choices[0] if len(choices) == 1 else _joined(choices)


def member_names(name: str) -> list[str]:
    """The backbones that a name stands for. The name of a folder may hold a plus.

    >>> member_names("resnet18 + timm/resnet34+resnet34")
    ['resnet18', 'resnet34']
    """
    names, pieces = [], str(name).split("+")
    while pieces:
        starts = ["+".join(pieces[:count]).strip() for count in range(len(pieces), 0, -1)]
        names.append(next((each for each in starts if os.path.isdir(os.path.expanduser(each))), starts[-1]))
        del pieces[: names[-1].count("+") + 1]
    if not all(names):
        raise RCDError(f"A backbone's name is empty in {name!r}. Write one name, or A+B to join two.")
    return list(dict.fromkeys(map(timm_name, names)))


def _single(name: str, pretrained: bool | str, image_size: int | None) -> BackboneChoice:
    is_timms = name in DINOV2_ARCHITECTURES or not {"/", "\\"} & set(name)
    own = _from_timm(name) if is_timms else _from_transformers(name)
    side = own.image_size if image_size is None else image_size
    return BackboneChoice({**own.config, "pretrained": pretrained, "img_size": side}, own.mean, own.std, side)


def _joined(choices: list[BackboneChoice]) -> BackboneChoice:
    """It takes pixels as they are, at the largest of the members' sizes."""
    members = [{"backbone": each.config, **each.preprocessor, "img_size": each.image_size} for each in choices]
    side = max(each.image_size for each in choices)
    return BackboneChoice({"type": "JoinedBackbone", "members": members}, [0.0] * 3, [1.0] * 3, side)


def fixes_size(timm_model: str) -> bool:
    """Whether a model of timm is built for one image size, or cannot take the usual one."""
    settings = timm_settings(timm_model)
    needs_more = settings.min_input_size is not None and settings.min_input_size[-1] > USUAL_IMAGE_SIZE
    return settings.fixed_input_size or needs_more


def _from_timm(name: str) -> BackboneChoice:
    settings = timm_settings(name)
    mean, std = ([255 * value for value in values] for values in (settings.mean, settings.std))
    # timm lists DINOv2 at 518 px, but Meta's own image processor gives it 224.
    side = settings.input_size[-1] if fixes_size(name) and "dinov2" not in name else USUAL_IMAGE_SIZE
    return BackboneChoice({"type": "TimmEncoder", "model_name": name}, mean, std, side)


def _from_transformers(name: str) -> BackboneChoice:
    folder = Path(name).expanduser()
    name = str(folder.absolute()) if folder.is_dir() else name
    architecture, processor = read_model(name)
    config: dict[str, Any] = {"type": "TransformersEncoder", "hub_name": name, "architecture": architecture}
    if processor.get("do_flip_channel_order"):
        config["bgr"] = True
    return BackboneChoice(config, *_normalisation(processor), _own_size(architecture, processor))


def _normalisation(processor: dict[str, Any]) -> tuple[list[float], list[float]]:
    """An image processor's rescaling and normalisation as one mean and std, from 0 to 255.

    >>> _normalisation({"image_mean": [0.5, 0.5, 0.5], "image_std": 0.25})
    ([127.5, 127.5, 127.5], [63.75, 63.75, 63.75])
    >>> _normalisation({"do_normalize": False, "image_std": 0.25, "rescale_factor": 1 / 128, "rescale_offset": True})
    ([128.0, 128.0, 128.0], [128.0, 128.0, 128.0])
    """
    stated = processor if processor.get("do_normalize", True) else {}
    mean = torch.tensor(stated.get("image_mean") or 0, dtype=torch.float64).expand(3)
    std = torch.tensor(stated.get("image_std") or 1, dtype=torch.float64).expand(3)
    if processor.get("include_top"):  # EfficientNet's processor divides twice.
        std = std * std
    if processor.get("do_rescale", True):
        scale = 1 / processor.get("rescale_factor", 1 / 255)
        mean, std = (mean + bool(processor.get("rescale_offset"))) * scale, std * scale
    return mean.tolist(), std.tolist()


def _own_size(architecture: dict[str, Any], processor: dict[str, Any]) -> int:
    """The side that the image processor ends in, or else the one that the network was built for.

    >>> _own_size({"image_size": 224}, {"size": {"shortest_edge": 384}})
    384
    """
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    sizes = (crop, processor.get("size"), architecture.get("image_size"))
    sides = (size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size for size in sizes)
    return next((side for side in sides if isinstance(side, int)), USUAL_IMAGE_SIZE)
