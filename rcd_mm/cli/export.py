"""Write a model as one ONNX file, or as a folder that answers without torch."""

import argparse
import shlex
import textwrap
from typing import Any

from rich.table import Column, Table

from rcd_mm.apis.export import export
from rcd_mm.cli.common import describe_threshold, results_only_on_stdout
from rcd_mm.exporting.bundle import MODEL_FILE, REQUIREMENTS_FILE
from rcd_mm.fitting.saving import LINE_WIDTH
from rcd_mm.osr.thresholds import Threshold
from rcd_runtime.cli.common import add_columns, results_console
from rcd_runtime.utils.progress import console

_INT8_ROWS = (
    ("megabytes", "size in MB", ".1f"),
    ("milliseconds", "backbone's ms a photo, here", ".1f"),
    ("accuracy", "accuracy", ".1%"),
    ("answered", "known photos answered", ".1%"),
    ("unknown_rejected", "unknown rejected, estimated", ".1%"),
    ("threshold", "threshold", ".5g"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the folder that `fit` or `train` wrote")
    parser.add_argument("file", metavar="FILE.onnx", help="the file to write, or with --bundle the folder")
    parser.add_argument(
        "--portable", action="store_true", help="float32 alone, images of any size, and a confidence and a verdict"
    )
    parser.add_argument(
        "--int8", action="store_true", help="a smaller portable file, and often a quicker one; it needs --data"
    )
    parser.add_argument("--data", metavar="DATA", help="for --int8: the training photos, or new ones of the classes")
    add_columns(parser)
    parser.add_argument("--bundle", action="store_true", help="write a folder with the portable file and its runtime")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a file that is another model's export, was edited, or is no export",
    )


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("portable", "int8", "data", "columns", "bundle", "overwrite")}
    with results_only_on_stdout():
        metadata = export(args.model, args.file, **options)
    if args.bundle:
        print(f"Wrote {args.file}, which needs no torch. To use it, here or on another machine:")
        print(f"  cd {shlex.quote(args.file)} && pip install -r {REQUIREMENTS_FILE}")
        print(f"  python -m rcd_runtime predict {MODEL_FILE} PHOTOS\n  python -m rcd_runtime serve {MODEL_FILE}")
    elif args.portable or args.int8:
        print(f"Wrote {args.file}. It takes upright uint8 RGB images of any size, N x H x W x 3, and resizes them.")
        print(f"Its metadata names the classes. `rcd predict {shlex.quote(args.file)} PHOTOS` runs it without torch.")
    else:
        _print_how_to_prepare(args.file, metadata)
    if args.int8:
        _print_gains_and_losses(metadata)
    if metadata["threshold"] is None:
        console.print(f"Warning: {describe_threshold(None)}")
    return 0


def _print_how_to_prepare(file: str, metadata: dict[str, Any]) -> None:
    height, width = metadata["image_size"]
    print(f"Wrote {file}. It takes uint8 RGB images, N x {height} x {width} x 3. Its metadata names the classes.")
    if (side := metadata["short_side"]) and metadata["pipeline"][0].get("whole"):
        print(
            f"This model sees the whole picture: squeeze each photo with `photo.resize(({side}, {side}))`, as "
            "examples/onnx_predict.py does.\nCode that cuts out the centre still runs, but the threshold then loses "
            "its promise. --portable puts the resize into the file."
        )
    elif side:
        print(f"Resize a photo's shorter side to {side} and cut out the centre, as examples/onnx_predict.py does.")
    else:
        steps = ", ".join(step["type"] for step in metadata["pipeline"][:-1])
        print(f"Prepare photos as the metadata's `pipeline` says ({steps}). examples/onnx_predict.py does not apply.")


def _print_gains_and_losses(metadata: dict[str, Any]) -> None:
    report = metadata["int8"]
    table = Table("", Column("float32", justify="right"), Column("int8", justify="right"), box=None, pad_edge=False)
    for key, title, style in _INT8_ROWS:
        if key in report:
            table.add_row(title, *("none" if value is None else format(value, style) for value in report[key]))
    results_console().print("", table)
    print(f"Both decide alike on {report['same_decision']:.1%} of these {report['photos']:,} photos of known classes.")
    print(textwrap.fill(describe_threshold(Threshold(metadata["threshold"], **metadata["calibration"])), LINE_WIDTH))
    if cap := metadata["error_cap"]:
        print(f"The cap of {cap['max_error'] * 100:g}% on wrong answers was set again too.")
