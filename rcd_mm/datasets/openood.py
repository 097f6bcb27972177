"""The benchmarks of OpenOOD v1.5 (Zhang et al., 2023), from its image lists."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import DataInfo, OpenSetDataset
from rcd_runtime.data.catalogue import PARTS, TEST, Catalogue, Entry
from rcd_runtime.data.published import PublishedData
from rcd_runtime.data.selection import Selection
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError, suggest

OPENOOD = PublishedData(
    "OpenOOD's data",
    "https://github.com/Jingkang50/OpenOOD",
    "benchmark_imglist/, and images_classic/ or images_largescale/",
)
_FAR_FROM_CIFAR = ("far_mnist", "far_svhn", "far_texture", "far_places365")
_OF_IMAGENET = ("near_ssb_hard", "near_ninco", "far_inaturalist", "far_textures", "far_openimage_o")
TIERS = {
    "cifar10": ("near_cifar100", "near_tin", *_FAR_FROM_CIFAR),
    "cifar100": ("near_cifar10", "near_tin", *_FAR_FROM_CIFAR),
    "imagenet200": _OF_IMAGENET,
    "imagenet": _OF_IMAGENET,
}


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    for line in filter(str.strip, limits.TABLE_FILE.read(file).decode("utf-8-sig").splitlines()):
        path, label = line.strip().rsplit(maxsplit=1)
        yield path, f"{int(label):03d}"


@DATASETS.register_module()
class OpenOODBenchmark(OpenSetDataset):
    """One of OpenOOD's benchmarks, with a tier for each of its near and far sets. Its `val` list sets the threshold.

    Args:
        data_root: A folder with `benchmark_imglist/`, and `images_classic/` or `images_largescale/`, or its parent.
        benchmark: "cifar10", "cifar100", "imagenet200" or "imagenet".
    """

    def __init__(self, *args: Any, benchmark: str = "cifar10", **kwargs: Any) -> None:
        if benchmark not in TIERS:
            raise RCDError(
                f"benchmark must be one of {', '.join(TIERS)}; got {benchmark!r}.{suggest(benchmark, TIERS)}"
            )
        self.benchmark = benchmark
        super().__init__(*args, **kwargs)

    def read_catalogue(self, data_root: Path) -> Catalogue:
        """An unknown image's id begins with its tier. Classes are the lists' numbers, padded so that they sort."""
        benchmark = self.benchmark
        marker = f"benchmark_imglist/{benchmark}/test_{benchmark}.txt"
        folder = OPENOOD.locate(data_root, marker, ("data",))
        lists = {(part, ""): f"{part}_{benchmark}" for part in PARTS}
        lists |= {(TEST, tier): f"test_{tier.partition('_')[2]}" for tier in TIERS[benchmark]}
        entries = []
        for (part, tier), name in lists.items():
            file = (folder / marker).with_name(f"{name}.txt")
            is_classic = benchmark.startswith("cifar") or tier == "far_textures"
            images = os.path.join(folder, "images_classic" if is_classic else "images_largescale")
            with OPENOOD.reading(file):
                listed = [
                    Entry(f"{tier or part}/{path}", os.path.join(images, path), UNKNOWN_NAME if tier else label, part)
                    for path, label in _lines(file)
                ]
            if not (listed and os.path.isfile(listed[0].path)):
                raise OPENOOD.error(f"The images of {file} are not in {images}")
            entries += listed
        return Catalogue(str(folder), entries)

    def sample(self, entry: Entry, selection: Selection) -> DataInfo:
        tier = {"tier": entry.id.partition("/")[0]} if entry.label == UNKNOWN_NAME else {}
        return super().sample(entry, selection) | tier
