"""What a model learns from the runner that holds it: its classes, its preprocessing and where its images are."""

from typing import Any

from mmengine.config import Config
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS

from rcd_mm.engine.collect import samples_of
from rcd_mm.engine.images import Sample
from rcd_mm.errors import RCDError
from rcd_mm.models.classifiers.open_set import OpenSetClassifier


def bare_model(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def model_config(cfg: Config) -> dict[str, Any]:
    """What the runner builds the model from: it hands a top-level `data_preprocessor` to a model that has none."""
    shared = {"data_preprocessor": cfg.data_preprocessor.to_dict()} if cfg.get("data_preprocessor") else {}
    return shared | cfg.model.to_dict()


def inference_pipeline(cfg: Config) -> list[dict[str, Any]]:
    """The one pipeline that calibration, testing and the saved model share."""
    steps = cfg.test_dataloader.dataset.pipeline if cfg.get("test_dataloader") else cfg.test_pipeline
    return [step.to_dict() for step in steps]


def build_part(cfg: Config, part: str, **options: Any) -> Any:
    """The "train" or "holdout" part of the training data. Both come from one config, so they cannot overlap."""
    return DATASETS.build({**cfg.train_dataloader.dataset, "part": part, "pipeline": (), **options})


def known_training_samples(cfg: Config) -> list[Sample]:
    return samples_of(build_part(cfg, "train", background=False))


def bound_model(runner: Runner) -> OpenSetClassifier:
    """The runner's model, with its `classes` and `pipeline` filled in."""
    model = bare_model(runner)
    if not model.classes:
        if model.data_preprocessor.batch_augments and runner.cfg.train_dataloader.dataset.get("background"):
            raise RCDError(
                "Mixup and CutMix cannot mix background images, which have no class. Remove model.train_cfg."
            )
        classes = build_part(runner.cfg, "train").classes
        if len(classes) != model.head.num_classes:
            raise RCDError(
                f"The data has {len(classes)} known classes, but model.head.num_classes is {model.head.num_classes}."
            )
        model.classes, model.pipeline = classes, inference_pipeline(runner.cfg)
    return model
