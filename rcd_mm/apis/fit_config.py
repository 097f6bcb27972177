"""The ordinary config that the options of `rcd fit` stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmpretrain.registry import HOOKS

from rcd_mm.apis import configs
from rcd_mm.engine.hooks.calibration import CalibrationHook
from rcd_mm.engine.run_state import RunData
from rcd_mm.engine.settings import has_kernel_head
from rcd_mm.models.backbones.choice import BackboneChoice, choose_backbone
from rcd_mm.osr.scores.base import build_score
from rcd_runtime.data.catalogue import TRAIN, VAL, Catalogue
from rcd_runtime.data.holdout import FIT_HOLDOUT
from rcd_runtime.data.selection import Selection
from rcd_runtime.data.splits import read_split
from rcd_runtime.utils.constants import UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

RESIZES = ("whole", "crop")
# At the rate that suits a ResNet, a network without BatchNorm forgets its pretraining.
_BACKBONE_RATE_WITHOUT_BATCH_NORM = 0.003
_LEAST_STEPS_AN_EPOCH = 8
_LEAST_BATCH_FOR_BATCH_NORM = 4


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit` that shape the model."""

    method: str | Path
    backbone: str
    weights: str | Path | None = None
    finetune: bool = False
    image_size: int | None = None
    resize: str = "whole"
    split: str | Path | None = None
    background: str | Path | None = None
    epochs: int | None = None
    score: str | None = None
    seed: int = 0
    cfg_options: Mapping[str, Any] = field(default_factory=dict)
    accept: float | None = None
    max_error: float | None = None
    keep_all: bool = False
    is_first_release: bool = False
    """Fit as the first release did, with no audit and no look-alikes, so that its unfinished runs resume."""
    flip: bool = True
    photo_rule: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `LoadPhoto` that `check_data` chose."""


def fit_config(options: FitOptions, catalogue: Catalogue, left_out: list[str], warn: bool = True) -> Config:
    """The config that trains on `catalogue`, less the ids in `left_out`. It tests nothing."""
    if options.resize not in RESIZES:
        raise RCDError(f"resize must be one of {', '.join(RESIZES)}; got {options.resize!r}.")
    backbone = choose_backbone(options.backbone, options.weights, options.image_size)
    cfg = _recipe(backbone, options.finetune)
    configs.set_method(cfg, options.method, for_fit=True)
    configs.set_image_size(cfg, backbone.image_size)
    if options.resize == "whole":
        configs.show_whole_picture(cfg)
    if options.photo_rule:
        configs.set_photo_rule(cfg, options.photo_rule)
    if not options.flip:
        configs.remove_flips(cfg)
    configs.set_data(cfg, catalogue.source, options.split, catalogue.columns)
    configs.set_seed(cfg, options.seed)
    if options.epochs is not None:
        if options.epochs < 1:
            raise RCDError(f"The number of epochs must be 1 or more; got {options.epochs}.")
        cfg.train_cfg.epochs = options.epochs
    if options.score is not None:
        cfg.model.score = build_score(options.score).name
    cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    if left_out:
        cfg.train_dataloader.dataset.exclude = left_out
    if has_kernel_head(cfg):
        _adapt_to_kernel(cfg, options, catalogue, left_out)
    _use_background(cfg, options, catalogue, left_out, warn)
    limit_batch_size(cfg, images=len(RunData(cfg, catalogue).build(cfg.train_dataloader.dataset)))
    configs.set_options(cfg, options.cfg_options)
    # Last, since the options may have replaced the list of hooks.
    hook = calibration_settings(cfg)
    hook.update({name: value for name in ("accept", "max_error") if (value := getattr(options, name)) is not None})
    return cfg


def _adapt_to_kernel(cfg: Config, options: FitOptions, catalogue: Catalogue, left_out: list[str]) -> None:
    """Hold nothing out of the training photos, since each of them both trains the head and gives evidence."""
    if options.finetune:
        raise RCDError(
            "The kernel method trains no backbone. Drop --finetune, or drop --method and add --score kernel."
        )
    if options.epochs is not None:
        log.warning("The kernel method has no epochs, so --epochs has no effect.")
    split = read_split(options.split) if options.split else None
    if Selection(catalogue, split, exclude=left_out).classes_missing_from(VAL):
        cfg.train_dataloader.dataset.holdout = 0


def _use_background(cfg: Config, options: FitOptions, catalogue: Catalogue, left_out: list[str], warn: bool) -> None:
    """Hand the photos of no class to the network or the score that learns from them, or say that none does."""
    has_own = bool({entry.id for entry in catalogue.part(TRAIN) if entry.label == UNKNOWN_NAME} - set(left_out))
    sources: list[bool | str] = [True] if has_own and not options.is_first_release else []
    if options.background is not None:
        sources.append(str(Path(options.background).expanduser().absolute()))
    if not sources:
        return
    dataset, score = cfg.train_dataloader.dataset, build_score(options.cfg_options.get("model.score", cfg.model.score))
    background = sources[0] if len(sources) == 1 else sources
    if dataset.get("background"):
        dataset.background = background
    # A score of the user's own may read them without saying so.
    elif has_kernel_head(cfg) or score.uses_background or not type(score).__module__.startswith("rcd_mm."):
        cfg.score_data = {"background": background}
    else:
        if warn:
            log.warning(
                f"The method {cfg.method.get('name')} with the score {score.name} cannot use photos of no class, so "
                "they are left out. The default method can, and so can --score kernel."
            )
        return
    cfg.method.extra_data = True


def calibration_settings(cfg: Config) -> dict[str, Any]:
    """The config of the hook that sets the threshold. It is added if there is none, since every model needs it."""
    for hook in cfg.get("custom_hooks") or []:
        kind = HOOKS.get(hook["type"]) if isinstance(hook["type"], str) else hook["type"]
        if isinstance(kind, type) and issubclass(kind, CalibrationHook):
            return hook
    cfg.custom_hooks = [{"type": "CalibrationHook"}, *(cfg.get("custom_hooks") or [])]
    return cfg.custom_hooks[0]


def limit_batch_size(cfg: Config, images: int) -> None:
    """Shrink the batches of a few photos, which in one large batch would get too few steps to learn from."""
    most = max(min(images, _LEAST_BATCH_FOR_BATCH_NORM), images // _LEAST_STEPS_AN_EPOCH)
    cfg.train_dataloader.batch_size = min(cfg.train_dataloader.batch_size, most)


def _recipe(backbone: BackboneChoice, finetune: bool) -> Config:
    cfg = configs.load_config("plain/resnet18_folders" if finetune else "plain/dinov2_folders")
    cfg.model.backbone = backbone.config
    cfg.model.data_preprocessor = {"mean": backbone.mean, "std": backbone.std}
    if finetune:
        cfg.train_dataloader.sampler = {"type": "EvenClassSampler"}
        cfg.train_dataloader.dataset.holdout = FIT_HOLDOUT
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        if backbone.config["pretrained"] and not backbone.has_batch_norm:
            slower = {"backbone": {"lr_mult": _BACKBONE_RATE_WITHOUT_BATCH_NORM}}
            cfg.optim_wrapper.paramwise_cfg = {"custom_keys": slower}
    return cfg
