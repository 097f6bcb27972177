"""Reading a run's settings from its config, also as flat text that tells whether a run is still the run it was."""

from typing import Any

from mmengine.config import Config
from mmpretrain.registry import LOOPS

from rcd_mm.fitting.origin import FREE_ON_RESUMING, flat_settings


def model_config(cfg: Config) -> dict[str, Any]:
    """What the runner builds the model from: it hands a top-level `data_preprocessor` to a model that has none."""
    shared = {"data_preprocessor": cfg.data_preprocessor.to_dict()} if cfg.get("data_preprocessor") else {}
    return shared | cfg.model.to_dict()


def inference_pipeline(cfg: Config) -> list[dict[str, Any]]:
    """The one pipeline that calibration, testing and the saved model share."""
    steps = cfg.test_dataloader.dataset.pipeline if cfg.get("test_dataloader") else cfg.test_pipeline
    return [step.to_dict() for step in steps]


def has_epochs(cfg: Config) -> bool:
    """False if the config's loop solves for its model in one step."""
    loop = cfg.train_cfg.get("type")
    return getattr(LOOPS.get(loop) if isinstance(loop, str) else loop, "has_epochs", True)


def training_settings(cfg: Config) -> dict[str, str]:
    """What a resumed run must share with its checkpoint. A changed rate, say, would apply only from the next stage."""
    plain = cfg.to_dict()
    settings = {
        "model": model_config(cfg),
        "optim_wrapper": {key: plain["optim_wrapper"].get(key) for key in ("optimizer", "paramwise_cfg")},
        "param_scheduler": plain.get("param_scheduler"),
        "train_dataloader.dataset.pipeline": plain["train_dataloader"]["dataset"].get("pipeline"),
    }
    return flat_settings(settings, FREE_ON_RESUMING)
