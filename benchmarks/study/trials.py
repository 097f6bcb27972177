"""Everything that the study tries on the validation folds, and the choices that follow from those figures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks.study.protocol import Trial, means, stored

RATE = "optim_wrapper.optimizer.lr"
BEFORE_RATE = ", rate "
RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
NC_WEIGHT, PCL_WEIGHT = "model.loss_nc.loss_weight", "model.loss_pcl.loss_weight"
SMOOTHING = "model.head.loss.smoothing"
SCORES_OF_PLAIN = ("gmvae", "opengan")
CLASS_COUNTS = (2, 5, 10, 0)
EPOCHS = (10, 40)
FIT_SCORES = ("max_logit", "msp", "energy", "margin", "gen", "postmax", "class_cosine", "costarr", "knn", "nnguide")
FIT_SCORES += ("fdbd", "mahalanobis_pp")


def at_rate(trial: Trial, rate: float) -> Trial:
    return replace(trial, name=f"{trial.name}{BEFORE_RATE}{rate}", options={**trial.options, RATE: rate})


def _method_at_rate(method: str, rate: float) -> Trial:
    """The method at this rate. One that only scores the plain classifier's network takes over that one's tuning."""
    method = "plain" if method in SCORES_OF_PLAIN else method
    return at_rate(Trial(method, method), rate)


def first_rates_of(method: str) -> list[Trial]:
    return [_method_at_rate(method, rate) for rate in RATES[1:-1]]


def rates_of(method: str) -> list[Trial]:
    """The four first rates and, where the best is at one end of them, the next one beyond it."""
    first = first_rates_of(method)
    winner, _ = best("tuning", first)
    ends = ((first[0], RATES[0]), (first[-1], RATES[-1]))
    return first + [_method_at_rate(method, rate) for end, rate in ends if end == winner]


def best(step: str, trials: list[Trial]) -> tuple[Trial, str]:
    """The trial and score with the highest mean validation OSCR over both data sets."""
    by_name = {trial.name: trial for trial in trials}
    figures = means((row for row in stored(step) if row["trial"] in by_name), "trial", "score")
    if not figures:
        raise SystemExit(f"Run the step {step} first: it has no figure for {trials[0].name}.")
    name, score = max(figures, key=figures.__getitem__)
    return by_name[name], score


def tuned(method: str, changes: Mapping[str, Mapping[str, Any]]) -> list[Trial]:
    """Named changes to a method at its best rate."""
    trial, _ = best("tuning", rates_of(method))
    return [replace(trial, name=name, options={**trial.options, **change}) for name, change in changes.items()]


def ablations() -> list[Trial]:
    changes: dict[str, dict[str, Any]] = {"The paper's: T = 2, u = 1024, both weights 1": {}}
    changes |= {f"T = {steps}": {"model.neck.num_steps": steps} for steps in (1, 4)}
    changes |= {f"u = {reserved}": {"model.head.num_reserved": reserved} for reserved in (0, 128, 2048)}
    changes |= {f"NC weight {weight}": {NC_WEIGHT: weight} for weight in (0, 0.1, 10)}
    changes |= {f"PCL weight {weight}": {PCL_WEIGHT: weight} for weight in (0, 10)}
    return tuned("rcd", changes | {"No label smoothing, as in the paper": {SMOOTHING: 0.0}})


_DEEP = {"model.adapter.type": "DeepAdapter", RATE: 0.03}


def deep_adapter() -> Trial:
    (trial,) = tuned("rcd", {"RCD + deep adapter": _DEEP})
    return trial


def default_candidates() -> list[Trial]:
    """The plain classifier, RCD and the best baseline, each at its best rate, and the best addition to two."""
    methods = [trial for method in ("plain", "rcd", "moep_ae") for trial in tuned(method, {method: {}})]
    return methods + [trial for name in ("plain", "rcd") for trial in tuned(name, {f"{name} + deep adapter": _DEEP})]


def default_lengths() -> list[Trial]:
    """RCD and the best candidate over all class counts, with other numbers of epochs."""
    candidates = default_candidates()
    winner, _ = best("defaults", candidates)
    return [
        Trial(f"{trial.name}, {epochs} epochs", trial.method, {**trial.options, "train_cfg.epochs": epochs})
        for trial in candidates
        if trial.name in ("rcd", winner.name)
        for epochs in EPOCHS
    ]


def default_shrinkage() -> list[Trial]:
    """The best candidate with a shrunk covariance, since with few photos its covariance is singular."""
    winner, score = best("defaults", default_candidates())
    shrunk = {**winner.options, "model.score": {"type": score, "shrinkage": 0.1}}
    return [Trial(f"{winner.name}, {score} with shrinkage 0.1", winner.method, shrunk)]
