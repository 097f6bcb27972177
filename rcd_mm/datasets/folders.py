"""A user's own images: class folders, or a CSV of paths and labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from mmpretrain.registry import DATASETS

from rcd_mm.datasets.base import OpenSetDataset
from rcd_mm.datasets.catalogue import Catalogue
from rcd_mm.datasets.class_folders import LAYOUT, read_class_folders
from rcd_mm.datasets.labels_csv import read_labels_csv
from rcd_mm.datasets.scan import IMAGE_SUFFIXES
from rcd_mm.errors import RCDError

_catalogues: ContextVar[dict[Path, Catalogue] | None] = ContextVar("catalogues", default=None)


@contextmanager
def listing_data_once() -> Iterator[None]:
    """A photo that is added during a run must not move an image that was trained on into the held-out ones."""
    outer = _catalogues.get()
    token = _catalogues.set({} if outer is None else outer)
    try:
        yield
    finally:
        _catalogues.reset(token)


def read_data(data: Path) -> Catalogue:
    catalogues = _catalogues.get()
    if catalogues is None:
        return _read(data)
    if data not in catalogues:
        catalogues[data] = _read(data)
    return catalogues[data]


def _read(data: Path) -> Catalogue:
    if data.is_dir():
        catalogue = read_class_folders(data)
    elif data.is_file() and data.suffix.lower() not in IMAGE_SUFFIXES:
        catalogue = read_labels_csv(data)
    else:
        problem = f"{data} is a single image" if data.is_file() else f"There is no folder or file {data}"
        raise RCDError(f"{problem}. {LAYOUT}, or a CSV file with the columns path and label.")
    catalogue.unify_spelling()
    return catalogue


@DATASETS.register_module()
class OpenSetFolders(OpenSetDataset):
    """`data_root` is a folder of class folders, a folder with `train/`, `val/` and `test/` of them, or a CSV file."""

    def read_catalogue(self, data_root: Path) -> Catalogue:
        return read_data(data_root)
