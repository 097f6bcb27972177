"""Measure a model on test photos: every metric, for each tier of unknown images."""

import argparse
import json
from collections.abc import Mapping

from rich import box
from rich.table import Table

from rcd_mm.apis.evaluate import ALL_SCORES, Evaluation, evaluate
from rcd_mm.cli.common import add_model, print_metrics
from rcd_mm.evaluation.summary import TITLES
from rcd_runtime.cli.common import DATA_HELP, add_columns, add_split, results_console, shell_word
from rcd_runtime.prediction import score_text
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import console

_COMPARED = ("auroc/all", "oscr/all", "fpr95/all", "accept_rate", "reject_rate/all")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_split(parser)
    add_columns(parser)
    parser.add_argument(
        "--unknown", action="append", default=[], metavar="NAME=FOLDER", help="one more tier of unknown images"
    )
    parser.add_argument("--score", metavar="NAME|all", help="another score than the model's, or a comparison of all")
    parser.add_argument("--out", metavar="DIR", help="write metrics.json, predictions.csv and per_class.csv here")
    parser.add_argument("--json", action="store_true", help="print metrics.json; with --score all, one a score")


def run(args: argparse.Namespace) -> int:
    unknown = {name: folder for name, _, folder in (tier.partition("=") for tier in args.unknown)}
    if len(unknown) < len(args.unknown) or not all(unknown.values()):
        raise RCDError(f"Each --unknown takes NAME=FOLDER with a name of its own; got {', '.join(args.unknown)}.")
    options = {name: getattr(args, name) for name in ("split", "score", "out", "device", "columns")}
    results = evaluate(args.model, args.data, unknown=unknown, **options)
    first = next(iter(results.values()))
    if args.json:
        by_score = {name: result.metrics for name, result in results.items()}
        print(json.dumps(by_score if args.score == ALL_SCORES else first.metrics, indent=1))
    elif args.score == ALL_SCORES:
        results_console().print(_comparison(results))
    else:
        print_metrics(first.metrics)
        if first.capped:
            answered, wrong = first.capped
            errors = "" if wrong is None else f", and {wrong:.1%} of those answers are wrong"
            print(f"Under its cap on errors, the model answers {answered:.1%} of known images{errors}.")
        if first.levels:
            results_console().print("\nWhat each level would do:", _levels(first))
            if args.score is None:
                print(f"To choose one: rcd calibrate {shell_word(args.model)} --accept LEVEL")
    if args.out:
        console.print(
            f"Wrote the results in {args.out}. To see them: rcd report {shell_word(args.out)} --out report.html"
        )
    return 1 if first.unreadable else 0


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, caption_justify="left")


def _levels(result: Evaluation) -> Table:
    table = _table("--accept", "Threshold", "Known accepted", "Unknown rejected", "Wrong among accepted")
    for level in result.levels:
        accepted = "" if level.known_accepted is None else f"{level.known_accepted:.3f}"
        wrong = "" if level.wrong_among_accepted is None else f"{level.wrong_among_accepted:.3f}"
        table.add_row(
            f"{level.accept:g}", score_text(level.threshold), accepted, f"{level.unknown_rejected:.3f}", wrong
        )
    return table


def _comparison(results: Mapping[str, Evaluation]) -> Table:
    keys = [key for key in _COMPARED if any(key in result.metrics for result in results.values())]
    table = _table("Score", *(TITLES[key.partition("/")[0]] for key in keys))
    table.caption = "Over all unknown images. Figures for a score that you pick from this table will flatter it."
    for name, result in sorted(results.items(), key=lambda pair: -pair[1].metrics.get("oscr/all", 0)):
        table.add_row(name, *(f"{result.metrics[key]:.3f}" if key in result.metrics else "" for key in keys))
    return table
