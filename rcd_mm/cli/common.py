"""Arguments and sentences that several commands share."""

import argparse
import os
import sys
import textwrap
from collections.abc import Mapping
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path

from mmengine.config import Config, DictAction

from rcd_mm.apis import configs
from rcd_mm.apis.model import Model
from rcd_mm.evaluation.summary import metrics_table
from rcd_mm.fitting.saving import LINE_WIDTH
from rcd_mm.osr.thresholds import Threshold, accept_range
from rcd_runtime.cli.common import add_columns, add_split, results_console

MAX_ERROR_HELP = 'cap the share of wrong answers, such as 0.02, by answering "unsure" where confidence is low'
ACCEPT_HELP = "the share of known images to accept"


def results_only_on_stdout() -> AbstractContextManager:
    """Send what MMEngine and torch print during the block to standard error."""
    return redirect_stdout(sys.stderr)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="where to run, such as cpu, cuda:1 or mps (default: a GPU if there is one)")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the folder that `fit` or `train` wrote")
    add_device(parser)


def add_training_inputs(parser: argparse.ArgumentParser) -> None:
    add_split(parser)
    add_columns(parser)
    parser.add_argument(
        "--background", metavar="DIR", help="images of no known class, for the methods that learn from them"
    )
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=DictAction,
        default={},
        metavar="KEY=VALUE",
        help="change values of the config, as in optim_wrapper.optimizer.lr=0.01",
    )


def add_launcher(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="what started the processes of a distributed run; the scripts in tools/ set it (default: none)",
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, default=0, help=argparse.SUPPRESS)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or METHOD/RECIPE such as rcd/swinb_aircraft")
    parser.add_argument("--work-dir", metavar="DIR", help="where to write (default: work_dirs/METHOD_RECIPE)")
    parser.add_argument("--data-root", metavar="DIR", help="the data set's folder, or a label file")
    parser.add_argument("--no-pin-memory", action="store_true", help="do not pin the loaders' memory")
    add_device(parser)
    add_training_inputs(parser)
    add_launcher(parser)


def config_from(args: argparse.Namespace) -> Config:
    """The config with the arguments of `add_config` applied."""
    os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    cfg, path = configs.load_config(args.config), Path(args.config).absolute()
    cfg.work_dir = args.work_dir or cfg.get("work_dir") or str(Path("work_dirs", f"{path.parent.name}_{path.stem}"))
    cfg.launcher = args.launcher
    configs.set_data(cfg, args.data_root, args.split, args.columns)
    if args.background:
        configs.set_background(cfg, args.background)
    for loader in configs.loader_configs(cfg) if args.no_pin_memory else ():
        loader.pin_memory = False
    configs.set_options(cfg, args.cfg_options)
    return cfg


def print_metrics(metrics: Mapping[str, float]) -> None:
    if metrics:
        results_console().print(metrics_table(metrics))


def with_resume_flag(words: list[str]) -> list[str]:
    """The command with a bare `--resume` in the place of any that names a checkpoint."""
    kept = [
        word
        for previous, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] != "--resume" and not (previous == "--resume" and word.endswith(".pth"))
    ]
    return [*kept, "--resume"]


def describe_decision(model: Model) -> str:
    """What the model's threshold and any cap on errors promise, as wrapped paragraphs."""
    paragraphs = [describe_threshold(model.threshold)]
    if cap := model.error_cap:
        approximate = " It is approximate, since the same photos also fitted the model or its confidence."
        paragraphs.append(
            f"With 90% confidence, at most {cap.max_error * 100:g}% of the answers for photos of known classes are "
            f"wrong. That rests on {cap.groups:,} groups of photos, each counted once, and says nothing of unknown "
            f'photos. Those with a confidence below {cap.value:.4f} are "unsure".{"" if cap.exact else approximate}'
        )
    return "\n".join(textwrap.fill(paragraph, LINE_WIDTH) for paragraph in paragraphs)


def describe_threshold(threshold: Threshold | None) -> str:
    if threshold is None:
        return (
            "No photo could set a threshold, so the model has no threshold and accepts everything. Run `rcd calibrate`."
        )
    if not threshold.exact:
        return (
            f"The threshold is set to accept {threshold.level * 100:g}% of future photos of the known classes, if they "
            f"resemble these {threshold.images:,}. Each was scored with its near-duplicates left out, so this is an "
            "estimate and no exact guarantee: a val/ folder, or `rcd calibrate` on new photos, gives one."
        )
    level, (low, high) = f"{threshold.level * 100:g}%", accept_range(threshold)
    kind = ": an exact guarantee" if threshold.rule == "conformal" else ""
    if threshold.rule == "conformal":
        claim = f"On average, a threshold set this way accepts at least {level} of future photos of the known classes"
    else:
        claim = f"The rule {threshold.rule} aims to accept {level} of future photos of the known classes"
    return (
        f"{claim}, if they resemble the {threshold.images:,} held-out ones{kind}. With that many, the share for this "
        f"one model lies between {low:.1%} and {high:.1%}, nine times out of ten. Nothing is promised about unknown "
        "images: `rcd evaluate` measures those."
    )
