"""Runs steps of the study. Each adds what is missing to benchmarks/study/results, so it can be stopped and rerun."""

import argparse
from pathlib import Path

from benchmarks.study import confounder, finetuned, page, trials
from benchmarks.study.promise import promise
from benchmarks.study.protocol import OWN_SCORE, StudyFolders, validate
from benchmarks.study.testing import BEYOND, test
from rcd_mm.apis.configs import method_names


def tuning(folders: StudyFolders, methods: list[str]) -> None:
    for method in (method for method in methods if method != BEYOND):
        for candidates in (trials.first_rates_of, trials.rates_of):
            validate(folders, "tuning", candidates(method))


def defaults(folders: StudyFolders) -> None:
    for candidates in (trials.default_candidates, trials.default_lengths):
        for classes in trials.CLASS_COUNTS:
            validate(folders, "defaults", candidates(), scores=trials.FIT_SCORES, classes=classes)
    for classes in trials.CLASS_COUNTS:
        validate(folders, "defaults", trials.default_shrinkage(), scores=[OWN_SCORE], classes=classes)


STEPS = {
    "tuning-finetuned": lambda folders, _: finetuned.tune(folders),
    "test-finetuned": lambda folders, _: finetuned.test(folders),
    "test-unsmoothed": lambda folders, _: finetuned.test_unsmoothed(folders),
    "tuning": tuning,
    "test-frozen": test,
    "ablations": lambda folders, _: validate(folders, "ablations", trials.ablations()),
    "defaults": lambda folders, _: defaults(folders),
    "promise": lambda folders, _: promise(folders),
    "confounder": lambda folders, _: confounder.on_test_photos(folders),
    "page": lambda *_: page.PAGE.write_text(page.render(), encoding="utf-8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("steps", nargs="+", choices=STEPS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds birds/ and grocery/")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/study"))
    trained = [name for name in method_names() if name not in ("kernel", "mcm", "backmix")]
    parser.add_argument("--methods", nargs="+", default=[*trained, BEYOND], help="for tuning and test-frozen")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for step in args.steps:
        STEPS[step](StudyFolders(args.data.absolute(), args.work_dir.absolute()), args.methods)


if __name__ == "__main__":
    main()
