"""Arguments and output that commands with and without torch share."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.predict.loading import PRECISIONS

if TYPE_CHECKING:
    from rich.console import Console

DATA_HELP = "class folders, a folder with train/, val/ and test/ of them, a label file, or a tool's exported folder"
MODEL_HELP = "the folder that `fit` or `train` wrote, or a file from `export`"
TOLERANCE_HELP = "how much the share of low scores may grow before it counts as drift (default: 0.05)"


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        metavar="KEY=NAME,...",
        help="how to read a label file, as in path=file,label=species; also part, group, xyxy, xywh, cxcywh and "
        'images=FOLDER. "none" reads class folders alone (default: found by their names)',
    )


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", metavar="FILE", help="a JSON file that names the known and the unknown classes")


def results_console() -> "Console":
    """A console on standard output that reads no markup into names."""
    from rich.console import Console  # Here, to spare `predict` its import.

    return Console(markup=False, highlight=False, emoji=False)


def shell_word(path: str | Path) -> str:
    """A path as it must be typed in a command."""
    return shlex.quote(str(path))


def add_running_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--device", help="for a folder: cpu, cuda:1 or mps, say (default: a GPU if there is one)")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, metavar="N", help="the most images run at once")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="bf16 is faster and moves scores a bit")
