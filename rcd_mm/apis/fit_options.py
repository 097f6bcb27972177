"""The options that `fit` and `compare` share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from mmpretrain.registry import MODELS

from rcd_mm.apis import configs
from rcd_mm.models.backbones.choice import BackboneChoice, choose_backbone, member_names
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.models.heads.zero_shot import ZeroShotHead
from rcd_mm.osr.decision import CalibrationTargets
from rcd_mm.osr.scores import build_score
from rcd_mm.store.plain_config import check_storable
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

DEFAULT_METHOD = "kernel"
FINETUNED_METHOD, FINETUNED_SCORE = "plain", "kernel"
"""What did best with a trained backbone in docs/results.md, and so what `finetune` trains unless a method is named."""
DEFAULT_BACKBONE = "facebook/dinov2-small"
SECOND_BACKBONE = "google/siglip2-base-patch16-224"
JOINED_BACKBONES = f"{DEFAULT_BACKBONE}+{SECOND_BACKBONE}"
BACKBONE_KEYS = ("model.backbone.", "model.data_preprocessor.")
_TRAINING_KEYS = ("model.train_cfg", "model.head.loss")
RESIZES = ("whole", "crop")


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit` that shape the model."""

    method: str | Path
    backbone: str
    weights: str | Path | None = None
    finetune: bool = False
    image_size: int | None = None
    resize: str = "whole"
    epochs: int | None = None
    score: str | None = None
    seed: int = 0
    cfg_options: Mapping[str, Any] = field(default_factory=dict)
    accept: float | None = None
    max_error: float | None = None
    keep_all: bool = False
    flip: bool = True
    reject: float | None = None
    keeps_better: bool = False
    """Whether no method was named for a network, so that the default model may be saved in its place."""
    descriptions: Mapping[str, str] | None = None
    names_backbone: bool = True
    """False where `backbone` is only the default."""

    def __post_init__(self) -> None:
        if self.resize not in RESIZES:
            raise RCDError(f"resize must be one of {', '.join(RESIZES)}; got {self.resize!r}.")
        limits.EPOCHS.check(self.epochs)
        limits.IMAGE_SIZE.check(self.image_size)
        limits.SEED.check(self.seed)
        if self.descriptions and self.trains_network:
            raise RCDError(
                "Only the kernel method and MCM read descriptions. Drop --describe, or --method and --finetune."
            )

    @property
    def targets(self) -> CalibrationTargets:
        return CalibrationTargets().changed(self.accept, self.max_error, self.reject)

    @property
    def names_score(self) -> bool:
        return self.score is not None or any(key.startswith("model.score") for key in self.cfg_options)

    @property
    def searches_backbone(self) -> bool:
        """Whether no option pins the backbone, so that the kernel method may add a second."""
        changes_it = any(key.startswith(BACKBONE_KEYS) for key in self.cfg_options)
        return not (self.names_backbone or self.weights is not None or changes_it)

    @cached_property
    def trains_network(self) -> bool:
        """False for the kernel head, which has a closed form, and for a zero-shot head."""
        return not (configs.head_of(self.method).endswith("KernelHead") or self.is_zero_shot)

    @cached_property
    def is_zero_shot(self) -> bool:
        return configs.head_of(self.method) == ZeroShotHead.__name__

    @property
    def training_options(self) -> list[str]:
        """Those that only a training would read, as a user gave them."""
        keys = [key for key in self.cfg_options if not key.startswith("model.") or key.startswith(_TRAINING_KEYS)]
        return keys + ["--epochs"] * (self.epochs is not None)

    @cached_property
    def chosen_backbone(self) -> BackboneChoice:
        """The backbone's config, with the images that it expects."""
        if self.trains_network and len(member_names(self.backbone)) > 1:
            raise RCDError("Only the kernel method joins several backbones. Name one, or drop --method and --finetune.")
        name = SECOND_BACKBONE if self.is_zero_shot and not self.names_backbone else self.backbone
        return choose_backbone(name, self.weights, self.image_size)

    def shape_model(self, cfg: Config) -> None:
        """Apply the score and `cfg_options`, which come after all else."""
        if self.score is not None:
            cfg.model.score = build_score(self.score).name
        configs.set_options(cfg, self.cfg_options)

    def untrained_model(self, config: dict[str, Any], pipeline: list[dict], classes: list[str]) -> OpenSetClassifier:
        """A model with the first weights that a `Runner` would give it. One that could not be saved is refused."""
        init_default_scope("mmpretrain")
        set_random_seed(self.seed)
        model = MODELS.build({**config, "head": {**config["head"], "num_classes": len(classes)}})
        model.classes, model.pipeline = classes, pipeline
        check_storable(config, pipeline)
        model.init_weights()
        return model.eval()
