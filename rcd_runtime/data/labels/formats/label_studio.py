"""Label Studio's JSON, JSON-MIN and CSV exports, with choices or rectangles. Its predictions are never labels."""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rcd_runtime.data.labels.box_columns import make_box
from rcd_runtime.data.labels.label_file import LabelFile, Labels, NoLabelsError, Row, Sheet, Trust, records_sheet
from rcd_runtime.data.labels.labels_csv import path_column, read_sheet
from rcd_runtime.data.names import quoted
from rcd_runtime.images.decoding import SHARES
from rcd_runtime.utils.errors import RCDError

_BOOKKEEPING = "id|annotator|annotationid|createdat|updatedat|leadtime|agreement|history"
_KINDS = ("choices", "taxonomy", "rectanglelabels")


def read_tasks(file: LabelFile) -> Labels | None:
    tasks = file.json
    if not (
        file.is_json and file.sheet and "data" in file.sheet.names and file.sheet.matching("annotations|completions")
    ):
        return None
    data = records_sheet(file.path, [task["data"] for task in tasks])
    assert data is not None
    image = data.names[path_column(file, data)]
    results = [list(_results(task)) for task in tasks]
    controls = sorted({result["from_name"] for each in results for result in each})
    control = _chosen_control(file, controls)
    rows = []
    for number, (task, found) in enumerate(zip(tasks, results, strict=True), start=1):
        values = [result | result["value"] for result in found if result["from_name"] == control]
        rows += _rows(number, str(task["data"].get(image) or ""), values)
    ignored = [name for name in (*data.names, *controls) if name not in (image, control)]
    taken = [f"images from {image!r}", f"{'boxes and ' * any(row.box for row in rows)}labels from {control!r}"]
    return _finished(Labels("Label Studio's JSON", rows, taken, ignored, unit="task"))


def read_flat_export(file: LabelFile) -> Labels | None:
    sheet = file.sheet
    if not (sheet and sheet.matching("annotationid") and sheet.matching("annotator|leadtime")):
        return None
    title, bookkeeping = f"Label Studio's {'JSON-MIN' if file.is_json else 'CSV'}", sheet.matching(_BOOKKEEPING)
    drawn = [at for at in range(len(sheet.names)) if any('"rectanglelabels"' in cell for cell in sheet.sample(at))]
    if drawn and ("label" not in file.columns or sheet.named(file.columns["label"]) in drawn):
        control = sheet.named(_chosen_control(file, [sheet.names[at] for at in drawn]))
        return _finished(_read_rectangles(sheet, title, path_column(file, sheet, bookkeeping), control))
    return _finished(read_sheet(file, title, bookkeeping=bookkeeping))


def _results(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The results of the annotations that count: the ground truth if there is one, and none that was skipped."""
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    for annotation in [each for each in annotations if each.get("ground_truth")] or annotations:
        yield from (result for result in annotation.get("result") or () if result.get("type") in _KINDS)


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


def _rows(line: int, image: str, values: list[dict[str, Any]]) -> list[Row]:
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
            rows += _rows(line, cells[image], json.loads(cells[control] or "[]"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RCDError(f"{sheet.path}, {sheet.unit} {line}: the rectangles are damaged ({error}).") from error
    taken = [f"images from {sheet.names[image]!r}", f"boxes and labels from {sheet.names[control]!r}"]
    ignored = [name for at, name in enumerate(sheet.names) if at not in (image, control)]
    return Labels(title, rows, taken, ignored, unit=sheet.unit)


def _finished(labels: Labels) -> Labels:
    return replace(labels, trust=Trust.EXPORTED, holds_votes=True)
