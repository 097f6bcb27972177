"""How a model was made, as plain data that travels with it and with each of its results."""

import platform
from typing import Any

import mmengine
import mmpretrain
import timm
import torch
from mmengine.config import Config
from mmengine.utils import to_2tuple

from rcd_mm.engine.stock_checkpoint import named_checkpoints
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.version import __version__

_METHOD_FIELDS = ("name", "title", "fidelity", "source", "ours", "extra_data")


def image_size(pipeline: list[dict[str, Any]]) -> int | None:
    """The side of the square that a pipeline ends in, if it ends in one.

    >>> [image_size([{"scale": 256}, {"crop_size": crop}, {}]) for crop in (224, (224, 224), [224, 112])]
    [224, 224, None]
    """
    sizes = (step.get("crop_size", step.get("scale")) for step in reversed(pipeline))
    width, height = to_2tuple(next(filter(None, sizes), None))
    return width if width == height else None


def pretraining(cfg: Config) -> str:
    """Where the backbone's first weights came from. Resuming and testing reuse `load_from`, so checkpoints say."""
    if "started_from" in cfg:
        return cfg.started_from
    backbone = cfg.model.backbone
    if cfg.get("load_from") and not cfg.get("resume"):
        return "a checkpoint"
    if backbone.get("pretrained", "model_name" in backbone) is True:
        return backbone.model_name
    return "a checkpoint" if backbone.get("pretrained") or any(named_checkpoints(backbone)) else "none"


def training_record(cfg: Config, model: OpenSetClassifier) -> dict[str, Any]:
    method, training, backbone = cfg.get("method", {}), cfg.train_cfg, cfg.model.backbone
    dataset = cfg.train_dataloader.dataset
    approximations = list(method.get("approximations", []))
    if training.get("cached_views", 0) > 1:
        approximations.append(f"augmentation is {training.cached_views} fixed draws of each image")
    epochs = training.get("epochs", 100)
    if training.get("deconfound_epochs"):
        epochs = training.deconfound_epochs * model.neck.num_steps
    record = {
        "method": {field: method[field] for field in _METHOD_FIELDS if field in method},
        "data": cfg.get("data_name", "data"),
        "backbone": cfg.get("backbone_name") or backbone.get("model_name", backbone.type),
        "pretraining": pretraining(cfg),
        "frozen": model.frozen_backbone,
        "image_size": image_size(model.pipeline),
        "epochs": epochs,
        "seed": cfg.get("randomness", {}).get("seed"),
        "holdout": {key: dataset[key] for key in ("holdout", "seed", "exclude") if key in dataset},
        "options": dict(cfg.get("grid_point", {})),
        "approximations": approximations,
        "versions": {
            "python": platform.python_version(),
            "rcd_mm": __version__,
            **{library.__name__: str(library.__version__) for library in (torch, timm, mmengine, mmpretrain)},
        },
    }
    paper = cfg.get("paper", {})
    as_published = all(record[key] == paper.get(key) for key in ("pretraining", "image_size"))
    record["paper_protocol"] = as_published and not model.frozen_backbone and dataset.get("split") is None
    return record
