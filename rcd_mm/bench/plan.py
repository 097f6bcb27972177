"""Plan files: what they may hold, as pydantic models, and their expansion into runs."""

import hashlib
import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from mmengine.config import Config
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from rcd_mm.apis import configs
from rcd_mm.compat import checking_config_variables
from rcd_mm.evaluation.summary import TITLES
from rcd_mm.fitting.origin import flat_settings
from rcd_mm.models.heads.zero_shot import ZeroShotHead
from rcd_mm.osr.scores import SCORES, Score, build_score
from rcd_mm.report.overview import USUAL_LAYOUT, Layout, PublishedRow
from rcd_mm.report.ranking import RANKED_BY
from rcd_mm.report.wording import option_name
from rcd_runtime.data.labels.columns import columns_text
from rcd_runtime.data.splits import read_split
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import ALL_TIERS
from rcd_runtime.utils.errors import RCDError, suggest

ScoreSpec = str | Mapping[str, Any]
_KNOWN_ONLY = ("acc", "worst_group_acc", "accept_rate")
_TABLE_METRICS = [name for name in TITLES if not name.startswith("ccr")]
PLANS = configs.CONFIGS / "plans"
_LONGEST_NAME = 120
# These keys say where and how fast a run is computed, or what it is called, and leave its result alone.
_INCIDENTAL_KEYS = {"num_workers", "pin_memory", "log_level", "default_hooks", "variants", "work_dir", "planned"}


def _must_be(words: str) -> WrapValidator:
    """Says what a value must be in these words, in the place of pydantic's."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"must be {words}; got {value!r}.") from None

    return WrapValidator(check)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _refuse_long_lists(value: Any, key: str = "") -> None:
    """Refuse a list of more choices than a plan may have runs, before any work is done for each."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            if name != "options" and not str(name).startswith("_"):
                _refuse_long_lists(each, name)
    elif isinstance(value, list | tuple | range):
        limits.RUNS.check(len(value), key)
        for each in value if key == "groups" else ():
            _refuse_long_lists(each)


def _scores(specs: list[Any]) -> list[ScoreSpec]:
    """The scores without repeats. "all" stands for those that need neither the images nor a training of their own."""
    if specs == ["all"]:
        return [name for name, kind in sorted(SCORES.items()) if not kind.is_slow()]
    built = [build_score(spec).spec() for spec in specs if specs != [None]]
    return [specs[place] for place, spec in enumerate(built) if spec not in built[:place]]


def metric_key(key: str) -> str:
    """The key of `metrics.json`. Without a tier it is that of all unknown images.

    >>> metric_key("AUROC"), metric_key("oscr/hard"), metric_key("acc")
    ('auroc/all', 'oscr/hard', 'acc')
    """
    name, _, tier = key.partition("/")
    if (name := name.strip().lower()) not in _TABLE_METRICS:
        raise RCDError(f"There is no metric {name!r}.{suggest(name, _TABLE_METRICS)} Take {', '.join(_TABLE_METRICS)}.")
    return name if name in _KNOWN_ONLY else f"{name}/{tier.strip() or ALL_TIERS}"


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], Field(min_length=1), BeforeValidator(_as_list)]
Name = Annotated[
    str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name), _must_be("a name or a path")
]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Seed = Annotated[StrictInt, Field(ge=0, le=limits.SEED.most), _must_be(f"a whole number from {limits.SEED}")]
Share = Annotated[float, Field(ge=0, le=1, strict=True), _must_be("a share from 0 to 1, such as 0.936")]
Metric = Annotated[str, AfterValidator(metric_key)]
Scores = Annotated[OneOrMore[Any], AfterValidator(_scores)]
Columns = Annotated[str | dict[str, Any] | None, _must_be("text or a dictionary"), AfterValidator(columns_text)]
Grid = dict[str, OneOrMore[Any]]


def grid_points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination of the values of a `grid`, whose last key changes fastest."""
    limits.RUNS.check(math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def score_candidates(name: str, grid: Grid) -> list[Score]:
    """The score with each combination of these values of its options."""
    return [build_score({"type": name, **point}) for point in grid_points(grid)]


def _tuned_scores(grids: dict[str, Grid]) -> dict[str, Grid]:
    for name, grid in grids.items():
        if len(score_candidates(name, grid)) < 2:
            raise RCDError(f"{name} has nothing to choose from. List several values of one of its options.")
    return grids


class _Section(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_other_keys(cls, value: Any) -> Any:
        keys = cls.model_fields
        for key in map(str, value if isinstance(value, Mapping) else ()):
            if key not in keys and not key.startswith("_"):
                raise ValueError(
                    f"sets {key!r}.{suggest(key, keys)} The keys are {', '.join(keys)}; "
                    "a variable of your own begins with an underscore."
                )
        return value


class DataSource(_Section):
    """One entry of a plan's `data`. What it leaves out is the config's own."""

    root: Name | None = None
    split: Name | None = None
    background: Name | None = None
    columns: Columns = None


class Tune(_Section):
    """A plan's `tune`. Each trial is measured with `scores`, or with its own score if there are none."""

    grid: Grid = {}
    scores: Scores = []
    budget: Annotated[StrictInt | None, _must_be("a whole number")] = None
    folds: Annotated[StrictInt, Field(ge=2), _must_be("a whole number from 2")] = 3
    metric: Annotated[Metric, Field(pattern="^(oscr/all|auroc/all|acc)$"), _must_be("oscr, auroc or acc")] = RANKED_BY

    @model_validator(mode="after")
    def _check_choices(self) -> "Tune":
        if not (self.grid or self.scores):
            raise ValueError("has nothing to choose from. Give it a grid or scores.")
        if self.budget is not None and not 1 <= self.budget <= (most := len(grid_points(self.grid))):
            raise ValueError(f"must have a budget from 1 to the {most} combinations of its grid; got {self.budget}.")
        return self

    @property
    def trials(self) -> list[dict[str, Any]]:
        """The options of each training: a seeded draw of `budget` points of the grid."""
        points = grid_points(self.grid)
        drawn = random.Random(0).sample(range(len(points)), self.budget or len(points))
        return [points[place] for place in sorted(drawn)]


class Published(_Section):
    """A row of published figures, by the plan's name for the data and then by the metric."""

    method: Text
    source: Text
    figures: Annotated[dict[str, dict[Metric, Share]], Field(min_length=1)]


class Table(_Section):
    """A plan's `table`."""

    metrics: OneOrMore[Metric] = list(USUAL_LAYOUT.metrics)
    published: Annotated[list[Published], BeforeValidator(lambda rows: _as_list(rows or []))] = []


class Group(_Section):
    """Settings of which every combination is a run. None stands for the config's own method or split."""

    configs: Annotated[list[Name], BeforeValidator(_as_list)] = []
    methods: OneOrMore[Name | None] = [None]
    data: dict[str, DataSource] = {}
    seeds: OneOrMore[Seed] = [0]
    options: dict[str, Any] = {}
    grid: Grid = {}
    splits: OneOrMore[Name | None] = [None]
    scores: Scores = []
    tuned_scores: Annotated[dict[str, Grid], AfterValidator(_tuned_scores)] = {}
    tune: Tune | None = None

    @field_validator("seeds", mode="before")
    @classmethod
    def _refuse_one_number(cls, seeds: Any) -> Any:
        if isinstance(seeds, int):
            raise ValueError("must be a list, such as [0, 1, 2]: one number could be a seed or a count.")
        return seeds

    @field_validator("data", mode="before")
    @classmethod
    def _take_paths_as_roots(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if misplaced := data.keys() & DataSource.model_fields.keys():
            raise ValueError(f"must name each data set, as in data = {{'birds': dict({min(misplaced)}=...)}}.")
        return {name: {"root": each} if isinstance(each, str | Path) else each for name, each in data.items()}


class Plan(Group):
    """A whole plan file. Its own settings are the defaults of its groups."""

    groups: OneOrMore[Group] = [Group()]
    table: Table = Table()

    def complete_groups(self) -> list[Group]:
        """Each group's values replace the plan's, except that its `options` are added."""
        return [
            self.model_copy(
                update={key: getattr(group, key) for key in group.model_fields_set}
                | {"options": self.options | group.options}
            )
            for group in self.groups
        ]


def parse_plan(contents: Mapping[str, Any]) -> Plan:
    """Check a plan. Its first fault is an `RCDError` that begins with the place, such as `groups[1].seeds`."""
    _refuse_long_lists(contents)
    try:
        return Plan.model_validate(contents)
    except ValidationError as error:
        fault = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"] if step != "[key]")
    place = "".join(steps).removeprefix(".") or "it"
    if cause := fault.get("ctx", {}).get("error"):
        raise RCDError(f"{place}{':' if isinstance(cause, RCDError) else ''} {cause}")
    if fault["type"] in ("missing", "too_short", "string_too_short"):
        raise RCDError(f"{place} is {'missing' if fault['type'] == 'missing' else 'empty'}.")
    wanted = fault["msg"].replace("Input should", "must").replace("valid ", "").partition(" or instance")[0]
    raise RCDError(f"{place} {wanted}; got {fault['input']!r}.")


@dataclass(frozen=True)
class PlannedRun:
    """One combination of a plan's settings, which is trained once."""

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
    tuned_scores: Mapping[str, Grid] = field(default_factory=dict)
    """By their names, more scores whose options are chosen on the validation outliers."""
    naming: dict[str, Any] = field(default_factory=dict)
    """The title and the place that the plan gives its data."""

    @property
    def name(self) -> str:
        """The run's folder below the bench's. Plans that share a run and a folder compute it once."""
        point = ",".join(f"{option_name(key)}={value}" for key, value in self.grid_point.items())
        parts = [self.data_name, _label(self.config), self.method and _label(self.method), point]
        parts += [self.split and Path(self.split).stem, "tuned" if self.tune else None, f"seed{self.seed}"]
        return "/".join(file_name(part) for part in parts if part)

    def build(self) -> Config:
        """The config to train, before any tuning."""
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
    """The settings by which a stored result is known to be that of `cfg`."""
    return flat_settings(cfg.to_dict(), _INCIDENTAL_KEYS)


def plan_names() -> list[str]:
    """The names of the shipped plans."""
    return sorted(path.stem for path in PLANS.glob("[!_]*.py"))


class PlanFile(NamedTuple):
    path: Path
    contents: dict[str, Any]


def read_plan(
    plan: str | Path | PlanFile, data: Mapping[str, str] | None = None, options: Mapping[str, Any] | None = None
) -> list[PlannedRun]:
    """The runs of a plan, seed by seed. Every config, method and split that it names is checked.

    Args:
        plan: A file, the name of a shipped plan, or what `run_plan_file` gave.
        data: Any of "root", "split", "background" and "columns". With a root it replaces the plan's data, and
            otherwise it is added to each of its data sets.
        options: Dotted config keys and their values, which win over the plan's `options`.
    """
    data = data or {}
    with _opened(plan) as (parsed, folder):
        groups = parsed.complete_groups()
        limits.RUNS.check(sum(_run_count(group, data) for group in groups))
        runs = [run for group in groups for run in _expand(group, data, options or {}, folder)]
        if len(budgets := {len(run.tune.trials) for run in runs if run.tune}) > 1:
            raise RCDError(
                f"its methods would get {' or '.join(map(str, sorted(budgets)))} tuning trials. Give every tune as "
                "many combinations, or the same budget."
            )
        if repeated := [name for name, times in Counter(run.name for run in runs).items() if times > 1]:
            raise RCDError(f"it holds the run {repeated[0]} twice. Put what tells them apart in `grid`.")
    if "root" not in data:
        names = list(dict.fromkeys(run.data_name for run in runs))
        for run in runs:
            run.naming.update(data_title=run.data_name, data_order=names.index(run.data_name))
    return sorted(runs, key=lambda run: run.seed)


def read_layout(plan: PlanFile) -> Layout:
    """What a plan's `table` asks of the table for a paper."""
    with _opened(plan) as (parsed, _):
        return Layout(parsed.table.metrics, [PublishedRow(**dict(each)) for each in parsed.table.published])


def run_plan_file(plan: str | Path) -> PlanFile:
    """Find a plan, and execute it."""
    path = Path(plan)
    if not path.is_file() and path.parent.name in ("", PLANS.name):
        path = PLANS / f"{path.stem}.py"
    if not path.is_file():
        names = plan_names()
        raise RCDError(f"There is no plan {plan}.{suggest(Path(plan).stem, names)} Shipped: {', '.join(names)}.")
    with checking_config_variables(_refuse_long_lists):
        contents = configs.read_config(path).to_dict()
    contents.pop("custom_imports", None)
    return PlanFile(path, contents)


@contextmanager
def _opened(plan: str | Path | PlanFile) -> Iterator[tuple[Plan, Path]]:
    """Yield the parsed plan and its folder. An error in the block names the file."""
    path, contents = plan if isinstance(plan, PlanFile) else run_plan_file(plan)
    try:
        yield parse_plan(contents), path.parent
    except RCDError as error:
        raise RCDError(f"The plan {path} is not valid: {error}") from error


def _located(name: str, beside: Path, is_there: Callable[[Path], bool] = Path.is_file) -> str:
    """The path from the plan's own folder if something lies there, and otherwise the name as it is given."""
    return str(beside / name) if is_there(beside / name) else name


def _sources(
    planned: Mapping[str, DataSource], given: Mapping[str, str], beside: Path
) -> Iterator[tuple[str | None, dict[str, str]]]:
    if "root" in given or not planned:
        yield Path(given["root"]).resolve().stem if "root" in given else None, dict(given)
        return
    for name, source in planned.items():
        own = source.model_dump(exclude_none=True)
        paths = {key: _located(path, beside, Path.exists) for key, path in own.items() if key != "columns"}
        yield name, {**own, **paths, **given}


def _run_count(group: Group, data: Mapping[str, str]) -> int:
    """How many runs `_expand` would yield."""
    sources, splits = (1 if "root" in data else len(group.data) or 1), (1 if "split" in data else len(group.splits))
    return sources * splits * math.prod(map(len, (group.configs, _methods(group), group.seeds, *group.grid.values())))


def _methods(group: Group) -> Sequence[str | None]:
    """Here "all" leaves out zero-shot methods, which few backbones can serve."""
    if group.methods != ["all"]:
        return group.methods
    return [name for name in configs.method_names() if configs.head_of(name) != ZeroShotHead.__name__]


def _expand(group: Group, data: Mapping[str, str], options: Mapping[str, Any], beside: Path) -> Iterator[PlannedRun]:
    """Yield a run for each combination of the settings, after checking that every config, method and split loads."""

    def loaded(names: Sequence[str | None], load: Callable[[str], object]) -> list[Any]:
        paths = [name and _located(name, beside) for name in names]
        for path in filter(None, paths):
            load(path)
        return paths

    if not all(group.configs or [None]):
        raise RCDError("configs is empty.")
    combinations = product(
        _sources(group.data, data, beside),
        loaded(group.configs, _load),
        loaded(_methods(group), configs.load_method),
        grid_points(group.grid),
        loaded([None] if "split" in data else group.splits, read_split),
        group.seeds,
    )
    options = {**group.options, **options}
    for (name, source), config, method, point, split, seed in combinations:
        yield PlannedRun(
            config, method, name, source, options, point, seed, split, group.scores, group.tune, group.tuned_scores
        )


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
    """A safe name for a folder, which differs for each `text`."""
    safe = re.sub(r"[^\w.,=+-]|^\.", "_", text)[:_LONGEST_NAME]
    return safe if safe == text else f"{safe}-{hashlib.sha256(json.dumps(text).encode()).hexdigest()[:6]}"
