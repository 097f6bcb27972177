"""Training and testing a config: what `rcd train`, `rcd test`, `rcd fit` and `rcd bench` all end in."""

import json
import logging
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS, RUNNERS

from rcd_mm.apis import configs
from rcd_mm.datasets.catalogue import TEST
from rcd_mm.datasets.folders import listing_data_once, read_data
from rcd_mm.engine.binding import build_part
from rcd_mm.engine.checkpoints import latest_checkpoint
from rcd_mm.engine.processes import exclusive, is_first_process, prepare_launcher
from rcd_mm.engine.stock_checkpoint import named_checkpoints, needs_trust, read_checkpoint
from rcd_mm.errors import RCDError
from rcd_mm.evaluation.results import METRICS_FILE
from rcd_mm.progress import console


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
    for loader in configs.loader_configs(cfg):
        loader.setdefault("pin_memory", on_gpu)
        loader.num_workers = min(loader.get("num_workers", 0), os.cpu_count() or 1)
    prepare_launcher(cfg)


def _has_published_model(cfg: Config) -> bool:
    """Whether `model` is the shipped config's, apart from a plan's grid, which the published figures are found by."""
    method = cfg.get("method", {}).get("name")
    try:
        shipped = configs.load_config(f"{method}/{cfg.get('backbone_name')}_{cfg.get('data_name')}")
        configs.set_options(shipped, cfg.get("grid_point", {}))
    except RCDError:
        return False
    return cfg.model == shipped.model


@contextmanager
def _logging(cfg: Config, quiet: bool) -> Iterator[None]:
    """MMEngine logs to standard output, and keeps a logger and a message hub for each name until the process ends."""
    cfg.setdefault("experiment_name", f"{Path(cfg.filename or 'run').stem}_{uuid4().hex[:6]}")
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere if quiet else sys.stderr):
        # On a full disk, each line that cannot be logged would print a traceback.
        raising, logging.raiseExceptions = logging.raiseExceptions, False
        try:
            yield
        finally:
            logging.raiseExceptions = raising
            logger = MMLogger.get_current_instance()
            for handler in list(logger.handlers):
                logger.removeHandler(handler)
                with suppress(OSError):  # On a full disk, the error that matters is already on its way.
                    handler.close()


@contextmanager
def _naming_misspellings() -> Iterator[None]:
    """A config's keys become a constructor's arguments, and its types are looked up in a registry."""
    try:
        yield
    except (TypeError, KeyError) as error:
        if key := re.search(r"(\w+)\.__init__\(\) got an unexpected keyword argument ('\w+')", str(error)):
            raise RCDError(f"The config sets {key[2]}, which {key[1]} does not take. Correct or remove it.") from error
        if part := re.search(r"([\w./]+) is not in the \S+ registry", str(error)):
            raise RCDError(
                f"The config names the type {part[1]}, which is not registered. "
                "If it is your own, name its module in custom_imports or with --import."
            ) from error
        raise


@contextmanager
def _prepared(cfg: Config) -> Iterator[None]:
    """Complete the config and hold its work directory."""
    init_default_scope(cfg.get("default_scope", "mmpretrain"))
    if cfg.get("paper") and not _has_published_model(cfg):
        cfg.paper = {}
    _fit_to_data(cfg)
    _fit_to_machine(cfg)
    with exclusive(cfg.work_dir, cfg.get("launcher", "none") != "none"):
        yield


@contextmanager
def _runner(cfg: Config, quiet: bool = False) -> Iterator[Runner]:
    if cfg.get("load_from") and "://" not in cfg.load_from:
        read_checkpoint(Path(cfg.load_from).expanduser())  # It names what is wrong with the file; MMEngine does not.
    with _logging(cfg, quiet):
        runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
        try:
            if len(set(all_gather_object(Path(cfg.get("load_from") or "").name))) > 1:
                raise RCDError(f"The nodes find different checkpoints. Put {cfg.work_dir} on a disk that they share.")
            yield runner
        except pickle.UnpicklingError as error:
            raise needs_trust(" or ".join(named_checkpoints(cfg.to_dict()))) from error
        finally:
            runner.visualizer.close()
        barrier()


def _choose_checkpoint(cfg: Config, resume: bool, quiet: bool) -> None:
    if cfg.get("resume") and cfg.get("load_from") and not resume:
        return
    latest, resume = latest_checkpoint(cfg.work_dir), resume or cfg.get("resume")
    cfg.resume = bool(resume and latest)
    if cfg.resume:
        cfg.load_from = str(latest)
    elif quiet or not is_first_process():
        return
    elif latest and not Path(cfg.work_dir, METRICS_FILE).is_file():
        console.print(f"Starting afresh. To go on with the earlier run instead, stop now and pass --resume {latest}")
    elif resume:
        console.print(f"{cfg.work_dir} has no checkpoint yet, so the run starts from the beginning.")


def _metrics(cfg: Config) -> dict[str, float]:
    path = Path(cfg.work_dir, METRICS_FILE)
    return json.loads(path.read_bytes()) if is_main_process() and path.is_file() else {}


def has_test_images(cfg: Config) -> bool:
    """Asked before training, so that a fault in the test data does not come to light days later."""
    if not cfg.get("test_dataloader"):
        return False
    dataset = cfg.test_dataloader.dataset
    shared = dataset.type == "OpenSetFolders" and dataset.data_root == cfg.train_dataloader.dataset.data_root
    if shared and not read_data(Path(dataset.data_root)).part(TEST):
        return False
    return len(DATASETS.build({**dataset, "pipeline": ()})) > 0


@_naming_misspellings()
@listing_data_once()
def train(cfg: Config, quiet: bool = False, resume: bool = False) -> dict[str, float]:
    """Train, calibrate, save and, if there are test images, test. Returns the metrics in the first process.

    With `quiet`, the log goes to its file alone. `resume` goes on from the work directory's last checkpoint if there
    is one, and otherwise starts as the config says, from its `load_from` too.
    """
    tested = has_test_images(cfg)
    if cfg.get("test_dataloader") and not tested and is_first_process():
        console.print("The data has no test part, so the model will be saved untested.")
    with _prepared(cfg):
        _choose_checkpoint(cfg, resume, quiet)
        with _runner(cfg, quiet) as runner:
            runner.train()
            if tested:
                runner.test()
        return _metrics(cfg)


@_naming_misspellings()
@listing_data_once()
def test(cfg: Config, checkpoint: str | Path) -> dict[str, float]:
    """Calibrate a checkpoint on the held-out images and test it."""
    cfg.load_from, cfg.resume = str(checkpoint), False
    with _prepared(cfg):
        with _runner(cfg) as runner:
            runner.test()
        return _metrics(cfg)
