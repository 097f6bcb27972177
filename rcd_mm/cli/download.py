"""Download a published data set to where the shipped configs look for it. Run it again to go on."""

import argparse

from rcd_mm.datasets.download import download
from rcd_runtime.data.published import DATA_FOLDER, FINE_GRAINED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=f"the data set: one of {', '.join(FINE_GRAINED)}")
    out = "the folder in which the data set gets a folder of its own (default: %(default)s)"
    parser.add_argument("--out", default=DATA_FOLDER, metavar="DIR", help=out)


def resuming(words: list[str]) -> list[str]:
    return words


def run(args: argparse.Namespace) -> int:
    print(download(args.name, args.out))
    return 0
