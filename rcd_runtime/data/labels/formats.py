"""The readers of label files. Each returns a file's `Labels`, or None if the file is of another format."""

from rcd_runtime.data.labels.boxes import in_their_units, make_box
from rcd_runtime.data.labels.coco import read_coco
from rcd_runtime.data.labels.columns import BOX_LAYOUTS
from rcd_runtime.data.labels.label_file import (
    LABEL_COLUMNS,
    LabelFile,
    Labels,
    NoImagesError,
    NoLabelsError,
    Row,
    Trust,
    damage,
    field_names,
)
from rcd_runtime.data.labels.label_studio import read_label_studio, read_label_studio_table
from rcd_runtime.data.labels.lists import read_list, read_openmmlab_json
from rcd_runtime.data.labels.shapes import read_cvat
from rcd_runtime.data.labels.tables import TICK, part_column, path_column, read_sheet, tick_columns
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.tabular import TOO_DEEP

_HUGGING_FACE = "Hugging Face's metadata"
_NO_LABEL = ("-1",)


def read_hugging_face(file: LabelFile) -> Labels | None:
    """The `metadata.csv` and `metadata.jsonl` of an ImageFolder."""
    if file.path.stem.casefold() != "metadata" or not file.sheet or not file.sheet.matching(".*filename"):
        return None
    if file.is_json and "objects" in file.sheet.names and not file.columns.keys() & {"label", "box"}:
        return _read_objects(file)
    labels = read_sheet(file, _HUGGING_FACE, Trust.EXPORTED)
    labels.rows = [row._replace(names=()) if row.names == _NO_LABEL else row for row in labels.rows]
    labels.obeyed |= {"box"} if "objects" in file.sheet.names else set()
    return labels


def _read_objects(file: LabelFile) -> Labels:
    chosen = [layout for layout in BOX_LAYOUTS if file.columns.get(layout) in ("bbox", "objects")]
    layout, rows, found = next(iter(chosen), "xywh"), [], 0
    for number, record in enumerate(file.json, start=1):
        path, objects = str(record["file_name"]), record["objects"]
        names = objects["categories" if "categories" in objects else "category"]
        found += len(names) or 1
        rows += [
            Row(number, path, () if name is None else (str(name),), box=make_box(layout, box))
            for name, box in zip(names, objects["bbox"], strict=True)
        ] or [Row(number, path, ())]
    rows, unit = in_their_units(rows)
    taken = [f"boxes and labels from 'objects', with 'bbox' as {layout}, {unit}"]
    fields = field_names(file.json) | field_names(record["objects"] for record in file.json)
    ignored = sorted(fields - {"file_name", "objects", "categories", "category", "bbox"})
    labels = Labels(_HUGGING_FACE, rows, found, taken, ignored, trust=Trust.EXPORTED, unit="record", obeyed={*chosen})
    labels.assumed_sizes = "" if chosen else "bbox"
    return labels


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
    labels = read_sheet(named, "Roboflow's CSV for RetinaNet", Trust.EXPORTED)
    labels.obeyed.add("box")
    return labels


def read_any_table(file: LabelFile) -> Labels | None:
    """A table with a column of images and one of labels, such as fastai's and Kaggle's."""
    return read_sheet(file, "a JSON table" if file.is_json else "a CSV file") if file.sheet else None


# They are tried in this order, so those that take many kinds of file come last.
READERS = (
    read_coco,
    read_cvat,
    read_openmmlab_json,
    read_label_studio,
    read_list,
    read_label_studio_table,
    read_hugging_face,
    read_roboflow_classes,
    read_retinanet,
    read_one_hot,
    read_any_table,
)


def read_labels(file: LabelFile) -> Labels | None:
    """What the first reader that knows the file's format finds in it."""
    if file.is_blank:
        raise NoImagesError(f"{file.path} is empty. Export or copy it again, or delete it.")
    try:
        labels = next(filter(None, (read(file) for read in READERS)), None)
    except RCDError:
        raise
    except RecursionError as error:
        raise RCDError(f"{file.path} {TOO_DEEP}") from error
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        if not file.is_json:
            raise
        # JSON can hold any value in any place.
        raise RCDError(f"{file.path} does not follow its format: {damage(error)}. Export it again.") from error
    if labels and not labels.found:
        raise NoLabelsError(f"{file.path} lists no images. Add a row with a path and a label for each.")
    return labels
