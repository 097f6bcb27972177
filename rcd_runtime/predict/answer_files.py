"""Reading back the files that `predict` wrote, also after a spreadsheet or an editor has saved them."""

import csv
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rcd_runtime.data.names import quoted
from rcd_runtime.prediction import COLUMNS, Prediction, csv_lines, json_lines
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.outputs import OutputKind
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import possible_headers, read_numbers, read_table, text_lines, unescape

_NUMBERS = ("score", "threshold", "confidence")
_TRUTHS = {"true": True, "false": False}


def read_answers(file: Path, style: str, model_id: str) -> list[Prediction]:
    """The rows of a file that holds answers and nothing else, so that writing them again loses no one's work."""
    if style == "csv":
        rows = _csv_rows(file, _without_half_a_row(file, model_id))
    elif style == "json":
        rows = _json_rows(file)
    else:
        raise RCDError(f"{file} is finished, and only a CSV or JSON file can be read back.")
    listed = list(rows)
    numbers = (dict(zip(_NUMBERS, each, strict=True)) for each in zip(*_numbers(listed, _NUMBERS), strict=True))
    return [_prediction(cells, each, place) for (place, cells), each in zip(listed, numbers, strict=True)]


def read_scores(file: Path, model_id: str, threshold: float | None) -> list[float]:
    """The scores that one model gave. Those of another are on another scale, so they are left out with a warning."""
    if file.suffix.lower() == ".json":
        rows = list(_json_rows(file))
    else:
        rows = [
            (f"{file}, line {row.line}", row.cells) for row in read_table(file, ["score"], ["threshold", "model_id"])
        ]

    def maker(cells: dict[str, Any], its_threshold: float | None) -> str:
        if cells.get("model_id") or its_threshold is None or threshold is None:
            return str(cells.get("model_id") or "").lower()
        # A spreadsheet may round what it saves.
        return (
            "" if math.isclose(its_threshold, threshold, rel_tol=0.01) else f"one with the threshold {its_threshold:g}"
        )

    numbers = zip(rows, *_numbers(rows, ("score", "threshold")), strict=True)
    scores = [(score, maker(cells, cut)) for (_, cells), score, cut in numbers if score is not None]
    if others := [name for _, name in scores if name not in ("", model_id)]:
        log.warning(f"Left out {len(others):,} rows of {file}, which another model gave: {quoted(sorted({*others}))}.")
    if unnamed := sum(not name for _, name in scores):
        log.warning(f"{unnamed:,} rows of {file} have no model_id. They are taken to be this model's.")
    return [score for score, name in scores if name in ("", model_id)]


def _json_rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, as a message names it, and its fields."""
    try:
        rows = [{**row, "score": row["score"]} for row in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise RCDError(f"{file} is not a JSON list of predictions with scores ({cause_of(error)}).") from error
    return ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))


def _numbers(rows: list[tuple[str, dict[str, Any]]], columns: Iterable[str]) -> list[list[float | None]]:
    return [read_numbers(((place, cells.get(column)) for place, cells in rows), column) for column in columns]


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
                yield place, {name: unescape(cell) or None for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise RCDError(f"{file}, line {reader.line_num}: this is not valid CSV ({error}).") from error


def _check_columns(names: list[str], place: str) -> None:
    if extra := [name for at, name in enumerate(names) if name not in COLUMNS or name in names[:at]]:
        raise RCDError(f"{place}: writing the file again would lose the column {extra[0]!r}.")
    if missing := [column for column in COLUMNS if column not in names]:
        raise RCDError(f"{place}: there is no {missing[0]!r}, which this version of `rcd predict` writes.")


def _prediction(cells: dict[str, Any], numbers: dict[str, Any], place: str) -> Prediction:
    _check_columns(list(cells), place)
    if (known := _TRUTHS.get(str(cells["known"]).strip().casefold())) is None:
        raise RCDError(f"{place}: `known` must be True or False; got {cells['known']!r}.")
    listed = cells["candidates"] or ()
    candidates = tuple(listed.split(" | ") if isinstance(listed, str) else listed)
    return Prediction(**{**cells, **numbers, "known": known, "candidates": candidates})


def _is_as_written(file: Path) -> bool:
    """Whether these are answers that agree with themselves, and that would be written again byte for byte."""
    for style, write in (("csv", csv_lines), ("json", json_lines)):
        with suppress(RCDError), file.open("rb") as opened:
            if opened.read(len(start := next(write([])).encode())) == start:
                rows = read_answers(file, style, model_id="")
                agree = all(row.prediction == (row.closest if row.verdict == "known" else None) for row in rows)
                return agree and "".join(write(rows)).encode(errors="backslashreplace") == start + opened.read()
    return False


ANSWERS = OutputKind("rcd predict", _is_as_written)
