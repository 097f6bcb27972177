"""The options that `fit` and `compare` share, and the kernel model that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.fitting.kernel_model import square_pipeline
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.models.backbones.choice import BackboneChoice, choose_backbone
from rcd_mm.osr.scores import build_score
from rcd_runtime.data.names import quoted
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

DEFAULT_METHOD = "kernel"
DEFAULT_NETWORK = "rcd"
"""The method of a fit that names none, but gives an option that only a trained network can use."""
DEFAULT_BACKBONE = "facebook/dinov2-small"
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

    def __post_init__(self) -> None:
        if self.resize not in RESIZES:
            raise RCDError(f"resize must be one of {', '.join(RESIZES)}; got {self.resize!r}.")
        if self.epochs is not None and self.epochs < 1:
            raise RCDError(f"The number of epochs must be 1 or more; got {self.epochs}.")
        configs.check_image_size(self.image_size)
        configs.check_seed(self.seed)

    @cached_property
    def trains_network(self) -> bool:
        """False for the kernel head, which has a closed form."""
        head = configs.load_method(self.method).get("model", {}).get("head", {})
        return not str(head.get("type")).endswith("KernelHead")

    @cached_property
    def chosen_backbone(self) -> BackboneChoice:
        """The backbone's config, with the images that it expects."""
        return choose_backbone(self.backbone, self.weights, self.image_size)

    def shape_model(self, cfg: Config) -> None:
        """Apply the score and `cfg_options`, which come after all else."""
        if self.score is not None:
            cfg.model.score = build_score(self.score).name
        configs.set_options(cfg, self.cfg_options)

    def kernel_model(self, data: TrainingData) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The kernel method with its backbone, and its preprocessing."""
        if self.finetune:
            raise RCDError(
                "The kernel method trains no backbone. Drop --finetune, or drop --method and add --score kernel."
            )
        if others := [key for key in self.cfg_options if not key.startswith("model.")]:
            raise RCDError(
                f"The kernel method has no training config, so {quoted(others)} cannot apply. Only keys that start "
                "with 'model.' can. `rcd train kernel/dinov2_folders` runs it from a config."
            )
        if self.epochs is not None:
            log.warning("The kernel method has no epochs, so --epochs has no effect.")
        method, backbone = configs.load_method(self.method), self.chosen_backbone
        method.model.backbone = backbone.config
        method.model.data_preprocessor = backbone.preprocessor
        self.shape_model(method)
        return method.to_dict(), square_pipeline(backbone.image_size, self.resize == "whole", data.photo_rule)
