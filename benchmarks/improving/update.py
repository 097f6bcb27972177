"""Fit on all but ten known classes, update with those ten, and compare with one fit on all of them.

    python -m benchmarks.improving.update DATA [--set birds]

Every photo's features are cached before anything is timed.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import rcd_mm
from benchmarks.kernel.features import known_samples, selection_of
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE
from rcd_mm.inspection.inspector import ModelInspector
from rcd_runtime.data.samples import Sample

NEW_CLASSES = 10
REPEATS = 3
# In a new process, so that what the call itself imports or warms up counts.
TIMED_UPDATE = """
import sys, time
start = time.perf_counter()
import rcd_mm
imported, cpu = time.perf_counter(), time.process_time()
rcd_mm.update(sys.argv[1], sys.argv[2], out=sys.argv[3], keep_all=True, overwrite=True)
print(imported - start, time.perf_counter() - imported, time.process_time() - cpu)
"""


def copied(samples: Sequence[Sample], folder: Path) -> Path:
    for sample in samples:
        (folder / sample.label_name).mkdir(parents=True, exist_ok=True)
        shutil.copy(str(sample.path), folder / sample.label_name)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", default="birds")
    args = parser.parse_args()
    selection = selection_of(args.data / args.set)
    training = known_samples(selection, "train")
    later = set(np.random.default_rng(0).choice(len(selection.classes), NEW_CLASSES, replace=False).tolist())
    with TemporaryDirectory() as folder:
        work = Path(folder)
        whole = rcd_mm.fit(copied(training, work / "all"), work / "whole", keep_all=True, backbone=DEFAULT_BACKBONE)
        first = copied([each for each in training if each.label not in later], work / "first")
        rcd_mm.fit(first, work / "old", keep_all=True, backbone=DEFAULT_BACKBONE)
        for gone in (first, work / "all"):
            shutil.rmtree(gone)
        new = copied([each for each in training if each.label in later], work / "second")

        command = [sys.executable, "-c", TIMED_UPDATE, work / "old", new, work / "new"]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(REPEATS)]
        imports, call, cpu = np.median(np.array(runs, float), axis=0)

        updated, tests = rcd_mm.load(work / "new"), [entry.path for entry in selection.test()]
        answers = ([each.prediction for each in ModelInspector(model).embed(tests)] for model in (updated, whole))
        pairs = list(zip(*answers, strict=True))
    print(f"{len(selection.classes) - NEW_CLASSES} + {NEW_CLASSES} classes, {len(pairs):,} test photos")
    print(f"Largest difference of a score: {max(abs(ours.score - theirs.score) for ours, theirs in pairs):.1e}")
    print(f"Difference of the thresholds: {abs(updated.threshold_value - whole.threshold_value):.1e}")
    print(f"Different answers: {sum(ours.prediction != theirs.prediction for ours, theirs in pairs)}")
    print(f"Imports: {imports:.2f} s. The update: {call:.2f} s ({cpu:.2f} s of CPU), {call / imports:.2f} times that.")


if __name__ == "__main__":
    main()
