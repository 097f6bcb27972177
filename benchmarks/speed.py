"""Alternates ours and a reference, and prints how many times as fast ours is. It needs an otherwise idle machine."""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.races import Course, Race, numbers, prediction, training

CASES = (
    prediction.inference,
    training.training,
    prediction.prediction,
    training.fitting,
    numbers.scores,
    numbers.metrics,
)


def table_row(race: Race) -> str:
    ratio = median(race.ratios)
    times = " / ".join(f"{median(side):.3g}" for side in (race.ours, race.theirs))
    spread = f"{min(race.ratios):.2f} to {max(race.ratios):.2f}"
    verdict = f"{race.target:g}x" + ("" if ratio >= race.target else ", **missed**")
    return f"| {race.work} | {race.reference} | {times} | {ratio:.2f}x | {spread} | {verdict} |"


def main() -> None:
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--birds", type=Path, default=Path("data/birds"), help="holds train/, test/ and split.json")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| work | reference | seconds, ours / theirs | median | range | target |\n|---|---|---|---|---|---|")
    with TemporaryDirectory() as work:
        for name in args.only:
            for race in cases[name](Course(args.birds.absolute(), Path(work), args.rounds)):
                print(table_row(race), flush=True)


if __name__ == "__main__":
    main()
