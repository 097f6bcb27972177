"""Test Vaze et al.'s five TinyImageNet checkpoints with our data set, backbone and metrics.

    python -m benchmarks.vaze CHECKPOINTS TINY_IMAGENET

CHECKPOINTS is the folder `pretrained_weights` of github.com/sgvaze/osr_closed_set_all_you_need.
"""

import argparse
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from rcd_mm.apis import configs, runs
from rcd_runtime.utils.tabular import markdown_row, markdown_table

PUBLISHED = (84.2, 83.0)
"""The accuracy and the AUROC in that repository's README."""


def our_name(theirs: str) -> str:
    """They number the nine convolutions from 1. Each of our stages has a dropout, and then three layers for each."""
    theirs = theirs.removeprefix("module.")
    if not (found := re.fullmatch(r"(conv|bn)(\d)\.(.*)", theirs)):
        return f"head.{theirs}"
    stage, place = divmod(int(found[2]) - 1, 3)
    return f"backbone.layers.{10 * stage + 1 + 3 * place + (found[1] == 'bn')}.{found[3]}"


def test_split(checkpoints: Path, data: Path, split: int) -> tuple[float, float]:
    cfg = configs.load_config("plain/vgg32_tinyimagenet")
    configs.set_data(cfg, data, f"tinyimagenet_{split}")
    theirs = torch.load(checkpoints / f"tinyimagenet_{split}.pth", "cpu", weights_only=True)
    # Their network builds a tenth BatchNorm that it never uses.
    weights = {our_name(name): value for name, value in theirs.items() if "bn10" not in name}
    with TemporaryDirectory() as work, redirect_stdout(sys.stderr):
        torch.save(weights, f"{work}/weights.pth")
        cfg.work_dir, cfg.log_level = work, "ERROR"
        metrics = runs.test(cfg, f"{work}/weights.pth")
    return 100 * metrics["acc"], 100 * metrics["auroc/all"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("data", type=Path)
    args, figures = parser.parse_args(), []
    print(markdown_table(["Split", "Accuracy", "AUROC"], []))
    for split in range(5):
        figures.append(test_split(args.checkpoints, args.data, split))
        print(markdown_row([str(split), *(f"{each:.1f}" for each in figures[-1])]), flush=True)
    for name, row in {"Mean": np.mean(figures, axis=0), "Published": PUBLISHED}.items():
        print(markdown_row([name, *(f"{each:.1f}" for each in row)]))


if __name__ == "__main__":
    main()
