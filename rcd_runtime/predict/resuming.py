"""Keeping the answers of a long `predict`, so that it can go on after any kind of stop.

Each run appends its answers to a hidden journal of its own beside the output, and writes the output only at its end.
An answer belongs to the photo with its `key`, wherever that lies now.
"""

import glob
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from rcd_runtime.data.keys import file_key, key_in, key_text
from rcd_runtime.images.files import file_digest
from rcd_runtime.predict.answer_files import read_answers
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import encodable, hidden_beside, naming_failures
from rcd_runtime.utils.progress import track
from rcd_runtime.utils.threads import prefetched

_SUFFIX = ".unfinished"
_SAME_SCORE = 1e-5
_AFRESH = "Choose another --out, or pass --overwrite in the place of --resume to start again."


@dataclass
class Earlier:
    """What earlier runs answered."""

    reusable: dict[str, Prediction] = field(default_factory=dict)
    """By path, the answers for the photos that lie there now."""
    without_key: dict[str, Prediction] = field(default_factory=dict)
    """By path, the rows of a finished file that do not say which photo they are about."""
    outdated: list[Prediction] = field(default_factory=list)
    """The rows of a finished file whose photos have moved, or have given their paths to others."""
    others: list[Prediction] = field(default_factory=list)
    """The rows of a finished file whose photos are not asked for this time."""
    output_digest: str = ""
    """The digest of the output, if it was read. Writing that version again loses nothing."""

    def settled(self, fresh: Prediction) -> Prediction:
        """The new answer, or the row without a key if its score shows the same photo, since it may be corrected."""
        row = self.without_key.get(fresh.path or "")
        if row is None or row.score is None or fresh.score is None:
            return fresh
        is_same = math.isclose(row.score, fresh.score, rel_tol=_SAME_SCORE) and row.candidates == fresh.candidates
        return replace(row, path=fresh.path, key=fresh.key) if is_same else fresh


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
        _append(file, {"settings": settings, "resumes": resumes})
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

    finished: list[Prediction] = []
    if all(header["resumes"] for header in ours.values()) and out.exists() and out.stat().st_size:
        earlier.output_digest = file_digest(out)
        finished = _finished_rows(out, style, settings["model"])
    begun = [row for journal, header in ours.items() for row in _journal_rows(journal, header)]
    # The finished file comes last and so counts, since it may hold corrections.
    answered = [row for row in (*begun, *finished) if row.key and row.score is not None]
    by_key = {key_in(row.key): row for row in answered}
    by_place = {(encodable(row.path or ""), key_in(row.key)): row for row in answered}
    keys = track(prefetched(file_key, asked.values()), "Matching the photos", len(asked))
    keys_now = dict(zip(asked, keys, strict=True)) if answered else {}
    for name, key in keys_now.items():
        # Copies of a photo each keep their own row.
        if row := by_place.get((name, key)) or by_key.get(key):
            earlier.reusable[asked[name]] = replace(row, path=asked[name])

    asked_keys = set(keys_now.values())
    for row in finished:
        name, key = encodable(row.path or ""), key_in(row.key)
        now = key and (keys_now.get(name) or file_key(row.path or ""))
        if now != key and (now is not None or key in asked_keys):
            earlier.outdated.append(row)
        elif name not in asked:
            earlier.others.append(row)
        elif key is None:
            earlier.without_key[asked[name]] = row
    return earlier


def _journal_rows(journal: Path, header: dict[str, Any]) -> Iterator[Prediction]:
    """Its answers. Those of 0.1.0 have no key, and get one if neither the file nor a folder on its path has changed."""
    for row in (Prediction(**entry) for entry in _lines(journal) if entry.get("path")):
        if "started" not in header:
            yield row
            continue
        photo = Path(str(row.path))
        with suppress(OSError):
            statuses = [look(each) for each in (photo, *photo.parents[:-1]) for look in (os.stat, os.lstat)]
            is_unchanged = all(max(each.st_mtime_ns, each.st_ctime_ns) <= header["started"] for each in statuses)
            if is_unchanged and (key := file_key(photo)) is not None:
                yield replace(row, key=key_text(key))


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
