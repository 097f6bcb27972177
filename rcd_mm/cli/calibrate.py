"""Set a model's threshold again, from new photos of its classes or for another level."""

import argparse

from rcd_mm.apis.calibrate import calibrate
from rcd_mm.cli.common import add_accept, add_max_error, add_model, call, print_decision
from rcd_runtime.cli.common import add_columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    data = "new photos in any form that fit takes: all, or its val/ (default: the scores that the model has stored)"
    add("data", nargs="?", metavar="DATA", help=data)
    add_columns(parser)
    add_accept(parser, "the model's")
    add_max_error(parser)
    add("--score", metavar="NAME", help="change to this score, such as knn; one that is fitted needs DATA's train/")
    add("--out", metavar="MODEL", help="save a new model in this folder (default: change MODEL itself)")
    add("--overwrite", action="store_true", help="replace a model that is in --out")


def run(args: argparse.Namespace) -> int:
    model = call(calibrate, args)
    print(f"Saved the model in {model.folder}, with the score {model.classifier.decision.score.name}.")
    print_decision(model)
    return 0
