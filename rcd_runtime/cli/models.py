"""The arguments that choose a model and say how to run it."""

import argparse

from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.predict.loading import PRECISIONS

MODEL_HELP = "the folder that `fit` or `train` wrote, or a file from `export`"
TOLERANCE_HELP = "how much the share of low scores may grow before it counts as drift (default: 0.05)"


def add_running_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--device", help="for a folder: cpu, cuda:1 or mps, say (default: a GPU if there is one)")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, metavar="N", help="the most images run at once")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="bf16 is faster and moves scores a bit")
