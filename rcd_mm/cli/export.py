"""Write a model as one ONNX file, with its normalisation, score and decision inside."""

import argparse

from rcd_mm.apis.export import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the folder that `fit` or `train` wrote")
    parser.add_argument("file", metavar="FILE.onnx")


def run(args: argparse.Namespace) -> int:
    export(args.model, args.file)
    print(f"Wrote {args.file}. It takes uint8 RGB images; its metadata holds the classes and the resize rule.")
    return 0
