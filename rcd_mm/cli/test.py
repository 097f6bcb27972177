"""Calibrate a checkpoint on the held-out images and test it."""

import argparse
from pathlib import Path

from rcd_mm.apis import runs
from rcd_mm.cli.common import add_config, config_from, print_metrics, results_only_on_stdout
from rcd_runtime.utils.errors import RCDError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="an epoch_N.pth that training wrote with this --seed")
    parser.add_argument("--amp", action="store_true", help="run the backbone in mixed precision on the test images")


def run(args: argparse.Namespace) -> int:
    if Path(args.checkpoint).is_dir() or args.checkpoint.endswith(".safetensors"):
        raise RCDError(f"{args.checkpoint} is not an epoch_N.pth. To test a saved model, use `rcd evaluate`.")
    cfg = config_from(args)
    if args.amp:
        cfg.test_cfg.fp16 = True
    with results_only_on_stdout():
        metrics = runs.test(cfg, args.checkpoint, args.device)
    print_metrics(metrics)
    return 0
