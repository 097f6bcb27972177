"""Teach a trained MMPretrain classifier to answer "unknown", without retraining it."""

import argparse

from rcd_mm.apis.adopt import DEFAULT_SCORE, adopt
from rcd_mm.cli.common import ACCEPT_HELP, add_device, describe_decision, results_only_on_stdout
from rcd_runtime.cli.common import add_columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="the config that trained the ImageClassifier")
    add("checkpoint", metavar="CHECKPOINT", help="its .pth file")
    add("data", metavar="DATA", help="photos that it was not trained on, in any form that fit takes: all, or its val/")
    add("--out", required=True, metavar="MODEL", help="the folder to write")
    add(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="the names in the order of the logits, or a file with one a line (default: the checkpoint's or config's)",
    )
    add(
        "--score", default=DEFAULT_SCORE, metavar="NAME", help="a fitted one needs DATA's train/ (default: %(default)s)"
    )
    add("--accept", type=float, metavar="SHARE", help=f"{ACCEPT_HELP} (default: 0.95, or what the photos allow)")
    add("--overwrite", action="store_true", help="replace a model that is in --out")
    add_columns(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    classes = args.classes[0] if args.classes and len(args.classes) == 1 else args.classes
    options = {name: getattr(args, name) for name in ("score", "accept", "overwrite", "device", "columns")}
    with results_only_on_stdout():
        model = adopt(args.config, args.checkpoint, args.data, args.out, classes=classes, **options)
    print(f"Saved the model in {model.folder}: {len(model.classes)} classes, with the same logits as the original.")
    print(describe_decision(model))
    return 0
