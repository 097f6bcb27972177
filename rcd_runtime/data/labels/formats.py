"""One reader for each tool's label files. It returns a file's `Labels`, or None if the file is of another format."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from rcd_runtime.data.labels.columns import BOX_LAYOUTS
from rcd_runtime.data.labels.label_file import (
    LABEL_COLUMNS,
    LabelFile,
    Labels,
    NoImagesError,
    NoLabelsError,
    Row,
    Sheet,
    Trust,
    records_sheet,
)
from rcd_runtime.data.labels.tables import (
    TICK,
    in_their_units,
    make_box,
    part_column,
    path_column,
    read_sheet,
    tick_columns,
)
from rcd_runtime.data.names import quoted
from rcd_runtime.images.decoding import SHARES
from rcd_runtime.scan import IMAGE_SUFFIXES
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.tabular import TOO_DEEP

CVAT_NAMES = "synsets.txt"
NAME_FILES = (CVAT_NAMES, "classes.txt", "class_names.txt", "classnames.txt", "labels.txt")

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# A path may hold spaces. CVAT quotes such a one, but not its extension.
_WITH_SUFFIX = re.compile(rf'([^\t;]*?(?:{_SUFFIX})"?)(?:\s+([^,;\t]*))?', re.IGNORECASE)
_WITHOUT_SUFFIX = re.compile(r'("[^"]+"|[^\s,;"]+)((?: +-?\d{1,9})*)')
_NUMBERS = re.compile(r"-?\d{1,9}(\.0)?(\s+-?\d{1,9}(\.0)?)*")
_NUMBERED_NAME = re.compile(r"(\d{1,9})[\s:,]+(.+)")
_FIRST_LINES = 20
_BOOKKEEPING = "id|annotator|annotationid|createdat|updatedat|leadtime|agreement|history"
_RESULT_TYPES = ("choices", "taxonomy", "rectanglelabels")
_HUGGING_FACE = "Hugging Face's metadata"
_NO_LABEL = ("-1",)


def read_coco(file: LabelFile) -> Labels | None:
    """COCO's JSON. Each annotation is one box, or a whole image if it has no `bbox`."""
    content = file.json
    if not (isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()):
        return None
    images = {str(image["id"]): image for image in content["images"]}
    names = {str(each["id"]): () if each["name"] is None else (str(each["name"]),) for each in content["categories"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise RCDError(f"{file.path} gives two images, or two categories, one id. Export it again.")
    rows, crowds = [], 0
    for number, annotation in enumerate(content["annotations"], start=1):
        if annotation.get("iscrowd") in (1, "1"):
            crowds += 1
            continue
        try:
            image, name = images[str(annotation["image_id"])], names[str(annotation["category_id"])]
            frame = (image.get("width") or 0, image.get("height") or 0)
            box = make_box("xywh", annotation["bbox"], frame) if annotation.get("bbox") else None
        except KeyError as error:
            raise RCDError(
                f"{file.path}, annotation {number}: there is no image, category or field {error}."
            ) from error
        except ValueError as error:
            raise RCDError(f"{file.path}, annotation {number}: {error}.") from error
        rows.append(Row(number, str(image["file_name"]), name, box=None if "box" in file.columns else box))
    rows, unit = in_their_units(rows)
    taken = ["labels from 'categories'", *([f"boxes from 'bbox', {unit}"] if any(row.box for row in rows) else [])]
    labels = Labels("COCO's JSON", rows, taken, trust=Trust.EXPORTED, unit="annotation", holds_votes=True)
    if crowds:
        labels.notes.append(f"Left out boxes that mark a crowd ({crowds}).")
    return labels


def read_list(file: LabelFile) -> Labels | None:
    """Lines of a path and a class number, as MMPretrain, OpenOOD and CVAT's ImageNet export write them."""
    if file.is_json or file.path.suffix.lower() in (".csv", ".tsv") or not _is_list(file):
        return None
    if file.columns.keys() - {"images", "part"}:
        return None
    names_file, names = _class_names(file.path)
    rows: list[Row] = []
    labels_by_text: dict[str, tuple[str, ...]] = {"": ()}
    for line, text in file.lines():
        found = _list_line(text)
        if text.startswith("#") or (not rows and not (found and (found[2] or found.re is _WITH_SUFFIX))):
            continue
        if not found:
            raise RCDError(f"{file.path}, line {line}: expected a path, a space and a class number; got {text[:80]!r}.")
        label = (found[2] or "").strip()
        if label not in labels_by_text:
            labels_by_text[label] = _named_classes(label, names, f"{file.path}, line {line}", names_file)
        rows.append(Row(line, found[1].replace('"', ""), labels_by_text[label]))
    is_cvat = names_file is not None and names_file.name == CVAT_NAMES
    title = "CVAT's ImageNet list" if is_cvat else "a list of paths and labels, as MMPretrain and OpenOOD have"
    taken = [f"class names from {names_file.name!r}"] if names_file else []
    taken += [f"{UNKNOWN} as {UNKNOWN_NAME}"] if str(UNKNOWN) in labels_by_text else []
    return Labels(title, rows, taken, trust=Trust.EXPORTED if is_cvat else Trust.NAMED)


def read_openmmlab_json(file: LabelFile) -> Labels | None:
    if not (isinstance(file.json, dict) and "data_list" in file.json):
        return None
    about = file.json.get("metainfo", {})
    names = dict(enumerate(map(str, about.get("classes", ()))))
    names = names or {int(each["id"]): str(each["category_name"]) for each in about.get("categories", ())}
    rows = []
    for number, item in enumerate(file.json["data_list"], start=1):
        label = item.get("gt_label", item.get("img_label", []))
        text = " ".join(str(each) for each in (label if isinstance(label, list) else [label]) if each is not None)
        where = f"{file.path}, item {number}"
        rows.append(Row(number, str(item["img_path"]), _named_classes(text, names, where, file.path) if text else ()))
    taken = ["images from 'img_path'", "labels from 'gt_label'"]
    return Labels("an OpenMMLab annotation file", rows, taken, trust=Trust.EXPORTED, unit="item")


def _list_line(line: str) -> re.Match | None:
    # The length keeps a search through some other file's long line short.
    return (_WITH_SUFFIX.fullmatch(line) or _WITHOUT_SUFFIX.fullmatch(line)) if len(line) < 5000 else None


def _is_list(file: LabelFile) -> bool:
    lines = [text for _, text in islice(file.lines(), _FIRST_LINES) if not text.startswith("#")]
    found = list(filter(None, map(_list_line, lines)))
    has_header = bool(lines) and "\t" in lines[0] and not _list_line(lines[0])
    return 2 * len(found) > len(lines) and not has_header and any(match[2] or "." in match[1] for match in found)


def _class_names(listed: Path) -> tuple[Path | None, dict[int, str]]:
    """The names in a file beside the list or in the folder above: one a line from 0, or each after its number."""
    for path in (folder / name for folder in listed.absolute().parents[:2] for name in NAME_FILES):
        if path.is_file() and not path.samefile(listed):
            lines = [text for _, text in LabelFile(path).lines()]
            if not lines:
                raise RCDError(f"{path} is empty, so {listed.name} has no class names. Fill it in, or delete it.")
            if any(map(_WITH_SUFFIX.fullmatch, lines[:_FIRST_LINES])):
                continue
            numbered = {int(found[1]): found[2] for found in map(_NUMBERED_NAME.fullmatch, lines) if found}
            counts_up = list(numbered) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
            return path, numbered if counts_up else dict(enumerate(lines))
    return None, {}


def _named_classes(label: str, names: dict[int, str], where: str, names_file: Path | None) -> tuple[str, ...]:
    if not _NUMBERS.fullmatch(label):
        if names and label not in names.values():
            raise RCDError(f"{where}: {label!r} is no class number, and no name in {names_file}.")
        return (label,)
    numbers = list(dict.fromkeys(int(float(number)) for number in label.split()))
    if unnamed := [number for number in numbers if names and number != UNKNOWN and number not in names]:
        raise RCDError(
            f"{where}: there is no class {unnamed[0]}; {names_file} names those from {min(names)} to {max(names)}."
        )
    return tuple(UNKNOWN_NAME if number == UNKNOWN else names.get(number, str(number)) for number in numbers)


def read_label_studio(file: LabelFile) -> Labels | None:
    """Label Studio's JSON, with choices or rectangles. Its predictions are never labels."""
    tasks = file.json
    if not (
        file.is_json and file.sheet and "data" in file.sheet.names and file.sheet.matching("annotations|completions")
    ):
        return None
    data = records_sheet(file.path, [task["data"] for task in tasks])
    assert data is not None
    image = data.names[path_column(file, data)]
    results = [list(_task_results(task)) for task in tasks]
    controls = sorted({result["from_name"] for each in results for result in each})
    control = _chosen_control(file, controls)
    rows = []
    for number, (task, found) in enumerate(zip(tasks, results, strict=True), start=1):
        values = [result | result["value"] for result in found if result["from_name"] == control]
        rows += _task_rows(number, str(task["data"].get(image) or ""), values)
    ignored = [name for name in (*data.names, *controls) if name not in (image, control)]
    taken = [f"images from {image!r}", f"{'boxes and ' * any(row.box for row in rows)}labels from {control!r}"]
    return Labels("Label Studio's JSON", rows, taken, ignored, trust=Trust.EXPORTED, unit="task", holds_votes=True)


def read_label_studio_table(file: LabelFile) -> Labels | None:
    """Label Studio's JSON-MIN and CSV."""
    sheet = file.sheet
    if not (sheet and sheet.matching("annotationid") and sheet.matching("annotator|leadtime")):
        return None
    title, bookkeeping = f"Label Studio's {'JSON-MIN' if file.is_json else 'CSV'}", sheet.matching(_BOOKKEEPING)
    drawn = [at for at in range(len(sheet.names)) if any('"rectanglelabels"' in cell for cell in sheet.sample(at))]
    if drawn and ("label" not in file.columns or sheet.named(file.columns["label"]) in drawn):
        control = sheet.named(_chosen_control(file, [sheet.names[at] for at in drawn]))
        labels = _read_rectangles(sheet, title, path_column(file, sheet, bookkeeping), control)
    else:
        labels = read_sheet(file, title, bookkeeping=bookkeeping)
    return replace(labels, trust=Trust.EXPORTED, holds_votes=True)


def _task_results(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The results of the annotations that count: the ground truth if there is one, and none that was skipped."""
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    for annotation in [each for each in annotations if each.get("ground_truth")] or annotations:
        yield from (result for result in annotation.get("result") or () if result.get("type") in _RESULT_TYPES)


def _chosen_control(file: LabelFile, controls: list[str]) -> str:
    if not controls:
        raise NoLabelsError(
            f"{file.path} has no task with a choice or a labelled rectangle. Label some, and export again."
        )
    wanted = file.columns.get("label")
    found = [control for control in controls if wanted is None or control.casefold() == wanted.casefold()]
    if len(found) != 1:
        example = shlex.quote(f"label={controls[0]}")
        raise RCDError(f"{file.path} has labels under {quoted(controls, 20)}. Choose one, as with --columns {example}.")
    return found[0]


def _task_rows(line: int, image: str, values: list[dict[str, Any]]) -> list[Row]:
    rows = []
    for value in values:
        if "rectanglelabels" not in value:
            names = value.get("choices") or [branch[-1] for branch in value.get("taxonomy", ())]
            rows.append(Row(line, image, tuple(map(str, names))))
            continue
        x, y, width, height = (float(value[key]) / 100 for key in ("x", "y", "width", "height"))
        box = make_box("xywh", (x, y, width, height), SHARES)
        if turn := math.radians(value.get("rotation") or 0):
            # It turns about its top left corner. The upright box around it is taken.
            aspect = value.get("original_width", 1) / value.get("original_height", 1)
            corners = [(across, down) for across in (0, width) for down in (0, height)]
            xs = [x + across * math.cos(turn) - down * math.sin(turn) / aspect for across, down in corners]
            ys = [y + across * math.sin(turn) * aspect + down * math.cos(turn) for across, down in corners]
            box = make_box("xyxy", (min(xs), min(ys), max(xs), max(ys)), SHARES)
        rows.append(Row(line, image, tuple(map(str, value["rectanglelabels"])), box=box))
    return rows or [Row(line, image, ())]


def _read_rectangles(sheet: Sheet, title: str, image: int, control: int) -> Labels:
    rows = []
    for line, cells in sheet.rows():
        try:
            rows += _task_rows(line, cells[image], json.loads(cells[control] or "[]"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RCDError(
                f"{sheet.path}, {sheet.unit} {line}: the rectangles are damaged: {_damage(error)}."
            ) from error
    taken = [f"images from {sheet.names[image]!r}", f"boxes and labels from {sheet.names[control]!r}"]
    ignored = [name for at, name in enumerate(sheet.names) if at not in (image, control)]
    return Labels(title, rows, taken, ignored, unit=sheet.unit)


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
    """A table with a column of images and one of labels, such as fastai's and Kaggle's."""
    return read_sheet(file, "a JSON table" if file.is_json else "a CSV file") if file.sheet else None


# They are tried in this order, so those that take many kinds of file come last.
READERS = (
    read_coco,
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


def _damage(error: Exception) -> str:
    """What an error means that was raised on reading a value out of JSON."""
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return f"a field holds a wrong kind of value ({cause_of(error)})"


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
        raise RCDError(f"{file.path} does not follow its format: {_damage(error)}. Export it again.") from error
    if labels and not labels.rows:
        raise NoLabelsError(f"{file.path} lists no images. Add a row with a path and a label for each.")
    return labels
