"""Tables and plots of finished runs, as one HTML file."""

import argparse
from pathlib import Path

from rcd_mm.store.results import find_runs, unfinished_runs
from rcd_runtime.cli.common import add_overwrite
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import check_output
from rcd_runtime.utils.progress import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    folders = "folders that hold, at any depth, results from `rcd evaluate --out`, `train`, `test` or `bench`"
    parser.add_argument("folders", nargs="+", metavar="DIR", help=folders)
    out = "the page to write; it holds its own pictures, and needs no other file"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help=out)
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from rcd_mm.report.page import REPORT, write_report  # matplotlib is slow to import

    if args.out.is_dir() or args.out.suffix.lower() not in (".html", ".htm"):
        raise RCDError(f"--out must name an HTML file, such as report.html; got {args.out}.")
    check_output(args.out, REPORT, args.overwrite)
    runs = find_runs(args.folders)
    if not runs:
        raise RCDError(
            f"Found no finished run in {', '.join(args.folders)}. "
            "`rcd bench`, `rcd test` and `rcd evaluate --out DIR` write them."
        )
    write_report(runs, args.out, args.overwrite, unfinished_runs(args.folders))
    show(f"Wrote {args.out}")
    return 0
