"""Answer a class or "unknown" for each image, or each image under a folder."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from rich.cells import cell_len

from rcd_mm.apis.model import PRECISIONS, Prediction, load
from rcd_mm.cli.common import add_model, promise, score_text
from rcd_mm.datasets import find_images
from rcd_mm.datasets.names import UNKNOWN_NAME
from rcd_mm.engine.images import BATCH_SIZE
from rcd_mm.engine.model_folder import DESCRIPTION_FILE, WEIGHTS_FILE
from rcd_mm.errors import RCDError
from rcd_mm.files import replacing
from rcd_mm.progress import console, track
from rcd_mm.tabular import csv_text

FORMATS = ("table", "csv", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    parser.add_argument("--format", choices=FORMATS, help="default: as the extension of --out says, or else table")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write here, and not to standard output")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, metavar="N")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="bf16 is faster and moves scores a bit")


def run(args: argparse.Namespace) -> int:
    model = load(args.model, args.device, args.precision)
    # A missing file is one bad row among the others.
    paths = [image for path in args.paths for image in (find_images([path]) if Path(path).is_dir() else [path])]
    if not paths:
        raise RCDError(f"There are no images in {', '.join(args.paths)}.")
    inputs = map(Path, (*paths, model.folder / DESCRIPTION_FILE, model.folder / WEIGHTS_FILE))
    if args.out and args.out.exists() and (args.out.is_dir() or args.out.resolve() in map(Path.resolve, inputs)):
        raise RCDError(f"--out must name a file for the results; {args.out} is a folder, an image or the model.")
    if model.threshold is None:
        console.print(f"Warning: {promise(None)}")
    tally: Counter[str] = Counter()

    def counted(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        for prediction in predictions:
            tally["unreadable" if prediction.error else "known" if prediction.known else "unknown"] += 1
            yield prediction

    predictions: Iterable[Prediction] = counted(model.stream(paths, args.batch_size))
    style = args.format or (args.out.suffix[1:].lower() if args.out else "table")
    if args.out:
        predictions = track(predictions, "Predicting", len(paths))
    writer = {"csv": _csv, "json": _json}.get(style)
    pieces = writer(predictions) if writer else _table(predictions, paths, model.classes)
    # Bytes of a file name that are not UTF-8 cannot be written as they are.
    text = (piece.encode(errors="backslashreplace").decode() for piece in pieces)
    if args.out:
        with replacing(args.out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(text)
    else:
        sys.stdout.writelines(text)
        sys.stdout.flush()
    summary = ", ".join(f"{images:,} {kind}" for kind, images in sorted(tally.items()))
    console.print(f"{summary}.{f' Wrote {args.out}.' if args.out else ''}")
    return 1 if tally["unreadable"] else 0


def _json(predictions: Iterable[Prediction]) -> Iterator[str]:
    for row, prediction in enumerate(predictions):
        yield ("," if row else "[") + "\n" + json.dumps(vars(prediction))
    yield "\n]\n"


def _csv(predictions: Iterable[Prediction]) -> Iterator[str]:
    yield csv_text([field.name for field in fields(Prediction)], [])
    for prediction in predictions:
        cells = {**vars(prediction), "candidates": " | ".join(prediction.candidates)}
        yield csv_text(list(cells.values()), [])


def _table(predictions: Iterable[Prediction], paths: Sequence[str], classes: Sequence[str]) -> Iterator[str]:
    """The widths are known beforehand, so each row is printed as soon as it is computed."""
    widths = [max(map(cell_len, column)) for column in (["path", *paths], ["prediction", *classes])] + [10, 10, 0]

    def line(*cells: object) -> str:
        shown = ["".join(char if char.isprintable() else repr(char)[1:-1] for char in str(cell)) for cell in cells]
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(shown, widths, strict=False))
        return "  ".join(padded).rstrip() + "\n"

    yield line("path", "prediction", "score", "threshold", "closest")
    for each in predictions:
        if each.score is None:
            yield line(each.path, f"Error: {each.error}")
        else:
            threshold = "none" if each.threshold is None else score_text(each.threshold)
            yield line(each.path, each.prediction or UNKNOWN_NAME, score_text(each.score), threshold, each.closest)
