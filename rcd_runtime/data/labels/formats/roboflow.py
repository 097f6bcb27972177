"""Roboflow's CSV files, and any other table with a column of 0 and 1 for each class."""

from rcd_runtime.data.labels.columns import BOX_LAYOUTS
from rcd_runtime.data.labels.label_file import LabelFile, Labels, Trust, reader
from rcd_runtime.data.labels.labels_csv import TICK, part_column, path_column, read_sheet, tick_columns
from rcd_runtime.data.labels.sheets import LABEL_COLUMNS


@reader(order=40)
def read_classes(file: LabelFile) -> Labels | None:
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


@reader(order=45)
def read_one_hot(file: LabelFile) -> Labels | None:
    sheet = file.sheet
    if not sheet or "label" in file.columns or sheet.matching(LABEL_COLUMNS):
        return None
    used = {path_column(file, sheet), part_column(file, sheet)[0], *sheet.matching("group|")}
    columns = [at for at in range(len(sheet.names)) if at not in used]
    if len(columns) < 2 or tick_columns(sheet, columns) != columns:
        return None
    return read_sheet(file, "a table with a column for each class", Trust.GUESSED, one_hot=columns)


@reader(order=40)
def read_retinanet(file: LabelFile) -> Labels | None:
    """The export for RetinaNet has no header, so its columns are known by their places."""
    if file.path.name != "_annotations.csv" or not file.sheet or file.sheet.names != list("123456"):
        return None
    boxes = {} if file.columns.keys() & {"box", *BOX_LAYOUTS} else {"xyxy": "2:3:4:5"}
    named = LabelFile(file.path, {"path": "1", "label": "6", **boxes, **file.columns})
    return read_sheet(named, "Roboflow's CSV for RetinaNet", Trust.EXPORTED)
