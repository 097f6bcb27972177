"""What a second backbone and the class names gain, with 3 training photos a class and with all of them.

    python -m benchmarks.kernel.class_names DATA [--validate] [--sets NAME ...]

DATA holds a folder for each set, with `train/`, `test/` and `split.json`. Each cell is a mean OSCR. With `--validate`,
no test photo is read: a quarter of the classes play unknown and a quarter of the groups are held out, as in
`rcd compare`, and other settings of the names are tried too.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.kernel.features import known_samples, selection_of
from rcd_mm import KernelClassifier
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FitOptions
from rcd_mm.apis.kernel_fit import kernel_model
from rcd_mm.features.predictor import labels_of
from rcd_mm.features.table import FeatureTable
from rcd_mm.fitting.class_texts import ClassTexts
from rcd_mm.fitting.comparison import open_set_folds
from rcd_mm.fitting.head import text_vectors_of
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.models.classifiers.open_set import OpenSetClassifier
from rcd_mm.osr import class_names
from rcd_mm.osr.metrics import oscr
from rcd_runtime.utils.tabular import markdown_table

TEXT_BACKBONE = "google/siglip2-base-patch16-224"
FEW_PHOTOS, DRAWS = 3, 12
SETTINGS = {
    "the cosine as it is": {"KEPT_SHARE": 1.0, "MOST_DEFICIT": math.inf},
    "all of own(c) taken off": {"KEPT_SHARE": 0.0},
    "no floor": {"MOST_DEFICIT": math.inf},
}
Photos = tuple[Tensor, Tensor]
"""Vectors and labels, with -1 for an unknown photo."""


def few_of(photos: Photos, rng: np.random.Generator) -> Photos:
    vectors, labels = photos
    rows = np.concatenate([rng.permutation(np.flatnonzero(labels == each))[:FEW_PHOTOS] for each in labels.unique()])
    return vectors[rows], labels[rows]


def measure(train: Photos, test: Photos, texts: dict | None = None, weight: float | None = None) -> float:
    head, (vectors, labels) = KernelClassifier(accept=None, name_weight=weight).fit(*train, text_vectors=texts), test
    scores, known = head.score_samples(vectors), labels.numpy() >= 0
    return oscr(scores[known], (head.predict(vectors) == labels.numpy())[known], scores[~known])


def figures(model: OpenSetClassifier, train: Photos, test: Photos, validate: bool) -> Iterator[tuple[str, float]]:
    backbone, count = model.backbone, len(model.classes)
    yield "DINOv2-S", measure(*((x[:, backbone.columns[0]], y) for x, y in (train, test)))
    backbone.balance(train[0])
    train, test = ((backbone.join([x[:, own] for own in backbone.columns]), y) for x, y in (train, test))
    yield "the pair, without names", measure(train, test)
    for title, names in {
        "names such as 7": [str(number) for number in range(count)],
        "names such as class_7": [f"class_{number}" for number in range(count)],
        "the real names": model.classes,
    }.items():
        ClassTexts(TEXT_BACKBONE).give_to(model, names)
        yield f"the pair, with {title}", measure(train, test, text_vectors_of(model))
    if validate:
        for weight in class_names.NAME_WEIGHTS[1:]:
            yield f"at a weight of {weight:g}", measure(train, test, text_vectors_of(model), weight)
        for title, setting in SETTINGS.items():
            with patch.multiple(class_names, **setting):
                yield title, measure(train, test, text_vectors_of(model))


def column(root: Path, validate: bool) -> dict[tuple[str, str], float]:
    selection, options = selection_of(root), FitOptions(DEFAULT_METHOD, f"{DEFAULT_BACKBONE}+{TEXT_BACKBONE}")
    predictor, _ = kernel_model(options, TrainingData(selection.catalogue, root / "split.json"), torch.device("cpu"))
    table, rng = FeatureTable.of(predictor, known_samples(selection, "train")), np.random.default_rng(0)
    vectors, labels, splits = table.vectors, table.labels, []
    if validate:
        for fold in open_set_folds(table, len(predictor.model.classes)):
            asked = labels.index_fill(0, fold.unknown, -1)[fold.asked]
            splits.append(((vectors[fold.training], labels[fold.training]), (vectors[fold.asked], asked)))
    else:
        samples = [selection.sample(entry) for entry in selection.test()]
        splits.append(((vectors, labels), (predictor.vectors(samples, cached=True), labels_of(samples))))
    trials = [(str(FEW_PHOTOS), few_of(train, rng), test) for train, test in splits * (DRAWS // len(splits))]
    values = defaultdict(list)
    for photos, train, test in [*trials, *(("all", *split) for split in splits)]:
        for title, value in figures(predictor.model, train, test, validate):
            values[photos, title].append(value)
    return {key: float(np.mean(each)) for key, each in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--validate", action="store_true", help="compare the settings on the training photos")
    parser.add_argument("--sets", nargs="+", default=["grocery", "objects", "trash"])
    args = parser.parse_args()
    columns = [column(args.data / name, args.validate) for name in args.sets]
    rows = [[*key, *(f"{each[key]:.3f}" for each in columns)] for key in columns[0]]
    print(markdown_table(["photos a class", "model", *args.sets], rows))


if __name__ == "__main__":
    main()
