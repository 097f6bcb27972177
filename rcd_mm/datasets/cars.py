"""Stanford Cars (Krause, Stark, Deng and Fei-Fei, 2013), in the four layouts in which it circulates."""

import os
from pathlib import Path
from typing import Any

from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import OpenSetDataset
from rcd_mm.datasets.official import Download, missing_image
from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue, Entry
from rcd_runtime.data.class_folders import read_class_folders
from rcd_runtime.data.names import match_names
from rcd_runtime.data.splits import PUBLISHED_SPLITS, read_split
from rcd_runtime.utils.errors import RCDError

DOWNLOAD = Download(
    "Stanford Cars",
    "a mirror (the original site is gone; see https://github.com/pytorch/vision/issues/7545)",
    "cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat; or car_ims/ and cars_annos.mat; "
    "or train/ and test/ of class folders",
)
_TEST_LABELS = "cars_test_annos_withlabels.mat"


def read_cars(root: Path) -> Catalogue:
    """List Stanford Cars in the first layout whose images exist, or else in the first that is found.

    The images decide because mirrors mix the files of several layouts.
    """
    without_images, errors = [], []
    for folder in (root, root / "stanford_cars", root / "car_data", root / "car_data" / "car_data"):
        for marker, read in (("devkit", _read_devkit), ("cars_annos.mat", _read_single_file), (TRAIN, _read_folders)):
            if not (folder / marker).exists():
                continue
            try:
                with DOWNLOAD.reading(folder / marker):
                    catalogue = read(folder)
            except RCDError as error:
                errors.append(error)
                continue
            if missing_image(catalogue) is None:
                return catalogue
            without_images.append(catalogue)
    if errors:
        raise errors[0]
    if not without_images:
        raise DOWNLOAD.error(f"{DOWNLOAD.name} is not in {root}")
    return without_images[0]


def _official_names() -> list[str]:
    """All 196 class names in their official order, which is that of the split `cars_first98`."""
    return list(read_split(PUBLISHED_SPLITS["cars_first98"]))


def _read_mat(file: Path) -> dict[str, Any]:
    from scipy.io.matlab import MatReadError, loadmat

    with file.open("rb") as stream:
        try:
            return loadmat(stream, squeeze_me=True)
        except MatReadError as error:
            raise ValueError(f"{file.name}: {error}") from error


def _read_devkit(folder: Path) -> Catalogue:
    devkit = folder / "devkit"
    test_labels = next((place / _TEST_LABELS for place in (devkit, folder) if (place / _TEST_LABELS).is_file()), None)
    if test_labels is None:
        raise DOWNLOAD.error(f"{folder} lacks {_TEST_LABELS}, the only file with the classes of the test images")
    names = dict(enumerate(map(str, _read_mat(devkit / "cars_meta.mat")["class_names"]), start=1))
    entries = []
    for part, file in ((TRAIN, devkit / "cars_train_annos.mat"), (TEST, test_labels)):
        images = folder / f"cars_{part}"
        if (images / images.name).is_dir():
            images /= images.name
        for row in _read_mat(file)["annotations"]:
            image = str(row["fname"])
            entries.append(Entry(f"{part}/{image}", os.path.join(images, image), names[int(row["class"])], part))
    return Catalogue(str(folder), entries)


def _read_single_file(folder: Path) -> Catalogue:
    content = _read_mat(folder / "cars_annos.mat")
    names = dict(enumerate(map(str, content.get("class_names", _official_names())), start=1))
    entries = []
    for row in content["annotations"]:
        part, path = TEST if int(row["test"]) else TRAIN, str(row["relative_im_path"])
        entries.append(Entry(f"{part}/{path}", os.path.join(folder, path), names[int(row["class"])], part))
    return Catalogue(str(folder), entries)


def _read_folders(folder: Path) -> Catalogue:
    catalogue = read_class_folders(folder)
    catalogue.unify_spelling()
    # A folder cannot be called "Ram C/V Cargo Van Minivan 2012".
    catalogue.rename(match_names(catalogue.class_names(), _official_names()))
    return catalogue


@DATASETS.register_module()
class OpenSetCars(OpenSetDataset):
    """Stanford Cars in any of its usual layouts.

    By default the first 98 classes are known, as in RCD's paper; `split="cars_ssb"` has tiers.
    """

    default_split = "cars_first98"

    def read_catalogue(self, data_root: Path) -> Catalogue:
        return DOWNLOAD.with_images(read_cars(data_root))
