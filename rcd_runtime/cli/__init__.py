"""The `rcd` command. It imports only the chosen subcommand, since most of them take seconds to import torch.

A subcommand is a module with `add_arguments(parser)` and `run(args)`, and a row in a table. `COMMANDS` holds those that
need no torch. Another package adds its own table through the entry point `rcd.commands`.
"""

import argparse
import ctypes
import errno
import gc
import importlib
import io
import logging
import os
import platform
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rcd_runtime.utils.errors import RCDError, is_out_of_gpu_memory, is_out_of_main_memory
from rcd_runtime.utils.progress import log, printable, show
from rcd_runtime.version import __version__

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_BYTES_KEPT = 2**31 - 1
# What needs less memory, by the argument that a command must have for it.
_LESS_MEMORY = {
    "batch_size": "a lower --batch-size",
    "precision": "--precision bf16",
    "image_size": "a lower --image-size",
    "backbone": "a smaller --backbone",
}


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "check": Command("rcd_runtime.cli.check", "Show what `fit` would find in the data, and what is wrong with it."),
    "predict": Command(
        "rcd_runtime.cli.predict", 'Answer a class or "unknown" for each image, or each one under a folder.'
    ),
    "serve": Command("rcd_runtime.cli.serve", "Answer over HTTP, with a page on which to drop a photo."),
    "monitor": Command("rcd_runtime.cli.monitor", "Say whether the photos behind a file of answers have drifted."),
}


def commands() -> dict[str, Command]:
    """Every subcommand by its name: the runtime's own, and those that installed packages add."""
    from importlib.metadata import entry_points  # Here, since the runtime's own commands start sooner without it.

    added = {name: each for point in entry_points(group="rcd.commands") for name, each in point.load().items()}
    return dict(sorted((added | COMMANDS).items()))


def command_parser(name: str, command: Command | None = None) -> argparse.ArgumentParser:
    """The parser of one subcommand, which this imports. `command` is its row, by default that of `commands()`."""
    command = command or commands()[name]
    parser = argparse.ArgumentParser(prog=f"rcd {name}", description=command.summary)
    importlib.import_module(command.module).add_arguments(parser)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module or .py file, which registers parts of your own; it may be given several times",
    )
    return parser


def main(
    argv: Sequence[str] | None = None, command: str | None = None, added: Mapping[str, Command] | None = None
) -> int:
    """Run `rcd` and return its exit status.

    Args:
        argv: The words after the program's name. The default is those of this process.
        command: The subcommand, for a script that stands for one, as tools/train.py does.
        added: More subcommands, for a script in a checkout that need not be installed.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    words = [command, *arguments] if command else arguments
    available = COMMANDS if words and words[0] in COMMANDS else {**commands(), **(added or {})}
    parser = argparse.ArgumentParser(
        prog="rcd",
        description='Image classifiers that can answer "unknown".',
        epilog="`rcd COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"rcd_mm {__version__}")
    if words and words[0] not in available and not words[0].startswith("-") and available == COMMANDS:
        parser.error(f"only {', '.join(available)} are installed. For the others, install rcd_mm with pip.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, each in available.items():
        subparsers.add_parser(name, help=each.summary)
    name = parser.parse_args(words[:1]).command
    return _run_command(name, available[name], words[1:], [*_program(command), *arguments])


def _program(command: str | None) -> list[str]:
    """The words with which the user started this program."""
    script = Path(sys.argv[0])
    if command:
        return [sys.executable, sys.argv[0]]
    return [sys.executable, "-m", script.parent.name] if script.name == "__main__.py" else ["rcd"]


def _run_command(name: str, command: Command, words: list[str], typed: list[str]) -> int:
    """Import a subcommand and run it. `typed` is the command line, from which the one that resumes is made."""
    received: list[int] = []
    module = args = None
    try:
        with _interrupted_by_signals(received), _plain_notices():
            module = sys.modules.get(command.module) or _import_uncollected(command.module)
            if received:  # Some libraries swallow every exception while they are imported.
                raise KeyboardInterrupt
            args = command_parser(name, command).parse_args(words)
            _reuse_freed_memory()
            if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a letter of a class's name.
                sys.stdout.reconfigure(errors="backslashreplace")
            _import_own_parts(vars(args).pop("imports"))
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
        options = [text for option, text in _LESS_MEMORY.items() if hasattr(args, option)]
        if is_out_of_main_memory(error):
            cause = f"The computer ran out of memory. Use {', or '.join([*options, 'smaller inputs', 'more memory'])}."
        elif is_out_of_gpu_memory(error):
            options += ["--device cpu"] if hasattr(args, "device") else []
            cause = f"The GPU ran out of memory. Use {', or '.join([*options, 'a GPU with more free memory'])}."
        elif isinstance(error, OSError) and error.errno in _DISK_FULL:
            cause = f"Cannot write {error.filename or 'a file'}: {error.strerror}. Free some space."
            cause += _how_to_go_on(module, typed)
        elif isinstance(error, RCDError | OSError):
            # Torch passes on a loader worker's error as text alone, behind that worker's traceback.
            cause = " ".join(str(error).rpartition(f"{RCDError.__module__}.{RCDError.__name__}: ")[2].splitlines())
            cause = printable(cause)
        else:
            raise
        print(f"Error: {cause}", file=sys.stderr)
        return 2


def _import_uncollected(name: str) -> ModuleType:
    """Import a module out of the garbage collector's sight, which would search torch for seconds, now and at exit."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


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
            lines = map(printable, record.getMessage().split("\n"))
            show(("Warning: " if record.levelno >= logging.WARNING else "") + "\n".join(lines))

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
