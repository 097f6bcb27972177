"""Measure exported models: their answers, their speed, and whether other runtimes agree.

    python -m benchmarks.deploy DATA WORK [--only CASE ...]

DATA holds a folder for each set, with `train/`, `test/` and `split.json`. WORK keeps models and files for the next run,
and what is installed there with pip and npm.
"""

import argparse
from pathlib import Path

from benchmarks.deploy import Setup, agreement, quality, speed
from benchmarks.kernel.features import SETS
from rcd_runtime.utils.tabular import markdown_row, markdown_table

_SPEEDS = (speed.first_answer, speed.many_photos, speed.resnet18, speed.joined)
_ANSWERS = (quality.int8_quality, quality.cropping, agreement.agreement, speed.openvino_agreement)
CASES = {case.__name__: case for case in (*_SPEEDS, *_ANSWERS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sets", nargs="+", default=list(SETS), help="the first is the one that is timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=300, help="how many are timed, and compared among runtimes")
    args = parser.parse_args()
    setup = Setup(args.data.absolute(), args.work.absolute(), args.sets, args.rounds, args.photos)
    setup.work.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        for number, row in enumerate(CASES[name](setup)):
            print(markdown_row(row.values()) if number else markdown_table(list(row), [list(row.values())]), flush=True)
        print()


if __name__ == "__main__":
    main()
