"""Loading a saved model onto a device."""

from pathlib import Path

import torch
from mmengine.device import get_device

from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.store.description import ModelDescription
from rcd_mm.store.model_folder import load_model
from rcd_runtime.utils.errors import RCDError


def load_classifier(folder: str | Path, device: str | None = None) -> tuple[OpenSetClassifier, ModelDescription]:
    """The stored network and the contents of its `model.json`. By default it goes to a GPU, but not to Apple's."""
    target = usable_device(device or get_device().replace("mps", "cpu"))
    classifier, description = load_model(Path(folder).expanduser())
    return classifier.to(target), description


def usable_device(name: str | None) -> torch.device:
    """The named device, once it has held a tensor. By default a GPU, if there is one."""
    try:
        device = torch.device(name or get_device())
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RCDError(f"Cannot use the device {name!r}: {str(error).splitlines()[0][:200]}") from error
    return device
