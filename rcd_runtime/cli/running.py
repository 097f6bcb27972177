"""What surrounds every subcommand: signals, warnings, and one line for an error in the place of a traceback."""

import argparse
import ctypes
import errno
import importlib
import io
import logging
import os
import platform
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rcd_runtime.utils.errors import RCDError, is_out_of_gpu_memory
from rcd_runtime.utils.progress import log, show

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_BYTES_KEPT = 2**31 - 1
# What needs less of a GPU's memory, by the argument that a command must have for it.
_LESS_MEMORY = {
    "batch_size": "a lower --batch-size",
    "precision": "--precision bf16",
    "image_size": "a lower --image-size",
    "backbone": "a smaller --backbone",
    "device": "--device cpu",
}


def run_command(module_name: str, parse: Callable[[], argparse.Namespace], typed: list[str]) -> int:
    """Import a subcommand and run it. `typed` is the command line, from which the one that resumes is made."""
    received: list[int] = []
    module = args = None
    try:
        with _interrupted_by_signals(received), _plain_notices():
            module = importlib.import_module(module_name)
            if received:  # Some libraries swallow every exception while they are imported.
                raise KeyboardInterrupt
            args = parse()
            _reuse_freed_memory()
            if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a letter of a class's name.
                sys.stdout.reconfigure(errors="backslashreplace")
            _import_own_parts(args.imports)
            return module.run(args)
    except BaseException as error:
        # A signal reaches loader workers and other ranks too, and their deaths surface as all kinds of errors.
        if received:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                print(f"Stopped.{_how_to_go_on(module, typed)}", file=sys.stderr)
            return 128 + received[0]
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        if is_out_of_gpu_memory(error):
            options = [text for name, text in _LESS_MEMORY.items() if hasattr(args, name)]
            advice = ", or ".join([*options, "a GPU with more free memory"])
            print(f"Error: The GPU ran out of memory. Use {advice}.", file=sys.stderr)
            return 2
        if not isinstance(error, RCDError | OSError):
            raise
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            cause = f"Cannot write {error.filename or 'a file'}: {error.strerror}. Free some space."
            print(f"Error: {cause}{_how_to_go_on(module, typed)}", file=sys.stderr)
            return 2
        # Torch passes on a loader worker's error as text alone, behind that worker's traceback.
        message = str(error).rpartition(f"{RCDError.__module__}.{RCDError.__name__}: ")[2]
        print(f"Error: {' '.join(message.splitlines())}", file=sys.stderr)
        return 2


@contextmanager
def _interrupted_by_signals(received: list[int]) -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        # A later one counts only if the first was lost, as in a destructor. It must not cut the cleaning up short.
        if len(received) == 1 or sys.exc_info()[0] is None:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            # A launcher passes the signal on a second time, which must not cut the last words short.
            signal.signal(number, signal.SIG_IGN if received else handler)


@contextmanager
def _plain_notices() -> Iterator[None]:
    """Show the package's log and Python's warnings as plain lines, without the source that means nothing to a user."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    handler, level, propagate, format_warning = Handler(), log.level, log.propagate, warnings.formatwarning
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate, warnings.formatwarning = propagate, format_warning


def _how_to_go_on(module: ModuleType | None, typed: list[str]) -> str:
    if module is None or not hasattr(module, "resuming"):
        return ""
    # tools/launch.py sets this variable.
    words = shlex.split(os.environ["RCD_COMMAND"]) if "RCD_COMMAND" in os.environ else typed
    command = module.resuming(words)
    return f" To go on, run:\n{shlex.join(command)}" if command else ""


def _import_own_parts(names: Sequence[str]) -> None:
    """Import each `--import`. The current folder is searched last, which also serves a config's `custom_imports`."""
    for folder in (Path.cwd(), *(Path(name).absolute().parent for name in names if name.endswith(".py"))):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    for name in names:
        try:
            importlib.import_module(Path(name).stem if name.endswith(".py") else name)
        except ImportError as error:
            raise RCDError(f"Cannot import {name}: {error}.") from error


def _reuse_freed_memory() -> None:
    """glibc returns each large tensor to the system and faults it in again. This changes that for the whole process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        # Otherwise each decoding thread would keep the memory of its own largest image.
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_TRIM_THRESHOLD, _BYTES_KEPT)
