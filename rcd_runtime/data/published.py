"""Published data sets: where to get one, and the readers of Aircraft, CUB and Cars in their own layouts."""

import os
import re
import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue, Entry
from rcd_runtime.data.class_folders import read_class_folders
from rcd_runtime.data.names import match_names
from rcd_runtime.data.splits import PUBLISHED_SPLITS, read_split
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

DATA_FOLDER = Path("data")
"""Where the shipped configs look for published data sets."""
_CARS_TEST_LABELS = "cars_test_annos_withlabels.mat"


@dataclass(frozen=True)
class PublishedData:
    """Where to get a data set, and what its folder holds, in words for error messages."""

    name: str
    origin: str
    layout: str

    def error(self, problem: str) -> RCDError:
        return RCDError(
            f"{problem}. Get {self.name} from {self.origin}, and give the folder with {self.layout} as the data root."
        )

    def not_found(self, root: Path) -> RCDError:
        return self.error(f"{self.name} is not in {root}")

    def locate(self, root: Path, marker: str, sub_folders: Sequence[str]) -> Path:
        """The folder with the file `marker`: `root`, or one of its `sub_folders` into which the archive unpacks."""
        for folder in (root, *(root / name for name in sub_folders)):
            if (folder / marker).is_file():
                return folder
        raise self.not_found(root)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Turn a missing or malformed annotation file at or under `path` into an `RCDError`."""
        try:
            yield
        except RCDError:
            raise
        except FileNotFoundError as error:
            raise self.error(f"{error.filename or path} is missing") from error
        except (OSError, ValueError, LookupError, EOFError, zlib.error) as error:
            raise self.error(f"The annotations in {path} are damaged ({type(error).__name__}: {error})") from error


class Archive(NamedTuple):
    """A gzipped tar file as its authors serve it, and the number of images that its annotations list."""

    url: str
    size: int
    sha256: str
    images: int


@dataclass(frozen=True)
class FineGrainedData(PublishedData):
    """A data set whose layout every command recognises."""

    key: str
    """Its name in `rcd download`."""
    folder: str
    """Its folder in `DATA_FOLDER`, and in its archive."""
    split: str
    """The published split that the shipped configs use."""
    markers: Sequence[str]
    """A folder that has one of these paths holds the data set."""
    own_files: str
    """A pattern for the paths of its own text files, which are no label files of the user's."""
    read_annotations: Callable[[Path], Catalogue]
    archive: Archive | None = None

    def read(self, root: Path) -> Catalogue:
        """List the data set in `root`, which is its folder or that folder's parent."""
        catalogue = self.read_annotations(root)
        if missing := _missing_image(catalogue):
            raise self.error(f"{catalogue.source} has the annotations of {self.name}, but {missing} is missing")
        catalogue.has_label_file = True
        catalogue.understood = [
            f"Read {catalogue.source} in the layout of {self.name}. "
            f"--split {self.split} chooses the known classes as the shipped configs do."
        ]
        return catalogue

    def is_in(self, folder: Path) -> bool:
        return any((folder / marker).exists() for marker in self.markers)

    def is_own_file(self, path: str) -> bool:
        return bool(re.search(rf"(^|/)({self.own_files})", path))

    def not_found(self, root: Path) -> RCDError:
        if self.archive is None:
            return super().not_found(root)
        is_default = root.absolute() in (DATA_FOLDER.absolute(), DATA_FOLDER.absolute() / self.folder)
        command = shlex.join(["rcd", "download", self.key, *([] if is_default else ["--out", str(root)])])
        return RCDError(
            f"{self.name} is not in {root}. Run `{command}`, or give the folder of your own copy, with {self.layout}, "
            "as the data root."
        )


def find_fine_grained(root: Path, images: Sequence[str]) -> tuple[FineGrainedData, Path] | None:
    """The data set in a folder, and where its files begin. A sub-folder counts only if it holds all the `images`."""
    common = Path(os.path.commonpath(images or [""]))
    folders = [root / each for each in reversed([common, *common.parents])]
    return next(((data, folder) for folder in folders for data in FINE_GRAINED.values() if data.is_in(folder)), None)


def read_mat(file: Path, **options: Any) -> dict[str, Any]:
    """The variables of a MATLAB `file`, read with these `options` of `loadmat`. A damaged file raises `ValueError`."""
    from scipy.io.matlab import MatReadError, loadmat

    with limits.ARRAY_FILE.check(file).open("rb") as stream:
        try:
            return loadmat(stream, **options)
        except MatReadError as error:
            raise ValueError(f"{file.name}: {error}") from error


def _missing_image(catalogue: Catalogue) -> str | None:
    """An absent file among the first and last images of each part, which is enough to tell a layout."""
    ends = (entry for entries in map(catalogue.part, (TRAIN, TEST)) for entry in entries[:1] + entries[-1:])
    return next((entry.path for entry in ends if not os.path.isfile(entry.path)), None)


def _read_pairs(file: Path) -> dict[str, str]:
    """Read lines that hold a key, a space and a value. The value may hold more spaces."""
    lines = limits.TABLE_FILE.read(file).decode("utf-8-sig").splitlines()
    return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())


def _read_aircraft(root: Path) -> Catalogue:
    """The classes are the variants, and the official trainval images are the training part."""
    folder = AIRCRAFT.locate(root, "images_variant_trainval.txt", ("data", f"{AIRCRAFT.folder}/data"))
    with AIRCRAFT.reading(folder):
        entries = [
            Entry(f"{part}/{image}.jpg", os.path.join(folder, "images", f"{image}.jpg"), variant, part)
            for part, official_part in ((TRAIN, "trainval"), (TEST, "test"))
            for image, variant in _read_pairs(folder / f"images_variant_{official_part}.txt").items()
        ]
    return Catalogue(str(folder), entries)


def _read_cub(root: Path) -> Catalogue:
    folder = CUB.locate(root, "images.txt", (CUB.folder, f"{CUB.folder}/{CUB.folder}"))
    entries = []
    with CUB.reading(folder):
        names = _read_pairs(folder / "classes.txt")
        class_numbers = _read_pairs(folder / "image_class_labels.txt")
        is_training = _read_pairs(folder / "train_test_split.txt")
        for image, path in _read_pairs(folder / "images.txt").items():
            part = {"1": TRAIN, "0": TEST}[is_training[image]]
            label = names[class_numbers[image]]
            entries.append(Entry(f"{part}/{path}", os.path.join(folder, "images", path), label, part))
    return Catalogue(str(folder), entries)


def _read_cars(root: Path) -> Catalogue:
    """Mirrors mix the files of several layouts, so this takes the first whose images exist, or else the first."""
    readers = {"devkit": _read_cars_devkit, "cars_annos.mat": _read_cars_single_file, TRAIN: _read_cars_folders}
    without_images, errors = [], []
    for folder in (root, root / CARS.folder, root / "car_data", root / "car_data" / "car_data"):
        for marker in (marker for marker in readers if (folder / marker).exists()):
            try:
                with CARS.reading(folder / marker):
                    catalogue = readers[marker](folder)
            except RCDError as error:
                errors.append(error)
                continue
            if _missing_image(catalogue) is None:
                return catalogue
            without_images.append(catalogue)
    if errors or not without_images:
        raise errors[0] if errors else CARS.not_found(root)
    return without_images[0]


def _car_names() -> list[str]:
    """All 196 class names in their official order, which is that of the split `cars_first98`."""
    return list(read_split(PUBLISHED_SPLITS["cars_first98"]))


def _read_cars_devkit(folder: Path) -> Catalogue:
    devkit = folder / "devkit"
    test_labels = next((file for place in (devkit, folder) if (file := place / _CARS_TEST_LABELS).is_file()), None)
    if test_labels is None:
        raise CARS.error(f"{folder} lacks {_CARS_TEST_LABELS}, the only file with the classes of the test images")
    names = dict(enumerate(map(str, read_mat(devkit / "cars_meta.mat", squeeze_me=True)["class_names"]), start=1))
    entries = []
    for part, file in ((TRAIN, devkit / "cars_train_annos.mat"), (TEST, test_labels)):
        images = folder / f"cars_{part}"
        if (images / images.name).is_dir():
            images /= images.name
        for row in read_mat(file, squeeze_me=True)["annotations"]:
            image = str(row["fname"])
            entries.append(Entry(f"{part}/{image}", os.path.join(images, image), names[int(row["class"])], part))
    return Catalogue(str(folder), entries)


def _read_cars_single_file(folder: Path) -> Catalogue:
    content = read_mat(folder / "cars_annos.mat", squeeze_me=True)
    names = dict(enumerate(map(str, content.get("class_names", _car_names())), start=1))
    entries = []
    for row in content["annotations"]:
        part, path = TEST if int(row["test"]) else TRAIN, str(row["relative_im_path"])
        entries.append(Entry(f"{part}/{path}", os.path.join(folder, path), names[int(row["class"])], part))
    return Catalogue(str(folder), entries)


def _read_cars_folders(folder: Path) -> Catalogue:
    catalogue = read_class_folders(folder)
    catalogue.unify_spelling()
    # A folder cannot be called "Ram C/V Cargo Van Minivan 2012".
    catalogue.rename(match_names(catalogue.class_names(), _car_names()))
    return catalogue


AIRCRAFT = FineGrainedData(
    "FGVC-Aircraft",
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/ or with `rcd download aircraft`",
    "data/images/, data/images_variant_trainval.txt and data/images_variant_test.txt",
    key="aircraft",
    folder="fgvc-aircraft-2013b",
    split="aircraft",
    markers=("images_variant_trainval.txt", "data/images_variant_trainval.txt"),
    own_files=r"(images_\w+|variants|families|manufacturers)\.txt",
    read_annotations=_read_aircraft,
    # The MD5 on the authors' page is reported not to be that of the archive they serve. This SHA-256 is that of the
    # archive with the MD5 d4acdd33327262359767eeaa97a4f732, which torchvision for R checks.
    archive=Archive(
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        size=2_753_340_328,
        sha256="e4e323d410e29f0370c81eabdcbb0e2b813acea1de22891b70b58ff41bfc9834",
        images=10_000,
    ),
)
CUB = FineGrainedData(
    "CUB-200-2011",
    "https://www.vision.caltech.edu/datasets/cub_200_2011/ or with `rcd download cub`",
    "images/, images.txt, image_class_labels.txt, train_test_split.txt and classes.txt",
    key="cub",
    folder="CUB_200_2011",
    split="cub",
    markers=("image_class_labels.txt",),
    own_files=r"(images|image_class_labels|train_test_split|classes|bounding_boxes|attributes)\.txt|attributes/|parts/",
    read_annotations=_read_cub,
    # The size and the checksum are those that TensorFlow Datasets records.
    archive=Archive(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        size=1_150_585_339,
        sha256="0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        images=11_788,
    ),
)
CARS = FineGrainedData(
    "Stanford Cars",
    "a mirror (the original site is gone; https://github.com/pytorch/vision/issues/7545 says how)",
    f"cars_train/, cars_test/, devkit/ and {_CARS_TEST_LABELS} (or car_ims/ and cars_annos.mat, or train/ and test/ "
    "of class folders)",
    key="cars",
    folder="stanford_cars",
    split="cars_first98",
    markers=("devkit/cars_meta.mat", "cars_annos.mat", "train/AM General Hummer SUV 2000"),
    own_files=r"devkit/|(anno_train|anno_test|names)\.csv",
    read_annotations=_read_cars,
)
FINE_GRAINED = {data.key: data for data in (AIRCRAFT, CUB, CARS)}
