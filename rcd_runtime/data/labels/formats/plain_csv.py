"""Any table with a column of images and one of labels, and perhaps with parts, groups and boxes."""

from rcd_runtime.data.labels.label_file import LabelFile, Labels, reader
from rcd_runtime.data.labels.labels_csv import read_sheet


@reader(order=90)
def read_plain_table(file: LabelFile) -> Labels | None:
    return read_sheet(file, "a JSON table" if file.is_json else "a CSV file") if file.sheet else None
