"""Write the features that `validation.py` and `audit.py` read. No test photo is opened.

    python -m benchmarks.kernel.features DATA OUT [--backbones NAME ...] [--sets NAME ...]

DATA holds a folder for each set, with `train/`, `split.json` and perhaps `val/`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FitOptions
from rcd_mm.apis.kernel_fit import kernel_model
from rcd_mm.features.predictor import Predictor
from rcd_mm.fitting.training_data import TrainingData
from rcd_runtime.data.reading import read_data
from rcd_runtime.data.samples import Sample
from rcd_runtime.data.selection import Selection
from rcd_runtime.data.splits import read_split

SETS = ("birds", "grocery", "objects", "trash", "steel")
COPIES = 3
COPIED_CLASSES = 4


def augmented(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A flipped, turned, cropped and brightened copy, as labelling tools make them."""
    photo = ImageOps.mirror(photo) if rng.random() < 0.5 else photo
    photo = photo.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR)
    margins = rng.uniform(0, 0.1, 4) * (photo.size * 2)
    box = (margins[0], margins[1], photo.width - margins[2], photo.height - margins[3])
    return ImageEnhance.Brightness(photo.crop(box)).enhance(rng.uniform(0.85, 1.15))


def blank_images() -> list[np.ndarray]:
    """Blank and noise images, of other colours and strengths than those which `fit` may teach a model."""
    rng = np.random.default_rng(1)
    colours = [(2, 2, 2), (252, 252, 252), (100, 100, 100), *rng.integers(256, size=(5, 3))]
    images = [np.full((300, 400, 3), colour) for colour in colours]
    images += [rng.integers(256, size=(side, side, 3)) for side in (64, 224, 500)]
    images += [rng.normal(level, 30, (300, 400, 3)) for level in (60, 128, 200)]
    images += [rng.normal(level, 50, (256, 256)) for level in (100, 160)]
    return [image.clip(0, 255).astype(np.uint8) for image in images]


def selection_of(root: Path) -> Selection:
    return Selection(read_data(root), read_split(root / "split.json"))


def known_samples(selection: Selection, part: str) -> list[Sample]:
    return [selection.sample(entry) for entry in selection.known(part)]


def write(path: Path, predictor: Predictor, samples: Sequence[Sample], **more: list) -> None:
    if samples:
        labels, paths = [each.label for each in samples], [each.path or each.id for each in samples]
        np.savez(path, x=predictor.vectors(samples).numpy(), y=labels, paths=paths, **more)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--backbones", nargs="+", default=[DEFAULT_BACKBONE])
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--copies", action="store_true", help="also write augmented copies of some photos")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for backbone in args.backbones:
        prefix = backbone.rpartition("/")[2].partition(".")[0].replace("_", "-")
        for name in args.sets:
            selection = selection_of(args.data / name)
            data = TrainingData(selection.catalogue, args.data / name / "split.json")
            predictor, _ = kernel_model(FitOptions(DEFAULT_METHOD, backbone), data, torch.device("cpu"))
            for part in ("train", "val"):
                write(args.out / f"{prefix}_{name}_{part}.npz", predictor, known_samples(selection, part))
            if args.copies:
                rng = np.random.default_rng(0)
                sources = [each for each in known_samples(selection, "train") if each.label < COPIED_CLASSES][::2]
                sources = [each for each in sources for _ in range(COPIES)]
                copies = [Sample(augmented(each.open(), rng), label=each.label) for each in sources]
                write(args.out / f"{prefix}_{name}_copies.npz", predictor, copies, sources=[s.path for s in sources])
        write(args.out / f"{prefix}_blanks.npz", predictor, [Sample(image, label=0) for image in blank_images()])


if __name__ == "__main__":
    main()
