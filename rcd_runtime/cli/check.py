"""Show what `fit` would find in the data, and what is wrong with it."""

import argparse

from rich.table import Table
from rich.text import Text

from rcd_runtime.cli.common import DATA_HELP, add_columns, add_split, results_console
from rcd_runtime.data.catalogue import PARTS
from rcd_runtime.data.check import CheckReport, check_data
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER, UNKNOWN_NAME
from rcd_runtime.utils.levels import highest_level
from rcd_runtime.utils.progress import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_split(parser)
    add_columns(parser)


def run(args: argparse.Namespace) -> int:
    report = check_data(args.data, args.split, columns=args.columns)
    for line in (*report.understood, *report.remarks):
        print(printable(line))
    if report.counts:
        results_console().print(_table(report))
    lines = [f"Warning: {warning}" for warning in report.warnings]
    # The warnings give only the first few unreadable files, since `fit` prints them too.
    lines += [f"Warning: {text}" for text in report.unreadable.values() if not any(text in w for w in report.warnings)]
    lines += [f"Error: {error}" for error in report.errors]
    if report.left_out:
        lines.append(f"Images that `rcd fit` leaves out: {len(report.left_out)}.")
    lines = lines or ["No problems found."]
    if report.training:
        lines.append(_what_fit_does(report))
    print("\n".join(map(printable, lines)))
    return 1 if report.errors or report.unreadable else 0


def _what_fit_does(report: CheckReport) -> str:
    training, held_out = report.training, report.held_out
    split = (
        f"trains on {training:,} images and holds out {held_out:,}, enough for --accept {highest_level(held_out):g}."
    )
    if report.has_val:
        return f"`rcd fit` {split}"
    total = training + held_out
    default = f"`rcd fit` learns from {total:,} images, enough for --accept {highest_level(total):g} at the most."
    if list(report.tiers.values()).count(KNOWN_TIER) == 1:
        return default
    return f"{default} With --method rcd it {split if held_out else 'can hold out none for a threshold.'}"


def _table(report: CheckReport) -> Table:
    totals = {part: sum(counts.get(part, 0) for counts in report.counts.values()) for part in PARTS}
    parts = [part for part in PARTS if totals[part]]
    table = Table(show_footer=True)
    table.add_column("class", footer="total", overflow="fold")
    table.add_column("tier")
    for part in parts:
        table.add_column(part, footer=str(totals[part]), justify="right")
    for name, counts in report.counts.items():
        tier = report.tiers.get(name, "")
        tier = UNKNOWN_NAME if tier == ALL_TIERS else tier
        table.add_row(Text(printable(name)), Text(printable(tier)), *(str(counts.get(part, 0)) for part in parts))
    return table
