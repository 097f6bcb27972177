"""Working through a plan's runs: finished ones are skipped, interrupted ones resumed and failed ones listed."""

import json
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rcd_mm.apis.runs import is_first_process, train
from rcd_mm.bench.plan import PlannedRun
from rcd_mm.engine.checkpoints import latest_checkpoint, remove_checkpoints
from rcd_mm.errors import RCDError
from rcd_mm.evaluation.results import METRICS_FILE
from rcd_mm.files import write_json, write_text
from rcd_mm.progress import console

SETTINGS_FILE = "settings.json"
ERROR_FILE = "error.txt"
# They say where and how fast a run is computed, and leave its result alone.
_INCIDENTAL_KEYS = {"num_workers", "pin_memory", "log_level", "default_hooks", "variants"}


def status(run: PlannedRun, out: Path) -> str:
    folder = out / run.name
    if (folder / METRICS_FILE).is_file():
        return "finished"
    return "failed" if (folder / ERROR_FILE).is_file() else "started" if folder.is_dir() else "waiting"


def sweep(runs: Sequence[PlannedRun], out: Path, launcher: str = "none") -> dict[str, str]:
    """Returns the cause of each failure, by the run's name."""
    failures = {}
    for number, run in enumerate(runs, 1):
        folder = out / run.name
        try:
            outcome = _complete(run, folder, launcher)
        except Exception as error:  # One method's crash must not cost the others their night.
            cause = str(error) if isinstance(error, RCDError) else f"{type(error).__name__}: {error}"
            failures[run.name] = cause.strip().splitlines()[-1]
            outcome = f"failed: {failures[run.name]}"
            if is_first_process():
                write_text(folder / ERROR_FILE, traceback.format_exc())
        if is_first_process():
            console.print(f"[{number}/{len(runs)}] {run.name}: {outcome}")
    return failures


def _complete(run: PlannedRun, folder: Path, launcher: str) -> str:
    cfg = run.build()
    finished = (folder / METRICS_FILE).is_file()
    if finished or latest_checkpoint(folder):
        _refuse_other_settings(cfg, folder)
    if finished:
        return "finished before"
    if is_first_process():
        write_json(folder / SETTINGS_FILE, _settings(cfg))
        (folder / ERROR_FILE).unlink(missing_ok=True)
    cfg.work_dir, cfg.launcher = str(folder), launcher
    if latest_checkpoint(folder):
        cfg.resume, cfg.load_from = True, None
    metrics = train(cfg, quiet=True)
    if not is_first_process():
        return ""
    if not metrics:
        raise RCDError("The data has no test images.")
    remove_checkpoints(folder)
    return ", ".join(f"{key} {metrics[key]:.3f}" for key in ("acc", "auroc/all", "oscr/all") if key in metrics)


def _settings(cfg: Config) -> dict[str, str]:
    def leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
        if not isinstance(value, dict):
            yield name, json.dumps(value, sort_keys=True, default=repr)
            return
        for key, item in value.items():
            if key not in _INCIDENTAL_KEYS:
                yield from leaves(item, f"{name}.{key}".lstrip("."))

    return dict(leaves(cfg.to_dict(), ""))


def _refuse_other_settings(cfg: Config, folder: Path) -> None:
    path = folder / SETTINGS_FILE
    then, now = json.loads(path.read_bytes()) if path.is_file() else {}, _settings(cfg)
    if changed := sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key)):
        key = changed[0]
        raise RCDError(
            f"{folder} was run with {key}={then.get(key)}, and the plan now has {now.get(key)}. "
            "Delete that folder, or choose another --out."
        )
