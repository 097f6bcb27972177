"""Reading checkpoints safely, telling whether one fits a model, and deleting our own."""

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
from torch import Tensor, nn

from rcd_mm.models.backbones.weights import misfit
from rcd_mm.store.ownership import CHECKPOINT_NAME, POINTER_FILE, own_files, remove
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

TRUST_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
# A model computes these from its config, so a checkpoint may hold them or not.
_DERIVED = re.compile(r"^data_preprocessor\.|(relative_position_index|relative_coords_table|num_batches_tracked)$")
_BARE_RESNET = {"conv1.weight", "layer1.0.conv1.weight", "fc.weight"}


def untrusted_checkpoint_error(checkpoint: str | Path) -> RCDError:
    """The error for a checkpoint that safe loading has refused."""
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
    limits.ARRAY_FILE.check(path)
    # Stated either way, since torch before 2.6 is unsafe by default.
    trusted = os.environ.get(TRUST_VARIABLE, "").lower() in ("1", "y", "yes", "true")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=not trusted)
    except pickle.UnpicklingError as error:
        if trusted:
            raise RCDError(f"{path} is damaged, or is not a checkpoint.") from error
        raise untrusted_checkpoint_error(path) from error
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


def under_our_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A ResNet of OpenOOD or torchvision as MMPretrain's ResNet under a linear head. Other weights stay as they are."""
    bare = {key.removeprefix("module."): value for key, value in weights.items()}
    if not bare.keys() >= _BARE_RESNET:
        return weights
    return {
        f"{'head' if key.startswith('fc.') else 'backbone'}.{key.replace('.shortcut.', '.downsample.')}": value
        for key, value in bare.items()
    }


def load_exactly(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Fill the model from weights that fit it in full, or say how they differ."""
    try:
        missing, spare = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise _does_not_fit(str(error).splitlines()[-1].strip().rstrip(".")) from error
    if fault := misfit(*([key for key in keys if not _DERIVED.search(key)] for keys in (missing, spare))):
        raise _does_not_fit(fault)


def check_weights_fit(model: nn.Module, state: dict[str, Tensor], only_backbone: bool) -> None:
    """Stop unless the weights fill the model, or its backbone. MMEngine only warns, and goes on with random ones."""
    weights = {key.removeprefix("module."): value for key, value in state.items()}
    prefix = "backbone." if only_backbone else ""
    wanted = {key: value.shape for key, value in model.named_parameters() if key.startswith(prefix)}
    missing = [key for key, shape in wanted.items() if key not in weights or weights[key].shape != shape]
    if missing and only_backbone:
        missing = [key for key in _unfilled_parameters(model, weights) if key in wanted]
    if fault := misfit(missing, [] if only_backbone else sorted(weights.keys() - model.state_dict().keys())):
        raise _does_not_fit(fault)


def _does_not_fit(fault: str) -> RCDError:
    return RCDError(f"The checkpoint does not fit this model: {fault}. Use the config that it was trained with.")


def _unfilled_parameters(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Load a copy to see what stays unfilled, since MMPretrain's backbones resize and rename tensors as they load."""
    trial = deepcopy(model)
    for parameter in trial.parameters():
        parameter.data.fill_(torch.nan)
    with suppress(RuntimeError):  # Torch reports wrong shapes only after it has loaded all that fits.
        trial.load_state_dict(weights, strict=False)
    return [name for name, parameter in trial.named_parameters() if parameter.isnan().all()]


def own_checkpoints(work_dir: Path) -> dict[int, str]:
    """The names of the checkpoints that we wrote here, by their epoch and in its order."""
    matches = filter(None, map(CHECKPOINT_NAME.fullmatch, own_files(work_dir)))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def remove_checkpoints(work_dir: str | Path) -> None:
    """Delete our checkpoints of a finished run, whose model is saved."""
    remove(Path(work_dir), [POINTER_FILE, *own_checkpoints(Path(work_dir)).values()])
