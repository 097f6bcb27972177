"""Teach a trained MMPretrain classifier to answer "unknown", without retraining it."""

import argparse

from rcd_mm.apis.adopt import DEFAULT_SCORE, adopt
from rcd_mm.cli.common import add_accept, add_device, call, print_decision
from rcd_runtime.cli.common import add_columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="the config that trained the ImageClassifier")
    add("checkpoint", metavar="CHECKPOINT", help="the .pth file with its trained weights")
    add("data", metavar="DATA", help="photos that it was not trained on, in any form that fit takes: all, or its val/")
    add("--out", required=True, metavar="MODEL", help="the folder in which to save the model")
    add(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="the names in the order of the logits, or a file with one a line (default: the checkpoint's or config's)",
    )
    score = "how to tell known from unknown; a score that is fitted needs DATA's train/ (default: %(default)s)"
    add("--score", default=DEFAULT_SCORE, metavar="NAME", help=score)
    add_accept(parser)
    add("--overwrite", action="store_true", help="replace a model that is in --out")
    add_columns(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    classes = args.classes[0] if args.classes and len(args.classes) == 1 else args.classes
    model = call(adopt, args, classes=classes)
    print(f"Saved the model in {model.folder}: {len(model.classes)} classes, with the same logits as the original.")
    print_decision(model)
    return 0
