"""Tables of labels in which a tool has its own conventions, Hugging Face's and Roboflow's, and all other tables."""

from typing import Any

from rcd_runtime.data.labels.box_columns import make_box
from rcd_runtime.data.labels.columns import BOX_LAYOUTS
from rcd_runtime.data.labels.label_file import LABEL_COLUMNS, LabelFile, Labels, Row, Trust
from rcd_runtime.data.labels.labels_csv import TICK, part_column, path_column, read_sheet, tick_columns

_HUGGING_FACE = "Hugging Face's metadata"
_NO_LABEL = ("-1",)


def read_hugging_face(file: LabelFile) -> Labels | None:
    """The `metadata.csv` and `metadata.jsonl` of an ImageFolder."""
    if file.path.stem.casefold() != "metadata" or not file.sheet or not file.sheet.matching(".*filename"):
        return None
    if file.is_json and "objects" in file.sheet.names and not file.columns.keys() & {"label", "box"}:
        return _read_objects(file.json, "xyxy" if "xyxy" in file.columns else "xywh")
    labels = read_sheet(file, _HUGGING_FACE, Trust.EXPORTED)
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
    return Labels(_HUGGING_FACE, rows, taken, trust=Trust.EXPORTED, unit="record")


def read_roboflow_classes(file: LabelFile) -> Labels | None:
    sheet = file.sheet
    if file.path.name.casefold() != "_classes.csv" or not sheet or "label" in file.columns:
        return None
    # A class may have any name, even "path" or "part", so it is told by its cells.
    cells = {at: sheet.sample(at) for at, name in enumerate(sheet.names) if name and sheet.keys[at] != "filename"}
    classes = [at for at in cells if not cells[at] or any(map(TICK.fullmatch, cells[at]))]
    if not classes or not sheet.matching("filename"):
        return None
    is_plain = len(classes) == len(cells)
    named = LabelFile(
        file.path, {"path": "filename", **({"part": "", "group": ""} if is_plain else {}), **file.columns}
    )
    return read_sheet(named, "Roboflow's _classes.csv", Trust.EXPORTED, one_hot=classes)


def read_one_hot(file: LabelFile) -> Labels | None:
    """Any table with a column of 0 and 1 for each class."""
    sheet = file.sheet
    if not sheet or "label" in file.columns or sheet.matching(LABEL_COLUMNS):
        return None
    used = {path_column(file, sheet), part_column(file, sheet)[0], *sheet.matching("group|")}
    columns = [at for at in range(len(sheet.names)) if at not in used]
    if len(columns) < 2 or tick_columns(sheet, columns) != columns:
        return None
    return read_sheet(file, "a table with a column for each class", Trust.GUESSED, one_hot=columns)


def read_retinanet(file: LabelFile) -> Labels | None:
    """The export for RetinaNet has no header, so its columns are known by their places."""
    if file.path.name != "_annotations.csv" or not file.sheet or file.sheet.names != list("123456"):
        return None
    boxes = {} if file.columns.keys() & {"box", *BOX_LAYOUTS} else {"xyxy": "2:3:4:5"}
    named = LabelFile(file.path, {"path": "1", "label": "6", **boxes, **file.columns})
    return read_sheet(named, "Roboflow's CSV for RetinaNet", Trust.EXPORTED)


def read_any_table(file: LabelFile) -> Labels | None:
    """A table with a column of images and one of labels. fastai's and Kaggle's differ only in what we call them."""
    if not (sheet := file.sheet):
        return None
    if file.is_json:
        return read_sheet(file, "a JSON table")
    if sheet.matching("isvalid|fname") or sheet.keys[0] == "name":
        return read_sheet(file, "a fastai-style CSV")
    return read_sheet(
        file, "a Kaggle-style CSV of ids" if sheet.keys[0] in ("id", "imageid", "idcode") else "a CSV file"
    )
