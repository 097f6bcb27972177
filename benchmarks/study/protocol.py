"""What every run of the study shares: the two settings, the validation folds and the stored figures."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from mmengine.config import Config

from benchmarks.study import variants  # noqa: F401  (registers them)
from rcd_mm.apis import configs
from rcd_mm.apis.runs import train
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.engine.calibration import fit_data, score_images
from rcd_mm.engine.checkpoints import remove_checkpoints
from rcd_mm.engine.collect import samples_of
from rcd_mm.engine.model_folder import WEIGHTS_FILE, load_model
from rcd_mm.engine.testing import predictions_of
from rcd_mm.evaluation.summary import summarise
from rcd_mm.osr.scores import SCORES
from rcd_mm.progress import console
from rcd_mm.tabular import read_table, write_csv

RESULTS = Path(__file__).parent / "results"
DATA_SETS = ("birds", "grocery")
FROZEN, FINETUNED = "DINOv2-S, frozen", "ResNet-18, fine-tuned"
SEEDS = FOLDS = (0, 1, 2)
RATE = "optim_wrapper.optimizer.lr"
OWN_SCORE = "own"
TUNED_SCORES = (OWN_SCORE, "max_logit", "msp")
VALIDATION_COLUMNS = ("step", "setting", "trial", "classes", "data", "fold", "score", "acc", "oscr")
_TRAINING_SHARE = 0.7


@dataclass(frozen=True)
class Trial:
    name: str
    method: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Places:
    data: Path
    """Holds `birds/` and `grocery/`, each with `train/`, `test/` and `split.json`."""
    work: Path


def build(setting: str, trial: Trial, data: Path, split: Path | None, seed: int, folder: Path) -> Config:
    cfg = configs.load_config("plain/dinov2_folders" if setting == FROZEN else "plain/resnet18_folders")
    configs.set_method(cfg, trial.method)
    if setting == FINETUNED:
        configs.set_image_size(cfg, 96)
        cfg.train_cfg.epochs = 8
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    configs.set_data(cfg, data, split)
    configs.set_seed(cfg, seed)
    configs.set_options(cfg, trial.options)
    for loader in configs.loader_configs(cfg):
        loader.num_workers = 0
    cfg.default_hooks.checkpoint.update(min_seconds=600, save_last=False)
    cfg.work_dir = str(folder)
    return cfg


def run(cfg: Config) -> None:
    """Train and test, and keep only the results."""
    train(cfg, quiet=True)
    remove_checkpoints(cfg.work_dir)
    Path(cfg.work_dir, WEIGHTS_FILE).unlink()


def write_fold(places: Places, data: str, fold: int, classes: int) -> Path:
    """A labels file over the known classes' training images alone, in which a third of those classes play unknown.

    `classes` limits the known ones; 0 keeps all.
    """
    root = places.data / data
    images = defaultdict(list)
    for sample in samples_of(OpenSetFolders(root, split=root / "split.json", holdout=0)):
        images[sample["label_name"]].append(Path(sample["img_path"]).absolute())
    names = random.Random(0).sample(sorted(images), len(images))
    stand_ins = names[fold :: len(FOLDS)]
    known = [name for name in names if name not in stand_ins]
    rng = random.Random(fold)
    rows = [(path, name, "test") for name in stand_ins for path in images[name]]
    for name in rng.sample(known, classes or len(known)):
        paths = rng.sample(images[name], len(images[name]))
        cut = round(_TRAINING_SHARE * len(paths))
        rows += [(path, name, "train" if at < cut else "test") for at, path in enumerate(paths)]
    path = places.work / "folds" / f"{data}_{fold}_{classes}.csv"
    write_csv(path, ("path", "label", "part"), rows)
    return path


def stored(name: str, columns: Sequence[str]) -> list[dict[str, str]]:
    path = RESULTS / f"{name}.csv"
    return [row.cells for row in read_table(path, columns)] if path.exists() else []


def store(name: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        return round(value, 5) if isinstance(value, float) else value

    write_csv(RESULTS / f"{name}.csv", columns, ([cell(row.get(key)) for key in columns] for row in rows))


def validate(
    places: Places,
    step: str,
    setting: str,
    trials: Iterable[Trial],
    scores: Sequence[str] = TUNED_SCORES,
    classes: int = 0,
) -> None:
    """Add each trial's validation figures to `results/STEP.csv`. Fine-tuning gets the first fold alone."""
    folds = {
        (data, fold): write_fold(places, data, fold, classes)
        for data in DATA_SETS
        for fold in (FOLDS if setting == FROZEN else FOLDS[:1])
    }
    for trial in trials:
        for (data, fold), labels in folds.items():
            key = dict(zip(VALIDATION_COLUMNS, map(str, (step, setting, trial.name, classes, data, fold)), strict=False))
            if any(key.items() <= row.items() for row in stored(step, VALIDATION_COLUMNS)):
                continue
            cfg = build(setting, trial, labels, None, fold, places.work / f"validation_{step}_{setting[:3]}")
            cfg.train_dataloader.dataset.holdout = 0
            cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
            cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
            train(cfg, quiet=True)
            rows = [key | figures for figures in _measure(cfg.work_dir, labels, scores)]
            store(step, VALIDATION_COLUMNS, stored(step, VALIDATION_COLUMNS) + rows)
            console.print(json.dumps([*key.values(), {row["score"]: round(row["oscr"], 3) for row in rows[:3]}]))


def _measure(folder: str, labels: Path, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    model, _ = load_model(folder)
    training, tested = (samples_of(OpenSetFolders(labels, part, holdout=0)) for part in ("train", "test"))
    scores = {name: SCORES[name]() for name in names if name != OWN_SCORE and model.suits(SCORES[name])}
    data = fit_data(model, training if any(score.needs_training_images for score in scores.values()) else [])
    for score in scores.values():
        score.fit(data)
    scores = {OWN_SCORE: model.decision.score, **scores}
    columns = score_images(model, tested, list(scores.values()))
    for name, score in scores.items():
        metrics = summarise(predictions_of(model.classes, tested, columns["closest"], columns[score.name]))
        yield {"score": name, "acc": metrics["acc"], "oscr": metrics["oscr/all"]}


def mean_oscr(rows: Iterable[Mapping[str, str]], *keys: str) -> dict[tuple[str, ...], float]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(float(row["oscr"]))
    return {key: mean(values) for key, values in groups.items()}
