"""Putting back the process-wide state that an MMEngine run changes, so that training leaves its host as it was."""

import multiprocessing
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch

from rcd_mm.compat import default_device, ignore_noisy_warnings, keeping_current_instances

# Training seeds the global generators and draws from them, so runs in several threads must take turns.
_training = threading.RLock()


@contextmanager
def preserve_global_state(device: torch.device) -> Iterator[None]:
    """Let the block train on `device`, and afterwards restore the random generators and every setting below."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _training, torch.random.fork_rng(list(gpus)), warnings.catch_warnings(), ExitStack() as undo:
        ignore_noisy_warnings()
        undo.enter_context(keeping_current_instances())
        undo.enter_context(default_device(device.type))
        if device.type == "cuda" and device.index is not None:
            undo.enter_context(torch.cuda.device(device))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        for flag in ("benchmark", "deterministic"):
            undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        if not torch.are_deterministic_algorithms_enabled():
            undo.callback(_allow_any_algorithm)
        yield


def _allow_any_algorithm() -> None:
    if torch.are_deterministic_algorithms_enabled():  # Setting it imports torch's compiler, which takes a second.
        torch.use_deterministic_algorithms(False)
