"""Train a config, calibrate and save its model, and test it."""

import argparse

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.apis.runs import train
from rcd_mm.cli.common import add_config, config_from, print_metrics, results_only_on_stdout
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.engine.processes import is_first_process, launcher_of
from rcd_mm.fitting.photos import list_with_warnings
from rcd_runtime.cli.common import with_resume_flag
from rcd_runtime.data.catalogue import Catalogue
from rcd_runtime.utils.progress import log

resuming = with_resume_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    add("--resume", nargs="?", const="auto", metavar="CHECKPOINT", help="go on from the last checkpoint, or this one")
    add("--amp", action="store_true", help="train in mixed precision: float16 on a GPU, bfloat16 on a CPU")
    add("--quiet", action="store_true", help="show a progress bar, and keep the log in its file")
    add("--no-validate", action="store_true", help="do not log the held-out images' accuracy")
    add("--auto-scale-lr", action="store_true", help="give each process the whole batch, and scale the rate to match")
    add("--no-persistent-workers", action="store_true", help="start workers anew each epoch, as the shipped configs do")


def run(args: argparse.Namespace) -> int:
    cfg = config_from(args)
    if args.no_validate:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if args.amp:
        cfg.optim_wrapper.type = "AmpOptimWrapper"
        cfg.optim_wrapper.setdefault("loss_scale", "dynamic")
    if args.auto_scale_lr:
        cfg.auto_scale_lr = {**(cfg.get("auto_scale_lr") or {}), "enable": True}
    for loader in configs.loader_configs(cfg) if args.no_persistent_workers else ():
        loader.persistent_workers = False
    if args.resume not in (None, "auto"):
        cfg.resume, cfg.load_from = True, args.resume
    if args.quiet and is_first_process(launcher_of(cfg)):
        log.info(f"Training {args.config}. The full log is in a dated folder in {cfg.work_dir}.")
    catalogue = _list_own_data(cfg) if is_first_process(launcher_of(cfg)) else None
    with results_only_on_stdout():
        metrics = train(cfg, args.quiet, args.resume == "auto", args.device, catalogue)
    print_metrics(metrics)
    return 0


def _list_own_data(cfg: Config) -> Catalogue | None:
    """Name what was understood and skipped in a user's own data."""
    dataset = (cfg.get("train_dataloader") or {}).get("dataset", {})
    if dataset.get("type") != OpenSetFolders.__name__ or "data_root" not in dataset:
        return None
    return list_with_warnings(dataset.data_root, dataset.get("columns"))
