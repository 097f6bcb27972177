"""Arguments and output that commands with and without torch share."""

import argparse
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.predict.loading import PRECISIONS
from rcd_runtime.utils.constants import LINE_WIDTH

if TYPE_CHECKING:
    from rich.console import Console

DATA_HELP = "class folders, a folder with train/, val/ and test/ of them, a label file, or a tool's exported folder"
MODEL_HELP = "the model: a folder that `fit` or `train` wrote, or an .onnx file from `export`"
TOLERANCE_HELP = (
    "by how much the share of low scores may exceed that of the model's calibration photos before it counts as drift, "
    "from 0 to below 0.5 (default: %(default)s)"
)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        metavar="KEY=NAME,...",
        help="how to read a label file, as in path=file,label=species. The keys path, label, part, group and "
        "attribute each name a column; xyxy, xywh and cxcywh name a box's one column, or its four with colons between "
        "them; images names the folder of the images. part=none, group=none and box=none ignore those columns, and "
        "`none` alone reads the class folders and no label file (default: columns are found by their names)",
    )


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        metavar="FILE",
        help='which classes are known: a JSON file such as {"known": ["cat"], "unknown": {"easy": ["car"]}}, or the '
        "name of a published split, such as aircraft, cub or cifar10_0 (default: every class with training images)",
    )


def results_console() -> "Console":
    """A console on standard output that reads no markup into names."""
    from rich.console import Console  # Here, to spare `predict` its import.

    return Console(markup=False, highlight=False, emoji=False)


def with_resume_flag(words: list[str]) -> list[str]:
    """The command with a bare `--resume` in the place of any that names a checkpoint."""
    kept = [
        word
        for previous, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] != "--resume" and not (previous == "--resume" and word.endswith(".pth"))
    ]
    return [*kept, "--resume"]


def print_wrapped(*paragraphs: str) -> None:
    print("\n".join(textwrap.fill(paragraph, LINE_WIDTH) for paragraph in paragraphs))


def shell_word(path: str | Path) -> str:
    """A path as it must be typed in a command."""
    return shlex.quote(str(path))


def add_running_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--device", help="where a model folder runs, such as cpu, cuda:1 or mps (default: a GPU if there is one)")
    add(
        "--batch-size",
        type=int,
        default=BATCH_SIZE,
        metavar="N",
        help="the most images that the network takes at once; fewer need less memory (default: %(default)s)",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        default="fp32",
        help="for a model folder; bf16 is faster on recent hardware, and moves the scores a little (default: fp32)",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the output file even if it was edited, or this command did not write it",
    )
