"""Fit the kernel head to many subsets of some data sets, and count how often its stated figures hold on other photos.

    python -m benchmarks.kernel.coverage VECTORS [--data DATA] [--validate]

VECTORS holds a NAME.npz for each set, with the features `train_x` and `test_x` and the class names `train_y` and
`test_y`. `--data` first writes one for each folder in DATA that has `train/`, `test/` and `split.json`, and one for
drawn parts. With `--validate`, no test photo is used: the last third of each class's training photos stands in.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import review_photos as drawing
from benchmarks.kernel.features import known_samples, selection_of
from rcd_mm import KernelClassifier
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FitOptions
from rcd_mm.apis.kernel_fit import kernel_model
from rcd_mm.fitting.assessment import GOOD, LEAST_ACCEPTED, Assessment, assess
from rcd_mm.fitting.training_data import TrainingData
from rcd_mm.osr.calibration import decide
from rcd_mm.osr.decision import CalibrationTargets
from rcd_mm.osr.scores.logits import HeadScore
from rcd_runtime.utils.constants import UNKNOWN_NAME

CLASS_COUNTS = (2, 3, 4, 5, 10, 20, 30)
DRAWS = 2
NEAR_CLASSES = 5
NEGATIVES = 25
REJECT = 0.8


class Photos(NamedTuple):
    vectors: np.ndarray
    names: np.ndarray

    def of(self, classes: Sequence[str], most: int | None = None) -> "Photos":
        rows = np.concatenate([np.flatnonzero(self.names == name)[:most] for name in classes])
        return Photos(self.vectors[rows], self.names[rows])

    def direction(self, name: str) -> np.ndarray:
        mean = self.of([name]).vectors.mean(0)
        return mean / np.linalg.norm(mean)


class Fit:
    """A head with its threshold and assessment. With `by_folder`, each kind of negative is a group."""

    def __init__(self, known: Photos, negatives: Photos | None = None, by_folder: bool = False) -> None:
        vectors, names, groups = known.vectors, list(known.names), [""] * len(known.names)
        if negatives:
            vectors, names = np.r_[vectors, negatives.vectors], names + [UNKNOWN_NAME] * len(negatives.names)
            groups += [name if by_folder else "" for name in negatives.names]
        self.head = head = KernelClassifier(accept=None).fit(vectors, names, groups)
        self.decision = decide(HeadScore(), head.calibration_, CalibrationTargets(), exact=False)
        labels = torch.tensor(np.unique(names, return_inverse=True)[1][head.kept_rows_])
        left_out = torch.from_numpy(head.class_left_out_scores()), labels
        self.stated: Assessment = assess(head.classes_.tolist(), self.decision, left_out)

    def accepted(self, photos: Photos) -> float:
        return float(self.decision.accepts(torch.from_numpy(self.head.score_samples(photos.vectors))).double().mean())

    def rejection(self, photos: Photos) -> tuple[float, ...]:
        """The low end, the test figure and the high end."""
        return self.stated.rejection_low or 0, 1 - self.accepted(photos), self.stated.rejection_high or 1


def draw_parts(root: Path) -> Path:
    """Write a set of independently drawn parts, all of one metal and on one bench, as a fixed camera sees them."""
    rng, known, new = np.random.default_rng(0), ("gear", "hex nut", "screw", "washer"), ("button", "key", "spring")
    counts = {"train": dict.fromkeys(known, 20), "test": dict.fromkeys(known, 25) | dict.fromkeys(new, 15)}
    with mock.patch.multiple(drawing, BENCHES=drawing.BENCHES[:1], METALS=drawing.METALS[:1], SIDE=128):
        for part, kinds in counts.items():
            for kind, count in kinds.items():
                (root / part / kind).mkdir(parents=True, exist_ok=True)
                for number in range(count):
                    drawing.drawn(kind, rng).save(root / part / kind / f"{number}.png")
    (root / "split.json").write_text(json.dumps({"known": known, "unknown": {"new": new}}))
    return root


def write_vectors(root: Path, path: Path) -> None:
    selection, arrays = selection_of(root), {}
    data = TrainingData(selection.catalogue, root / "split.json")
    predictor, _ = kernel_model(FitOptions(DEFAULT_METHOD, DEFAULT_BACKBONE), data, torch.device("cpu"))
    parts = {"train": known_samples(selection, "train"), "test": list(map(selection.sample, selection.test()))}
    for part, samples in parts.items():
        arrays[f"{part}_x"] = predictor.vectors(samples, cached=True).numpy()
        arrays[f"{part}_y"] = np.array([sample.label_name for sample in samples])
    np.savez(path, **arrays)


def read(path: Path, validate: bool) -> tuple[Photos, Photos]:
    arrays = np.load(path)
    vectors, names = train = Photos(arrays["train_x"], arrays["train_y"])
    if not validate:
        return train, Photos(arrays["test_x"], arrays["test_y"])
    is_early = np.array([(names[:row] == name).sum() < (names == name).sum() * 2 / 3 for row, name in enumerate(names)])
    return Photos(vectors[is_early], names[is_early]), Photos(vectors[~is_early], names[~is_early])


def trials(train: Photos, test: Photos, far: Photos, known: Sequence[str]) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Each claim about one choice of known classes, with its figures."""
    fit, tested = Fit(train.of(known)), test.of(known)
    accuracy = float((fit.head.predict(tested.vectors) == tested.names).mean())
    yield "Accuracy", (fit.stated.accuracy_low or 0, accuracy, fit.stated.accuracy_high or 1)
    if fit.stated.verdict == GOOD:
        yield "Good: its least accepted class", (LEAST_ACCEPTED, min(fit.accepted(test.of([n])) for n in known), 1)
    yield "Estimated rejection: another set", fit.rejection(far)
    directions = np.stack([train.direction(name) for name in known])
    others = sorted(set(test.names) - set(known), key=lambda name: (-(directions @ test.direction(name)).max(), name))
    if not others:
        return
    near = min(NEAR_CLASSES, (len(others) + 1) // 2)
    yield "Estimated rejection: all other classes", (of_all := fit.rejection(test.of(others)))
    yield "Estimated rejection of a mix: all other classes", (fit.stated.mixture_rejection_low or 0, *of_all[1:])
    yield "Estimated rejection: the nearest classes", fit.rejection(test.of(others[:near]))
    if not (taught := [name for name in others if name in train.names][: 2 * near : 2]):
        return
    negatives, untaught = train.of(taught, NEGATIVES // len(taught)), [name for name in others if name not in taught]
    for by_folder in (False, True) if len(taught) > 1 else (False,):
        fit, layout = Fit(train.of(known), negatives, by_folder), "a folder a kind" if by_folder else "one folder"
        yield f"Measured rejection, {layout}: the same kinds", fit.rejection(test.of(taught))
        if untaught:
            yield f"Measured rejection, {layout}: other near kinds", fit.rejection(test.of(untaught[:near]))
        targets = CalibrationTargets().changed(None, None, REJECT)
        fit.decision = decide(HeadScore(), fit.head.calibration_, targets, exact=False)
        yield f"Told to reject {REJECT}, {layout}: the same kinds", (REJECT, 1 - fit.accepted(test.of(taught)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_args()
    logging.getLogger("rcd").setLevel(logging.ERROR)
    if args.data:
        for root in (*(split.parent for split in args.data.glob("*/split.json")), draw_parts(args.vectors / "parts")):
            write_vectors(root, args.vectors / f"{root.name}.npz")
    sets = {path.stem: read(path, args.validate) for path in sorted(args.vectors.glob("*.npz"))}
    if len(sets) < 2:
        parser.error(f"{args.vectors} needs two sets or more, since each gives another its far unknowns.")
    rng, rows, misses = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    for name, (train, test) in sets.items():
        classes = np.unique(train.names)
        drawn = (
            rng.permutation(classes)[:count] for count in CLASS_COUNTS if count <= len(classes) for _ in range(DRAWS)
        )
        for known in dict.fromkeys(tuple(sorted(each)) for each in drawn):
            far = sets[rng.choice([other for other in sets if other != name])][1]
            for claim, (low, figure, high) in trials(train, test, far, known):
                rows[claim].append((low <= figure <= high, high - low, figure))
                misses[claim] += [] if low <= figure <= high else [f"{name} {len(known)}: {figure:.2f}"]
    print("| Claim | Fits | Held | Mean width | Mean test figure | Misses: set, classes, figure |\n" + "|---" * 6 + "|")
    for claim, figures in sorted(rows.items()):
        means = " | ".join(f"{mean:.2f}" for mean in np.mean(figures, axis=0))
        print(f"| {claim} | {len(figures)} | {means} | {', '.join(misses[claim])} |")


if __name__ == "__main__":
    main()
