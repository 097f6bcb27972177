"""Say whether the photos behind a file of answers have drifted from those that the model knows."""

import argparse
import json
from dataclasses import asdict

from rcd_runtime.cli.common import MODEL_HELP, TOLERANCE_HELP, print_wrapped
from rcd_runtime.predict.drift import CAUSES, RECENT, TOLERANCE, Drift, monitor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "answers",
        nargs="+",
        metavar="FILE",
        help="CSV or JSON files from `predict`, or the folder of `serve --keep`, the oldest first; rows that another "
        "model gave are left out",
    )
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, metavar="SHARE", help=TOLERANCE_HELP)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object, and not in sentences")


def run(args: argparse.Namespace) -> int:
    drift = monitor(args.model, args.answers, args.tolerance)
    if args.json:
        print(json.dumps(asdict(drift), indent=1))
    else:
        print_wrapped(*_paragraphs(drift))
    return 1 if drift.is_flagged else 0


def _paragraphs(drift: Drift) -> list[str]:
    found = [drift.summary()]
    if drift.first_flagged and not drift.overall:
        passed = "" if drift.recent else f"A stretch that ended near photo {drift.first_flagged:,} was flagged. "
        found.append(f"{passed}Photos that are sorted by class, or come in bursts, can be flagged for that alone.")
    if drift.is_flagged:
        found.append(
            f"{CAUSES} Look at the rejected photos. If they are of known classes, run `rcd calibrate` on such."
        )
    elif drift.photos < RECENT:
        found.append("So few photos can show only a large change.")
    return found
