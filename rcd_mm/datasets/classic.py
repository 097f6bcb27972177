"""MNIST, SVHN, CIFAR and TinyImageNet for the classic protocols, from their official files or from class folders."""

import gzip
import math
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import OpenSetDataset
from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue, Entry
from rcd_runtime.data.class_folders import read_class_folders
from rcd_runtime.data.published import PublishedData, read_mat
from rcd_runtime.data.selection import Selection
from rcd_runtime.scan import list_folder
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import UNKNOWN

Part = tuple[np.ndarray, Iterable[object]]
"""Images and their class names."""

_OR_FOLDERS = ", or with train/ and test/ of class folders"
MNIST = PublishedData("MNIST", "http://yann.lecun.com/exdb/mnist/", f"its four ubyte files{_OR_FOLDERS}")
SVHN = PublishedData(
    "SVHN", "http://ufldl.stanford.edu/housenumbers/", f"train_32x32.mat and test_32x32.mat{_OR_FOLDERS}"
)
TINY_IMAGENET = PublishedData("TinyImageNet", "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "train/ and val/")
_CIFAR_ORIGIN = "https://www.cs.toronto.edu/~kriz/cifar.html"
CIFAR10 = PublishedData("CIFAR-10", _CIFAR_ORIGIN, "its unpacked archive, or with train/ and test/ of class folders")
CIFAR100 = PublishedData(
    "CIFAR-100", _CIFAR_ORIGIN, "both unpacked archives, or with class folders in cifar10/ and cifar100/"
)
_CIFAR_VALUES = 3 * 32 * 32
_IDX_OF_BYTES = b"\0\0\x08"


def _official_or_folders(
    data: PublishedData, root: Path, markers: Iterable[str], read: Callable[[Path], tuple[Part, Part]]
) -> Catalogue:
    """The data in the folder of the first marker that exists, or else in class folders. A marker is a glob pattern."""
    if marker := next((path for pattern in markers for path in sorted(root.glob(pattern)) if path.is_file()), None):
        with data.reading(marker.parent):
            train, test = read(marker.parent)
        catalogue = Catalogue.from_memory(train=train, test=test)
        catalogue.source = str(marker.parent)
        return catalogue
    if not ((root / TRAIN).is_dir() or (root / "training").is_dir()):
        raise data.not_found(root)
    return read_class_folders(root)


def _read_mnist(root: Path) -> Catalogue:
    def part(folder: Path, name: str) -> Part:
        return _read_idx(folder, f"{name}-images"), _read_idx(folder, f"{name}-labels")

    markers = [f"{within}train-images*" for within in ("", "raw/", "MNIST/raw/")]
    return _official_or_folders(MNIST, root, markers, lambda folder: (part(folder, "train"), part(folder, "t10k")))


def _read_idx(folder: Path, stem: str) -> np.ndarray:
    files = sorted(path for path in folder.glob(f"{stem}[-.]idx?-ubyte*") if path.is_file())
    if not files:
        raise MNIST.error(f"{folder} has no file {stem}-idx...-ubyte")
    content = limits.ARRAY_FILE.read(files[0])
    content = gzip.decompress(content) if files[0].suffix == ".gz" else content
    if not content.startswith(_IDX_OF_BYTES):
        raise ValueError(f"{files[0].name} is no IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    return np.frombuffer(content, np.uint8, math.prod(shape), offset=4 + 4 * len(shape)).reshape(shape)


def _read_svhn(root: Path) -> Catalogue:
    def part(folder: Path, name: str) -> Part:
        content = read_mat(folder / f"{name}_32x32.mat")
        return np.ascontiguousarray(content["X"].transpose(3, 0, 1, 2)), content["y"].ravel().astype(int)

    catalogue = _official_or_folders(SVHN, root, ["train_32x32.mat"], lambda at: (part(at, TRAIN), part(at, TEST)))
    catalogue.rename({"10": "0"})  # The official files, and folders made from them, call the digit 0 so.
    return catalogue


def _read_tiny_imagenet(root: Path) -> Catalogue:
    """Its `val` is the test set, as the images of its `test` have no labels. `val` may have been sorted by class."""
    folder = root / "tiny-imagenet-200" if (root / "tiny-imagenet-200").is_dir() else root
    if not (folder / TRAIN).is_dir():
        raise TINY_IMAGENET.not_found(root)
    if not (folder / "val").is_dir():
        return read_class_folders(folder)
    annotations, labels = folder / "val" / "val_annotations.txt", {}
    with TINY_IMAGENET.reading(annotations):
        if annotations.is_file():
            rows = map(str.split, limits.TABLE_FILE.read(annotations).decode("utf-8-sig").splitlines())
            labels = {cells[0]: cells[1] for cells in rows if cells}
        entries = []
        for part, name in ((TRAIN, "train"), (TEST, "val")):
            for image in list_folder(folder / name).images:
                *folders, file = (each for each in image.split("/") if each != "images")
                label = folders[0] if folders else labels[file]
                entries.append(Entry(f"{part}/{file}", os.path.join(folder, name, image), label, part))
    return Catalogue(str(folder), entries)


@DATASETS.register_module()
class OpenSetMNIST(OpenSetDataset):
    """MNIST, by default with the split `mnist_0`.

    Args:
        data_root: A folder with the four ubyte files, zipped or not, or with `train/` and `test/` of class folders.
    """

    default_split, read = "mnist_0", _read_mnist


@DATASETS.register_module()
class OpenSetSVHN(OpenSetDataset):
    """SVHN without its extra images, by default with the split `svhn_0`.

    Args:
        data_root: A folder with `train_32x32.mat` and `test_32x32.mat`, or with `train/` and `test/` of class folders.
    """

    default_split, read = "svhn_0", _read_svhn


@DATASETS.register_module()
class OpenSetTinyImageNet(OpenSetDataset):
    """TinyImageNet, by default with the split `tinyimagenet_0`.

    Args:
        data_root: The folder `tiny-imagenet-200` or its parent. Its `val/` is the test part.
    """

    default_split, read = "tinyimagenet_0", _read_tiny_imagenet


class _ArraysOnly(pickle.Unpickler):
    """Reads the official Python files, and runs no code that a tampered one names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.partition(".")[0] == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise ValueError(f"it names {module}.{name}, and may hold only arrays")


def _unpickled(path: Path) -> dict[str, Any]:
    with limits.ARRAY_FILE.check(path).open("rb") as file:
        try:
            return _ArraysOnly(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path.name}: {error}") from error


def _cifar_part(files: Sequence[Path], names: Sequence[str]) -> Part:
    rows, labels = [], []
    for path in files:
        if path.suffix == ".bin":  # CIFAR-100 puts its coarse label before the fine one.
            limits.ARRAY_FILE.check(path)
            records = np.fromfile(path, np.uint8).reshape(-1, _CIFAR_VALUES + (1 if len(names) == 10 else 2))
            rows.append(records[:, -_CIFAR_VALUES:])
            labels += records[:, -_CIFAR_VALUES - 1].tolist()
        else:
            batch = _unpickled(path)
            rows.append(batch["data"])
            labels += batch["fine_labels" if "fine_labels" in batch else "labels"]
    images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), [names[label] for label in labels]


def _read_cifar(
    training: Sequence[str], test: str, meta: str, key: str, names_file: str, folder: Path
) -> tuple[Part, Part]:
    """The Python archive lists its classes under `key` in the file `meta`, and the binary one in `names_file`."""
    is_binary, listed = (folder / f"{test}.bin").is_file(), folder / names_file
    names = limits.SPLIT_FILE.read(listed).decode().split() if is_binary else _unpickled(folder / meta)[key]
    train_files, test_files = ([folder / (each + ".bin" * is_binary) for each in part] for part in (training, [test]))
    return _cifar_part(train_files, names), _cifar_part(test_files, names)


def _read_cifar10(root: Path) -> Catalogue:
    batches = [f"data_batch_{number}" for number in range(1, 6)]
    read = partial(_read_cifar, batches, "test_batch", "batches.meta", "label_names", "batches.meta.txt")
    return _official_or_folders(CIFAR10, _within(root, "cifar10"), ["test_batch*", "cifar-10-*/test_batch*"], read)


def _read_cifar100(root: Path) -> Catalogue:
    read = partial(_read_cifar, ["train"], "test", "meta", "fine_label_names", "fine_label_names.txt")
    markers = [f"{within}{name}" for within in ("", "cifar-100-*/") for name in ("meta", "fine_label_names.txt")]
    return _official_or_folders(CIFAR100, _within(root, "cifar100"), markers, read)


def _within(root: Path, name: str) -> Path:
    return root / name if (root / name).is_dir() else root


def _read_cifar_plus(root: Path) -> Catalogue:
    """CIFAR-10, with the test images of CIFAR-100 among its own. The two share no class name."""
    ten, hundred = _read_cifar10(root), _read_cifar100(root)
    if hundred.class_names() == ten.class_names():
        raise CIFAR100.not_found(root)
    added = [(entry._replace(id=f"cifar100:{entry.id}"), hundred.image(entry)) for entry in hundred.part(TEST)]
    images = {**ten.images, **{entry.id: image for entry, image in added}}
    return Catalogue(str(root), ten.entries + [entry for entry, _ in added], images=images)


@DATASETS.register_module()
class OpenSetCIFAR10(OpenSetDataset):
    """CIFAR-10, by default with the split `cifar10_0`.

    Args:
        data_root: A folder with the unpacked Python or binary archive, or with `train/` and `test/` of class folders.
    """

    default_split, read = "cifar10_0", _read_cifar10


@DATASETS.register_module()
class OpenSetCIFARPlus(OpenSetDataset):
    """Known classes of CIFAR-10 against unknown ones of CIFAR-100, by default with the split `cifar+10_0`.

    Args:
        data_root: A folder with both unpacked archives, or with class folders in `cifar10/` and `cifar100/`.
    """

    default_split, read = "cifar+10_0", _read_cifar_plus

    def tested(self, selection: Selection) -> list[Entry]:
        """Only the classes that the split names."""
        if selection.split is None:
            return selection.test()
        named = selection.split.tier_by_class
        return [entry for entry in selection.test() if entry.label in named or selection.label(entry) != UNKNOWN]
