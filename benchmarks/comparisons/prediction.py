"""What the counterfactuals cost at inference, and `rcd predict` against MMPretrain's inferencer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from PIL import Image

import rcd_mm
from benchmarks.comparisons import Comparison, Setup, alternate, in_new_process, rcd, seconds
from benchmarks.comparisons.stock import BATCH_SIZE, stock_predict
from rcd_mm.apis.configs import load_config
from rcd_runtime.scan import find_images

_LARGE_PHOTOS, _LARGE_SIZE = 64, (4000, 3000)


def inference(setup: Setup) -> Iterator[Comparison]:
    init_default_scope("mmpretrain")
    images = torch.randn(32 if torch.cuda.is_available() else 2, 3, 448, 448, device=get_device())
    for name, title in (("resnet50", "ResNet-50"), ("swinb", "Swin-B")):
        ours, plain = (MODELS.build(load_config(f"{method}/{name}_aircraft").model) for method in ("rcd", "plain"))
        plain.backbone = ours.backbone  # Two copies would differ by where they lie in memory.
        # Predicting ends with the scores on the CPU, so it also waits for a GPU.
        sides = [partial(seconds, model.to(get_device()).eval().predict, images) for model in (ours, plain)]
        with torch.no_grad():
            alternate(1, *sides)
            yield Comparison(
                f"RCD inference, {title}, 448 px", "the plain backbone", 0.99, *alternate(7 * setup.rounds, *sides)
            )


def small_model(setup: Setup) -> Path:
    """ResNet-18 at 128 px. Its weights do not matter to its speed, so a short fit on random ones serves."""
    folder = setup.work / "resnet18"
    settings = ("--backbone", "resnet18", "--weights", "none", "--image-size", 128, "--finetune", "--epochs", 1)
    if not folder.exists():
        split = ("--split", setup.birds / "split.json")
        in_new_process(rcd, "fit", setup.birds, *split, "--method", "rcd", "--out", folder, *settings)
    return folder


def _large_photos(setup: Setup) -> Path:
    """Enlarged birds with a sensor's noise, without which the files would be too small and too quick to decode."""
    folder = setup.work / "large"
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 4, (*_LARGE_SIZE[::-1], 1)).astype(np.int16)
    for number, path in enumerate(find_images([setup.birds / "test"])[:_LARGE_PHOTOS]):
        pixels = np.asarray(Image.open(path).convert("RGB").resize(_LARGE_SIZE)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return folder


def prediction(setup: Setup) -> Iterator[Comparison]:
    model = small_model(setup)
    classes, reference = len(rcd_mm.load(model).classes), "`ImageClassificationInferencer`"

    def ours(folder: Path, precision: str) -> partial:
        options = ("--out", setup.work / "answers.csv", "--batch-size", BATCH_SIZE, "--precision", precision)
        return partial(in_new_process, seconds, rcd, "predict", model, folder, *options)

    def theirs(folder: Path) -> partial:
        return partial(in_new_process, seconds, stock_predict, [str(path) for path in find_images([folder])], classes)

    birds, large = setup.birds / "test", _large_photos(setup)
    halved, stock = alternate(setup.rounds, ours(birds, "bf16"), theirs(birds))
    yield Comparison("`rcd predict --precision bf16`", reference, 3, halved, stock)
    yield Comparison(
        "`rcd predict`, 12-megapixel JPEGs", reference, 3, *alternate(setup.rounds, ours(large, "fp32"), theirs(large))
    )
