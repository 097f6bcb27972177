"""RCD against the plain classifier on a fine-tuned ResNet-18: the choice of rates, and then the test sets."""

from dataclasses import replace

from benchmarks.study.protocol import (
    DATA_SETS,
    FINETUNED,
    SEEDS,
    StudyFolders,
    Trial,
    build,
    is_stored,
    store,
    stored,
    validate,
)
from benchmarks.study.trials import RATE, SMOOTHING, at_rate, best
from rcd_mm.bench import tuning
from rcd_runtime.utils.progress import show

TUNING, TEST, UNSMOOTHED = "tuning_fine-tuned", "test_fine-tuned", "test_unsmoothed"
RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
SCORES = ("max_logit", "msp", "kernel")
COLUMNS = ("data", "trial", "seed", "score", "acc", "auroc/all", "oscr/all")

PLAIN = Trial("Plain classifier", "plain")
FITTED = Trial("Plain classifier, head fitted first", "plain", {"train_cfg.fit_head": True})
RCD = Trial("RCD", "rcd")


def _at_rates(*trials: Trial) -> list[Trial]:
    return [at_rate(trial, rate) for trial in trials for rate in RATES]


def tune(folders: StudyFolders) -> None:
    """Start at the rate 0.1, and go on until the best has a worse one on each side. Then try the random head too."""
    for trial in (RCD, FITTED):
        candidates = _at_rates(trial)
        wanted, tried = [at_rate(trial, 0.1)], []
        while wanted != tried:
            validate(folders, TUNING, wanted, FINETUNED, SCORES)
            at = candidates.index(best(TUNING, candidates)[0])
            wanted, tried = candidates[max(at - 1, 0) : at + 2], wanted
    winner, _ = best(TUNING, _at_rates(FITTED))
    validate(folders, TUNING, [at_rate(PLAIN, winner.options[RATE])], FINETUNED, SCORES)


def chosen() -> list[tuple[Trial, str]]:
    """The plain classifier and RCD, each with the start, the rate and the score that did best on validation."""
    return [best(TUNING, _at_rates(PLAIN, FITTED)), best(TUNING, _at_rates(RCD))]


def _test(folders: StudyFolders, step: str, trials: list[Trial], scores: tuple[str, ...]) -> None:
    for seed in SEEDS:
        for data in DATA_SETS:
            for trial in trials:
                key = {"data": data, "trial": trial.name, "seed": seed}
                if is_stored(step, COLUMNS, key):
                    continue
                cfg = build(folders, FINETUNED, trial, data, seed)
                # With no fold, `validate` trains on all known classes and scores the test images.
                cfg.custom_hooks = []
                measured = tuning.validate(cfg, scores)
                rows = [key | {"score": name} | (each or {}) for name, each in zip(scores, measured, strict=True)]
                store(step, COLUMNS, stored(step, COLUMNS) + rows)
                show(step, *key.values(), *(f"{row['score']} {row['oscr/all']:.3f}" for row in rows))


def test(folders: StudyFolders) -> None:
    _test(folders, TEST, [trial for trial, _ in chosen()], SCORES)


def test_unsmoothed(folders: StudyFolders) -> None:
    """The paper's own comparison: no label smoothing, and the largest logit. The rates are those of `test`."""
    trials = [replace(trial, options={**trial.options, SMOOTHING: 0.0}) for trial, _ in chosen()]
    _test(folders, UNSMOOTHED, trials, ("max_logit",))
