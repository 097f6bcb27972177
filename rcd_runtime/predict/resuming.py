"""Keeping the answers of a long `predict`, so that it can go on after any kind of stop.

Each run appends its answers to a hidden journal of its own beside the output, and writes the output only at its end.
"""

import glob
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from rcd_runtime.images.files import file_digest
from rcd_runtime.predict.answer_files import read_answers
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import encodable, hidden_beside, naming_failures

_SUFFIX = ".unfinished"
_AFRESH = "Choose another --out, or pass --overwrite in the place of --resume to start again."


@dataclass
class Earlier:
    """What earlier runs answered."""

    reusable: dict[str, Prediction] = field(default_factory=dict)
    """By path, the answers for photos that were read and have not changed since."""
    others: list[Prediction] = field(default_factory=list)
    """The rows of a finished file whose photos are not asked for this time."""
    output_digest: str = ""
    """The digest of the output, if it was read. Writing that version again loses nothing."""


@contextmanager
def journalled(
    predictions: Iterable[Prediction], out: Path, settings: dict[str, str], resumes: bool
) -> Iterator[Iterator[Prediction]]:
    """Store every prediction in a new journal as it comes, and then yield them as they are read back.

    If the block ends well, this journal and all earlier ones of `out` are deleted.
    """
    prefix = hidden_beside(out, ".")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    earlier = _journals(out)
    try:
        descriptor, name = tempfile.mkstemp(_SUFFIX, prefix.name, prefix.parent)
    except OSError as error:
        error.filename = str(out)
        raise
    with naming_failures(out), open(descriptor, "w+b") as file:
        # The time is the file system's, as that of the photos is.
        _append(file, {"settings": settings, "resumes": resumes, "started": os.fstat(descriptor).st_mtime_ns})
        for prediction in predictions:
            _append(file, vars(prediction))
        file.seek(0)
        file.readline()
        yield (Prediction(**json.loads(line)) for line in file)
    for path in (*earlier, Path(name)):
        path.unlink(missing_ok=True)


def earlier_answers(out: Path, style: str, settings: dict[str, str], paths: Iterable[str]) -> Earlier:
    """The answers in the journals of `out`, and in `out` itself unless a stopped run was about to replace it."""
    asked, earlier = {encodable(path): path for path in paths}, Earlier()
    headers = {path: header for path in _journals(out) if (header := next(_lines(path), None))}
    ours = {path: header for path, header in headers.items() if header["settings"] == settings}
    if headers and not ours:
        then = next(iter(headers.values()))["settings"]
        changes = "; ".join(
            f"{key} {then.get(key)}, now {now}" for key, now in settings.items() if then.get(key) != now
        )
        raise RCDError(f"{out} was begun with other settings ({changes}). {_AFRESH}")

    def reuse(row: Prediction, since: int) -> None:
        path = asked.get(encodable(row.path or ""))
        if path is None or row.score is None:
            return
        with suppress(OSError):
            if max((status := os.stat(path)).st_mtime_ns, status.st_ctime_ns) <= since:
                earlier.reusable[path] = replace(row, path=path)

    if all(header["resumes"] for header in ours.values()) and out.exists() and (status := out.stat()).st_size:
        earlier.output_digest = file_digest(out)
        for row in _finished_rows(out, style, settings["model"]):
            if encodable(row.path or "") in asked:
                reuse(row, status.st_mtime_ns)
            else:
                earlier.others.append(row)
    for path, header in ours.items():
        for entry in _lines(path):
            if "path" in entry:
                reuse(Prediction(**entry), header["started"])
    return earlier


def _journals(out: Path) -> list[Path]:
    prefix = hidden_beside(out, ".")
    return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}*{_SUFFIX}"))


def _append(file: IO[bytes], entry: dict[str, Any]) -> None:
    file.write(json.dumps(entry).encode() + b"\n")
    file.flush()


def _lines(journal: Path) -> Iterator[dict[str, Any]]:
    """A journal's entries, up to the one that a kill or a power cut left incomplete."""
    with journal.open("rb") as file, suppress(ValueError):
        yield from map(json.loads, file)


def _finished_rows(out: Path, style: str, model_id: str) -> list[Prediction]:
    try:
        rows = read_answers(out, style, model_id)
    except RCDError as error:
        raise RCDError(f"{error} {_AFRESH}") from error
    if other := next((row for row in rows if row.model_id != model_id), None):
        raise RCDError(f"{out} holds answers of the model {other.model_id}, not {model_id}. {_AFRESH}")
    return rows
