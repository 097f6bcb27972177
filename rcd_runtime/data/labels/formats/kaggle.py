"""Kaggle's CSV of ids, with or without extensions, beside a folder of images."""

from rcd_runtime.data.labels.label_file import LabelFile, Labels, reader
from rcd_runtime.data.labels.labels_csv import read_sheet


@reader(order=60)
def read_kaggle(file: LabelFile) -> Labels | None:
    if file.sheet and not file.is_json and file.sheet.keys[0] in ("id", "imageid", "idcode"):
        return read_sheet(file, "a Kaggle-style CSV of ids")
    return None
