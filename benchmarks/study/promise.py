"""`rcd fit --method rcd --resize crop` on the test sets: its figures, and what becomes of the threshold's promise."""

import random
from pathlib import Path

import rcd_mm
from benchmarks.study.protocol import DATA_SETS, PER_IMAGE_RCD, Row, StudyFolders, store
from benchmarks.study.testing import FIGURES
from rcd_mm.datasets import OpenSetFolders
from rcd_mm.datasets.base import samples_of
from rcd_runtime.utils.constants import UNKNOWN
from rcd_runtime.utils.tabular import write_csv

SEEDS = range(5)
COLUMNS = ("data", "threshold", "seed", *FIGURES)
HELD_OUT, OTHER_HALF_BEFORE, OTHER_HALF_AFTER = "held out", "held out, on half", "recalibrated, on half"


def _halves(root: Path, seed: int, labels: Path) -> Path:
    """Half of the known test photographs as `val`; the other half and all unknown ones as `test`."""
    samples = samples_of(OpenSetFolders(root, "test", split=root / "split.json"))
    known = [at for at, sample in enumerate(samples) if sample.label != UNKNOWN]
    half = set(random.Random(seed).sample(known, len(known) // 2))
    rows = [(each.path, each.label_name, "val" if at in half else "test") for at, each in enumerate(samples)]
    write_csv(labels, ("path", "label", "part"), rows)
    return labels


def _metrics(model: Path, data: Path) -> Row:
    (evaluation,) = rcd_mm.evaluate(model, data).values()
    return evaluation.metrics


def promise(folders: StudyFolders) -> None:
    rows, model = [], folders.work / "promise"
    for data in DATA_SETS:
        root = folders.data / data
        for seed in SEEDS:
            options = {"method": "rcd", "resize": "crop", "cfg_options": PER_IMAGE_RCD}
            rcd_mm.fit(root, model, split=root / "split.json", seed=seed, overwrite=True, **options)
            halves = _halves(root, seed, folders.work / "halves.csv")
            figures = {HELD_OUT: _metrics(model, root), OTHER_HALF_BEFORE: _metrics(model, halves)}
            rcd_mm.calibrate(model, halves)
            figures[OTHER_HALF_AFTER] = _metrics(model, halves)
            rows += [{"data": data, "threshold": name, "seed": seed} | each for name, each in figures.items()]
    store("promise", COLUMNS, rows)
