"""Data sets of plain image files: a user's own, and scikit-learn's digits, which need no download."""

import tempfile
from pathlib import Path

import numpy as np
from mmpretrain.registry import DATASETS
from PIL import Image

from rcd_mm.datasets.base import OpenSetDataset
from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue
from rcd_runtime.data.class_folders import read_class_folders
from rcd_runtime.data.reading import read_data
from rcd_runtime.data.splits import Split
from rcd_runtime.utils.constants import ALL_TIERS
from rcd_runtime.utils.errors import RCDError

_DARKEST_INK = 16


@DATASETS.register_module()
class OpenSetFolders(OpenSetDataset):
    """Reads what commands call DATA: class folders, a label file, or a folder that a tool has exported.

    Args:
        data_root: That folder or file, or a `Catalogue`.
    """

    def read_catalogue(self, data_root: Path) -> Catalogue:
        return read_data(data_root, self.columns)


def _write_digits(root: Path) -> None:
    """Write class folders under `train/` and `test/`, which takes every third image. A part that exists is kept."""
    missing = [part for part in (TRAIN, TEST) if not (root / part).is_dir()]
    if not missing:
        return
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / _DARKEST_INK).astype(np.uint8)
    root.mkdir(parents=True, exist_ok=True)
    # A part appears whole, by one rename, so several processes may do this at once.
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as staging:
        for index, (image, digit) in enumerate(zip(pixels, digits.target, strict=True)):
            folder = Path(staging, TEST if index % 3 == 0 else TRAIN, str(digit))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index:04d}.png")
        for part in missing:
            try:
                Path(staging, part).rename(root / part)
            except OSError:
                if not (root / part).is_dir():
                    raise


@DATASETS.register_module()
class OpenSetDigits(OpenSetDataset):
    """Scikit-learn's digits of 8 x 8 pixels. By default 0 to 5 are known and 6 to 9 unknown.

    Args:
        data_root: Any folder. The digits are written there on first use.
    """

    default_split = Split("digits", list("012345"), dict.fromkeys("6789", ALL_TIERS))

    def read_catalogue(self, data_root: Path) -> Catalogue:
        try:
            _write_digits(data_root)
        except OSError as error:
            raise RCDError(f"Cannot write the digits to {data_root}: {error.strerror}. Give another folder.") from error
        return read_class_folders(data_root)
