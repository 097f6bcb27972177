"""Fit with no options and test on the whole test sets, with clean and with untidy training photos.

    python -m benchmarks.kernel.five_sets DATA [--only default few_photos outliers copies ...] [--sets NAME ...]

DATA holds a folder for each set, with `train/`, `test/` and `split.json`.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import rcd_mm
from benchmarks.kernel.features import COPIES, SETS, augmented, blank_images, known_samples, selection_of
from benchmarks.kernel.validation import logistic_head, neighbours_head
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE
from rcd_mm.features.predictor import Predictor, labels_of
from rcd_mm.fitting.assessment import Assessment
from rcd_mm.osr.metrics import oscr
from rcd_runtime.utils.tabular import markdown_table, write_csv

OUTLIER_SHARE = 0.04
FEW_PHOTOS, DRAWS = 3, 3
# The strongest of those that validation.py tries.
RIVALS = {"logistic regression": partial(logistic_head, strength=100), "5 nearest neighbours": neighbours_head}
Row = dict[str, str]


def fit_and_test(root: Path, work: Path, data: Path | None = None, **options: object) -> tuple[rcd_mm.Model, dict]:
    """Fit on the set, or on other `data` of its known classes, and test on the set."""
    split = None if data else root / "split.json"
    model = rcd_mm.fit(data or root, work / "model", split=split, overwrite=True, **options)
    (result,) = rcd_mm.evaluate(work / "model", root, split=root / "split.json").values()
    return model, result.metrics


def is_joined(model: rcd_mm.Model) -> bool:
    return model.description.record["backbone"] != DEFAULT_BACKBONE


def default(root: Path, work: Path, others: Sequence[Path]) -> Row:
    model, metrics = fit_and_test(root, work)
    selection, predictor = selection_of(root), Predictor(model.classifier)
    training, tested = known_samples(selection, "train"), [selection.sample(entry) for entry in selection.test()]
    labels = labels_of(tested)
    known = labels >= 0
    row = {"backbone": model.description.record["backbone"], "OSCR": f"{metrics['oscr/all']:.3f}"}
    small = fit_and_test(root, work, backbone=DEFAULT_BACKBONE)[1] if is_joined(model) else metrics
    row["OSCR of the small backbone"] = f"{small['oscr/all']:.3f}"
    for name, head in RIVALS.items():
        classes, scores = head(predictor.vectors(training), labels_of(training), predictor.vectors(tested))
        row[f"OSCR of {name}"] = f"{oscr(scores[known], (classes == labels)[known], scores[~known]):.3f}"
    assessment = model.assessment
    assert assessment
    return row | {
        "known accepted": f"{metrics['accept_rate']:.3f}",
        "unknown rejected": f"{metrics['reject_rate/all']:.3f}",
        "stated rejection": f"{assessment.unknown_rejected:.3f}",
        "test accuracy": f"{metrics['acc']:.3f}",
        "stated accuracy": f"{assessment.accuracy:.3f}",
        "99% bound on their difference": f"{difference_bound(assessment, metrics['acc'], int(known.sum())):.3f}",
        "verdict": assessment.verdict,
    }


def few_photos(root: Path, work: Path, others: Sequence[Path]) -> Row:
    """The mean over some draws of a few training photos a class."""
    rng, samples, draws = np.random.default_rng(0), known_samples(selection_of(root), "train"), []
    labels = labels_of(samples).numpy()
    for _ in range(DRAWS):
        rows = [
            row for label in np.unique(labels) for row in rng.permutation(np.flatnonzero(labels == label))[:FEW_PHOTOS]
        ]
        lines = ((Path(samples[row].path).absolute(), samples[row].label_name) for row in rows)
        write_csv(work / "labels.csv", ("path", "label"), lines)
        model, metrics = fit_and_test(root, work, work / "labels.csv")
        small = fit_and_test(root, work, work / "labels.csv", backbone=DEFAULT_BACKBONE)[1]
        draws.append((metrics["oscr/all"], small["oscr/all"], is_joined(model)))
    names = "OSCR with few photos", "the same, small backbone", "share of draws that kept the pair"
    return {name: f"{mean:.3f}" for name, mean in zip(names, np.mean(draws, axis=0), strict=True)}


def difference_bound(stated: Assessment, tested: float, test_photos: int) -> float:
    """Half the width of the 99% interval of the difference, with one right and one wrong photo added to each share."""
    sides = ((stated.accuracy or 0, stated.effective_photos), (tested, test_photos))
    shares = [((share * photos + 1) / (photos + 2), photos + 2) for share, photos in sides]
    return 2.576 * sum(share * (1 - share) / photos for share, photos in shares) ** 0.5


def outliers(root: Path, work: Path, others: Sequence[Path]) -> Row:
    """Training photos of the other sets, put into random classes. The backbone is the small one."""
    rng, own = np.random.default_rng(0), known_samples(selection := selection_of(root), "train")
    pool = [each.path for other in others for each in known_samples(selection_of(other), "train")]
    planted = rng.choice(pool, round(OUTLIER_SHARE * len(own)), replace=False).tolist()
    rows = [(each.path, each.label_name) for each in own] + [(path, rng.choice(selection.classes)) for path in planted]
    write_csv(work / "labels.csv", ("path", "label"), ((Path(path).absolute(), str(name)) for path, name in rows))
    runs = {"clean": {}, "4% outliers": {"data": work / "labels.csv"}}
    runs["4% outliers, `--keep-all`"] = {"data": work / "labels.csv", "keep_all": True}
    tested = {name: fit_and_test(root, work, backbone=DEFAULT_BACKBONE, **options)[1] for name, options in runs.items()}
    return {f"unknown rejected, {name}": f"{metrics['reject_rate/all']:.3f}" for name, metrics in tested.items()}


def copies(root: Path, work: Path, others: Sequence[Path]) -> Row:
    """Three augmented copies in the place of each photo, under names that say nothing."""
    rng = np.random.default_rng(0)
    for sample in known_samples(selection_of(root), "train"):
        (work / "copies" / sample.label_name).mkdir(parents=True, exist_ok=True)
        for _ in range(COPIES):
            augmented(sample.open(), rng).save(work / "copies" / sample.label_name / f"{rng.bytes(8).hex()}.jpg")
    return {"known accepted, three copies": f"{fit_and_test(root, work, work / 'copies')[1]['accept_rate']:.3f}"}


def blanks(root: Path, work: Path, others: Sequence[Path]) -> Row:
    row = {}
    for backbone in ("facebook/dinov2-small", "resnet18.a1_in1k"):
        model = rcd_mm.fit(root, work / "model", split=root / "split.json", backbone=backbone, overwrite=True)
        answers = model.predict(blank_images())
        row[f"blank and noise rejected, {backbone}"] = f"{sum(not each.known for each in answers)} of {len(answers)}"
    return row


def second_fit(root: Path, work: Path, others: Sequence[Path]) -> Row:
    """Whole processes, alternated: a fit whose features are cached, and the imports alone."""

    def seconds(*words: object) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
        return time.perf_counter() - started

    fit = ("-m", "rcd_runtime", "fit", root, "--split", root / "split.json", "--out", work / "model", "--overwrite")
    seconds(*fit)
    rounds = [(seconds(*fit), seconds("-c", "import rcd_mm.cli.fit")) for _ in range(5)]
    whole, imports = map(statistics.median, zip(*rounds, strict=True))
    return {"seconds of a second fit": f"{whole:.1f}", "seconds of the imports": f"{imports:.1f}"}


MEASUREMENTS = {each.__name__: each for each in (default, few_photos, outliers, copies, blanks, second_fit)}


def measure(name: str, data: Path, sets: Sequence[str]) -> Iterator[Row]:
    for each in sets:
        with TemporaryDirectory() as work:
            yield MEASUREMENTS[name](data / each, Path(work), [data / other for other in SETS if other != each])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--sets", nargs="+", default=SETS)
    args = parser.parse_args()
    for name in args.only:
        columns = list(measure(name, args.data, args.sets))
        rows = [[figure, *(column[figure] for column in columns)] for figure in columns[0]]
        print(markdown_table(["", *args.sets], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
