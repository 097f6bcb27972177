"""A model's two files. They are enough anywhere, offline, and loading them runs no code from them."""

import json
import sys
import zlib
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from rcd_mm.engine.plain_config import check_model_config, check_pipeline, inference_config
from rcd_mm.errors import RCDError
from rcd_mm.files import write_together
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.thresholds import Threshold
from rcd_mm.version import __version__

FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"


def holds_model(folder: Path) -> bool:
    return (folder / WEIGHTS_FILE).is_file() and (folder / DESCRIPTION_FILE).is_file()


def refuse_to_overwrite(folder: Path, asked: bool) -> None:
    if folder.is_file():
        raise RCDError(f"{folder} is a file, and a model is a folder. Choose another name.")
    if holds_model(folder) and not asked:
        raise RCDError(f"{folder} already holds a model. Choose another folder, or pass --overwrite.")


def save_model(model: OpenSetClassifier, folder: str | Path, model_cfg: dict[str, Any], record: dict[str, Any]) -> None:
    """`model_cfg` is what the model was built from; `record` says how it was trained."""
    score, threshold = model.decision.score, model.decision.threshold
    tensors = {f"network.{name}": value for name, value in model.state_dict().items()}
    tensors |= {f"score.{name}": value for name, value in score.fitted_state().items()}
    tensors |= {f"evidence.{name}": value for name, value in model.decision.evidence.items()}
    calibration = asdict(threshold) if threshold else None
    if calibration:
        tensors["threshold"] = torch.tensor(calibration.pop("value"), dtype=torch.float64)
    weights = safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors.items()})
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"rcd_mm {__version__}",
        "classes": model.classes,
        "pipeline": model.pipeline,
        "model": inference_config({**model_cfg, "score": score.spec()}),
        "threshold": calibration,
        "record": record,
        "weights_crc32": zlib.crc32(weights),
    }
    description["settings_crc32"] = _settings_checksum(description)
    text = json.dumps(description, indent=1) + "\n"
    write_together({Path(folder, WEIGHTS_FILE): weights, Path(folder, DESCRIPTION_FILE): text.encode()})


def load_model(folder: str | Path) -> tuple[OpenSetClassifier, dict[str, Any]]:
    """The model, on the CPU and in eval mode, and the contents of its `model.json`."""
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
        if not Path(folder, name).is_file():
            raise RCDError(f"{folder} has no {name}. Name the folder that `rcd fit` or `rcd train` wrote.")
    try:
        description = json.loads(Path(folder, DESCRIPTION_FILE).read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise RCDError(
                f"its format is {description['format_version']}, and this version reads up to {FORMAT_VERSION}. "
                "Upgrade rcd_mm."
            )
        weights = Path(folder, WEIGHTS_FILE).read_bytes()
        if zlib.crc32(weights) != description["weights_crc32"]:
            raise RCDError(f"{WEIGHTS_FILE} is damaged, or belongs to another model. Copy both files again.")
        with redirect_stdout(sys.stderr):  # Some backbones log, and MMEngine would print that among the results.
            return _build(description, safetensors.torch.load(weights)), description
    except RCDError as error:
        raise RCDError(f"Cannot load the model in {folder}: {error}") from error
    except Exception as error:  # An edited description can make any constructor fail in any way.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise RCDError(f"Cannot load the model in {folder}: {DESCRIPTION_FILE} is damaged ({cause}).") from error


def _build(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> OpenSetClassifier:
    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    check_model_config(description["model"])
    check_pipeline(description["pipeline"])
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build(description["model"])
    model.load_state_dict(under("network."))
    model.classes, model.pipeline = description["classes"], description["pipeline"]
    names = [name for name in model.classes if isinstance(name, str) and name]
    if names != model.classes or not len(names) == len(set(names)) == model.head.num_classes:
        raise RCDError(f"{DESCRIPTION_FILE} must name {model.head.num_classes} different classes.")
    model.decision.score.restore(under("score."))
    model.decision.evidence = under("evidence.")
    if description["threshold"]:
        model.decision.threshold = Threshold(tensors["threshold"].item(), **description["threshold"])
    if _settings_checksum(description) != description["settings_crc32"]:
        raise RCDError(
            f"{DESCRIPTION_FILE} was edited or is damaged. Restore it; `rcd calibrate` changes the level or the score."
        )
    return model.eval()


def _settings_checksum(description: dict[str, Any]) -> int:
    """Another score, size or level would load, and void the threshold unseen. Classes may be renamed."""
    settings = json.dumps([description[key] for key in ("pipeline", "model", "threshold", "record")])
    # A JSON tool may reorder keys and write 1.0 as 1.
    return zlib.crc32(json.dumps(json.loads(settings, parse_int=float), sort_keys=True).encode())
