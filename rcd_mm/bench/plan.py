"""A plan file, expanded into its runs."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.errors import RCDError, suggest

PLANS = configs.CONFIGS / "plans"
_DEFAULTS: dict[str, Any] = {"configs": [], "methods": [None], "data": {}, "seeds": [0], "options": {}, "grid": {}}
_DATA_KEYS = ("root", "split", "background")
_LONGEST_NAME = 120


@dataclass(frozen=True)
class PlannedRun:
    config: str
    method: str | None
    data_name: str | None
    data: Mapping[str, str]
    options: Mapping[str, Any]
    grid_point: Mapping[str, Any]
    seed: int

    @property
    def name(self) -> str:
        """Its folder below the bench's. Plans that share a run and a folder compute it once."""
        point = ",".join(f"{key.removeprefix('model.')}={value}" for key, value in self.grid_point.items())
        parts = (self.data_name, _label(self.config), self.method and _label(self.method), point, f"seed{self.seed}")
        return "/".join(_file_name(part) for part in parts if part)

    def build(self) -> Config:
        if self.method in configs.method_names() and _is_recipe(self.config):
            cfg = configs.load_config(f"{self.method}/{self.config}")
        else:
            cfg = configs.load_config(f"plain/{self.config}" if _is_recipe(self.config) else self.config)
            if self.method:
                configs.set_method(cfg, self.method)
        configs.set_data(cfg, self.data.get("root"), self.data.get("split"))
        if self.data_name:
            cfg.data_name = self.data_name
        # Only a method that cannot do without background images gets them, so that the others stay comparable.
        if self.data.get("background") and cfg.get("method", {}).get("extra_data"):
            configs.set_background(cfg, self.data["background"])
        configs.set_seed(cfg, self.seed)
        configs.set_options(cfg, {**self.options, **self.grid_point})
        cfg.grid_point = dict(self.grid_point)
        return cfg


def plan_names() -> list[str]:
    return sorted(path.stem for path in PLANS.glob("[!_]*.py"))


def read_plan(
    plan: str | Path, data: Mapping[str, str] | None = None, options: Mapping[str, Any] | None = None
) -> list[PlannedRun]:
    """The runs of a file or of a shipped plan, seed by seed. `data` replaces the plan's; `options` add to its own."""
    path = Path(plan) if Path(plan).is_file() else PLANS / f"{Path(plan).stem}.py"
    if not path.is_file():
        names = plan_names()
        raise RCDError(f"There is no plan {plan}.{suggest(Path(plan).stem, names)} Shipped: {', '.join(names)}.")
    contents = configs.read_config(path).to_dict()
    contents.pop("custom_imports", None)
    runs: list[PlannedRun] = []
    try:
        groups = contents.pop("groups", [{}])
        for group in groups:
            settings = _DEFAULTS | _known_keys(contents, _DEFAULTS) | _known_keys(group, _DEFAULTS)
            settings["options"] = {**contents.get("options", {}), **group.get("options", {}), **(options or {})}
            if data:
                settings["data"] = {Path(data["root"]).resolve().stem if "root" in data else "": data}
            runs += _expand(settings, path.parent)
    except (RCDError, TypeError, AttributeError) as error:
        raise RCDError(f"The plan {path} is not valid: {error}") from error
    if repeated := [name for name, times in Counter(run.name for run in runs).items() if times > 1]:
        raise RCDError(f"The plan {path} holds the run {repeated[0]} twice. Put what tells them apart in `grid`.")
    return sorted(runs, key=lambda run: run.seed)


def _known_keys(settings: Mapping[str, Any], allowed: Any) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not key.startswith("_")}
    if stray := [key for key in kept if key not in allowed]:
        raise RCDError(f"it sets {stray[0]!r}.{suggest(stray[0], allowed)} The keys are {', '.join(allowed)}.")
    return kept


def _expand(settings: dict[str, Any], beside: Path) -> Iterator[PlannedRun]:
    def listed(key: str, values: Any) -> list[Any]:
        if not (values := list(values) if isinstance(values, list | tuple) else [values]):
            raise RCDError(f"{key} is empty.")
        return values

    def located(name: str | None) -> Any:
        """A config or method file may be named from the plan's own folder."""
        return str(beside / name) if name and (beside / name).is_file() else name

    methods = configs.method_names() if settings["methods"] == "all" else listed("methods", settings["methods"])
    for method in filter(None, methods):
        configs.load_method(located(method))
    seeds = listed("seeds", settings["seeds"])
    if not all(isinstance(seed, int) for seed in seeds):
        raise RCDError(f"seeds must be whole numbers; got {seeds}.")
    grid = {key: listed(key, values) for key, values in settings["grid"].items()}
    data = settings["data"].items() or [(None, {})]
    for (data_name, source), config, method, values, seed in product(
        data, listed("configs", settings["configs"]), methods, product(*grid.values()), seeds
    ):
        source = _known_keys({"root": source} if isinstance(source, str) else source, _DATA_KEYS)
        point = dict(zip(grid, values, strict=True))
        yield PlannedRun(located(config), located(method), data_name, source, settings["options"], point, seed)


def _is_recipe(name: str) -> bool:
    return (configs.CONFIGS / "plain" / f"{name}.py").is_file()


def _label(name: str) -> str:
    path = Path(name)
    if path.name == configs.METHOD_FILE:
        return path.parent.name
    return f"{path.parent.name}_{path.stem}" if path.parent.name in configs.method_names() else path.stem


def _file_name(text: str) -> str:
    safe = re.sub(r"[^\w.,=+-]|^\.", "_", text)[:_LONGEST_NAME]
    return safe if safe == text else f"{safe}-{hashlib.sha256(json.dumps(text).encode()).hexdigest()[:6]}"
