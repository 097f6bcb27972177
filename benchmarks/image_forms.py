"""Counts the decisions that change when a model is given a JPEG in another form than its path."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import rcd_mm
from rcd_runtime.images.decoding import ImageSource, load_image
from rcd_runtime.scan import find_images
from rcd_runtime.utils.tabular import markdown_table

FORMS: dict[str, Callable[[str], ImageSource]] = {
    "Bytes": lambda path: Path(path).read_bytes(),
    "An unread PIL image": Image.open,
    "Decoded pixels": lambda path: np.asarray(load_image(path)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.image_forms", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos", help="a folder of JPEG files")
    parser.add_argument("--count", type=int, default=500)
    args = parser.parse_args()
    model, paths = rcd_mm.load(args.model), find_images([args.photos])
    paths = [str(path) for path in np.random.default_rng(0).permutation(paths)[: args.count]]
    expected, rows = model.predict(paths), []
    for title, form in FORMS.items():
        pairs = list(zip(expected, model.predict(map(form, paths)), strict=True))
        changed = sum(one.prediction != other.prediction for one, other in pairs)
        moves = [abs((one.score or 0) - (other.score or 0)) for one, other in pairs]
        rows.append([title, f"{changed} of {len(paths)}", f"{np.median(moves):.4f}"])
    print(markdown_table(["Form", "Decisions that change", "Median change of the score"], rows))


if __name__ == "__main__":
    main()
