"""Testing a model's saved answers for drift."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rcd_runtime.data.names import quoted
from rcd_runtime.predict.answer_files import json_rows, read_number
from rcd_runtime.predict.base_model import BaseModel
from rcd_runtime.predict.loading import load
from rcd_runtime.server.drift import TOLERANCE, Drift
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log
from rcd_runtime.utils.tabular import read_table

# A spreadsheet may round what it saves.
_THRESHOLD_TOLERANCE = 1e-2


class _Answer(NamedTuple):
    score: float | None
    threshold: float | None
    model_id: str


def monitor(
    model: BaseModel | str | Path, answers: str | Path | Iterable[str | Path], tolerance: float = TOLERANCE
) -> Drift:
    """Test the scores in one or more CSV or JSON files from `predict`, taken in order, against the model's evidence."""
    model = model if isinstance(model, BaseModel) else load(model)
    test = model.drift_monitor(tolerance)
    files = [Path(file).expanduser() for file in ([answers] if isinstance(answers, str | Path) else answers)]
    for file in files:
        test.update(_own_scores(model, file))
    if not (drift := test.report()).photos:
        raise RCDError(f"There are no scores of the model {model.id} in {', '.join(map(str, files))}.")
    return drift


def _own_scores(model: BaseModel, file: Path) -> list[float]:
    """The scores that this model gave. Those of another are on another scale, so they are left out."""

    def maker(row: _Answer) -> str:
        if row.model_id or row.threshold is None or model.threshold_value is None:
            return row.model_id
        is_ours = math.isclose(row.threshold, model.threshold_value, rel_tol=_THRESHOLD_TOLERANCE)
        return "" if is_ours else f"one with the threshold {row.threshold:g}"

    rows = [(row.score, maker(row)) for row in _read(file) if row.score is not None]
    if others := [name for _, name in rows if name not in ("", model.id)]:
        log.warning(f"Left out {len(others):,} rows of {file}, which another model gave: {quoted(sorted({*others}))}.")
    if unnamed := sum(not name for _, name in rows):
        log.warning(f"{unnamed:,} rows of {file} have no model_id. They are taken to be this model's.")
    return [score for score, name in rows if name in ("", model.id)]


def _read(file: Path) -> Iterator[_Answer]:
    if file.suffix.lower() == ".json":
        rows = json_rows(file)
    else:
        table = read_table(file, ["score"], ["threshold", "model_id"])
        rows = ((f"{file}, line {row.line}", row.cells) for row in table)
    for place, cells in rows:
        score, threshold = (read_number(cells.get(column), place) for column in ("score", "threshold"))
        yield _Answer(score, threshold, str(cells.get("model_id") or "").lower())
