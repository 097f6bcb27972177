"""Reading Label Studio's exports. Its predictions are never labels."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rcd_runtime.data.labels.boxes import around, make_box, turned
from rcd_runtime.data.labels.label_file import (
    Cause,
    LabelFile,
    Labels,
    NoLabelsError,
    Row,
    Sheet,
    Trust,
    damage,
    records_sheet,
    unread_kind,
)
from rcd_runtime.data.labels.tables import path_column, read_sheet
from rcd_runtime.data.names import quoted
from rcd_runtime.images.decoding import SHARES, Box
from rcd_runtime.utils.errors import RCDError

Json = dict[str, Any]

_BOOKKEEPING = "id|annotator|annotationid|createdat|updatedat|leadtime|agreement|history"
_LABELLED_SHAPES = ("rectanglelabels", "polygonlabels", "ellipselabels")
_LABELS = ("choices", "taxonomy", "labels", *_LABELLED_SHAPES)
_WITHOUT_SHAPE = ("choices", "taxonomy", "textarea", "number", "rating", "datetime")
_CANCELLED = Cause("that were cancelled", is_expected=True)
_OVERRULED = Cause("whose task has a ground truth", is_expected=True)


def read_label_studio(file: LabelFile) -> Labels | None:
    """The full JSON, with choices or shapes. A choice that belongs to a shape labels that shape."""
    tasks = file.json
    if not (
        file.is_json and file.sheet and "data" in file.sheet.names and file.sheet.matching("annotations|completions")
    ):
        return None
    data = records_sheet(file.path, [task["data"] for task in tasks])
    assert data is not None
    image = data.names[path_column(file, data)]
    group = data.names[data.named(name)] if (name := file.columns.get("group")) else None
    regions_by_task = [list(_regions(task)) for task in tasks]
    results = [result for regions in regions_by_task for region, cause in regions if not cause for result in region]
    control = _chosen_control(file, sorted({each["from_name"] for each in results if each.get("type") in _LABELS}))
    rows = []
    for number, (task, regions) in enumerate(zip(tasks, regions_by_task, strict=True), start=1):
        fields = task["data"]
        row = Row(number, str(fields.get(image) or ""), (), group=str(fields.get(group, "") if group else ""))
        rows += [row._replace(cause=why) if why else _region_row(row, each, control) for each, why in regions] or [row]
    controls = sorted({str(result["from_name"]) for result in results if "from_name" in result})
    ignored = [name for name in (*data.names, *controls) if name not in (image, control, group)]
    taken = [f"images from {image!r}", f"{'boxes and ' * any(row.box for row in rows)}labels from {control!r}"]
    taken += [f"groups from {group!r}"] if group else []
    found = sum(len(regions) or 1 for regions in regions_by_task)
    labels = Labels("Label Studio's JSON", rows, found, taken, ignored, trust=Trust.EXPORTED, unit="task")
    return replace(labels, holds_votes=True, obeyed={"path", "label", *["group"] * bool(group)})


def read_label_studio_table(file: LabelFile) -> Labels | None:
    """JSON-MIN and CSV."""
    sheet = file.sheet
    if not (sheet and sheet.matching("annotationid") and sheet.matching("annotator|leadtime")):
        return None
    title, bookkeeping = f"Label Studio's {'JSON-MIN' if file.is_json else 'CSV'}", sheet.matching(_BOOKKEEPING)
    drawn = {
        at: name
        for at, name in enumerate(sheet.names)
        if any(f'"{kind}"' in cell for cell in sheet.sample(at) for kind in _LABELLED_SHAPES)
    }
    if drawn and ("label" not in file.columns or sheet.named(file.columns["label"]) in drawn):
        control = sheet.named(_chosen_control(file, list(drawn.values())))
        labels = _read_shapes(sheet, title, path_column(file, sheet, bookkeeping), control)
    else:
        labels = read_sheet(file, title, bookkeeping=bookkeeping)
        if drawn and "box" in file.columns:
            labels.obeyed.add("box")
        elif drawn:
            labels.notes.append(
                f"Whole images are read, and not the shapes under {quoted(drawn.values())}. If the labels belong to "
                "the shapes, export as JSON, which says to which. Otherwise add box=none to --columns."
            )
    return replace(labels, trust=Trust.EXPORTED, holds_votes=True)


def _regions(task: Json) -> Iterator[tuple[list[Json], Cause | None]]:
    """The results of each shape or whole-image answer, which share an id, and any cause not to use them."""
    annotations = task.get("annotations") or task.get("completions") or []
    are_cancelled = [bool(each.get("was_cancelled") or each.get("skipped")) for each in annotations]
    pairs = list(zip(annotations, are_cancelled, strict=True))
    has_truth = any(each.get("ground_truth") and not is_cancelled for each, is_cancelled in pairs)
    for annotation, is_cancelled in pairs:
        cause = _CANCELLED if is_cancelled else _OVERRULED if has_truth and not annotation.get("ground_truth") else None
        regions, seen = defaultdict(list), Counter[tuple]()
        for number, result in enumerate(annotation.get("result") or ()):
            # Converters give many shapes one id, so each further result of a control starts another region.
            seen[key := (result.get("id") or (number,), result.get("from_name"))] += 1
            regions[key[0], seen[key]].append(result)
        yield from ((region, cause) for region in regions.values())


def _chosen_control(file: LabelFile, controls: list[str]) -> str:
    if not controls:
        raise NoLabelsError(
            f"{file.path} has no task with a choice or a labelled rectangle, polygon or ellipse. Label some, and "
            "export again."
        )
    wanted = file.columns.get("label")
    found = [control for control in controls if wanted is None or control.casefold() == wanted.casefold()]
    if len(found) != 1:
        example = shlex.quote(f"label={controls[0]}")
        raise RCDError(f"{file.path} has labels under {quoted(controls, 20)}. Choose one, as with --columns {example}.")
    return found[0]


def _region_row(row: Row, region: list[Json], control: str) -> Row:
    own = next((result for result in region if result.get("from_name") == control), None)
    kinds = [str(result.get("type")) for result in region]
    if own is None:
        other = next((result["from_name"] for result in region if result.get("type") in _LABELS), None)
        return row._replace(cause=Cause(f"under {other!r} and not {control!r}") if other else unread_kind(kinds[0]))
    shapes = [kind for kind in kinds if kind not in _WITHOUT_SHAPE]
    values = {key: value for result in region for key, value in (result | result["value"]).items()}
    box = _box(values)
    if shapes and not box:
        return row._replace(cause=unread_kind(shapes[0]))
    return row._replace(names=_names(own["value"]), box=box)


def _names(value: Json) -> tuple[str, ...]:
    kind = next((kind for kind in _LABELS if kind in value), "")
    return tuple(str(name[-1] if kind == "taxonomy" else name) for name in value.get(kind) or ())


def _box(shape: Json) -> Box | None:
    """Label Studio gives percentages of the image. A rectangle turns about its top left corner."""
    if "points" in shape:
        return around(((x / 100, y / 100) for x, y in shape["points"]), SHARES)
    is_ellipse = "radiusX" in shape
    if not (is_ellipse or shape.keys() & {"height", "rectanglelabels"}):
        return None
    x, y = shape["x"], shape["y"]
    sides = (2 * shape["radiusX"], 2 * shape["radiusY"]) if is_ellipse else (shape["width"], shape["height"])
    shares = [float(number) / 100 for number in (x, y, *sides)]
    box = make_box("cxcywh" if is_ellipse else "xywh", shares, SHARES)
    aspect = (shape.get("original_width") or 1) / (shape.get("original_height") or 1)
    return turned(box, shape.get("rotation") or 0, shares[:2], aspect, is_ellipse)


def _read_shapes(sheet: Sheet, title: str, image: int, control: int) -> Labels:
    rows, found = [], 0
    for line, cells in sheet.rows():
        try:
            shapes = json.loads(cells[control] or "[]") or [{}]
            found += len(shapes)
            rows += [Row(line, cells[image], _names(shape), box=_box(shape)) for shape in shapes]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RCDError(f"{sheet.path}, {sheet.unit} {line}: the shapes are damaged: {damage(error)}.") from error
    taken = [f"images from {sheet.names[image]!r}", f"boxes and labels from {sheet.names[control]!r}"]
    ignored = [name for at, name in enumerate(sheet.names) if at not in (image, control)]
    return Labels(title, rows, found, taken, ignored, unit=sheet.unit, obeyed={"path", "label"})
