"""Answers as JSON, CSV or a table: writing them, and reading them back, also after a spreadsheet has saved them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from rcd_runtime.data import kept
from rcd_runtime.data.keys import KEY_COLUMN, key_in, key_text
from rcd_runtime.data.names import quoted
from rcd_runtime.prediction import COLUMNS, PROBABILITIES, VERDICTS, Prediction, score_text
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.outputs import OutputKind
from rcd_runtime.utils.progress import log, printable
from rcd_runtime.utils.tabular import (
    csv_text,
    find_header,
    read_json,
    read_limited,
    read_numbers,
    read_table,
    records,
    text_lines,
    unescape,
)

_Row = tuple[str, dict[str, Any]]
"""A row's place, as a message names it, and its cells."""

_COLUMNS_WITHOUT_KEY = tuple(name for name in COLUMNS if name != KEY_COLUMN)
WITH_PROBABILITIES = (*COLUMNS, PROBABILITIES)
_NUMBERS = ("score", "threshold", "confidence")
_TRUTHS = {"true": True, "false": False}
_LONGEST_HEADER = 100_000
# A first line that only tells a spreadsheet the delimiter.
_SEPARATOR_LINE = re.compile(r"sep=.?", re.IGNORECASE)
_HALF_A_KEY = re.compile(rb",s[0-9a-h:]{0,20}$")
_TABLE_HEADER = ("path", "prediction", "score", "threshold", "closest", "confidence")
# With tabs for the gaps. A row that has a class names it again as the closest one.
_TABLE_ROW = re.compile(
    r".+\t(Error: .+|(unknown|unsure|(?P<name>[^\t]+))\t[-+\d.e]+\t([-+\d.e]+|none)\t"
    r"(?(name)(?P=name)|[^\t\n]+)(\t[01]\.\d{3})?)\n"
)


def json_lines(predictions: Iterable[Prediction], columns: Sequence[str] = COLUMNS) -> Iterator[str]:
    yield "["
    for row, prediction in enumerate(predictions):
        yield ("," if row else "") + "\n" + json.dumps({name: getattr(prediction, name) for name in columns})
    yield "\n]\n"


def csv_lines(predictions: Iterable[Prediction], columns: Sequence[str] = COLUMNS) -> Iterator[str]:
    yield csv_text(columns, [])
    for prediction in predictions:
        cells = {**vars(prediction), "candidates": " | ".join(prediction.candidates)}
        cells[PROBABILITIES] = prediction.probabilities and json.dumps(prediction.probabilities)
        yield csv_text([cells[name] for name in columns], [])


def table_lines(predictions: Iterable[Prediction], paths: Sequence[str], classes: Sequence[str]) -> Iterator[str]:
    """Aligned rows. The widths are known beforehand, so each row is ready as soon as it is computed."""
    widths = [max(map(_width, column)) for column in (["path", *paths], ["prediction", *classes])]
    widths += [10, 10, widths[1], 0]

    def line(*cells: object) -> str:
        shown = [printable(str(cell)) for cell in cells]
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(shown, widths, strict=False))
        return "  ".join(padded).rstrip() + "\n"

    yield line(*_TABLE_HEADER)
    for each in predictions:
        if each.score is None:
            yield line(each.path, f"Error: {each.error}")
        else:
            threshold = "none" if each.threshold is None else score_text(each.threshold)
            sure = "" if each.confidence is None else f"{each.confidence:.3f}"
            yield line(
                each.path, each.prediction or each.verdict, score_text(each.score), threshold, each.closest, sure
            )


def _width(text: str) -> int:
    """The columns that text takes in a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Here, to spare most runs its import.

    return cell_len(text)


WRITERS = {"csv": csv_lines, "json": json_lines}
"""The formats that can be read back."""


def read_answers(file: Path, style: str, model_id: str) -> list[Prediction]:
    """The rows of a file that holds answers and nothing else, so that writing them again loses no one's work."""
    if style not in WRITERS:
        raise RCDError(f"{file} is finished, and only a CSV or JSON file can be read back.")
    rows = _json_rows(file) if style == "json" else list(_csv_rows(file, _without_half_a_row(file, model_id)))
    for place, cells in rows:
        _check_columns(list(cells), place)
    return [_prediction(place, cells) for place, cells in _with_numbers(rows, _NUMBERS)]


def read_scores(source: Path, model_id: str, threshold: float | None) -> list[float]:
    """The scores that one model gave. Those of another are on another scale, so they are left out with a warning.

    Args:
        source: A file of answers, or a folder of `rcd serve --keep`, whose log is a series of such files.
        model_id: The model's id.
        threshold: Its threshold, by which rows that name no model are told from another's.
    """

    def model_of(cells: dict[str, Any]) -> str:
        if cells.get("model_id") or cells["threshold"] is None or threshold is None:
            return str(cells.get("model_id") or "").lower()
        is_same = math.isclose(cells["threshold"], threshold, rel_tol=0.01)  # A spreadsheet may round what it saves.
        return "" if is_same else f"one with the threshold {cells['threshold']:g}"

    scores, counts = [], Counter[str]()
    for rows in _logged_rows(source) if source.is_dir() else [_scored_rows(source)]:
        named = [(cells["score"], model_of(cells)) for _, cells in rows if cells["score"] is not None]
        scores += [score for score, name in named if name in ("", model_id)]
        counts.update(name for _, name in named)
    if others := sorted(counts.keys() - {"", model_id}):
        left_out = counts.total() - len(scores)
        log.warning(f"Left out {left_out:,} rows of {source}, which another model gave: {quoted(others)}.")
    if counts[""]:
        log.warning(f"{counts['']:,} rows of {source} have no model_id. They are taken to be this model's.")
    return scores


def _scored_rows(file: Path) -> list[_Row]:
    if file.suffix.lower() == ".json":
        rows = _json_rows(file)
    else:
        rows = [
            (f"{file}, line {row.line}", row.cells) for row in read_table(file, ["score"], ["threshold", "model_id"])
        ]
    return _with_numbers(rows, ("score", "threshold"))


def _logged_rows(folder: Path) -> Iterator[list[_Row]]:
    if not (parts := kept.kept_files(folder, kept.ANSWERS)):
        raise RCDError(f"{folder} holds no log of answers. Give the folder of `rcd serve --keep`, or files of answers.")
    for part in parts:
        try:
            yield _scored_rows(part.path)
        except RCDError:
            if part.path.exists():  # A server that runs deletes the oldest.
                raise


def _json_rows(file: Path) -> list[_Row]:
    content = read_json(file, "It must be a JSON list of predictions.", limits.JSON_ANSWERS)
    if not isinstance(content, list) or not all(isinstance(row, dict) and "score" in row for row in content):
        raise RCDError(f"{file} is not a JSON list of predictions with scores.")
    return [(f"{file}, row {number}", row) for number, row in enumerate(content, 1)]


def _with_numbers(rows: list[_Row], columns: Iterable[str]) -> list[_Row]:
    """The rows, with the cells of these columns read as numbers."""
    numbers = {name: read_numbers(((place, cells.get(name)) for place, cells in rows), name) for name in columns}
    return [(place, cells | {name: numbers[name][at] for name in numbers}) for at, (place, cells) in enumerate(rows)]


def _without_half_a_row(file: Path, model_id: str) -> bytes:
    """A redirected run that was killed may have left half a line. A whole one has the model's id and last cell."""
    content = read_limited(file)
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    last = content[end:]
    has_probabilities = PROBABILITIES.encode() in content.partition(b"\n")[0]
    ends_whole = last.endswith((b"}", b'}"')) if has_probabilities else not _HALF_A_KEY.search(last)
    if not end or not last.strip() or (model_id.encode() in last and ends_whole):
        return content
    log.warning(f"The last line of {file} is cut short, and is left out.")
    return content[:end]


def _csv_rows(file: Path, content: bytes) -> Iterator[_Row]:
    table = find_header(file, content, ["score"])
    header = [name.casefold() for name in table.header]
    # Spaces at the ends of a path or a class are part of it, unless even the header has them after its separators.
    is_spaced = f"{table.delimiter} " in next(line for line in text_lines(file, content) if "score" in line.casefold())
    for line, cells in records(file, content, table.delimiter, skipinitialspace=is_spaced):
        place = f"{file}, line {line}"
        if line == table.header_line:
            _check_columns([name for name in header if name], place)
        elif (text := "".join(cells).strip()) and not (line == 1 and _SEPARATOR_LINE.fullmatch(text)):
            beyond = [cell for at, cell in enumerate(cells) if at >= len(header) or not header[at]]
            if line < table.header_line or "".join(beyond).strip():
                raise RCDError(f"{place}: writing the file again would lose this text, which is in no column.")
            yield place, {name: unescape(cell) or None for name, cell in zip(header, cells, strict=False) if name}


def _check_columns(names: list[str], place: str) -> None:
    if extra := [name for at, name in enumerate(names) if name not in WITH_PROBABILITIES or name in names[:at]]:
        raise RCDError(f"{place}: writing the file again would lose the column {extra[0]!r}.")
    if missing := [column for column in _COLUMNS_WITHOUT_KEY if column not in names]:
        raise RCDError(f"{place}: there is no {missing[0]!r}, which this version of `rcd predict` writes.")


def _prediction(place: str, cells: dict[str, Any]) -> Prediction:
    if (known := _TRUTHS.get(str(cells["known"]).strip().casefold())) is None:
        raise RCDError(f"{place}: `known` must be True or False; got {cells['known']!r}.")
    if (verdict := str(cells["verdict"] or "").strip().casefold()) not in (*VERDICTS, "error", ""):
        raise RCDError(f"{place}: `verdict` must be {', '.join(VERDICTS)} or error; got {cells['verdict']!r}.")
    listed = cells["candidates"] or ()
    candidates = listed.split(" | ") if isinstance(listed, str) else listed
    if (number := key_in(str(cells.get(KEY_COLUMN)))) is None and cells.get(KEY_COLUMN):
        raise RCDError(f"{place}: `key` must stay as it was written, or be empty; got {cells[KEY_COLUMN]!r}.")
    if isinstance(shares := cells.get(PROBABILITIES), str):
        with suppress(ValueError, RecursionError):
            cells[PROBABILITIES] = shares = json.loads(shares)
    if not isinstance(shares, dict | None):
        raise RCDError(f"{place}: `{PROBABILITIES}` must stay as it was written.")
    key = None if number is None else key_text(number)
    return Prediction(**{**cells, "known": known, "verdict": verdict, "candidates": candidates, KEY_COLUMN: key})


def _is_as_written(file: Path) -> bool:
    """Whether these are answers that agree with themselves. CSV and JSON must also be written again byte for byte."""
    with suppress(RCDError, UnicodeError), file.open(encoding="utf-8", newline="") as opened:
        first = opened.readline(_LONGEST_HEADER)
        if tuple(first.split()) == _TABLE_HEADER:
            return all(_TABLE_ROW.fullmatch(re.sub("  +", "\t", line)) for line in opened)
        for (style, write), columns in product(WRITERS.items(), (COLUMNS, _COLUMNS_WITHOUT_KEY, WITH_PROBABILITIES)):
            if first.startswith(next(write([], columns))):
                rows = read_answers(file, style, model_id="")
                agree = all(row.prediction == (row.closest if row.verdict == "known" else None) for row in rows)
                opened.seek(0)
                if agree and "".join(write(rows, columns)) == opened.read():
                    return True
    return False


ANSWERS = OutputKind("rcd predict", _is_as_written)
