"""Cut a quarter of the classes to 3 training photos, and see how often the kernel head accepts those classes.

    python -m benchmarks.kernel.rare DATA [--validate] [--sets NAME ...]

DATA holds a folder for each set, with `train/`, `test/` and `split.json`. With `--validate`, no test photo is read:
a fifth of the classes play unknown and a fifth of the photos are held out, which is how `balance` was chosen.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.kernel.features import SETS, known_samples, selection_of
from rcd_mm import KernelClassifier
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FitOptions
from rcd_mm.apis.kernel_fit import kernel_model
from rcd_mm.features.predictor import labels_of
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.osr.kernel import DEFAULT_SETTINGS
from rcd_mm.osr.metrics import oscr
from rcd_runtime.utils.tabular import markdown_table

RARE_PHOTOS = 3
RARE_CLASSES_DRAWN = 40
"""Draws are repeated until this many classes have been rare, since three photos of one class are a matter of luck."""
Photos = tuple[np.ndarray, np.ndarray]
"""Features and labels, with -1 for an unknown photo."""


def read(root: Path, with_test: bool) -> list[Photos]:
    selection = selection_of(root)
    data = TrainingData(selection.catalogue, root / "split.json")
    predictor, _ = kernel_model(FitOptions(DEFAULT_METHOD, DEFAULT_BACKBONE), data, torch.device("cpu"))
    parts = [known_samples(selection, "train")]
    if with_test:
        parts.append([selection.sample(entry) for entry in selection.test()])
    return [(predictor.vectors(part, cached=True).numpy(), labels_of(part).numpy()) for part in parts]


def held_out(train: Photos, rng: np.random.Generator) -> list[Photos]:
    features, labels = train
    classes = rng.permutation(np.unique(labels))
    labels = np.where(np.isin(labels, classes[: max(len(classes) // 5, 1)]), -1, labels)
    is_new = (labels < 0) | (rng.random(len(labels)) < 0.2)
    return [(features[rows], labels[rows]) for rows in (~is_new, is_new)]


def cut(train: Photos, rng: np.random.Generator) -> tuple[Photos, np.ndarray]:
    """The photos that remain, and the rare classes."""
    features, labels = train
    classes = rng.permutation(np.unique(labels))
    rare, is_kept = classes[: round(len(classes) / 4)], np.ones(len(labels), dtype=bool)
    for label in rare:
        is_kept[rng.permutation(np.flatnonzero(labels == label))[RARE_PHOTOS:]] = False
    return (features[is_kept], labels[is_kept]), rare


def measure(train: Photos, test: Photos, rare: np.ndarray, balance: float) -> dict[str, float]:
    head, (features, labels) = KernelClassifier(balance=balance).fit(*train), test
    scores, is_right = head.score_samples(features), head.classes_[head.predict_proba(features).argmax(1)] == labels
    accepted, known, is_rare = scores >= head.threshold_, labels >= 0, np.isin(labels, rare)
    return ({"rare classes accepted": accepted[is_rare].mean()} if len(rare) else {}) | {
        "full classes accepted": accepted[known & ~is_rare].mean(),
        "unknown rejected": 1 - accepted[~known].mean(),
        "OSCR": oscr(scores[known], is_right[known], scores[~known]),
    }


def column(root: Path, validate: bool) -> dict[tuple[str, str, float], float]:
    """The mean of each figure, by the training photos, the figure's name and the balance."""
    parts, rng, trials = read(root, with_test=not validate), np.random.default_rng(0), []
    while sum(len(rare) for *_, rare in trials) < RARE_CLASSES_DRAWN:
        train, test = held_out(parts[0], rng) if validate else parts
        remaining, rare = cut(train, rng)
        trials.append(("cut", remaining, test, rare))
    if not validate:
        trials.append(("all", *parts, np.empty(0)))
    figures: dict[tuple[str, str, float], list[float]] = {}
    for photos, train, test, rare in trials:
        for balance in (0, 0.4, 0.5, 0.6) if validate else (0, DEFAULT_SETTINGS.balance):
            for name, value in measure(train, test, rare, balance).items():
                figures.setdefault((photos, name, balance), []).append(value)
    return {key: float(np.mean(values)) for key, values in sorted(figures.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--validate", action="store_true", help="compare values of balance on the training photos")
    parser.add_argument("--sets", nargs="+", default=SETS)
    args = parser.parse_args()
    columns = [column(args.data / name, args.validate) for name in args.sets]
    lines = {key: [each[key] for each in columns] for key in columns[0]}
    rows = [[*map(str, key), *(f"{value:.3f}" for value in (*line, np.mean(line)))] for key, line in lines.items()]
    print(markdown_table(["photos", "figure", "balance", *args.sets, "mean"], rows))


if __name__ == "__main__":
    main()
