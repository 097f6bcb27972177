"""Where the parts after the backbone can compute at the precision that they need."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from rcd_mm.osr.scores.base import is_exporting


def full_precision(device: torch.device) -> AbstractContextManager:
    """Turn autocast off. Before 2.5, torch has none for Apple's GPUs and refuses even that."""
    if device.type == "mps" and torch.__version__ < "2.5":
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


class _WithoutTF32:
    """The flag belongs to the process, so the first thread to enter sets it, and the last to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._users, self._usual = threading.Lock(), 0, None
        cudnn: Any = torch.backends.cudnn
        # From 2.9 torch has a new flag, and refuses to read the old one once a program has set that.
        new = hasattr(cudnn, "conv")
        self._owner, self._flag = (cudnn.conv, "fp32_precision") if new else (cudnn, "allow_tf32")
        self._off = "ieee" if new else False

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._usual = getattr(self._owner, self._flag)
                setattr(self._owner, self._flag, self._off)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                setattr(self._owner, self._flag, self._usual)


_without_tf32 = _WithoutTF32()


def true_float32(device: torch.device) -> AbstractContextManager:
    """Keep convolutions on this device in float32. By default cuDNN rounds their inputs to TF32's ten bits."""
    return _without_tf32 if device.type == "cuda" and not is_exporting() else nullcontext()


def float64_device(device: torch.device) -> torch.device:
    """The device on which to score what a network computed on `device`. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device
