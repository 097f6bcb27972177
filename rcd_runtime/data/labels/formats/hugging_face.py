"""The `metadata.csv` and `metadata.jsonl` of Hugging Face's ImageFolder."""

from typing import Any

from rcd_runtime.data.labels.box_columns import make_box
from rcd_runtime.data.labels.label_file import LabelFile, Labels, Row, Trust, reader
from rcd_runtime.data.labels.labels_csv import read_sheet

_TITLE = "Hugging Face's metadata"
_NO_LABEL = ("-1",)


@reader(order=30)
def read_hugging_face(file: LabelFile) -> Labels | None:
    if file.path.stem.casefold() != "metadata" or not file.sheet or not file.sheet.matching(".*filename"):
        return None
    if file.is_json and "objects" in file.sheet.names and not file.columns.keys() & {"label", "box"}:
        return _read_objects(file.json, "xyxy" if "xyxy" in file.columns else "xywh")
    labels = read_sheet(file, _TITLE, Trust.EXPORTED)
    labels.rows = [row._replace(names=()) if row.names == _NO_LABEL else row for row in labels.rows]
    return labels


def _read_objects(records: list[dict[str, Any]], layout: str) -> Labels:
    rows = []
    for number, record in enumerate(records, start=1):
        path, objects = str(record["file_name"]), record["objects"]
        names = objects["categories" if "categories" in objects else "category"]
        boxes = zip(names, objects["bbox"], strict=True)
        rows += [Row(number, path, (str(name),), box=make_box(layout, box)) for name, box in boxes] or [
            Row(number, path, ())
        ]
    taken = [f"boxes and labels from 'objects', with 'bbox' as {layout}"]
    return Labels(_TITLE, rows, taken, trust=Trust.EXPORTED, unit="record")
