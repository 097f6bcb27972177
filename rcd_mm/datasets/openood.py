"""The benchmarks of OpenOOD v1.5 (Zhang et al., 2023), from its image lists."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmpretrain.datasets.transforms import ResizeEdge
from mmpretrain.registry import DATASETS, TRANSFORMS

from rcd_mm.datasets.base import DataInfo, OpenSetDataset
from rcd_runtime.data.catalogue import PARTS, TEST, VAL, Catalogue, Entry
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
SHIFTED = {
    "cifar10": ("cifar10c",),
    "cifar100": ("cifar100c",),
    "imagenet200": ("imagenet200_v2", "imagenet200_c", "imagenet200_r"),
    "imagenet": ("imagenet_v2", "imagenet_c", "imagenet_r"),
}
"""The lists of known classes under a covariate shift."""
_CROPPED = ("imagenet200_c/", "imagenet_c/")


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
        full_spectrum: Whether the covariate-shifted lists, such as ImageNet-R's, join the known test images.
    """

    def __init__(self, *args: Any, benchmark: str = "cifar10", full_spectrum: bool = False, **kwargs: Any) -> None:
        if benchmark not in TIERS:
            raise RCDError(
                f"benchmark must be one of {', '.join(TIERS)}; got {benchmark!r}.{suggest(benchmark, TIERS)}"
            )
        self.benchmark, self.full_spectrum = benchmark, full_spectrum
        super().__init__(*args, **kwargs)

    def read_catalogue(self, data_root: Path) -> Catalogue:
        """An unknown image's id begins with its tier. Classes are the lists' numbers, padded so that they sort."""
        benchmark = self.benchmark
        marker = f"benchmark_imglist/{benchmark}/test_{benchmark}.txt"
        folder = OPENOOD.locate(data_root, marker, ("data",))
        known = {part: (part, benchmark) for part in PARTS}
        known |= {name: (TEST, name) for name in SHIFTED[benchmark] if self.full_spectrum}
        unknown = {tier: (TEST, tier.partition("_")[2]) for tier in TIERS[benchmark]}
        outliers = "tin" if benchmark.startswith("cifar") else "openimage_o"
        if (folder / marker).with_name(f"{VAL}_{outliers}.txt").is_file():  # Only tuning needs them.
            unknown[outliers] = VAL, outliers
        entries = []
        for prefix, (part, name) in (known | unknown).items():
            file = (folder / marker).with_name(f"{part}_{name}.txt")
            is_known = prefix in known
            is_classic = benchmark.startswith("cifar") or name == "textures"
            images = os.path.join(folder, "images_classic" if is_classic else "images_largescale")
            with OPENOOD.reading(file):
                listed = [
                    Entry(f"{prefix}/{path}", os.path.join(images, path), label if is_known else UNKNOWN_NAME, part)
                    for path, label in _lines(file)
                ]
            if not (listed and os.path.isfile(listed[0].path)):
                raise OPENOOD.error(f"The images of {file} are not in {images}")
            entries += listed
        return Catalogue(str(folder), entries)

    def sample(self, entry: Entry, selection: Selection) -> DataInfo:
        tier = {"tier": entry.id.partition("/")[0]} if entry.label == UNKNOWN_NAME else {}
        return super().sample(entry, selection) | tier | ({"is_cropped": True} if entry.id.startswith(_CROPPED) else {})


@TRANSFORMS.register_module()
class ResizeEdgeUnlessCropped(ResizeEdge):
    """MMPretrain's `ResizeEdge`, with its arguments. As OpenOOD does, it passes over ImageNet-C's finished crops."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return results if results.get("is_cropped") else super().transform(results)
