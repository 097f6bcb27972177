"""Set a model's threshold again, from new photos of its classes or for another level."""

import argparse

from rcd_mm.apis.calibrate import calibrate
from rcd_mm.cli.common import ACCEPT_HELP, MAX_ERROR_HELP, add_model, describe_decision
from rcd_runtime.cli.common import add_columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="class folders or labels: all of it, or its val/ (default: as before)"
    )
    add_columns(parser)
    parser.add_argument("--accept", type=float, metavar="SHARE", help=f"{ACCEPT_HELP} (default: the model's)")
    parser.add_argument("--max-error", type=float, metavar="SHARE", help=f"{MAX_ERROR_HELP}; 1 removes the cap")
    parser.add_argument("--score", metavar="NAME", help="change the score; a fitted one needs DATA's train/")
    parser.add_argument("--out", metavar="MODEL", help="write a new model and leave this one as it is")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in --out")


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("accept", "max_error", "score", "out", "overwrite", "device")}
    model = calibrate(args.model, args.data, columns=args.columns, **options)
    print(f"Saved the model in {model.folder}, with the score {model.classifier.decision.score.name}.")
    print(describe_decision(model))
    return 0
