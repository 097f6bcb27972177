"""Add photos, classes or negatives to a model, or remove a class, without the old photos."""

import argparse
import textwrap
from collections.abc import Iterator

from rich import box
from rich.table import Table

from rcd_mm.apis.update import ClassChange, Update, update
from rcd_mm.cli.common import ACCEPT_HELP, MAX_ERROR_HELP, add_model, describe_decision
from rcd_mm.fitting.assessment import describe
from rcd_mm.fitting.saving import LINE_WIDTH
from rcd_runtime.cli.common import add_columns, add_split, results_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("data", nargs="?", metavar="DATA", help='photos in any form that fit takes; "unknown" marks photos of no class')
    add("--out", required=True, metavar="NEW", help="the folder to write")
    add("--remove", action="append", default=[], metavar="CLASS", help="forget this class; may be repeated")
    add("--background", metavar="DIR", help="images of no known class, to be rejected from now on")
    add_split(parser)
    add_columns(parser)
    add(
        "--keep-all",
        action=argparse.BooleanOptionalAction,
        help="add also photos that plainly belong to no class (default: as the model was fitted)",
    )
    add("--accept", type=float, metavar="SHARE", help=f"{ACCEPT_HELP} (default: the model's)")
    add("--max-error", type=float, metavar="SHARE", help=f"{MAX_ERROR_HELP} (default: the model's; 1 removes the cap)")
    add("--overwrite", action="store_true", help="replace a model that is in --out, which may be MODEL itself")


def run(args: argparse.Namespace) -> int:
    result = update(**{name: value for name, value in vars(args).items() if name not in ("command", "imports")})
    print(
        f"The model is in {args.out}: {len(result.model.classes)} classes. Photos: {result.added:,} added, "
        f"{result.relabelled:,} relabelled, {result.unchanged:,} held already, {result.left_out:,} left out.\n"
    )
    results_console().print(_table(result))
    print()
    for paragraph in describe(result.after):
        print(textwrap.fill(paragraph, LINE_WIDTH))
    print(f"\n{describe_decision(result.model)}")
    return 0


def _table(result: Update) -> Table:
    table = Table("Class", "Photos", "Right", "Accepted", "", box=box.SIMPLE_HEAD, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for change in result.classes:
        table.add_row(change.name, *_cells(change))
    if result.negatives_before or result.negatives_after:
        table.add_row("(no class)", f"{result.negatives_before:,} > {result.negatives_after:,}")
    table.add_section()
    photos = [sum(getattr(change, name) for change in result.classes) for name in ("photos_before", "photos_after")]
    table.add_row("All classes", "{:,} > {:,}".format(*photos), *_shares(result.before, result.after))
    table.caption, table.caption_justify = "Each cell reads: before > after.", "left"
    return table


def _cells(change: ClassChange) -> Iterator[str]:
    yield f"{change.photos_before:,} > {change.photos_after:,}"
    yield from _shares(change.before, change.after)
    yield "new" if not change.photos_before else "" if change.photos_after else "removed"


def _shares(*figures: object) -> Iterator[str]:
    for name in ("accuracy", "accepted"):
        shares = (getattr(each, name, None) for each in figures)
        yield " > ".join("-" if share is None else f"{share:.0%}" for share in shares)
