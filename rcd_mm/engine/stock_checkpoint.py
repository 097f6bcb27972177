"""Reading a trained stock `ImageClassifier`: its weights and the names of its classes."""

import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn

from rcd_mm.errors import RCDError

TRUST_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
# A model computes these from its config, so a checkpoint may hold them or not.
_DERIVED = re.compile(r"^data_preprocessor\.|(relative_position_index|relative_coords_table|num_batches_tracked)$")


def needs_trust(checkpoint: str | Path) -> RCDError:
    """For a checkpoint that safe loading has refused."""
    return RCDError(
        f"{checkpoint} is damaged, or holds more than tensors and plain data, as MMEngine's training checkpoints do. "
        f"If you trust it, set {TRUST_VARIABLE}=1."
    )


def named_checkpoints(config: Any) -> Iterator[str]:
    """What a run may load: `load_from`, and the checkpoint of any `init_cfg`."""
    if isinstance(config, dict):
        yield from (config[key] for key in ("load_from", "checkpoint") if isinstance(config.get(key), str))
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from named_checkpoints(item)


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights and the metadata. Only the user's own setting of torch's variable turns safe loading off."""
    if not path.is_file():
        raise RCDError(f"There is no checkpoint {path}.")
    # Stated either way, since torch before 2.6 is unsafe by default.
    trusted = os.environ.get(TRUST_VARIABLE, "").lower() in ("1", "y", "yes", "true")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=not trusted)
    except pickle.UnpicklingError as error:
        if trusted:
            raise RCDError(f"{path} is damaged, or is not a checkpoint.") from error
        raise needs_trust(path) from error
    except ImportError as error:
        raise RCDError(f"{path} needs a module that is not installed ({error}).") from error
    except Exception as error:  # A broken archive fails in many ways.
        raise RCDError(f"{path} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise RCDError(f"{path} holds no state_dict. Name an epoch_N.pth or best_*.pth that MMPretrain wrote.")
    weights: Any = OrderedDict((key.removeprefix("module."), value) for key, value in state.items())
    # It says which version of each layer wrote the weights.
    weights._metadata = getattr(state, "_metadata", {})
    return weights, checkpoint.get("meta") or {}


def load_exactly(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Spare tensors are refused too: a ResNet-34's checkpoint fills every weight of a ResNet-18."""
    advice = "Use the config that it was trained with."
    try:
        missing, spare = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip().rstrip(".")
        raise RCDError(f"The checkpoint does not fit the config ({cause}). {advice}") from error
    for fault, keys in (("it lacks", missing), ("the model has no place for", spare)):
        if keys := [key for key in keys if not _DERIVED.search(key)]:
            raise RCDError(
                f"The checkpoint does not fit the config: {fault} {len(keys)} tensors, such as {keys[0]}. {advice}"
            )


def unfilled_parameters(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Found by loading a copy, since MMPretrain's backbones resize tables and rename old keys as they load."""
    trial = deepcopy(model)
    for parameter in trial.parameters():
        parameter.data.fill_(torch.nan)
    with suppress(RuntimeError):  # Torch reports wrong shapes only after it has loaded all that fits.
        trial.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()}, strict=False)
    return [name for name, parameter in trial.named_parameters() if parameter.isnan().all()]


def stock_datasets(cfg: Config) -> Iterator[dict[str, Any]]:
    """The test, validation and training data sets that the config has, less any wrappers."""
    for loader in ("test_dataloader", "val_dataloader", "train_dataloader"):
        dataset = (cfg.get(loader) or {}).get("dataset")
        while dataset and ("dataset" in dataset or "datasets" in dataset):
            dataset = dataset.get("dataset") or dataset["datasets"][0]
        if dataset:
            yield dataset


def stated_classes(cfg: Config, meta: dict[str, Any]) -> Any:
    """The checkpoint's names, or else the config's: a list, a file's path or None."""
    sources = [(meta.get("dataset_meta") or {}).get("classes"), meta.get("CLASSES")]
    for dataset in stock_datasets(cfg):
        sources += [dataset.get("classes"), (dataset.get("metainfo") or {}).get("classes")]
    return next((source for source in sources if source is not None and len(source)), None)
