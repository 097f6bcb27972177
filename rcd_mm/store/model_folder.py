"""A model's two files. They are enough anywhere, offline, and loading them runs no code from them."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr.decision import CalibrationScores, Confidence, Decision, Provenance, tensors_of
from rcd_mm.osr.error_cap import ErrorCap
from rcd_mm.osr.thresholds import Threshold
from rcd_mm.store.model_files import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    holds_model,
    read_model_files,
    replace_model_files,
    versions_of,
)
from rcd_mm.store.plain_config import build_with_weights, check_model_config, check_pipeline, inference_config
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.version import __version__

FIT_CONFIG_FILE = "fit_config.py"
FIT_LOG_FILE = "fit.log"
AUDIT_FILE = "audit.csv"
FEATURES_FILE = "features.safetensors"
ASSESSMENT_FILE = "assessment.txt"
ASSESSMENT_FIGURES_FILE = "assessment.json"
FIT_FILES = (FIT_CONFIG_FILE, FIT_LOG_FILE, AUDIT_FILE, FEATURES_FILE, ASSESSMENT_FILE, ASSESSMENT_FIGURES_FILE)
"""What `fit` leaves beside a model. They describe that model, so they go when another takes its place."""
_CHECKED_KEYS: dict[int, tuple[str, ...]] = {1: ("pipeline", "model", "threshold", "record")}
_CUT_OFF_KEYS = ("confidence", "error_cap")
_CHECKED_KEYS[2] = (*_CHECKED_KEYS[1], *_CUT_OFF_KEYS)
_ID_DIGITS = 12


@dataclass(frozen=True)
class Origin:
    """How a model was made."""

    config: dict[str, Any]
    """What it was built from."""
    record: dict[str, Any]
    """What results and reports say of its training."""
    recipe: Mapping[str, str] | None = None
    """Every setting of that training, as flat text."""


def save_model(
    model: OpenSetClassifier, folder: str | Path, origin: Origin, beside: Mapping[str, bytes | None] | None = None
) -> None:
    """Write the model into a folder that the caller holds. Files `beside` it are replaced with it, or None deleted."""
    decision, beside = model.decision, beside or {}
    evidence = {**tensors_of(decision.evidence), **tensors_of(model.provenance)}
    kept = (pair for pair in model.state_dict().items() if pair[0].partition(".")[0] not in model.unsaved_parts)
    tensors = {f"network.{name}": value for name, value in kept}
    tensors |= {f"score.{name}": value for name, value in decision.score.fitted_state().items()}
    tensors |= {f"evidence.{name}": value for name, value in evidence.items()}
    calibration = asdict(decision.threshold) if decision.threshold else None
    if calibration:
        tensors["threshold"] = torch.tensor(calibration.pop("value"), dtype=torch.float64)
    weights = safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors.items()})
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"rcd_mm {__version__}",
        "id": None,
        "date": date.today().isoformat(),
        "classes": model.classes,
        "pipeline": model.pipeline,
        "model": inference_config({**origin.config, "score": decision.score.spec()}),
        "threshold": calibration,
        "confidence": decision.confidence and asdict(decision.confidence),
        "error_cap": decision.error_cap and asdict(decision.error_cap),
        "record": origin.record,
        **({"recipe": origin.recipe} if origin.recipe else {}),
        **({"features_crc32": zlib.crc32(features)} if (features := beside.get(FEATURES_FILE)) else {}),
        "weights_crc32": zlib.crc32(weights),
    }
    description["settings_crc32"] = _settings_checksum(description)
    description["id"] = model_id(description)
    text = json.dumps(description, indent=1) + "\n"
    replace_model_files(Path(folder), {**beside, WEIGHTS_FILE: weights, DESCRIPTION_FILE: text.encode()})


def model_id(description: dict[str, Any]) -> str:
    """A short name that changes with the weights and with every setting. A model of format 1 gets one too."""
    checksums = f"{description['weights_crc32']} {description['settings_crc32']}"
    return hashlib.sha256(checksums.encode()).hexdigest()[:_ID_DIGITS]


def read_features(folder: Path, description: dict[str, Any]) -> bytes | None:
    """The file of training features, if it is there and belongs to this model."""
    for path in versions_of(folder, FEATURES_FILE):
        if zlib.crc32(features := path.read_bytes()) == description.get("features_crc32"):
            return features
    return None


def load_model(folder: str | Path) -> tuple[OpenSetClassifier, dict[str, Any]]:
    """The model, on the CPU and in eval mode, and the contents of its `model.json`."""
    require_model(Path(folder))
    try:
        description, weights = read_model_files(Path(folder))
        _check_description(description)
        return _build(description, safetensors.torch.load(weights)), description
    except RCDError as error:
        raise RCDError(f"Cannot load the model in {folder}: {error}") from error
    except Exception as error:  # An edited description can make any constructor fail in any way.
        cause = f"{DESCRIPTION_FILE} is damaged ({cause_of(error)})"
        raise RCDError(f"Cannot load the model in {folder}: {cause}.") from error


def require_model(folder: Path) -> None:
    if not holds_model(folder):
        missing = WEIGHTS_FILE if (folder / DESCRIPTION_FILE).is_file() else DESCRIPTION_FILE
        raise RCDError(f"{folder} has no {missing}. Name the folder that `rcd fit` or `rcd train` wrote.")


def _check_description(description: dict[str, Any]) -> None:
    """Refuse all that can be refused before anything is built."""
    if _settings_checksum(description) != description["settings_crc32"]:
        raise RCDError(
            f"{DESCRIPTION_FILE} was edited or is damaged. Restore it; `rcd calibrate` changes the level or the score."
        )
    check_model_config(description["model"])
    check_pipeline(description["pipeline"])


def _build(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> OpenSetClassifier:
    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    model = build_with_weights(description["model"], under("network."))
    model.classes, model.pipeline = description["classes"], description["pipeline"]
    names = [name for name in model.classes if isinstance(name, str) and name]
    if names != model.classes or not len(names) == len(set(names)) == model.head.num_classes:
        raise RCDError(f"{DESCRIPTION_FILE} must name {model.head.num_classes} different classes.")
    score, calibration = model.decision.score, description["threshold"]
    score.restore(under("score."))
    threshold = Threshold(tensors["threshold"].item(), **calibration) if calibration else None
    evidence = under("evidence.")
    model.provenance = Provenance(**{each.name: evidence.pop(each.name, None) for each in fields(Provenance)})
    # Format 1 has neither, and its checksum would not cover them.
    confidence, cap = (description[key] if description["format_version"] > 1 else None for key in _CUT_OFF_KEYS)
    model.decision = Decision(
        score,
        threshold,
        CalibrationScores(**evidence),
        confidence and Confidence(**confidence),
        cap and ErrorCap(**cap),
    )
    return model.eval()


def _settings_checksum(description: dict[str, Any]) -> int:
    """A checksum of all that decides the answers. Another size or level would load, and void the threshold unseen."""
    settings = json.dumps([description[key] for key in _CHECKED_KEYS[description["format_version"]]])
    # A JSON tool may reorder keys and write 1.0 as 1.
    return zlib.crc32(json.dumps(json.loads(settings, parse_int=float), sort_keys=True).encode())
