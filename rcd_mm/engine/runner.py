"""MMEngine's runner, made to name a mistake in one line, and to leave the process and the user's files alone."""

import multiprocessing
import os
import pickle
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.runner import Runner
from mmpretrain.registry import RUNNERS

from rcd_mm.compat import (
    default_device,
    gather_in_memory,
    ignore_noisy_warnings,
    keeping_current_instances,
    move_log_off_stdout,
    part_that_failed,
)
from rcd_mm.engine.batch_size import BatchPlan
from rcd_mm.engine.run_state import RunState, attach
from rcd_mm.store.checkpoints import named_checkpoints, read_checkpoint, untrusted_checkpoint_error
from rcd_mm.store.ownership import claim
from rcd_runtime.utils.errors import RCDError, cause_of, is_out_of_gpu_memory

# Training seeds the global generators and draws from them, so runs in several threads must take turns.
_training = threading.RLock()


@contextmanager
def preserve_global_state(device: torch.device) -> Iterator[None]:
    """Let the block train on `device`, and afterwards restore the random generators and every setting below."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _training, torch.random.fork_rng(list(gpus)), warnings.catch_warnings(), ExitStack() as undo:
        ignore_noisy_warnings()
        undo.enter_context(keeping_current_instances())
        undo.enter_context(default_device(device.type))
        if device.type == "cuda" and device.index is not None:
            undo.enter_context(torch.cuda.device(device))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        for flag in ("benchmark", "deterministic"):
            undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        if not torch.are_deterministic_algorithms_enabled():
            undo.callback(_allow_any_algorithm)
        yield


def _allow_any_algorithm() -> None:
    if torch.are_deterministic_algorithms_enabled():  # Setting it imports torch's compiler, which takes a second.
        torch.use_deterministic_algorithms(False)


@contextmanager
def open_runner(cfg: Config, state: RunState, quiet: bool = False) -> Iterator[Runner]:
    """The config's runner, whose loops and hooks share `state`. With `quiet` it logs to its file alone."""
    if cfg.get("load_from") and "://" not in cfg.load_from:
        read_checkpoint(Path(cfg.load_from).expanduser())  # It names what is wrong with the file; MMEngine does not.
    # MMEngine would hand a run the logger and the message hub of any other with its name.
    cfg.setdefault("experiment_name", f"{Path(cfg.filename or 'run').stem}_{uuid4().hex[:6]}")
    runner = _runner_class(cfg, state, quiet).from_cfg(cfg)
    try:
        attach(runner, state)
        if len(set(all_gather_object(Path(cfg.get("load_from") or "").name))) > 1:
            raise RCDError(f"The nodes find different checkpoints. Put {cfg.work_dir} on a disk that they share.")
        yield runner
    except pickle.UnpicklingError as error:
        raise untrusted_checkpoint_error(" or ".join(named_checkpoints(cfg.to_dict()))) from error
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            advice = _memory_advice(cfg, state.batch, runner.message_hub.get_info("loop_stage"))
            raise RCDError(f"The GPU ran out of memory. {advice}") from error
        raise
    finally:
        runner.visualizer.close()
        for handler in runner.logger.handlers:
            with suppress(OSError):  # On a full disk, the error that matters is already on its way.
                handler.close()
    barrier()


def _memory_advice(cfg: Config, batch: BatchPlan | None, loop: str | None) -> str:
    """The settings with which this loop would need less memory, as far as the run does not have them already."""
    if loop in ("val", "test"):
        return f"Lower {loop}_dataloader.batch_size with --cfg-options, or pass --device cpu."
    options, size = [], batch.per_process if batch and not cfg.train_cfg.get("cached_views") else 1
    if smaller := next((part for part in range(size // 2, 1, -1) if size % part == 0), None):
        step = cfg.train_dataloader.batch_size * cfg.optim_wrapper.get("accumulative_counts", 1)
        options.append(f"train_dataloader.batch_size={smaller} optim_wrapper.accumulative_counts={-(-step // smaller)}")
    if not (cfg.model.get("frozen_backbone") or cfg.model.backbone.get("with_cp")):
        options.append("model.backbone.with_cp=True")
    same_steps = f"For the same steps in less, add --cfg-options {', or '.join(options)}. " if options else ""
    return f"{same_steps}Smaller images or a smaller backbone also help, and so does --amp on a card without bf16."


def _runner_class(cfg: Config, state: RunState, quiet: bool) -> Any:
    stated = cfg.get("runner_type", Runner)
    base: Any = RUNNERS.get(stated) if isinstance(stated, str) else stated
    if base is None:
        raise RCDError(f"The config's runner_type, {stated}, is not registered.")

    class RCDRunner(base):
        def build_logger(self, *args: Any, **options: Any) -> Any:
            logger = super().build_logger(*args, **options)
            move_log_off_stdout(logger, quiet)
            return logger

        def build_evaluator(self, evaluator: Any) -> Any:
            built = super().build_evaluator(evaluator)
            for metric in built.metrics:
                gather_in_memory(metric)
            return built

        def build_train_loop(self, loop: Any) -> Any:
            if isinstance(loop, dict) and {"type", "by_epoch"} <= loop.keys():
                raise RCDError("train_cfg has a type, so it takes no by_epoch. Give the length as train_cfg.epochs.")
            if isinstance(loop, dict) and state.batch:
                self.logger.info(f"Training with {state.batch}.")
            return super().build_train_loop(loop)

        def build_model(self, model: Any) -> Any:
            return state.predictor.model if state.predictor else super().build_model(model)

        def wrap_model(self, wrapper_cfg: Any, model: Any) -> Any:
            """Wrap only a model that has something to train, since torch's distributed wrapper refuses any other."""
            trains = any(weight.requires_grad for weight in model.parameters())
            if getattr(getattr(model, "head", None), "needs_map", False):
                # What follows a backbone's last map, such as SigLIP's pooler, then gets no gradient.
                self.cfg.find_unused_parameters = True
                if wrapper_cfg and wrapper_cfg.get("type") in (None, "MMDistributedDataParallel"):
                    wrapper_cfg = {"find_unused_parameters": True, **wrapper_cfg}
            return super().wrap_model(wrapper_cfg, model) if trains else model.to(get_device())

        def dump_config(self) -> None:
            """Copy the config into the work directory, unless a file of the user's has its name, as it may itself."""
            if self.cfg.filename and is_main_process():
                with suppress(RCDError):
                    claim(Path(self.work_dir), [os.path.basename(self.cfg.filename)])
                    super().dump_config()

    return RCDRunner


@contextmanager
def naming_config_mistakes() -> Iterator[None]:
    """Turn a misspelt key or type into an `RCDError`. Both come to light as MMEngine builds a part."""
    try:
        yield
    except (TypeError, KeyError) as error:
        if (part := part_that_failed(error)) is None:
            raise
        raise RCDError(
            f"Cannot build {part} from the config ({cause_of(error, 120)}). Correct its type and keys. "
            "If it is your own, name its module in custom_imports or with --import."
        ) from error
