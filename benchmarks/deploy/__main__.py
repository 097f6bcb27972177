"""Measure model folders and exported files: their answers, their speed, and whether other runtimes agree.

    python -m benchmarks.deploy DATA WORK [--only CASE ...]

DATA holds a folder for each set, with `train/`, `test/` and `split.json`. WORK keeps models and files for the next run,
and what is installed there with pip and npm.
"""

import argparse
import os
from pathlib import Path

from benchmarks.deploy import ROOT, Setup, agreement, quality, speed
from benchmarks.kernel.features import SETS
from rcd_runtime.utils.tabular import markdown_row, markdown_table

_SPEEDS = (speed.first_answer, speed.many_photos, speed.first_fit, speed.resnet18)
_FILE_SPEEDS = (speed.bundle_answer, speed.engines, speed.joined)
_ANSWERS = (agreement.verdicts, quality.int8_quality, quality.cropping, agreement.agreement, speed.openvino_agreement)
CASES = {case.__name__: case for case in (*_SPEEDS, *_FILE_SPEEDS, *_ANSWERS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sets", nargs="+", default=list(SETS), help="the first is the one that is timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=300, help="how many are timed, and compared among runtimes")
    parser.add_argument("--classes", type=int, default=8, help="how many `first_fit` learns")
    parser.add_argument("--release", type=Path, default=ROOT, help="the checkout that `first_fit` compares with")
    parser.add_argument("--threads", type=int, help="run on only so many cores")
    args = parser.parse_args()
    if args.threads:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])
        os.environ["OMP_NUM_THREADS"] = str(args.threads)
    data, work, release = (each.absolute() for each in (args.data, args.work, args.release))
    setup = Setup(data, work, args.sets, args.rounds, args.photos, args.classes, release)
    setup.work.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        for number, row in enumerate(CASES[name](setup)):
            print(markdown_row(row.values()) if number else markdown_table(list(row), [list(row.values())]), flush=True)
        print()


if __name__ == "__main__":
    main()
