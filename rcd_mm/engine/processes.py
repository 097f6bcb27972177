"""What keeps processes in step, and apart: the ranks of one run, and the runs that want one folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import barrier, get_world_size, is_distributed

from rcd_mm.errors import RCDError

LOCK_FILE = ".lock"
# Loader workers of a killed run hold its lock until they notice, which takes them up to five seconds.
SECONDS_TO_WAIT_FOR_LOCK = 6
SECONDS_TO_WAIT_FOR_RANKS = 60

_held_folders: ContextVar[tuple[Path, ...]] = ContextVar("held_folders", default=())


class FolderInUse(RCDError):
    """Another run holds the folder's lock."""


def is_first_process() -> bool:
    """Right before the process group exists, too."""
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))) == 0


@contextmanager
def exclusive(folder: str | Path, distributed: bool = False) -> Iterator[None]:
    """Keep other runs out of this folder. The operating system frees the lock however the run ends. It may nest."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    resolved = Path(folder).resolve()
    if resolved in _held_folders.get() or (distributed and not is_first_process()):
        yield
        return
    try:
        lock = FileLock(resolved / LOCK_FILE, timeout=SECONDS_TO_WAIT_FOR_LOCK).acquire()
    except Timeout as error:
        raise FolderInUse(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    token = _held_folders.set((*_held_folders.get(), resolved))
    with lock:
        try:
            yield
        finally:
            _held_folders.reset(token)


def prepare_launcher(cfg: Config) -> None:
    """Without a GPU, join the other ranks here: MMEngine would select a CUDA device, whatever the backend."""
    if cfg.get("launcher") != "pytorch":
        return
    if "RANK" not in os.environ:
        raise RCDError("--launcher pytorch needs torchrun. Start the run with a tools/dist_*.sh script, or drop it.")
    if not torch.cuda.is_available():
        if not is_distributed():
            torch.distributed.init_process_group("gloo")
        cfg.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None, "broadcast_buffers": False}


def all_ranks_arrive() -> bool:
    """A barrier for after a failure, when the others may be waiting in any operation of the usual group."""
    if not is_distributed():
        return True
    # The ranks meet in their store, since older torch ignores a new group's timeout while it waits for the members.
    store = torch.distributed.distributed_c10d._get_default_store()
    try:
        meeting, earlier = divmod(store.add("rcd/arrivals", 1) - 1, get_world_size())
        if earlier + 1 == get_world_size():
            store.set(f"rcd/met/{meeting}", "all")
        store.wait([f"rcd/met/{meeting}"], timedelta(seconds=SECONDS_TO_WAIT_FOR_RANKS))
    except RuntimeError:
        return False
    barrier()  # The first rank holds the store, and must not exit before the others have read it.
    return True
