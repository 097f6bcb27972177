"""What every run of the study shares: the two settings, validation and the stored figures."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.apis.network_fit import limit_batch_size
from rcd_mm.bench import tuning
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_mm.engine.run_state import RunData
from rcd_mm.engine.settings import inference_pipeline
from rcd_runtime.utils.progress import show
from rcd_runtime.utils.tabular import read_table, write_csv

RESULTS = Path(__file__).parent / "results"
DATA_SETS = ("birds", "grocery")
FROZEN, FINETUNED = "frozen", "fine-tuned"
FINETUNED_SIDE, FINETUNED_EPOCHS = 64, 6
SEEDS = FOLDS = (0, 1, 2)
OWN_SCORE = "own"
TUNED_SCORES = (OWN_SCORE, "max_logit", "msp")
VALIDATION_COLUMNS = ("trial", "classes", "data", "fold", "score", "acc", "oscr")
PER_IMAGE_RCD = {f"train_cfg.{key}": False for key in ("centre_logits", "constant_pool", "fit_head", "share_schedule")}
"""How RCD trains on the frozen backbone and against the planted confounder."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    name: str
    method: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyFolders:
    """Where the study reads its images, and where it keeps its runs."""

    data: Path
    """Holds `birds/` and `grocery/`, each with `train/`, `test/` and `split.json`."""
    work: Path


@cache
def known_training_images(folders: StudyFolders, data: str) -> dict[str, list[Path]]:
    root, images = folders.data / data, defaultdict(list)
    for sample in samples_of(OpenSetFolders(root, split=root / "split.json", holdout=0)):
        images[sample.label_name].append(Path(sample.path).absolute())
    return dict(images)


@cache
def background_for(folders: StudyFolders, data: str) -> Path:
    """Links to the other data set's known training images."""
    (other,) = set(DATA_SETS) - {data}
    folder = Path(mkdtemp(dir=folders.work))
    for number, path in enumerate(path for paths in known_training_images(folders, other).values() for path in paths):
        (folder / f"{number}{path.suffix}").symlink_to(path)
    return folder


def build(
    folders: StudyFolders, setting: str, trial: Trial, data: str, seed: int, labels: Path | None = None
) -> Config:
    """The trial on a data set, or on a labels file made from it. Every method gets the recipe's own augmentation."""
    cfg = configs.load_config("plain/dinov2_folders" if setting == FROZEN else "plain/resnet18_folders")
    if setting == FINETUNED:
        configs.set_image_size(cfg, FINETUNED_SIDE)
        cfg.train_cfg.epochs = FINETUNED_EPOCHS
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        cfg.optim_wrapper.optimizer.fused = True
    pipelines = cfg.to_dict()["train_dataloader"]["dataset"]["pipeline"], inference_pipeline(cfg)
    configs.set_method(cfg, trial.method)
    configs.set_pipelines(cfg, *pipelines)
    cfg.train_cfg.cached_views = int(setting == FROZEN)
    if setting == FROZEN and trial.method == "rcd":
        configs.set_options(cfg, PER_IMAGE_RCD)
    if cfg.method.get("extra_data"):
        configs.set_background(cfg, background_for(folders, data))
    configs.set_data(cfg, labels or folders.data / data, None if labels else folders.data / data / "split.json")
    configs.set_seed(cfg, seed)
    configs.set_options(cfg, trial.options)
    for loader in configs.loader_configs(cfg):
        loader.num_workers = 0
    cfg.default_hooks.checkpoint.update(min_seconds=3600, save_last=False)
    cfg.work_dir = mkdtemp(dir=folders.work)
    return cfg


def stored(name: str, columns: Sequence[str] = VALIDATION_COLUMNS) -> list[Row]:
    path = RESULTS / f"{name}.csv"
    return [row.cells for row in read_table(path, columns)] if path.exists() else []


def store(name: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    def cell(value: Any) -> Any:
        return float(f"{value:.5g}") if isinstance(value, float) else value

    write_csv(RESULTS / f"{name}.csv", columns, ([cell(row.get(key)) for key in columns] for row in rows))


def is_stored(name: str, columns: Sequence[str], key: Row) -> bool:
    return any(all(row[column] == str(value) for column, value in key.items()) for row in stored(name, columns))


def validate(
    folders: StudyFolders,
    step: str,
    trials: Iterable[Trial],
    setting: str = FROZEN,
    scores: Sequence[str] = TUNED_SCORES,
    classes: int = 0,
) -> None:
    """Add each trial's validation figures to `results/STEP.csv`. Fine-tuning gets the first fold alone."""
    for trial in trials:
        for data in DATA_SETS:
            for fold in FOLDS if setting == FROZEN else FOLDS[:1]:
                key = {"trial": trial.name, "classes": classes, "data": data, "fold": fold}
                if is_stored(step, VALIDATION_COLUMNS, key):
                    continue
                cfg = build(folders, setting, trial, data, fold)
                tuning.use_fold(cfg, fold, len(FOLDS), classes)
                if classes:
                    limit_batch_size(cfg, len(RunData(cfg).partition.training))
                measured = tuning.validate(cfg, [None if name == OWN_SCORE else name for name in scores])
                rows = [
                    key | {"score": name, "acc": metrics["acc"], "oscr": metrics["oscr/all"]}
                    for name, metrics in zip(scores, measured, strict=True)
                    if metrics
                ]
                store(step, VALIDATION_COLUMNS, stored(step) + rows)
                show(step, *key.values(), *(f"{row['score']} {row['oscr']:.3f}" for row in rows[:3]))


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def means(rows: Iterable[Row], *keys: str) -> dict[tuple[str, ...], float]:
    """The mean OSCR of each group."""
    return {key: mean(float(row["oscr"]) for row in own) for key, own in grouped(rows, *keys).items()}
