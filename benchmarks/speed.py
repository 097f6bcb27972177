"""Alternates ours and a reference, and prints how many times as fast ours is. It needs an otherwise idle machine."""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.comparisons import Comparison, Setup, numbers, prediction, training
from rcd_runtime.utils.tabular import markdown_row, markdown_table

CASES = (
    prediction.inference,
    training.training,
    prediction.prediction,
    training.fitting,
    numbers.scores,
    numbers.metrics,
)


def table_row(comparison: Comparison) -> str:
    ratio = median(comparison.ratios)
    times = " / ".join(f"{median(side):.3g}" for side in (comparison.ours, comparison.theirs))
    spread = f"{min(comparison.ratios):.2f} to {max(comparison.ratios):.2f}"
    verdict = f"{comparison.target:g}x" + ("" if ratio >= comparison.target else ", **missed**")
    return markdown_row([comparison.work, comparison.reference, times, f"{ratio:.2f}x", spread, verdict])


def main() -> None:
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--birds", type=Path, default=Path("data/birds"), help="holds train/, test/ and split.json")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(markdown_table(["work", "reference", "seconds, ours / theirs", "median", "range", "target"], []))
    with TemporaryDirectory() as work:
        for name in args.only:
            for comparison in cases[name](Setup(args.birds.absolute(), Path(work), args.rounds)):
                print(table_row(comparison), flush=True)


if __name__ == "__main__":
    main()
