"""The `rcd` command. Each module here with a `run` is a subcommand, and its docstring is the help."""

import argparse
import errno
import importlib
import os
import pkgutil
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rcd_mm.engine.allocator import reuse_freed_memory
from rcd_mm.errors import RCDError
from rcd_mm.progress import console
from rcd_mm.version import __version__

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def commands() -> dict[str, ModuleType]:
    modules = {info.name: importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)}
    return {name: module for name, module in modules.items() if hasattr(module, "run")}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rcd", description='Image classifiers that can answer "unknown".')
    parser.add_argument("--version", action="version", version=f"rcd_mm {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in commands().items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that registers your own parts",
        )
    return parser


def main(argv: Sequence[str] | None = None, command: str | None = None) -> int:
    """Returns the exit status. `command` is for a script that stands for one subcommand."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args([command, *arguments] if command else arguments)
    module = commands()[args.command]
    reuse_freed_memory()
    received: list[int] = []
    try:
        with _interrupted_by_signals(received), _plain_warnings():
            _import_own_parts(args.imports)
            return module.run(args)
    except BaseException as error:
        # A signal reaches loader workers and other ranks too, and their deaths surface as all kinds of errors.
        if received:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                console.print(f"Stopped.{_how_to_go_on(module, arguments, command)}")
            return 128 + received[0]
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        if not isinstance(error, RCDError | OSError):
            raise
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            cause = f"Cannot write {error.filename or 'a file'}: {error.strerror}. Free some space."
            console.print(f"Error: {cause}{_how_to_go_on(module, arguments, command)}")
            return 2
        # An error from a loader worker arrives wrapped in that worker's traceback.
        message = str(error).rpartition(f"{RCDError.__module__}.{RCDError.__name__}: ")[2]
        console.print(f"Error: {' '.join(message.splitlines())}")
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
def _plain_warnings() -> Iterator[None]:
    """Without the file, line and source that Python prints, which mean nothing to the command's user."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


def _how_to_go_on(module: ModuleType, arguments: list[str], command: str | None) -> str:
    if not hasattr(module, "resuming"):
        return ""
    if "RCD_COMMAND" in os.environ:  # set by tools/launch.py
        words = shlex.split(os.environ["RCD_COMMAND"])
    elif command:
        words = [sys.executable, sys.argv[0], *arguments]
    elif Path(sys.argv[0]).name == "__main__.py":
        words = [sys.executable, "-m", "rcd_mm", *arguments]
    else:
        words = ["rcd", *arguments]
    return f" To go on, run:\n{shlex.join(module.resuming(words))}"


def _import_own_parts(names: Sequence[str]) -> None:
    """The current folder is searched last, which also serves a config's `custom_imports`."""
    for folder in (Path.cwd(), *(Path(name).absolute().parent for name in names if name.endswith(".py"))):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    for name in names:
        try:
            importlib.import_module(Path(name).stem if name.endswith(".py") else name)
        except ImportError as error:
            raise RCDError(f"Cannot import {name}: {error}.") from error
