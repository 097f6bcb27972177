"""Runs steps of the study. Each adds what is missing to benchmarks/study/results, so it can be stopped and rerun."""

import argparse
from pathlib import Path

from benchmarks.stage_losses import train_and_print_stages
from benchmarks.study import confounder, page, trials
from benchmarks.study.promise import promise
from benchmarks.study.protocol import FINETUNED, FROZEN, OWN_SCORE, StudyFolders, build, validate
from benchmarks.study.testing import BEYOND, chosen, test
from rcd_mm.apis.configs import method_names


def tuning(folders: StudyFolders, methods: list[str]) -> None:
    for method in (method for method in methods if method != BEYOND):
        for candidates in (trials.first_rates_of, trials.rates_of):
            validate(folders, "tuning", candidates(method))


def finetuned_tuning(folders: StudyFolders) -> None:
    """Start at the rates 0.03 and 0.1, and go on until the best has a worse one on each side."""
    for method in trials.FINETUNED_METHODS:
        candidates = trials.finetuned_rates_of(method)
        wanted, tried = candidates[3:5], []
        while wanted != tried:
            validate(folders, trials.FINETUNED_TUNING, wanted, FINETUNED, trials.FINETUNED_SCORES)
            at = candidates.index(trials.best(trials.FINETUNED_TUNING, candidates)[0])
            wanted, tried = candidates[max(at - 1, 0) : at + 2], wanted


def plain_stage(folders: StudyFolders) -> None:
    """Print the stages' losses in the first run of RCD with the plain stage on the birds. It stores nothing."""
    train_and_print_stages(build(folders, FINETUNED, chosen(FINETUNED, "rcd_plain_stage"), "birds", 0))


def defaults(folders: StudyFolders) -> None:
    for candidates in (trials.default_candidates, trials.default_lengths):
        for classes in trials.CLASS_COUNTS:
            validate(folders, "defaults", candidates(), scores=trials.FIT_SCORES, classes=classes)
    for classes in trials.CLASS_COUNTS:
        validate(folders, "defaults", trials.default_shrinkage(), scores=[OWN_SCORE], classes=classes)


STEPS = {
    "tuning": tuning,
    "tuning-finetuned": lambda folders, _: finetuned_tuning(folders),
    "plain-stage": lambda folders, _: plain_stage(folders),
    "readings": lambda folders, _: validate(folders, "readings", trials.readings()),
    "finetuned": lambda folders, _: validate(folders, "finetuned", trials.finetuned_readings(), FINETUNED),
    "ablations": lambda folders, _: validate(folders, "ablations", trials.ablations()),
    "beyond": lambda folders, _: validate(folders, "beyond", trials.beyond() + trials.controls()),
    "defaults": lambda folders, _: defaults(folders),
    "confounder-folds": lambda folders, _: confounder.on_folds(folders),
    "confounder": lambda folders, _: confounder.on_test_photos(folders),
    "promise": lambda folders, _: promise(folders),
    "test-frozen": lambda folders, methods: test(folders, FROZEN, methods),
    "test-finetuned": lambda folders, _: test(folders, FINETUNED, list(trials.FINETUNED_METHODS)),
    "page": lambda *_: page.PAGE.write_text(page.render(), encoding="utf-8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("steps", nargs="+", choices=STEPS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds birds/ and grocery/")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/study"))
    trained = [name for name in method_names() if name not in ("kernel", "backmix")]
    parser.add_argument("--methods", nargs="+", default=[*trained, BEYOND], help="for tuning and test-frozen")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for step in args.steps:
        STEPS[step](StudyFolders(args.data.absolute(), args.work_dir.absolute()), args.methods)


if __name__ == "__main__":
    main()
