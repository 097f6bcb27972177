"""Take the steps that the assessment advises, and see what they yield. No test photo is used.

    python -m benchmarks.kernel.advice VECTORS

VECTORS is the folder that `benchmarks.kernel.coverage --data` writes. Up to 20 classes are known, and learn from a
third of their training photos. A second third is what a user could add, and the last third measures.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.kernel.coverage import Fit, Photos, read
from benchmarks.kernel.features import SETS
from rcd_mm.osr.audit.findings import WRONG_LABEL
from rcd_runtime.utils.tabular import markdown_table

DRAWS = 4
MOST_CLASSES = 20
WRONG_SHARE = 0.05


def lost(fit: Fit, photos: Photos) -> np.ndarray:
    """Which photos are rejected or get a wrong class."""
    accepted = fit.head.score_samples(photos.vectors) >= fit.decision.threshold_value
    return ~accepted | (fit.head.predict(photos.vectors) != photos.names)


def trials(pool: Photos, test: Photos, known: list[str], others: list[str]) -> Iterator[tuple[str, float, float]]:
    """Each step's name, what it removed, and what there was to remove, in photos."""
    rng, half = np.random.default_rng(len(known)), round(len(pool.of(known).names) / len(known) / 2)
    train, tested = pool.of(known, half), test.of(known)
    fit = Fit(train)

    kept = {each.name: each.accuracy * each.accepted for each in fit.stated.classes}
    weak = sorted(known, key=lambda name: kept.get(name, 0))[: min(3, len(known) // 2)]
    more = Photos(*map(np.concatenate, zip(pool.of(weak), train.of([n for n in known if n not in weak]), strict=True)))
    before = lost(fit, test.of(weak)).sum()
    yield (
        "Twice the photos: the weakest classes' losses won back",
        before - lost(Fit(more), test.of(weak)).sum(),
        before,
    )

    for share in (0, WRONG_SHARE):
        names = np.where(rng.random(len(train.names)) < share, rng.choice(known, len(train.names)), train.names)
        head = Fit(Photos(train.vectors, names)).head
        scores = head.calibration_
        errors = scores.held_out_images[scores.best_classes[:, 0] != scores.labels].tolist()
        rows = [each.row for each in head.findings_ if each.kind == WRONG_LABEL and each.row in errors]
        yield (
            f"Suspect labels that were wrong, with {share:.0%} made wrong",
            (names != train.names)[rows].sum(),
            len(rows),
        )

    worst = max(fit.stated.classes, key=lambda each: each.confusions)
    if worst.confused_with and len(known) > 2:
        pair = [worst.name, worst.confused_with]
        merged, truth = (np.where(np.isin(each.names, pair), pair[0], each.names) for each in (train, tested))
        scores = fit.head.calibration_
        both = np.isin(fit.head.classes_[np.stack([scores.labels, scores.best_classes[:, 0]])], pair).all(0)
        stated = (both & (scores.labels != scores.best_classes[:, 0]).numpy()).sum() / len(scores) * len(truth)
        right = (Fit(Photos(train.vectors, merged)).head.predict(tested.vectors) == truth).sum()
        yield (
            "Merging: the gain over the stated one",
            right - (fit.head.predict(tested.vectors) == tested.names).sum(),
            stated,
        )

    unknown, taught = test.of(others), Fit(train, pool.of(others, 5))
    before, after = (each.accepted(unknown) * len(unknown.names) for each in (fit, taught))
    yield "Five negatives a kind: accepted unknowns now rejected", before - after, before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vectors", type=Path)
    args = parser.parse_args()
    logging.getLogger("rcd").setLevel(logging.ERROR)
    rng, sums = np.random.default_rng(0), defaultdict(lambda: np.zeros((len(SETS), 2)))
    for column, name in enumerate(SETS):
        pool, test = read(args.vectors / f"{name}.npz", validate=True)
        for _ in range(DRAWS):
            classes = rng.permutation(np.unique(pool.names)).tolist()
            count = min(MOST_CLASSES, len(classes) - 1)
            for step, *figures in trials(pool, test, classes[:count], classes[count : count + 5]):
                sums[step][column] += figures
    rows = [
        [step, *(f"{part:.0f} of {whole:.0f}" for part, whole in each), f"{np.divide(*each.sum(0)):.2f}"]
        for step, each in sums.items()
    ]
    print(markdown_table(["Step", *SETS, "Yield"], rows))


if __name__ == "__main__":
    main()
