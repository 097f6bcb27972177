"""Write a model as one ONNX file, or as a folder that answers without torch."""

import argparse
from typing import Any

from rich.table import Column, Table

from rcd_mm.apis.export import export
from rcd_mm.cli.common import MODEL_HELP, call, describe_threshold
from rcd_mm.exporting.bundle import MODEL_FILE, REQUIREMENTS_FILE
from rcd_mm.osr.thresholds import Threshold
from rcd_runtime.cli.common import add_columns, print_wrapped, results_console, shell_word
from rcd_runtime.utils.progress import show

_INT8_ROWS = (
    ("megabytes", "size in MB", ".1f"),
    ("milliseconds", "backbone's ms a photo, here", ".1f"),
    ("accuracy", "accuracy", ".1%"),
    ("answered", "known photos answered", ".1%"),
    ("unknown_rejected", "unknown rejected, estimated", ".1%"),
    ("threshold", "threshold", ".5g"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("path", metavar="FILE.onnx", help="the file to write, or with --bundle the folder")
    form = parser.add_mutually_exclusive_group()
    portable = "take images of any size, use float32 unless scores would tie, and also give the verdict (default)"
    form.add_argument("--portable", action="store_true", default=True, help=portable)
    plain = "take images that you have prepared, and keep the score in float64"
    form.add_argument("--plain", dest="portable", action="store_false", help=plain)
    add("--int8", action="store_true", help="write a smaller portable file, which is often quicker; it needs --data")
    add("--data", metavar="DATA", help="for --int8: the training photos, or new ones of the classes")
    add("--background", metavar="DIR", help="for --int8: the photos of no class, if --reject set the threshold")
    add_columns(parser)
    add("--bundle", action="store_true", help="write a folder with the portable file and the code that runs it")
    add("--overwrite", action="store_true", help="replace a file that was edited, or is no export of this model")


def run(args: argparse.Namespace) -> int:
    metadata = call(export, args)
    if args.bundle:
        print(f"Wrote {args.path}, which needs no torch. To use it, here or on another machine:")
        print(f"  cd {shell_word(args.path)} && pip install -r {REQUIREMENTS_FILE}")
        print(f"  python -m rcd_runtime predict {MODEL_FILE} PHOTOS\n  python -m rcd_runtime serve {MODEL_FILE}")
    elif args.portable:
        print(f"Wrote {args.path}. It takes upright uint8 RGB images of any size, N x H x W x 3, and resizes them.")
        print(f"Its metadata names the classes. `rcd predict {shell_word(args.path)} PHOTOS` runs it without torch.")
    else:
        _print_how_to_prepare(args.path, metadata)
    if args.int8:
        _print_gains_and_losses(metadata)
    if metadata["threshold"] is None:
        show(f"Warning: {describe_threshold(None)}")
    return 0


def _print_how_to_prepare(file: str, metadata: dict[str, Any]) -> None:
    height, width = metadata["image_size"]
    print(f"Wrote {file}. It takes uint8 RGB images, N x {height} x {width} x 3. Its metadata names the classes.")
    if (side := metadata["short_side"]) and metadata["pipeline"][0].get("whole"):
        print(
            f"This model sees the whole picture: squeeze each photo with `photo.resize(({side}, {side}))`.\n"
            "Any other resize moves the scores. Without --plain, the model's own is in the file."
        )
    elif side:
        print(f"Resize a photo's shorter side to {side} and cut out the centre.")
    else:
        steps = ", ".join(step["type"] for step in metadata["pipeline"][:-1])
        print(f"Prepare photos as the metadata's `pipeline` says ({steps}).")


def _print_gains_and_losses(metadata: dict[str, Any]) -> None:
    report = metadata["int8"]
    table = Table("", Column("float32", justify="right"), Column("int8", justify="right"), box=None, pad_edge=False)
    for key, title, style in _INT8_ROWS:
        if key in report:
            table.add_row(title, *("none" if value is None else format(value, style) for value in report[key]))
    results_console().print("", table)
    print(f"Both decide alike on {report['same_decision']:.1%} of these {report['photos']:,} photos of known classes.")
    print_wrapped(describe_threshold(Threshold(metadata["threshold"], **metadata["calibration"])))
    if cap := metadata["error_cap"]:
        print(f"The cap of {cap['max_error'] * 100:g}% on wrong answers was set again too.")
