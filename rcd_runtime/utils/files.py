"""The one way to write a file, so that a kill, a full disk or a second writer never costs the previous version."""

import glob
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from rcd_runtime.utils.errors import RCDError

PARTIAL_SUFFIX = ".partial"
_LONGEST_STEM = 50


def is_descriptor(path: str | Path) -> bool:
    """Whether the path names a stream that the shell opened for this process, such as /dev/stdout."""
    return os.path.abspath(path).startswith(("/dev/std", "/dev/fd/"))


def is_stream(path: Path) -> bool:
    """Whether the path is a device, a pipe or the like, which is written to and never replaced."""
    return is_descriptor(path) or (path.exists() and not path.is_file())


def encodable(text: str) -> str:
    """Text that can be written as UTF-8. A file name that is not UTF-8 arrives with surrogates, which are escaped."""
    return text.encode(errors="backslashreplace").decode()


def hidden_beside(path: Path, suffix: str) -> Path:
    """A hidden file that belongs to `path`. The digest tells apart files whose long names begin alike."""
    target = Path(os.path.realpath(path))
    return target.with_name(f".{target.name[:40]}.{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}{suffix}")


def refuse_read_only(path: Path) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise RCDError(f"{path} is read-only. Choose another name, or change its permissions.")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has written it whole.

    A link is followed, and the file keeps its permissions. A device or a pipe is yielded itself.
    """
    path = Path(path)
    if is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    refuse_read_only(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with naming_failures(path), written_beside(target, like=target) as partial:
        yield partial


@contextmanager
def written_beside(target: Path, like: Path) -> Iterator[Path]:
    """Yield a new hidden file with the permissions of `like`, if that exists, and then rename it to `target`."""
    partial = target.with_name(f".{target.name[:_LONGEST_STEM]}.{uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        partial.touch(0o600 if like.exists() else 0o666, exist_ok=False)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        # Some file systems have no owners or modes, and only root may give a file away.
        with suppress(OSError, AttributeError):
            status = like.stat()
            partial.chmod(stat.S_IMODE(status.st_mode))
            os.chown(partial, status.st_uid, status.st_gid)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Put `path` into an error that names no file, as that of a failed write does, or only our temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or str(error.filename).endswith(PARTIAL_SUFFIX)):
            error.filename = str(path)
        raise


def write_bytes(path: str | Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)


def write_unsynced(path: Path, contents: bytes) -> None:
    """For many new files in a locked folder. A kill or a full disk breaks none, but a power cut may."""
    partial = path.with_name(f".new{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def write_text(path: str | Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def remove_partials(path: Path) -> None:
    """Delete what killed writers of `path` have left. Call it only under a lock that keeps living writers away."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:_LONGEST_STEM])}.*{PARTIAL_SUFFIX}"):
        partial.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Make a folder that only this user can read. One that exists keeps its permissions, so users can share it."""
    path.mkdir(0o700, parents=True, exist_ok=True)


def cache_home() -> Path:
    """The folder of all that can be computed again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RCD_CACHE") or f"{home}/rcd_mm")
