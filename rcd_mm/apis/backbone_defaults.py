"""Completing a config with what its backbone brings: its library, its normalisation and its image size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmengine.config import Config

from rcd_mm.apis.configs import set_image_size
from rcd_mm.engine.settings import inference_pipeline, model_config
from rcd_mm.fitting.origin import image_size
from rcd_mm.models.backbones.choice import USUAL_IMAGE_SIZE, choose_backbone, fixes_size
from rcd_mm.models.preprocessor import IMAGENET_MEAN, IMAGENET_STD
from rcd_mm.store.checkpoints import read_checkpoint


def complete_backbone(cfg: Config) -> None:
    """Fill in what the config leaves to `model.backbone.model_name`. Call it once `load_from` is settled.

    Values that equal the defaults are not written, so that such a run's settings stay those of its checkpoints.
    """
    backbone = cfg.model.get("backbone") or {}
    scope, dot, kind = str(backbone.get("type")).rpartition(".")
    if kind not in ("TimmEncoder", "TransformersEncoder") or "model_name" not in backbone:
        return
    stated_side = backbone.get("img_size")
    choice = choose_backbone(backbone["model_name"])
    is_timms = choice.config["type"] == "TimmEncoder"
    stated = {key: value for key, value in backbone.items() if key not in ("type", "model_name", "img_size")}
    if "architecture" in stated and not is_timms:
        stated["architecture"] = {**choice.config["architecture"], **stated["architecture"]}
    named = {key: value for key, value in choice.config.items() if key not in ("pretrained", "img_size")}
    named["type"] = f"{scope}{dot}{named['type']}"
    cfg.model.backbone = {**named, **stated, **({"img_size": stated_side} if stated_side else {})}

    preprocessor = model_config(cfg).get("data_preprocessor") or {}
    is_usual = np.allclose([choice.mean, choice.std], [IMAGENET_MEAN, IMAGENET_STD])
    if not (is_usual or {"mean", "std"} & preprocessor.keys() or _trained_without(cfg, "data_preprocessor.mean")):
        cfg.model.data_preprocessor = {**preprocessor, "mean": choice.mean, "std": choice.std}
    takes_any_size = is_timms and not fixes_size(named["model_name"])
    if not (takes_any_size or stated.get("dynamic_img_size") or _trained_without(cfg, "backbone.img_size")):
        _set_side(cfg, stated_side or choice.image_size)


def _set_side(cfg: Config, side: int | Sequence[int]) -> None:
    """Build the backbone for this side and scale the pipelines to it, if they are ours and end in a square."""
    if not isinstance(side, int) or "part" not in cfg.train_dataloader.dataset:
        return
    present = image_size(inference_pipeline(cfg))
    if present is not None and side != USUAL_IMAGE_SIZE:
        cfg.model.backbone.img_size = side
    if present not in (None, side):
        set_image_size(cfg, side)


def _trained_without(cfg: Config, key: str) -> bool:
    """Whether the run's checkpoint has this backbone and left the key unset. Its weights then expect the default."""
    if not cfg.get("load_from") or "://" in cfg.load_from:
        return False
    settings = read_checkpoint(Path(cfg.load_from).expanduser())[1].get("settings", {})
    same_backbone = settings.get("model.backbone.model_name") == f'"{cfg.model.backbone.get("model_name")}"'
    return same_backbone and f"model.{key}" not in settings
