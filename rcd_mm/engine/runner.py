"""Building an MMEngine runner that reports a config's mistakes in one line, and replaces no file of the user's."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.runner import Runner
from mmpretrain.registry import RUNNERS

from rcd_mm.compat import built_train_loop, gather_in_memory, move_log_off_stdout, part_that_failed
from rcd_mm.engine.batch_size import BatchPlan
from rcd_mm.engine.run_state import RunState, attach
from rcd_mm.store.checkpoints import named_checkpoints, read_checkpoint, untrusted_checkpoint_error
from rcd_mm.store.ownership import claim
from rcd_runtime.utils.errors import RCDError, cause_of, is_out_of_gpu_memory


@contextmanager
def open_runner(cfg: Config, state: RunState, quiet: bool = False) -> Iterator[Runner]:
    """The config's runner.

    Args:
        cfg: The run's config.
        state: What the runner's loops and hooks will share.
        quiet: Logs to the file alone, and not to standard error too.
    """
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
        if state.batch and built_train_loop(runner) and is_out_of_gpu_memory(error):
            raise RCDError(f"The GPU ran out of memory. {_memory_advice(cfg, state.batch)}") from error
        raise
    finally:
        runner.visualizer.close()
        for handler in runner.logger.handlers:
            with suppress(OSError):  # On a full disk, the error that matters is already on its way.
                handler.close()
    barrier()


def _memory_advice(cfg: Config, batch: BatchPlan) -> str:
    """The settings that would need less memory for the same steps, as far as the run does not have them already."""
    options = []
    if smaller := next((size for size in range(batch.per_process // 2, 1, -1) if batch.per_process % size == 0), None):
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
