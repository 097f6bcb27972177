"""Reading back the files that `predict` wrote, also after a spreadsheet or an editor has saved them."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rcd_runtime.prediction import COLUMNS, Prediction
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import NEEDS_ESCAPE, possible_headers, text_lines

_NUMBERS = ("score", "threshold", "confidence")
_TRUTHS = {"true": True, "false": False}


def read_answers(file: Path, style: str, model_id: str) -> list[Prediction]:
    """The rows of a file that holds answers and nothing else, so that writing them again loses no one's work."""
    if style == "csv":
        rows = _csv_rows(file, _without_half_a_row(file, model_id))
    elif style == "json":
        rows = json_rows(file)
    else:
        raise RCDError(f"{file} is finished, and only a CSV or JSON file can be read back.")
    return [_prediction(cells, place) for place, cells in rows]


def json_rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, as a message names it, and its fields."""
    try:
        rows = [{**row, "score": row["score"]} for row in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise RCDError(f"{file} is not a JSON list of predictions with scores ({cause_of(error)}).") from error
    return ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))


def read_number(value: object, place: str) -> float | None:
    """A cell's number, which may have a decimal comma, or None for an empty cell."""
    if value is None or value == "":
        return None
    try:
        number = float(str(value).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise RCDError(f"{place}: {value!r} is not a finite number. Write it as a plain number, such as -1.25.")
    return number


def _without_half_a_row(file: Path, model_id: str) -> bytes:
    """A redirected run that was killed may have left half a line. A whole one reaches the model's id."""
    content = file.read_bytes()
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    if not end or not content[end:].strip() or model_id.encode() in content[end:]:
        return content
    log.warning(f"The last line of {file} is cut short, and is left out.")
    return content[:end]


def _csv_rows(file: Path, content: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
    table = next((each for each in possible_headers(file, content) if each.position("score") is not None), None)
    if table is None:
        raise RCDError(f"{file} has no column 'score', so it holds no answers.")
    header = [name.casefold() for name in table.header]
    # Spaces at the ends of a path or a class are part of it, unless even the header has them after its separators.
    is_spaced = f"{table.delimiter} " in next(line for line in text_lines(file, content) if "score" in line.casefold())
    reader = csv.reader(text_lines(file, content), delimiter=table.delimiter, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            place = f"{file}, line {reader.line_num}"
            if reader.line_num == table.header_line:
                _check_columns([name for name in header if name], place)
            elif "".join(cells).strip():
                beyond = [cell for at, cell in enumerate(cells) if at >= len(header) or not header[at]]
                if reader.line_num < table.header_line or "".join(beyond).strip():
                    raise RCDError(f"{place}: writing the file again would lose this text, which is in no column.")
                yield place, {name: _unescaped(cell) for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise RCDError(f"{file}, line {reader.line_num}: this is not valid CSV ({error}).") from error


def _unescaped(cell: str) -> str | None:
    return cell[1:] if cell.startswith("'") and NEEDS_ESCAPE.match(cell) else cell or None


def _check_columns(names: list[str], place: str) -> None:
    if extra := [name for at, name in enumerate(names) if name not in COLUMNS or name in names[:at]]:
        raise RCDError(f"{place}: writing the file again would lose the column {extra[0]!r}.")
    if missing := [column for column in COLUMNS if column not in names]:
        raise RCDError(f"{place}: there is no {missing[0]!r}, which this version of `rcd predict` writes.")


def _prediction(cells: dict[str, Any], place: str) -> Prediction:
    _check_columns(list(cells), place)
    numbers: dict[str, Any] = {column: read_number(cells[column], place) for column in _NUMBERS}
    if (known := _TRUTHS.get(str(cells["known"]).strip().casefold())) is None:
        raise RCDError(f"{place}: `known` must be True or False; got {cells['known']!r}.")
    listed = cells["candidates"] or ()
    candidates = tuple(listed.split(" | ") if isinstance(listed, str) else listed)
    return Prediction(**{**cells, **numbers, "known": known, "candidates": candidates})
