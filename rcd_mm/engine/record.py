"""How a model was made, as plain data that travels with it and with each of its results."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import mmengine
import mmpretrain
import timm
import torch
from mmengine.config import Config
from mmengine.utils import to_2tuple

from rcd_mm.engine.batch_size import BatchPlan, plan_batch
from rcd_mm.engine.settings import flat_settings, has_kernel_head, model_config, training_settings
from rcd_mm.features.predictor import keys_of
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.store.checkpoints import named_checkpoints
from rcd_mm.store.model_folder import Origin
from rcd_mm.store.plain_config import names_a_file
from rcd_runtime.data.samples import Partition
from rcd_runtime.images.files import file_digest
from rcd_runtime.version import __version__

_METHOD_FIELDS = ("name", "title", "fidelity", "source", "ours", "extra_data")


def image_size(pipeline: list[dict[str, Any]]) -> int | None:
    """The side of the square that a pipeline ends in, if it ends in one.

    >>> [image_size([{"scale": 256}, {"crop_size": crop}, {}]) for crop in (224, (224, 224), [224, 112])]
    [224, 224, None]
    """
    sizes = (step.get("crop_size", step.get("scale")) for step in reversed(pipeline))
    width, height = to_2tuple(next(filter(None, sizes), None))
    return width if width == height else None


def _backbone_name(backbone: dict[str, Any]) -> str:
    """The name that a backbone was chosen by. Of a folder, that is the last part of its path."""
    name = backbone.get("model_name") or backbone.get("hub_name") or backbone["type"]
    return os.path.basename(name) if isinstance(name, str) and os.path.isabs(name) else name


def pretraining(cfg: Config) -> str:
    """Where the backbone's first weights come from in a new run. Resuming and testing reuse `load_from`."""
    backbone = cfg.model.backbone
    if cfg.get("load_from") and not cfg.get("resume"):
        return "a checkpoint"
    if backbone.get("pretrained", "model_name" in backbone or "hub_name" in backbone) is True:
        return _backbone_name(backbone)
    return "a checkpoint" if backbone.get("pretrained") or any(named_checkpoints(backbone)) else "none"


def describe_images(keys: torch.Tensor | None) -> str:
    """A set of images, given by their keys, as a count and a short digest."""
    unique = [] if keys is None else keys.unique().tolist()
    return f"{len(unique)} (digest {hashlib.sha256(repr(unique).encode()).hexdigest()[:8]})"


def training_recipe(cfg: Config, partition: Partition, batch: BatchPlan | None = None) -> dict[str, str]:
    """Every setting that shapes the weights, as flat text. Files are given by their digests, not by their paths.

    Args:
        cfg: The run's config.
        partition: Its images.
        batch: How it trained; by default, in one process. Only the total and the rate's scale count.
    """
    weights, plain, batch = cfg.model.backbone.get("pretrained"), cfg.to_dict(), batch or plan_batch(cfg)
    hooks = plain.get("custom_hooks") or []
    is_file = isinstance(weights, str) and os.path.isfile(weights)
    more = {
        "train_cfg": plain["train_cfg"],
        "train_dataloader.batch_size": batch.total,
        **({} if batch.rate_scale == 1 else {"rate scale": round(batch.rate_scale, 6)}),
        "custom_hooks": [hook for hook in hooks if "CalibrationHook" not in str(hook["type"])],
        "weights file": file_digest(weights)[:16] if is_file else None,
        "background images": describe_images(keys_of(partition.background)),
    }
    recipe = training_settings(cfg) | flat_settings(more)
    recipe["model.head.num_classes"] = str(len(partition.classes))
    return {key: value for key, value in recipe.items() if not names_a_file(key.rpartition(".")[2], json.loads(value))}


def result_settings(recipe: Mapping[str, str], model: OpenSetClassifier) -> dict[str, str]:
    """All that shapes a model's results, other than its seed. Only runs that agree in this are averaged."""
    parts = model.provenance.training_images, model.decision.evidence.held_out_images
    # The seed moves photos between these parts, and keeps their union.
    photos = torch.cat([torch.zeros(0, dtype=torch.long), *(keys for keys in parts if keys is not None)])
    return {**recipe, **flat_settings({"images": describe_images(photos), "test_pipeline": model.pipeline})}


def origin_of(
    cfg: Config,
    model: OpenSetClassifier,
    partition: Partition,
    started_from: str | None = None,
    batch: BatchPlan | None = None,
) -> Origin:
    """All that is saved of how this model was made. The arguments are `training_record`'s and `training_recipe`'s."""
    config = model_config(cfg)
    config["head"] = config["head"] | {"num_classes": model.head.num_classes}
    return Origin(config, training_record(cfg, model, started_from, batch), training_recipe(cfg, partition, batch))


def training_record(
    cfg: Config, model: OpenSetClassifier, started_from: str | None = None, batch: BatchPlan | None = None
) -> dict[str, Any]:
    """What results and reports say of a model.

    Args:
        cfg: The run's config.
        model: The trained model.
        started_from: What a checkpoint said of its first weights.
        batch: How it trained, if that is known.
    """
    method, training, backbone = cfg.get("method", {}), cfg.train_cfg, cfg.model.backbone
    dataset = cfg.train_dataloader.dataset
    approximations = [*method.get("approximations", []), *cfg.get("approximations", [])]
    if training.get("cached_views", 0) > 1 and not has_kernel_head(cfg):
        approximations.append(f"augmentation is {training.cached_views} fixed draws of each image")
    epochs = None if has_kernel_head(cfg) else training.get("epochs", 100)
    if lengths := training.get("deconfound_epochs"):
        epochs = sum(lengths) if isinstance(lengths, list | tuple) else lengths * model.neck.num_steps
        epochs += training.get("warmup_epochs", 0)
    record = {
        "method": {field: method[field] for field in _METHOD_FIELDS if field in method},
        "data": cfg.get("data_name", "data"),
        "backbone": cfg.get("backbone_name") or _backbone_name(backbone),
        "pretraining": started_from or pretraining(cfg),
        "frozen": model.frozen_backbone,
        "image_size": image_size(model.pipeline),
        "epochs": epochs,
        **({"batch": batch.record(cfg)} if batch and epochs else {}),
        "seed": cfg.get("randomness", {}).get("seed"),
        "holdout": {key: dataset[key] for key in ("holdout", "seed", "exclude") if key in dataset},
        "options": dict(cfg.get("grid_point", {})),
        "approximations": approximations,
        "versions": {
            "python": platform.python_version(),
            "rcd_mm": __version__,
            **{library.__name__: str(library.__version__) for library in (torch, timm, mmengine, mmpretrain)},
            **({"transformers": version("transformers")} if backbone.type == "TransformersEncoder" else {}),
        },
    }
    record |= cfg.get("planned", {})
    paper = cfg.get("paper", {})
    as_published = all(record[key] == paper.get(key) for key in ("pretraining", "image_size"))
    record["paper_protocol"] = as_published and not model.frozen_backbone and dataset.get("split") is None
    return record
