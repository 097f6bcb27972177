"""CIFAR-10 and CIFAR+N for the classic protocols, from the official Python or binary files, or from class folders."""

import pickle
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import OpenSetDataset
from rcd_mm.datasets.classic import Part, official_or_folders
from rcd_mm.datasets.official import Download
from rcd_runtime.data.catalogue import TEST, Catalogue, Entry
from rcd_runtime.data.selection import Selection
from rcd_runtime.utils.constants import UNKNOWN

_ORIGIN = "https://www.cs.toronto.edu/~kriz/cifar.html"
CIFAR10 = Download("CIFAR-10", _ORIGIN, "its unpacked archive, or with train/ and test/ of class folders")
CIFAR100 = Download("CIFAR-100", _ORIGIN, "both unpacked archives, or with class folders in cifar10/ and cifar100/")
_VALUES = 3 * 32 * 32


class _ArraysOnly(pickle.Unpickler):
    """Reads the official Python files, and runs no code that a tampered one names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.partition(".")[0] == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise ValueError(f"it names {module}.{name}, and may hold only arrays")


def _unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return _ArraysOnly(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path.name}: {error}") from error


def _part(files: Sequence[Path], names: Sequence[str]) -> Part:
    rows, labels = [], []
    for path in files:
        if path.suffix == ".bin":  # CIFAR-100 puts its coarse label before the fine one.
            records = np.fromfile(path, np.uint8).reshape(-1, _VALUES + (1 if len(names) == 10 else 2))
            rows.append(records[:, -_VALUES:])
            labels += records[:, -_VALUES - 1].tolist()
        else:
            batch = _unpickled(path)
            rows.append(batch["data"])
            labels += batch["fine_labels" if "fine_labels" in batch else "labels"]
    images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), [names[label] for label in labels]


def _read(folder: Path, training: Sequence[str], test: str, meta: str, names_file: str, key: str) -> tuple[Part, Part]:
    is_binary = (folder / f"{test}.bin").is_file()
    names = (folder / names_file).read_text().split() if is_binary else _unpickled(folder / meta)[key]
    train_files, test_files = ([folder / (each + ".bin" * is_binary) for each in part] for part in (training, [test]))
    return _part(train_files, names), _part(test_files, names)


def read_cifar10(root: Path) -> Catalogue:
    batches = [f"data_batch_{number}" for number in range(1, 6)]
    read = partial(
        _read,
        training=batches,
        test="test_batch",
        meta="batches.meta",
        names_file="batches.meta.txt",
        key="label_names",
    )
    return official_or_folders(CIFAR10, _within(root, "cifar10"), ["test_batch*", "cifar-10-*/test_batch*"], read)


def read_cifar100(root: Path) -> Catalogue:
    read = partial(
        _read, training=["train"], test="test", meta="meta", names_file="fine_label_names.txt", key="fine_label_names"
    )
    markers = [f"{within}{name}" for within in ("", "cifar-100-*/") for name in ("meta", "fine_label_names.txt")]
    return official_or_folders(CIFAR100, _within(root, "cifar100"), markers, read)


def _within(root: Path, name: str) -> Path:
    return root / name if (root / name).is_dir() else root


def read_cifar_plus(root: Path) -> Catalogue:
    """CIFAR-10, with the test images of CIFAR-100 among its own. The two share no class name."""
    ten, hundred = read_cifar10(root), read_cifar100(root)
    if hundred.class_names() == ten.class_names():
        raise CIFAR100.error(f"CIFAR-100 is not in {root}")
    added = [(entry._replace(id=f"cifar100:{entry.id}"), hundred.image(entry)) for entry in hundred.part(TEST)]
    images = {**ten.images, **{entry.id: image for entry, image in added}}
    return Catalogue(str(root), ten.entries + [entry for entry, _ in added], images=images)


@DATASETS.register_module()
class OpenSetCIFAR10(OpenSetDataset):
    """CIFAR-10, by default with the split `cifar10_0`."""

    default_split, read = "cifar10_0", read_cifar10


@DATASETS.register_module()
class OpenSetCIFARPlus(OpenSetDataset):
    """Known classes of CIFAR-10 against unknown ones of CIFAR-100, by default with the split `cifar+10_0`."""

    default_split, read = "cifar+10_0", read_cifar_plus

    def tested(self, selection: Selection) -> list[Entry]:
        """Only the classes that the split names."""
        if selection.split is None:
            return selection.test()
        named = selection.split.tier_by_class
        return [entry for entry in selection.test() if entry.label in named or selection.label(entry) != UNKNOWN]
