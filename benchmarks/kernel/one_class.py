"""Fit the kernel head to each known class alone, and test it against all other photos of its set.

    python -m benchmarks.kernel.one_class VECTORS [--sets NAME ...]

VECTORS is the folder that `benchmarks.kernel.coverage --data` writes.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.kernel.coverage import Photos, read
from benchmarks.kernel.features import SETS
from rcd_mm import KernelClassifier
from rcd_runtime.utils.tabular import markdown_table


def figures(train: Photos, test: Photos, name: str) -> tuple[float, float, float]:
    """The AUROC, the share of the class's own test photos that is accepted, and that of the others that is rejected."""
    head, is_own = KernelClassifier().fit(*train.of([name])), test.names == name
    accepted = head.predict(test.vectors) == name
    return (
        roc_auc_score(is_own, head.score_samples(test.vectors)),
        accepted[is_own].mean(),
        1 - accepted[~is_own].mean(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    args = parser.parse_args()
    logging.getLogger("rcd").setLevel(logging.ERROR)
    rows = []
    for name in args.sets:
        train, test = read(args.vectors / f"{name}.npz", validate=False)
        by_class = np.array([figures(train, test, each) for each in np.unique(train.names)])
        cells = (f"{column.mean():.3f} ({column.min():.3f})" for column in by_class.T)
        rows.append([name, str(len(by_class)), f"{len(train.names) / len(by_class):.0f}", *cells])
    print(markdown_table(["Set", "Models", "Photos each", "AUROC", "Own accepted", "Others rejected"], rows))
    print("A cell has the mean over the models, and the lowest in brackets.")


if __name__ == "__main__":
    main()
