"""Training and testing a config: what `rcd train`, `rcd test`, `rcd fit` and `rcd bench` all end in."""

import json
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from uuid import uuid4

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import barrier, is_distributed, is_main_process
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS, RUNNERS

from rcd_mm.apis.configs import loader_configs
from rcd_mm.datasets.catalogue import TEST
from rcd_mm.datasets.folders import listing_data_once, read_data
from rcd_mm.engine.binding import build_part
from rcd_mm.engine.checkpoints import latest_checkpoint
from rcd_mm.errors import RCDError
from rcd_mm.evaluation.results import METRICS_FILE
from rcd_mm.progress import console

LOCK_FILE = ".lock"
# Loader workers of a killed run hold its lock until they notice, which takes them up to five seconds.
SECONDS_TO_WAIT_FOR_LOCK = 6


def is_first_process() -> bool:
    """Right before the process group exists, too."""
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))) == 0


@contextmanager
def exclusive(folder: str | Path, distributed: bool = False) -> Iterator[None]:
    """Keep other runs out of this folder. The operating system frees the lock however the run ends."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    lock = FileLock(Path(folder, LOCK_FILE), timeout=SECONDS_TO_WAIT_FOR_LOCK)
    try:
        held = lock.acquire() if not distributed or is_first_process() else nullcontext()
    except Timeout as error:
        raise RCDError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    with held:
        yield


def _fit_to_data(cfg: Config) -> None:
    """Fill in what only the data can say, and drop the parts for which it has no images."""
    dataset = cfg.train_dataloader.dataset
    if "part" not in dataset:
        return
    cfg.model.head.num_classes = len(build_part(cfg, "train").classes)
    if cfg.get("val_dataloader") and cfg.val_dataloader.dataset.get("part") == "holdout":
        pipeline = cfg.val_dataloader.dataset.pipeline
        cfg.val_dataloader.dataset = {**dataset, "part": "holdout", "pipeline": pipeline}
        if len(build_part(cfg, "holdout")) == 0:
            cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None


def _fit_to_machine(cfg: Config) -> None:
    on_gpu = torch.cuda.is_available()
    for loader in loader_configs(cfg):
        loader.setdefault("pin_memory", on_gpu)
        loader.num_workers = min(loader.get("num_workers", 0), os.cpu_count() or 1)
    if cfg.get("launcher") == "pytorch" and not on_gpu:
        # MMEngine would select a CUDA device, whatever the backend.
        if not is_distributed():
            torch.distributed.init_process_group("gloo")
        cfg.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None, "broadcast_buffers": False}


@contextmanager
def _logging(cfg: Config, quiet: bool) -> Iterator[None]:
    """MMEngine logs to standard output, and keeps a logger and a message hub for each name until the process ends."""
    cfg.setdefault("experiment_name", f"{Path(cfg.filename or 'run').stem}_{uuid4().hex[:6]}")
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere if quiet else sys.stderr):
        try:
            yield
        finally:
            logger = MMLogger.get_current_instance()
            for handler in list(logger.handlers):
                logger.removeHandler(handler)
                with suppress(OSError):  # On a full disk, the error that matters is already on its way.
                    handler.close()


@contextmanager
def _runner(cfg: Config, quiet: bool = False) -> Iterator[Runner]:
    init_default_scope(cfg.get("default_scope", "mmpretrain"))
    _fit_to_data(cfg)
    _fit_to_machine(cfg)
    if cfg.get("load_from") and "://" not in cfg.load_from and not Path(cfg.load_from).is_file():
        raise RCDError(f"There is no checkpoint {cfg.load_from}.")
    with exclusive(cfg.work_dir, cfg.get("launcher", "none") != "none"), _logging(cfg, quiet):
        runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
        try:
            yield runner
        except pickle.UnpicklingError as error:
            raise RCDError(
                f"{cfg.load_from} is damaged, or holds more than tensors and plain data. If you trust it, "
                "set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
            ) from error
        finally:
            runner.visualizer.close()
        barrier()


def _metrics(cfg: Config) -> dict[str, float]:
    path = Path(cfg.work_dir, METRICS_FILE)
    return json.loads(path.read_bytes()) if is_main_process() and path.is_file() else {}


def _has_test_images(cfg: Config) -> bool:
    """Asked before training, so that a fault in the test data does not come to light days later."""
    if not cfg.get("test_dataloader"):
        return False
    dataset = cfg.test_dataloader.dataset
    shared = dataset.type == "OpenSetFolders" and dataset.data_root == cfg.train_dataloader.dataset.data_root
    if shared and not read_data(Path(dataset.data_root)).part(TEST):
        console.print(f"{dataset.data_root} has no test part, so the model will be saved untested.")
        return False
    return len(DATASETS.build({**dataset, "pipeline": ()})) > 0


@listing_data_once()
def train(cfg: Config, quiet: bool = False) -> dict[str, float]:
    """Train, calibrate, save and, if there are test images, test. Returns the metrics in the first process.

    With `quiet`, the log goes to its file alone.
    """
    if cfg.get("resume") and not cfg.get("load_from"):
        latest = latest_checkpoint(cfg.work_dir)
        cfg.resume, cfg.load_from = latest is not None, latest and str(latest)
        if latest is None and not quiet:
            console.print(f"{cfg.work_dir} has no checkpoint yet, so the run starts from the beginning.")
    tested = _has_test_images(cfg)
    with _runner(cfg, quiet) as runner:
        if is_main_process():
            # An earlier run's figures must not pass for this one's.
            Path(cfg.work_dir, METRICS_FILE).unlink(missing_ok=True)
        runner.train()
        if tested:
            runner.test()
    return _metrics(cfg)


@listing_data_once()
def test(cfg: Config, checkpoint: str | Path) -> dict[str, float]:
    """Calibrate a checkpoint on the held-out images and test it."""
    cfg.load_from, cfg.resume = str(checkpoint), False
    with _runner(cfg) as runner:
        runner.test()
    return _metrics(cfg)
