"""Checking the values in a plan, and turning its `scores`, `tune` and `table` into typed ones."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from rcd_mm.evaluation.summary import TITLES
from rcd_mm.osr.scores import SCORES, build_score
from rcd_mm.osr.scores.trained import TrainedScore
from rcd_mm.report.overview import USUAL_LAYOUT, Layout, PublishedRow
from rcd_mm.report.ranking import RANKED_BY
from rcd_runtime.utils.constants import ALL_TIERS
from rcd_runtime.utils.errors import RCDError, suggest

ScoreSpec = str | Mapping[str, Any]
TUNING_METRICS = (RANKED_BY, "auroc/all", "acc")
_KNOWN_ONLY = ("acc", "accept_rate")
_TABLE_METRICS = [name for name in TITLES if not name.startswith("ccr")]


@dataclass(frozen=True)
class Tune:
    trials: Sequence[Mapping[str, Any]]
    """Each holds the options of one training."""
    scores: Sequence[ScoreSpec]
    """Each trial is measured with these, or with its own score if there are none."""
    folds: int
    metric: str


def dictionary(name: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise RCDError(f"{name} must be a dictionary with names as its keys; got {value!r}.")
    return dict(value)


def listed(name: str, values: Any) -> list[Any]:
    if not (values := list(values) if isinstance(values, list | tuple | range) else [values]):
        raise RCDError(f"{name} is empty.")
    return values


def known_keys(settings: Any, allowed: Collection[str], owner: str) -> dict[str, Any]:
    kept = {key: value for key, value in dictionary(owner, settings).items() if not key.startswith("_")}
    if stray := [key for key in kept if key not in allowed]:
        raise RCDError(
            f"{owner} sets {stray[0]!r}.{suggest(stray[0], allowed)} The keys are {', '.join(allowed)}; "
            "a variable of your own begins with an underscore."
        )
    return kept


def points_of(name: str, grid: Any) -> list[dict[str, Any]]:
    """Every combination of a grid's values."""
    lists = {key: listed(key, values) for key, values in dictionary(name, grid).items()}
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def scores_from(name: str, value: Any) -> list[ScoreSpec]:
    """The named scores. "all" stands for those that need neither the images nor a training of their own."""
    if value in ("all", ["all"]):
        return [each for each in sorted(SCORES) if not (SCORES[each].perturbs_input or _is_trained(each))]
    specs = [] if value is None else listed(name, value)
    built = [build_score(spec).spec() for spec in specs]
    return [spec for place, spec in enumerate(specs) if built[place] not in built[:place]]


def _is_trained(score: str) -> bool:
    return issubclass(SCORES[score], TrainedScore)


def tune_from(value: Any) -> Tune | None:
    if value is None:
        return None
    tune = known_keys(value, ("grid", "scores", "budget", "folds", "metric"), "tune")
    trials, scores = points_of("tune.grid", tune.get("grid", {})), scores_from("tune.scores", tune.get("scores"))
    budget, folds, metric = tune.get("budget", len(trials)), tune.get("folds", 3), tune.get("metric", RANKED_BY)
    if trials == [{}] and not scores:
        raise RCDError("tune has nothing to choose from. Give it a grid or scores.")
    if not (isinstance(budget, int) and 1 <= budget <= len(trials)):
        raise RCDError(f"tune.budget must be from 1 to the {len(trials)} combinations of its grid; got {budget!r}.")
    if not (isinstance(folds, int) and folds >= 2):
        raise RCDError(f"tune.folds must be a whole number from 2; got {folds!r}.")
    if (metric := _metric(metric)) not in TUNING_METRICS:
        raise RCDError(f"tune.metric must be oscr, auroc or acc; got {metric!r}.")
    drawn = sorted(random.Random(0).sample(range(len(trials)), budget))
    return Tune([trials[place] for place in drawn], scores, folds, metric)


def layout_from(value: Any) -> Layout:
    table = known_keys(value, ("metrics", "published"), "table")
    metrics = [_metric(key) for key in listed("table.metrics", table.get("metrics", USUAL_LAYOUT.metrics))]
    rows = listed("table.published", table["published"]) if table.get("published") else []
    return Layout(metrics, list(map(_published, rows)))


def _published(value: Any) -> PublishedRow:
    row = known_keys(value, ("method", "source", "figures"), "a published row")
    if not all(row.get(key) for key in ("method", "source", "figures")):
        raise RCDError(f"a published row needs its method, its source and its figures; got {row}.")
    figures = {}
    for data, by_metric in dictionary("figures", row["figures"]).items():
        for key, figure in dictionary(f"figures.{data}", by_metric).items():
            if not (isinstance(figure, int | float) and 0 <= figure <= 1):
                raise RCDError(f"a published figure is a share from 0 to 1, such as 0.936; got {figure!r}.")
            figures[data, _metric(key)] = float(figure)
    return PublishedRow(str(row["method"]), str(row["source"]), figures)


def _metric(key: Any) -> str:
    """The key of `metrics.json`. Without a tier it is that of all unknown images.

    >>> _metric("AUROC"), _metric("oscr/hard"), _metric("acc")
    ('auroc/all', 'oscr/hard', 'acc')
    """
    name, _, tier = str(key).partition("/")
    if (name := name.strip().lower()) not in _TABLE_METRICS:
        raise RCDError(f"there is no metric {name!r}.{suggest(name, _TABLE_METRICS)} Take {', '.join(_TABLE_METRICS)}.")
    return name if name in _KNOWN_ONLY else f"{name}/{tier.strip() or ALL_TIERS}"
