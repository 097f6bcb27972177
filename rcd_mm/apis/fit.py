"""From class folders to a calibrated model. It writes an ordinary config and trains that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.apis.model import Model
from rcd_mm.apis.runs import train
from rcd_mm.datasets.check import check_data
from rcd_mm.datasets.folders import listing_data_once
from rcd_mm.datasets.holdout import FIT_HOLDOUT
from rcd_mm.engine.checkpoints import remove_checkpoints
from rcd_mm.engine.feature_cache import cached_digests
from rcd_mm.engine.model_folder import holds_model, refuse_to_overwrite
from rcd_mm.engine.processes import exclusive
from rcd_mm.errors import RCDError
from rcd_mm.files import write_text
from rcd_mm.models.backbones.timm_encoder import has_batch_norm, timm_settings
from rcd_mm.osr.scores import build_score
from rcd_mm.progress import console

DEFAULT_METHOD = "rcd"
DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_IMAGE_SIZE = 224
CONFIG_FILE = "fit_config.py"
# The runner writes its config under this name, and the last step of a fit deletes it.
_UNFINISHED_FILE = "unfinished_fit.py"
# At the rate that suits a ResNet, a network without BatchNorm forgets its pretraining.
_BACKBONE_RATE_WITHOUT_BATCH_NORM = 0.003


@listing_data_once()
def fit(
    data: str | Path,
    out: str | Path,
    *,
    split: str | Path | None = None,
    method: str | Path = DEFAULT_METHOD,
    backbone: str = DEFAULT_BACKBONE,
    weights: str | Path | None = None,
    finetune: bool = False,
    image_size: int = DEFAULT_IMAGE_SIZE,
    epochs: int | None = None,
    score: str | None = None,
    accept: float | None = None,
    seed: int = 0,
    background: str | Path | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train on `data`, set the threshold on held-out images, and save the model in `out`.

    The arguments are the options of `rcd fit`. `weights` is a file, or "none" for random weights.
    """
    out = Path(out).expanduser()
    going_on = resume and (out / _UNFINISHED_FILE).is_file()
    if resume and not (overwrite or going_on) and holds_model(out):
        console.print(f"{out} already holds the finished model.")
        return Model(out)
    refuse_to_overwrite(out, overwrite or going_on)

    cfg = _recipe(backbone, weights, finetune)
    configs.set_method(cfg, method, for_fit=True)
    configs.set_image_size(cfg, image_size)
    configs.set_data(cfg, data, split)
    configs.set_seed(cfg, seed)
    if background is not None:
        configs.set_background(cfg, background)
    if epochs is not None:
        if epochs < 1:
            raise RCDError(f"The number of epochs must be 1 or more; got {epochs}.")
        cfg.train_cfg.epochs = epochs
    if score is not None:
        cfg.model.score = build_score(score).name
    cfg.custom_hooks[0].accept = accept
    cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    _adapt_to_images(cfg, split)
    configs.set_options(cfg, cfg_options or {})

    text = cfg.pretty_text
    run = Config({**cfg.to_dict(), "work_dir": str(out)}, text, _UNFINISHED_FILE, format_python_code=False)
    with exclusive(out):
        train(run, quiet=True, resume=resume)
        # Without the work directory, so that rerunning it leaves this model alone.
        write_text(out / CONFIG_FILE, text)
        remove_checkpoints(out)
        (out / _UNFINISHED_FILE).unlink()
    return Model(out)


def _recipe(backbone: str, weights: str | Path | None, finetune: bool) -> Config:
    cfg = configs.load_config("plain/resnet18_folders" if finetune else "plain/dinov2_folders")
    settings = timm_settings(backbone)
    pretrained: bool | str = weights is None
    if weights is not None and str(weights).lower() != "none":
        pretrained = str(Path(weights).expanduser().absolute())
    cfg.model.backbone.update(model_name=backbone, pretrained=pretrained)
    cfg.model.data_preprocessor = {key: [255 * value for value in getattr(settings, key)] for key in ("mean", "std")}
    if finetune:
        cfg.train_dataloader.sampler = {"type": "EvenClassSampler"}
        cfg.train_dataloader.dataset.holdout = FIT_HOLDOUT
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        if pretrained and not has_batch_norm(backbone):
            slower = {"backbone": {"lr_mult": _BACKBONE_RATE_WITHOUT_BATCH_NORM}}
            cfg.optim_wrapper.paramwise_cfg = {"custom_keys": slower}
    return cfg


def _adapt_to_images(cfg: Config, split: str | Path | None) -> None:
    data = cfg.train_dataloader.dataset.data_root
    report = check_data(data, split, decode_test=False, known_readable=cached_digests())
    for warning in report.warnings:
        console.print(f"Warning: {warning}")
    if report.errors:
        raise RCDError(" ".join(report.errors))
    if report.left_out:
        cfg.train_dataloader.dataset.exclude = report.left_out
    configs.limit_batch_size(cfg)
