"""Show what `fit` would find in the data, and what is wrong with it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from rcd_mm.datasets.check import CheckReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="class folders, a folder with train/, val/ and test/ of them, or a CSV file"
    )
    parser.add_argument("--split", metavar="FILE", help="a JSON file that names the known and the unknown classes")


def run(args: argparse.Namespace) -> int:
    from rcd_mm.datasets.check import check_data

    report = check_data(args.data, args.split)
    console = Console(markup=False, highlight=False, emoji=False)
    if report.counts:
        console.print(_table(report))
    lines = [f"Warning: {warning}" for warning in report.warnings]
    # The warnings give only the first few unreadable files, since `fit` prints them too.
    lines += [f"Warning: {text}" for text in report.unreadable.values() if not any(text in w for w in report.warnings)]
    lines += [f"Error: {error}" for error in report.errors]
    if report.left_out:
        lines.append(f"Images that `rcd fit` leaves out: {len(report.left_out)}.")
    # Bytes of a file name that are not UTF-8 cannot be printed as they are.
    console.print("\n".join(lines or ["No problems found."]).encode(errors="backslashreplace").decode(), soft_wrap=True)
    return 1 if report.errors or report.unreadable else 0


def _table(report: CheckReport) -> Table:
    from rcd_mm.datasets.catalogue import PARTS

    totals = {part: sum(counts.get(part, 0) for counts in report.counts.values()) for part in PARTS}
    parts = [part for part in PARTS if totals[part]]
    table = Table(show_footer=True)
    table.add_column("class", footer="total", overflow="fold")
    table.add_column("tier")
    for part in parts:
        table.add_column(part, footer=str(totals[part]), justify="right")
    for name, counts in report.counts.items():
        table.add_row(Text(name), Text(report.tiers.get(name, "")), *(str(counts.get(part, 0)) for part in parts))
    return table
