"""Checkpoints that survive a kill or a full disk, load under torch's safe mode, and resume only their own run."""

import hashlib
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from rcd_mm.engine.binding import bare_model, bound_model, known_training_samples, model_config
from rcd_mm.engine.record import pretraining
from rcd_mm.engine.settings import first_change, flat_settings
from rcd_mm.engine.staged_loop import StagedTrainLoop
from rcd_mm.engine.stock_checkpoint import unfilled_parameters
from rcd_mm.errors import RCDError
from rcd_mm.evaluation.results import METRICS_FILE
from rcd_mm.files import PARTIAL_SUFFIX, replacing, write_text

POINTER_FILE = "last_checkpoint"
# They say where the first weights come from, how memory is saved, or what is done after training.
_FREE_ON_RESUMING = ("pretrained", "init_cfg", "with_cp", "score")


def latest_checkpoint(work_dir: str | Path) -> Path | None:
    """Found by its name inside `work_dir`, so that a copied folder does not resume from the original."""
    pointer = Path(work_dir, POINTER_FILE)
    if not pointer.is_file():
        return None
    return Path(work_dir, Path(pointer.read_text(encoding="utf-8").strip()).name)


def remove_checkpoints(work_dir: str | Path) -> None:
    """For a finished run, whose model is saved."""
    Path(work_dir, POINTER_FILE).unlink(missing_ok=True)
    for path in Path(work_dir).glob("epoch_[0-9]*.pth*"):
        path.unlink(missing_ok=True)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _data_identity(runner: Runner) -> dict[str, Any]:
    """With other training images, the threshold would be set on images that the checkpoint was trained on."""
    samples = known_training_samples(runner.cfg)
    digest = hashlib.sha256(ascii([sample["sample_id"] for sample in samples]).encode()).hexdigest()[:8]
    return {"classes": bound_model(runner).classes, "training images": f"{len(samples)} (digest {digest})"}


def _identity(runner: Runner) -> dict[str, Any]:
    """What must be the same for a resumed run to be the same run."""
    loop = runner.train_loop
    return {
        **_data_identity(runner),
        "stages": [f"{stage.name} x {stage.epochs}" for stage in loop.stages],
        "steps an epoch": len(loop.dataloader),
        "seed": runner.seed if runner.cfg.get("randomness", {}).get("seed") is not None else None,
    }


def _settings(runner: Runner) -> dict[str, str]:
    """A changed rate, say, would be overwritten from the checkpoint, and then apply from the next stage on."""
    cfg = runner.cfg.to_dict()
    settings = {
        "model": model_config(runner.cfg),
        "optim_wrapper": {key: cfg["optim_wrapper"].get(key) for key in ("optimizer", "paramwise_cfg")},
        "param_scheduler": cfg.get("param_scheduler"),
        "train_dataloader.dataset.pipeline": cfg["train_dataloader"]["dataset"].get("pipeline"),
    }
    return flat_settings(settings, _FREE_ON_RESUMING)


def _another_run(aspect: str, then: Any, now: Any) -> RCDError:
    return RCDError(
        f"The checkpoint belongs to another run. Its {aspect}: {then}; this run's: {now}. "
        "Use its settings, seed and data, or start a new run in another folder."
    )


def _refuse_differences(saved: dict[str, Any], present: dict[str, Any]) -> None:
    for aspect, now in present.items():
        then = saved[aspect]
        if then == now:
            continue
        if aspect == "classes" and set(then) != set(now):
            then, now = [name for name in then if name not in now], [name for name in now if name not in then]
            aspect = "classes that the other lacks"
        raise _another_run(aspect, then, now)


def _refuse_unloaded(runner: Runner, state: dict[str, Any], prefix: str) -> None:
    """MMEngine only warns of weights that do not fit, and then goes on with random ones."""
    model, shapes = bare_model(runner), {key.removeprefix("module."): value.shape for key, value in state.items()}
    wanted = {key: value.shape for key, value in model.named_parameters() if key.startswith(prefix)}
    unloaded = [key for key, shape in wanted.items() if shapes.get(key) != shape]
    if unloaded and prefix:  # MMPretrain's backbones resize and rename some tensors as they load.
        unloaded = [key for key in unfilled_parameters(model, state) if key in wanted]
    if unloaded:
        raise RCDError(
            f"The checkpoint does not fit this model: {len(unloaded)} tensors are missing or of another shape, "
            f"such as {unloaded[0]}. Use the config that it was trained with."
        )
    if not prefix and (unused := sorted(shapes.keys() - model.state_dict().keys())):
        raise RCDError(
            f"The checkpoint does not fit this model, which lacks {len(unused)} of its tensors, such as {unused[0]}. "
            "Use the config that it was trained with."
        )


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Writes the new checkpoint whole, then points to it, and only then deletes old ones.

    It keeps no "best" checkpoint: choosing one on the held-out images would void the threshold's promise.

    Args:
        interval: Epochs between checkpoints.
        min_seconds: Skips a checkpoint that would come sooner than this after the last.
        save_last: Writes the last epoch's in any case.
    """

    priority = "VERY_LOW"

    def __init__(
        self, interval: int = 1, max_keep_ckpts: int = 2, min_seconds: float = 0, save_last: bool = True
    ) -> None:
        self.interval = interval
        self.max_keep_ckpts = max_keep_ckpts
        self.min_seconds = min_seconds
        self.save_last = save_last
        self._saved_at = time.monotonic()
        self._identity: dict[str, Any] = {}

    @master_only
    def before_train(self, runner: Runner) -> None:
        # An earlier run's figures must not pass for this one's.
        Path(runner.work_dir, METRICS_FILE).unlink(missing_ok=True)
        for unfinished in Path(runner.work_dir).glob(f"epoch_*.pth{PARTIAL_SUFFIX}"):
            unfinished.unlink()
        if runner.epoch == 0:
            Path(runner.work_dir, POINTER_FILE).unlink(missing_ok=True)

    @master_only
    def after_train_epoch(self, runner: Runner) -> None:
        epoch = runner.epoch + 1
        due = epoch % self.interval == 0 and time.monotonic() - self._saved_at >= self.min_seconds
        if not (due or (self.save_last and epoch == runner.max_epochs)):
            return
        path = Path(runner.work_dir, f"epoch_{epoch}.pth")
        with replacing(path) as partial:
            runner.save_checkpoint(str(partial.parent), partial.name, meta={"epoch": epoch, "iter": runner.iter})
        write_text(path.with_name(POINTER_FILE), str(path))
        self._saved_at = time.monotonic()
        if self.max_keep_ckpts > 0:
            matches = (re.fullmatch(r"epoch_(\d+)\.pth", file.name) for file in path.parent.iterdir())
            written = sorted(int(match[1]) for match in matches if match and int(match[1]) <= epoch)
            for old in written[: -self.max_keep_ckpts]:
                path.with_name(f"epoch_{old}.pth").unlink()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._identity = self._identity or _identity(runner)
        checkpoint["meta"].update(
            run=self._identity,
            settings=_settings(runner),
            started_from=pretraining(runner.cfg),
            history=runner.train_loop.history,
        )
        # Safe loading refuses MMEngine's log buffers and NumPy's numbers.
        hub = checkpoint["message_hub"]
        hub["resumed_keys"] = {key: kept for key, kept in hub["resumed_keys"].items() if key in hub["runtime_info"]}
        hub["log_scalars"] = {}
        checkpoint.update({key: _without_numpy(part) for key, part in checkpoint.items() if "state_dict" not in key})

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        loop, meta = runner._train_loop, checkpoint.get("meta", {})
        training, state = isinstance(loop, StagedTrainLoop), checkpoint.get("state_dict", checkpoint)
        if training and runner._resume:
            if "optimizer" not in checkpoint or "run" not in meta:
                latest = latest_checkpoint(runner.work_dir) or "an epoch_N.pth of this run"
                raise RCDError(f"This checkpoint holds no training state. Resume from {latest}, or use load_from.")
            _refuse_differences(meta["run"], _identity(runner))
            if change := first_change(meta["settings"], _settings(runner)):
                raise _another_run(*change)
            # The optimiser and schedulers must exist in that stage's shape before their state is loaded.
            loop.enter_stage_of(meta["epoch"] - 1)
            loop.history = meta["history"]
        elif not training and "run" in meta:
            _refuse_differences(meta["run"], _data_identity(runner))
            runner.message_hub.update_info("history", meta["history"])
        if "started_from" in meta and (runner._resume or not training):
            runner.cfg.started_from = meta["started_from"]
        # A new run may start from any checkpoint that has its backbone.
        _refuse_unloaded(runner, state, "backbone." if training and not runner._resume else "")
