"""Processor time and peak memory at the usual input and at ten times that. Linux only.

python -m benchmarks.scale [WORD ...]

The words choose among the rows by their titles, as "fit" and "update" do.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.comparisons import in_new_process, rcd
from benchmarks.comparisons.numbers import TRAINING_ROWS, fit_and_apply, problem, simulated_scores
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE
from rcd_mm.models.classifiers import open_set
from rcd_mm.osr.metrics import threshold_free_metrics
from rcd_runtime.utils.tabular import markdown_row, markdown_table

_DISTINCT_IMAGES = 100
_CLASSES, _USUAL_PHOTOS, _ADDED_PHOTOS = 50, 1_000, 20
_TINY_BACKBONE = ("--backbone", "test_resnet", "--weights", "none")
_BACKBONES = {"DINOv2-S": (("--backbone", DEFAULT_BACKBONE), 384), "a tiny backbone": (_TINY_BACKBONE, 96)}
"""The flags and the width of each."""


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


def _patterns(folder: Path, photos: int) -> Path:
    """Class folders, in which each class is a coarse pattern under noise."""
    patterns, rng = np.random.default_rng(0).integers(40, 215, (_CLASSES, 4, 4, 3)), np.random.default_rng(photos)
    root = folder / f"patterns_{photos}"
    for number in range(0 if root.exists() else photos):
        path = root / f"class_{number % _CLASSES}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(patterns[number % _CLASSES], 20).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.repeat(7, 0).repeat(7, 1)).save(path)
    return root


def _simulated_features(width: int, _: Any, images: torch.Tensor, *__: Any) -> tuple[torch.Tensor, None]:
    pattern = torch.nn.functional.adaptive_avg_pool2d(images, 4).flatten(1)
    return (pattern @ torch.randn(48, width, generator=torch.Generator().manual_seed(0)) / 7).tanh(), None


def _on_cached_features(command: str, backbone: str, folder: Path, photos: int) -> Callable[[], Any]:
    """`fit`, or `update` with a few photos. Earlier runs fill the cache with simulated features, and load the code."""
    (flags, width), added = _BACKBONES[backbone], _patterns(folder, _ADDED_PHOTOS)

    def run(command: str, photos: int) -> None:
        model = folder / f"{backbone}_{photos}"
        if command == "fit":
            rcd("fit", _patterns(folder, photos), "--out", model, "--overwrite", "--image-size", 28, *flags)
        else:
            rcd("update", model, added, "--out", folder / "updated", "--overwrite")

    with patch.object(open_set, "encode", partial(_simulated_features, width)):
        if not (folder / f"{backbone}_{photos}").exists():
            run("fit", photos)
        run(command, _USUAL_PHOTOS)
    return partial(run, command, photos)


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
    in_new_process(rcd, "fit", folder / "photos", "--out", folder / "model", *_TINY_BACKBONE, "--image-size", 64)


def main() -> None:
    print(markdown_table(["work", "input", "seconds", "times as long", "MB above the input"], []))
    with TemporaryDirectory() as work:
        os.environ["RCD_CACHE"] = f"{work}/cache"
        _fit_small_model(Path(work))
        for title, prepare, usual in (
            ("`rcd predict`, images", partial(_predicting, Path(work)), 5_000),
            *(
                (f"`rcd {command}` on {name}", partial(_on_cached_features, command, name, Path(work)), _USUAL_PHOTOS)
                for name in _BACKBONES
                for command in ("fit", "update")
            ),
            ("`knn`, scored rows", partial(_scoring, "knn"), 5_000),
            ("`mahalanobis`, scored rows", partial(_scoring, "mahalanobis"), 5_000),
            ("metrics, known and as many unknown scores", _metrics, 100_000),
        ):
            if sys.argv[1:] and not any(word in title for word in sys.argv[1:]):
                continue
            (time_1, memory_1), (time_10, memory_10) = (in_new_process(_measure, prepare, n * usual) for n in (1, 10))
            cells = f"{usual:,} → {10 * usual:,}", f"{time_1:.3g} → {time_10:.3g}", f"{time_10 / time_1:.1f}"
            print(markdown_row([title, *cells, f"{memory_1:.0f} → {memory_10:.0f}"]), flush=True)


if __name__ == "__main__":
    main()
