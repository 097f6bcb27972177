"""Runs steps of the study. Each adds what is missing to benchmarks/study/results, so it can be stopped and rerun."""

import argparse
from pathlib import Path

from benchmarks.study import page, trials
from benchmarks.study.confounder import confounder
from benchmarks.study.promise import promise
from benchmarks.study.protocol import FINETUNED, FROZEN, OWN_SCORE, Places, validate
from benchmarks.study.testing import BEYOND, test
from rcd_mm.apis.configs import method_names


def tuning(places: Places, methods: list[str]) -> None:
    for method in (method for method in methods if method != BEYOND):
        for candidates in (trials.first_rates_of, trials.rates_of):
            validate(places, "tuning", candidates(method))


def defaults(places: Places) -> None:
    for candidates in (trials.default_candidates, trials.default_lengths):
        for classes in trials.CLASS_COUNTS:
            validate(places, "defaults", candidates(), scores=trials.FIT_SCORES, classes=classes)
    for classes in trials.CLASS_COUNTS:
        validate(places, "defaults", trials.default_shrinkage(), scores=[OWN_SCORE], classes=classes)


STEPS = {
    "tuning": tuning,
    "readings": lambda places, _: validate(places, "readings", trials.readings()),
    "finetuned": lambda places, _: validate(places, "finetuned", trials.finetuned_readings(), FINETUNED),
    "ablations": lambda places, _: validate(places, "ablations", trials.ablations()),
    "beyond": lambda places, _: validate(places, "beyond", trials.beyond() + trials.controls()),
    "defaults": lambda places, _: defaults(places),
    "confounder": lambda places, _: confounder(places),
    "promise": lambda places, _: promise(places),
    "test-frozen": lambda places, methods: test(places, FROZEN, methods),
    "test-finetuned": lambda places, _: test(places, FINETUNED, ["plain", "rcd"]),
    "page": lambda *_: page.PAGE.write_text(page.render(), encoding="utf-8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("steps", nargs="+", choices=STEPS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds birds/ and grocery/")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/study"))
    parser.add_argument("--methods", nargs="+", default=[*method_names(), BEYOND], help="for tuning and test-frozen")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for step in args.steps:
        STEPS[step](Places(args.data.absolute(), args.work_dir.absolute()), args.methods)


if __name__ == "__main__":
    main()
