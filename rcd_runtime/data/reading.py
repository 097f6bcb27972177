"""Listing what a command calls DATA."""

from contextlib import suppress
from pathlib import Path

from rcd_runtime.data.catalogue import TEST, TRAIN, VAL, Catalogue, Entry
from rcd_runtime.data.class_folders import LAYOUT, read_class_folders
from rcd_runtime.data.discovery import read_folder
from rcd_runtime.data.labels.assembly import assemble, locate
from rcd_runtime.data.labels.columns import Columns, columns_text, parse_columns, wants_class_folders
from rcd_runtime.data.labels.formats import read_labels
from rcd_runtime.data.labels.label_file import LabelFile
from rcd_runtime.data.labels.locating import Locator
from rcd_runtime.data.meanings import doubts_about, part_within
from rcd_runtime.scan import IMAGE_SUFFIXES
from rcd_runtime.utils.errors import RCDError

Data = str | Path | Catalogue

_REMEDY_BY_SUFFIX = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), "an archive. Unpack it, and give the folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), 'a workbook. Save its sheet as "CSV UTF-8"'),
    ".parquet": "a Parquet file. Save its images as files, and its labels as CSV",
    ".xml": "XML, which is not read. Export the labels as COCO, ImageNet or CSV",
}


def read_data(data: Data, columns: Columns = None) -> Catalogue:
    """List class folders, a label file, or a folder that holds label files. A catalogue is passed through.

    `columns` settles how a label file is read: `{"path": "file", "label": "species"}`, or the text of `--columns`.
    List once and pass the catalogue on. Otherwise a photo that is added during a run would change the hold-out.
    """
    if isinstance(data, Catalogue):
        if columns and columns_text(columns) != data.columns:
            raise RCDError("`columns` is for a label file, and this data is listed already.")
        return data
    data = Path(data).expanduser()
    if data.is_dir():
        catalogue = (
            read_class_folders(data) if wants_class_folders(columns) else read_folder(data, parse_columns(columns))
        )
    elif data.is_file() and data.suffix.lower() not in IMAGE_SUFFIXES:
        catalogue = _read_file(LabelFile(data, parse_columns(columns)))
    else:
        problem = f"{data} is a single image" if data.is_file() else f"There is no folder or file {data}"
        raise RCDError(f"{problem}. {LAYOUT}, or a label file such as a CSV with the columns path and label.")
    catalogue.columns = columns_text(columns)
    catalogue.unify_spelling()
    catalogue.notes += doubts_about(catalogue.class_names())
    return catalogue


def data_name(data: Data) -> str:
    """What results call the data."""
    return Path(data.source if isinstance(data, Catalogue) else data).resolve().stem


def _read_file(file: LabelFile) -> Catalogue:
    if remedy := _REMEDY_BY_SUFFIX.get(file.path.suffix.lower()):
        raise RCDError(f"{file.path} is {remedy}.")
    labels = read_labels(file)
    if labels is None and file.is_json:
        raise RCDError(f"{file.path} is not the JSON of COCO, Label Studio or OpenMMLab, nor a list of objects.")
    if labels is None:
        raise RCDError(
            f"{file.path} has no columns 'path' and 'label'. It needs a header row, and commas, semicolons or tabs "
            "between the cells; or else lines that hold a path, a space and a class number."
        )
    locator = Locator(file.path.parent)
    found = locate(file, labels, locator)
    has_numbers = not labels.is_literal and any(entry.label.isdigit() for entry in found.entries)
    return assemble(file.path, [found], _training_entries(file, locator) if has_numbers else ())


def _training_entries(file: LabelFile, locator: Locator) -> list[Entry]:
    """What a file such as train.txt lists, if this one is the val.txt or test.txt beside it."""
    part, rest = part_within(file.path.name)
    for path in sorted(file.path.parent.iterdir()) if part in (VAL, TEST) else ():
        if part_within(path.name) == (TRAIN, rest) and path.is_file():
            with suppress(RCDError):
                if labels := read_labels(sibling := LabelFile(path, file.columns)):
                    return [entry._replace(part=TRAIN) for entry in locate(sibling, labels, locator).entries]
    return []
