"""A plan's `tune`: choosing a run's options on folds of its known classes, before it is trained and tested once."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.config import Config

from rcd_mm.apis import configs
from rcd_mm.bench.plan import PlannedRun, settings_of
from rcd_mm.bench.plan_values import Tune
from rcd_mm.bench.validation import use_fold, validate
from rcd_mm.engine.processes import is_first_process
from rcd_mm.report.published import SCORE_OPTION
from rcd_mm.store.checkpoints import remove_checkpoints
from rcd_mm.store.ownership import FolderInUse
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_json
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import write_csv

TUNING_FOLDER = "tuning"
TRIALS_FILE = "trials.csv"
_FIGURES_FILE = "validation.json"


def tuned_config(run: PlannedRun, folder: Path, launcher: str) -> Config:
    """A run's config, with the winning options if it is to be tuned.

    Args:
        run: The run.
        folder: Where the trials are kept, so that the run's other seeds reuse them.
        launcher: MMEngine's launcher, or "none" for one process.
    """
    if (tune := run.tune) is None:
        return run.build()
    measured, failure = [], None
    for trial in tune.trials:
        try:
            folds = [_figures(run, tune, trial, fold, folder, launcher) for fold in range(tune.folds)]
        except FolderInUse:
            raise
        except RCDError as error:  # A rate that diverges loses, and need not stop the others.
            failure = error
            log.warning(f"{run.name}: the trial {dict(trial)} failed, and cannot win. {error}")
            continue
        for place, score in enumerate(tune.scores or [None]):
            if all(figures := [fold[place] for fold in folds]):
                options = {**trial, **({SCORE_OPTION: score} if score else {})}
                measured.append((options, [each[tune.metric] for each in figures]))
    if not measured:
        raise failure or RCDError("None of the scores in tune suits this method's head.")
    chosen, _ = max(measured, key=lambda pair: fmean(pair[1]))
    if is_first_process(launcher):
        header = ["options", "chosen", tune.metric, *(f"fold {fold}" for fold in range(tune.folds))]
        rows = ([json.dumps(options), options is chosen, fmean(figures), *figures] for options, figures in measured)
        write_csv(folder / TRIALS_FILE, header, rows)
    cfg = run.build()
    configs.set_options(cfg, chosen)
    cfg.planned["tuning"] = {"trials": len(tune.trials), "folds": tune.folds, "metric": tune.metric, "chosen": chosen}
    return cfg


def _figures(
    run: PlannedRun, tune: Tune, trial: Mapping[str, Any], fold: int, folder: Path, launcher: str
) -> list[Any]:
    """Each score's metrics for one trial on one fold. They are stored under a digest of all that shapes them."""
    cfg = replace(run, seed=fold).build()
    configs.set_options(cfg, trial)
    use_fold(cfg, fold, tune.folds)
    digest = hashlib.sha256(json.dumps([settings_of(cfg), tune.scores], sort_keys=True).encode()).hexdigest()[:12]
    work_dir = folder / f"fold{fold}_{digest}"
    if (work_dir / _FIGURES_FILE).is_file():
        return json.loads((work_dir / _FIGURES_FILE).read_bytes())
    cfg.work_dir, cfg.launcher = str(work_dir), launcher
    figures = validate(cfg, tune.scores or [None])
    if is_first_process(launcher):
        write_json(work_dir / _FIGURES_FILE, figures)
        remove_checkpoints(work_dir)
        log.info(f"Tuning {run.name}: tried {dict(trial) or 'the scores'} on fold {fold + 1} of {tune.folds}.")
    return figures
