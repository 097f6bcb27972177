"""The `rcd` command. It imports only the chosen subcommand, since most of them take seconds to import torch.

A subcommand is a module with `add_arguments(parser)` and `run(args)`, and a row in a table. `COMMANDS` holds those that
need no torch. Another package adds its own table through the entry point `rcd.commands`.
"""

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rcd_runtime.cli.running import run_command
from rcd_runtime.version import __version__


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
    """The parser of one subcommand, with all its arguments. This imports the subcommand.

    Args:
        name: The subcommand's name.
        command: Its row of a table. The default is that of `commands()`.
    """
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
    chosen, typed = available[name], [*_program(command), *arguments]
    return run_command(chosen.module, lambda: command_parser(name, chosen).parse_args(words[1:]), typed)


def _program(command: str | None) -> list[str]:
    """The words with which the user started this program."""
    script = Path(sys.argv[0])
    if command:
        return [sys.executable, sys.argv[0]]
    return [sys.executable, "-m", script.parent.name] if script.name == "__main__.py" else ["rcd"]
