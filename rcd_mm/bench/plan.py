"""A plan file, expanded into its runs."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.bench.plan_values import (
    ScoreSpec,
    Tune,
    dictionary,
    known_keys,
    layout_from,
    listed,
    points_of,
    scores_from,
    tune_from,
)
from rcd_mm.fitting.origin import flat_settings
from rcd_mm.report.overview import Layout
from rcd_runtime.data.labels.columns import columns_text
from rcd_runtime.data.splits import read_split
from rcd_runtime.utils.errors import RCDError, suggest

PLANS = configs.CONFIGS / "plans"
_DEFAULTS: dict[str, Any] = {"configs": [], "methods": [None], "data": {}, "seeds": [0], "options": {}, "grid": {}}
_DEFAULTS |= {"splits": [None], "scores": None, "tune": None}
_DATA_KEYS = ("root", "split", "background", "columns")
_LONGEST_NAME = 120
# These keys say where and how fast a run is computed, or what it is called, and leave its result alone.
_INCIDENTAL_KEYS = {"num_workers", "pin_memory", "log_level", "default_hooks", "variants", "work_dir", "planned"}


@dataclass(frozen=True)
class PlannedRun:
    config: str
    method: str | None
    data_name: str | None
    data: Mapping[str, str]
    options: Mapping[str, Any]
    grid_point: Mapping[str, Any]
    seed: int
    split: str | None = None
    scores: Sequence[ScoreSpec] = ()
    """More scores to try on the trained network."""
    tune: Tune | None = None
    naming: Mapping[str, Any] = field(default_factory=dict)
    """The title and the place that the plan gives its data."""

    @property
    def name(self) -> str:
        """The run's folder below the bench's. Plans that share a run and a folder compute it once."""
        point = ",".join(f"{key.removeprefix('model.')}={value}" for key, value in self.grid_point.items())
        parts = [self.data_name, _label(self.config), self.method and _label(self.method), point]
        parts += [self.split and Path(self.split).stem, "tuned" if self.tune else None, f"seed{self.seed}"]
        return "/".join(file_name(part) for part in parts if part)

    def build(self) -> Config:
        if self.method in configs.method_names() and self.config in _recipes():
            cfg = configs.load_config(f"{self.method}/{self.config}")
        else:
            cfg = _load(self.config)
            if self.method:
                configs.set_method(cfg, self.method)
        # A published data set keeps its name in any folder, since the paper's figures are found by it.
        if self.data_name and cfg.get("data_name", "folders") == "folders":
            cfg.data_name = self.data_name
        configs.set_data(cfg, self.data.get("root"), self.split or self.data.get("split"), self.data.get("columns"))
        # Only a method that cannot do without background images gets them, so that the others stay comparable.
        if self.data.get("background") and cfg.get("method", {}).get("extra_data"):
            configs.set_background(cfg, self.data["background"])
        configs.set_seed(cfg, self.seed)
        configs.set_options(cfg, {**self.options, **self.grid_point})
        cfg.grid_point, cfg.planned = dict(self.grid_point), dict(self.naming)
        return cfg


def settings_of(cfg: Config) -> dict[str, str]:
    """The settings by which a stored result is known to be this config's."""
    return flat_settings(cfg.to_dict(), _INCIDENTAL_KEYS)


def plan_names() -> list[str]:
    return sorted(path.stem for path in PLANS.glob("[!_]*.py"))


def read_plan(
    plan: str | Path, data: Mapping[str, str] | None = None, options: Mapping[str, Any] | None = None
) -> list[PlannedRun]:
    """The runs of a file or of a shipped plan, seed by seed.

    `data` with a "root" replaces the plan's data, and otherwise adds to each of them. `options` add to the plan's.
    """
    path, contents = _read(plan)
    runs: list[PlannedRun] = []
    with _naming_the_plan(path):
        shared = _DEFAULTS | known_keys(contents, [*_DEFAULTS, "groups", "table"], "it")
        for group in listed("groups", shared.get("groups", {})):
            settings = shared | known_keys(group, _DEFAULTS, "a group")
            settings["options"] = dictionary("options", shared["options"]) | dictionary("options", settings["options"])
            settings["options"].update(options or {})
            settings["data"] = _sources(settings["data"], data or {}, path.parent)
            settings["splits"] = [None] if "split" in (data or {}) else settings["splits"]
            runs += _expand(settings, path.parent)
        if len(budgets := {len(run.tune.trials) for run in runs if run.tune}) > 1:
            raise RCDError(
                f"its methods would get {' or '.join(map(str, sorted(budgets)))} tuning trials. Give every tune as "
                "many combinations, or the same budget."
            )
    if repeated := [name for name, times in Counter(run.name for run in runs).items() if times > 1]:
        raise RCDError(f"The plan {path} holds the run {repeated[0]} twice. Put what tells them apart in `grid`.")
    return sorted(runs if "root" in (data or {}) else _with_titles(runs), key=lambda run: run.seed)


def read_layout(plan: str | Path) -> Layout:
    """What the plan's `table` asks of the table for a paper."""
    path, contents = _read(plan)
    with _naming_the_plan(path):
        return layout_from(contents.get("table", {}))


def _read(plan: str | Path) -> tuple[Path, dict[str, Any]]:
    path = Path(plan)
    if not path.is_file() and path.parent.name in ("", PLANS.name):
        path = PLANS / f"{path.stem}.py"
    if not path.is_file():
        names = plan_names()
        raise RCDError(f"There is no plan {plan}.{suggest(Path(plan).stem, names)} Shipped: {', '.join(names)}.")
    contents = configs.read_config(path).to_dict()
    contents.pop("custom_imports", None)
    return path, contents


@contextmanager
def _naming_the_plan(path: Path) -> Iterator[None]:
    try:
        yield
    except RCDError as error:
        raise RCDError(f"The plan {path} is not valid: {error}") from error


def _with_titles(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    names = list(dict.fromkeys(run.data_name for run in runs))
    return [
        replace(run, naming={"data_title": run.data_name, "data_order": names.index(run.data_name)}) for run in runs
    ]


def _located(name: Any, beside: Path, is_there: Callable[[Path], bool] = Path.is_file) -> str:
    """The path from the plan's own folder if something lies there, and otherwise the name as it is given."""
    if not isinstance(name, str | Path):
        raise RCDError(f"{name!r} is neither a name nor a path.")
    return str(beside / name if is_there(beside / name) else name)


def _sources(planned: Any, given: Mapping[str, str], beside: Path) -> dict[str | None, dict[str, str]]:
    if "root" in given:
        return {Path(given["root"]).resolve().stem: dict(given)}
    if misplaced := dictionary("data", planned).keys() & set(_DATA_KEYS):
        raise RCDError(f"data must name each data set, as in data = {{'birds': dict({min(misplaced)}=...)}}.")
    sources: dict[str | None, dict[str, str]] = {}
    for name, source in planned.items():
        paths = known_keys({"root": source} if isinstance(source, str | Path) else source, _DATA_KEYS, f"data.{name}")
        columns = columns_text(paths.pop("columns", None))
        located = {key: _located(path, beside, Path.exists) for key, path in paths.items()}
        sources[name] = located | ({"columns": columns} if columns else {}) | dict(given)
    return sources or {None: dict(given)}


def _expand(settings: dict[str, Any], beside: Path) -> Iterator[PlannedRun]:
    """Yield a run for each combination of the settings, after checking that every config and method loads."""
    recipes = [_located(name, beside) for name in listed("configs", settings["configs"])]
    for recipe in recipes:
        _load(recipe)
    named = configs.method_names() if settings["methods"] in ("all", ["all"]) else settings["methods"]
    methods = [None if name is None else _located(name, beside) for name in listed("methods", named)]
    for method in filter(None, methods):
        configs.load_method(method)
    if isinstance(settings["seeds"], int):
        raise RCDError("seeds must be a list, such as [0, 1, 2]: one number could be a seed or a count.")
    seeds = listed("seeds", settings["seeds"])
    if not all(isinstance(seed, int) and seed >= 0 for seed in seeds):
        raise RCDError(f"seeds must be whole numbers from 0; got {seeds}.")
    splits = [name and _located(name, beside) for name in listed("splits", settings["splits"])]
    for split in filter(None, splits):
        read_split(split)
    more: dict[str, Any] = {"scores": scores_from("scores", settings["scores"]), "tune": tune_from(settings["tune"])}
    combinations = product(
        settings["data"].items(), recipes, methods, points_of("grid", settings["grid"]), splits, seeds
    )
    for (data_name, source), config, method, point, split, seed in combinations:
        yield PlannedRun(config, method, data_name, source, settings["options"], dict(point), seed, split, **more)


def _load(config: str) -> Config:
    if config in _recipes():
        return configs.load_config(f"plain/{config}")
    if Path(config).name == config and not Path(config).is_file():
        raise RCDError(f"there is no file or recipe {config}.{suggest(config, _recipes())}")
    return configs.load_config(config)


def _recipes() -> list[str]:
    return [name.removeprefix("plain/") for name in configs.config_names() if name.startswith("plain/")]


def _label(name: str) -> str:
    path = Path(name)
    if path.name == configs.METHOD_FILE:
        return path.parent.name
    return f"{path.parent.name}_{path.stem}" if path.parent.name in configs.method_names() else path.stem


def file_name(text: str) -> str:
    safe = re.sub(r"[^\w.,=+-]|^\.", "_", text)[:_LONGEST_NAME]
    return safe if safe == text else f"{safe}-{hashlib.sha256(json.dumps(text).encode()).hexdigest()[:6]}"
