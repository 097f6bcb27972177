"""fastai's CSV: a name, one label or several with spaces between them, and perhaps `is_valid`."""

from rcd_runtime.data.labels.label_file import LabelFile, Labels, reader
from rcd_runtime.data.labels.labels_csv import read_sheet


@reader(order=50)
def read_fastai(file: LabelFile) -> Labels | None:
    if file.sheet and not file.is_json and (file.sheet.matching("isvalid|fname") or file.sheet.keys[0] == "name"):
        return read_sheet(file, "a fastai-style CSV")
    return None
