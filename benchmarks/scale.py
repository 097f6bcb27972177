"""Processor time and peak memory at the usual input and at ten times that. Linux only."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.comparisons import in_new_process, rcd
from benchmarks.comparisons.numbers import TRAINING_ROWS, fit_and_apply, problem, simulated_scores
from rcd_mm.osr.metrics import threshold_free_metrics
from rcd_runtime.utils.tabular import markdown_row, markdown_table

_DISTINCT_IMAGES = 100


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure(prepare: Callable[[int], Callable[[], Any]], size: int) -> tuple[float, float]:
    """Seconds, and how far memory rose above that of the input."""
    work = prepare(size)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    memory, start = _megabytes("VmRSS"), time.process_time()
    work()
    return time.process_time() - start, _megabytes("VmHWM") - memory


def _predicting(folder: Path, images: int) -> Callable[[], Any]:
    links = folder / str(images)
    links.mkdir()
    for number in range(images):
        (links / f"{number}.jpg").symlink_to(folder / "photos" / "0" / f"{2 * number % _DISTINCT_IMAGES}.jpg")
    return partial(rcd, "predict", folder / "model", links, "--out", folder / "answers.csv")


def _scoring(name: str, rows: int) -> Callable[[], Any]:
    return partial(fit_and_apply, name, *problem(TRAINING_ROWS, rows))


def _metrics(rows: int) -> Callable[[], Any]:
    return partial(threshold_free_metrics, *simulated_scores(rows))


def _fit_small_model(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(_DISTINCT_IMAGES):
        path = folder / "photos" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    settings = ("--backbone", "test_resnet", "--weights", "none", "--image-size", 64)
    in_new_process(rcd, "fit", folder / "photos", "--out", folder / "model", *settings)


def main() -> None:
    print(markdown_table(["work", "input", "seconds", "MB above the input"], []))
    with TemporaryDirectory() as work:
        _fit_small_model(Path(work))
        for title, prepare, usual in (
            ("`rcd predict`, images", partial(_predicting, Path(work)), 5_000),
            ("`knn`, scored rows", partial(_scoring, "knn"), 5_000),
            ("`mahalanobis`, scored rows", partial(_scoring, "mahalanobis"), 5_000),
            ("metrics, known and as many unknown scores", _metrics, 100_000),
        ):
            (time_1, memory_1), (time_10, memory_10) = (in_new_process(_measure, prepare, n * usual) for n in (1, 10))
            cells = f"{usual:,} → {10 * usual:,}", f"{time_1:.3g} → {time_10:.3g}", f"{memory_1:.0f} → {memory_10:.0f}"
            print(markdown_row([title, *cells]), flush=True)


if __name__ == "__main__":
    main()
