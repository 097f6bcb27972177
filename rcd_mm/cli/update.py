"""Add photos, classes or negatives to a model, or remove a class, without the old photos."""

import argparse
from collections.abc import Iterator

from rich.table import Table

from rcd_mm.apis.update import Update, update
from rcd_mm.cli.common import (
    add_accept,
    add_descriptions,
    add_max_error,
    add_model,
    call,
    print_decision,
    print_name_weight,
)
from rcd_mm.evaluation.summary import plain_table
from rcd_mm.fitting.assessment import describe
from rcd_runtime.cli.common import add_columns, add_split, print_wrapped, results_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("data", nargs="?", metavar="DATA", help='photos in any form that fit takes; "unknown" marks photos of no class')
    add("--out", required=True, metavar="NEW", help="the folder in which to save the updated model")
    add("--remove", action="append", default=[], metavar="CLASS", help="forget this class; may be repeated")
    add("--background", metavar="DIR", help="images of no known class, to be rejected from now on")
    add_split(parser)
    add_columns(parser)
    add_descriptions(parser)
    add(
        "--keep-all",
        action=argparse.BooleanOptionalAction,
        help="add also photos that plainly belong to no class (default: as the model was fitted)",
    )
    add_accept(parser, "the model's")
    add_max_error(parser)
    add("--overwrite", action="store_true", help="replace a model that is in --out, which may be MODEL itself")


def run(args: argparse.Namespace) -> int:
    result = call(update, args, descriptions=dict(args.descriptions))
    print(
        f"The model is in {args.out}: {len(result.model.classes)} classes. Photos: {result.added:,} added, "
        f"{result.relabelled:,} relabelled, {result.unchanged:,} held already, {result.left_out:,} left out.\n"
    )
    results_console().print(_table(result))
    print_wrapped("", *describe(result.after), "")
    print_name_weight(result.model)
    print_decision(result.model)
    return 0


def _table(result: Update) -> Table:
    table = plain_table("Class", "Photos", "Right", "Accepted", "", caption="Each cell reads: before > after.")
    for change in result.classes:
        counts, shares = f"{change.photos_before:,} > {change.photos_after:,}", _shares(change.before, change.after)
        note = "new" if not change.photos_before else "" if change.photos_after else "removed"
        table.add_row(change.name, counts, *shares, note)
    if result.negatives_before or result.negatives_after:
        table.add_row("(no class)", f"{result.negatives_before:,} > {result.negatives_after:,}")
    table.add_section()
    photos = [sum(getattr(change, name) for change in result.classes) for name in ("photos_before", "photos_after")]
    table.add_row("All classes", "{:,} > {:,}".format(*photos), *_shares(result.before, result.after))
    return table


def _shares(*figures: object) -> Iterator[str]:
    for name in ("accuracy", "accepted"):
        shares = (getattr(each, name, None) for each in figures)
        yield " > ".join("-" if share is None else f"{share:.0%}" for share in shares)
