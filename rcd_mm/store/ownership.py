"""Which files in a folder are ours, and who may write there now. Lock, then look, then write.

A folder's record lists the files that we wrote. No other file is ever replaced or deleted.
"""

import os
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from rcd_runtime.data.names import quoted
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import remove_partials, write_text

LOCK_FILE = ".lock"
RECORD_FILE = ".written_by_rcd"
POINTER_FILE = "last_checkpoint"
CHECKPOINT_NAME = re.compile(r"epoch_(\d+)\.pth")
# Loader workers of a killed run hold its lock until they notice, which takes them up to five seconds.
SECONDS_TO_WAIT_FOR_LOCK = 6

# The first release kept no record, and `cp folder/*` loses it. Such files are known by a text that one of them holds.
_SIGNS = (
    ("model.json", b'"weights_crc32"', ("model.safetensors", "fit_config.py")),
    ("model.json", b'"features_crc32"', ("features.safetensors",)),
    ("fit.log", b" - mmengine - ", ()),
    ("audit.csv", b"path,label,finding,suggested", ()),
    ("assessment.json", b'"effective_photos"', ("assessment.txt",)),
    ("unfinished_fit.py", b"CalibrationHook", ()),
    ("run.json", b'"highest_unknown"', ("metrics.json", "predictions.csv", "per_class.csv", "embeddings.safetensors")),
    ("table.csv", b"data,test_set,method,", ("table.md", "table.tex")),
    ("table_for_paper.tex", b"% Written by rcd bench.", ("table_for_paper.md",)),
)
_CHECKPOINT_SIGN = b"steps an epoch"

_held_folders: ContextVar[tuple[Path, ...]] = ContextVar("held_folders", default=())


class FolderInUse(RCDError):
    """Another run holds the folder's lock."""


@contextmanager
def locked(folder: str | Path) -> Iterator[None]:
    """Keep other runs out of this folder. The operating system frees the lock however the run ends. It may nest.

    If the block fails, the lock file and the folders that were made for it are taken away again.
    """
    resolved = Path(folder).resolve()
    if resolved in _held_folders.get():
        yield
        return
    if resolved.is_file():
        raise RCDError(f"{folder} is a file, and a folder is needed. Choose another name.")
    new_paths = [path for path in (resolved / LOCK_FILE, resolved, *resolved.parents) if not path.exists()]
    resolved.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(resolved / LOCK_FILE, timeout=SECONDS_TO_WAIT_FOR_LOCK).acquire()
    except Timeout as error:
        raise FolderInUse(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    token = _held_folders.set((*_held_folders.get(), resolved))
    with lock:
        try:
            yield
        except BaseException:
            with suppress(OSError):  # A folder that is not empty stays.
                for path in new_paths:
                    path.rmdir() if path.is_dir() else path.unlink()
            raise
        finally:
            _held_folders.reset(token)


def own_files(folder: Path) -> set[str]:
    """The names of the files that we wrote in this folder, or were about to write."""
    names = set()
    for name, sign, companions in _SIGNS:
        if (folder / name).is_file() and sign in (folder / name).read_bytes():
            names |= {name, *(each for each in companions if (folder / each).exists())}
    if (folder / RECORD_FILE).is_file():
        return names | set((folder / RECORD_FILE).read_text(encoding="utf-8", errors="replace").splitlines())
    checkpoints = [path for path in folder.glob("epoch_*.pth") if CHECKPOINT_NAME.fullmatch(path.name)]
    names |= {path.name for path in checkpoints if _is_our_checkpoint(path)}
    if (latest := latest_checkpoint(folder)) and (latest.name in names or not latest.exists()):
        names.add(POINTER_FILE)
    return names


def latest_checkpoint(work_dir: str | Path) -> Path | None:
    """The checkpoint that the pointer names, inside `work_dir`, so that a copied folder does not use the original's."""
    pointer = Path(work_dir, POINTER_FILE)
    if not pointer.is_file():
        return None
    return Path(work_dir, Path(pointer.read_text(encoding="utf-8").strip()).name)


def _is_our_checkpoint(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(_CHECKPOINT_SIGN in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    return False


def refuse_foreign(folder: Path, names: Collection[str]) -> None:
    """Stop if any of these files exists and we did not write it."""
    present = {name for name in names if os.path.lexists(folder / name)}
    if present and (foreign := sorted(present - own_files(folder))):
        raise RCDError(
            f"{folder} holds {quoted(foreign)}, which rcd did not write and would replace. "
            "Move that away, or choose another folder."
        )


def claim(folder: Path, names: Collection[str]) -> None:
    """Record that we are about to write these files, unless someone else's files have their names."""
    refuse_foreign(folder, names)
    _write_record(folder, own_files(folder) | set(names))


def remove(folder: Path, names: Collection[str]) -> None:
    """Delete those of these files that we wrote, in this order, with what interrupted writes left of them."""
    own = own_files(folder)
    if doomed := [name for name in names if name in own]:
        # The record comes first, since deleting a file may take away the sign by which the others were known.
        _write_record(folder, own)
        for name in doomed:
            remove_partials(folder / name)
            (folder / name).unlink(missing_ok=True)
        _write_record(folder, own - set(doomed))


def _write_record(folder: Path, names: set[str]) -> None:
    record, text = folder / RECORD_FILE, "".join(f"{name}\n" for name in sorted(names))
    if not record.is_file() or record.read_bytes() != text.encode():
        write_text(record, text)
