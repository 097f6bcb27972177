"""What a run under MMEngine adds to the record of how its model was made."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config

from rcd_mm.engine.batch_size import BatchPlan, plan_batch
from rcd_mm.engine.settings import has_epochs, model_config, training_settings
from rcd_mm.fitting.origin import describe_images, flat_settings, model_recipe, model_record, pretraining_of
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.store.description import Origin
from rcd_runtime.data.samples import Partition


def pretraining(cfg: Config) -> str:
    """Where the backbone's first weights come from in a new run. Resuming and testing reuse `load_from`."""
    return "a checkpoint" if cfg.get("load_from") and not cfg.get("resume") else pretraining_of(cfg.model.backbone)


def training_recipe(cfg: Config, partition: Partition, batch: BatchPlan | None = None) -> dict[str, str]:
    """Every setting that shapes the weights, as flat text. Files are given by their digests, not by their paths.

    Args:
        cfg: The run's config.
        partition: Its images.
        batch: How it trained; by default, in one process. Only the total and the rate's scale count.
    """
    plain, batch = cfg.to_dict(), batch or plan_batch(cfg)
    hooks = plain.get("custom_hooks") or []
    more = {
        "train_cfg": plain["train_cfg"],
        "train_dataloader.batch_size": batch.total,
        **({} if batch.rate_scale == 1 else {"rate scale": round(batch.rate_scale, 6)}),
        "custom_hooks": [hook for hook in hooks if "CalibrationHook" not in str(hook["type"])],
    }
    recipe = model_recipe(model_config(cfg), partition.background, training_settings(cfg) | flat_settings(more))
    return recipe | {"model.head.num_classes": str(len(partition.classes))}


def result_settings(recipe: Mapping[str, str], model: OpenSetClassifier) -> dict[str, str]:
    """All that shapes a model's results, other than its seed. Only runs that agree in this are averaged."""
    parts = model.provenance.training_images, model.decision.calibration.held_out_images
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
    training, dataset, seed = cfg.train_cfg, cfg.train_dataloader.dataset, cfg.get("randomness", {}).get("seed")
    record = model_record(model, cfg.model.backbone, cfg.get("method", {}), cfg.get("data_name", "data"), seed)
    record["approximations"] += cfg.get("approximations", [])
    epochs = training.get("epochs", 100) if has_epochs(cfg) else None
    if epochs and training.get("cached_views", 0) > 1:
        record["approximations"].append(f"augmentation is {training.cached_views} fixed draws of each image")
    if lengths := training.get("deconfound_epochs"):
        epochs = sum(lengths) if isinstance(lengths, list | tuple) else lengths * model.neck.num_steps
        epochs += training.get("warmup_epochs", 0)
    record |= {
        "backbone": cfg.get("backbone_name") or record["backbone"],
        "pretraining": started_from or pretraining(cfg),
        "epochs": epochs,
        **({"batch": batch.record(cfg)} if batch and epochs else {}),
        "holdout": {key: dataset[key] for key in ("holdout", "seed", "exclude") if key in dataset},
        "options": dict(cfg.get("grid_point", {})),
    }
    record |= cfg.get("planned", {})
    paper = cfg.get("paper", {})
    as_published = all(record[key] == paper.get(key) for key in ("pretraining", "image_size"))
    record["paper_protocol"] = as_published and not model.frozen_backbone and dataset.get("split") is None
    return record
