"""The CSV file of a review's decisions. It is the only record of them, so tabs, reviews and editors can share it."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from rcd_runtime.data.catalogue import TRAIN, class_name
from rcd_runtime.data.labels.tables import names_in
from rcd_runtime.data.meanings import means_not_labelled
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import remove_partials, write_bytes
from rcd_runtime.utils.tabular import csv_text, read_limited, read_table

COLUMNS = ("path", "label")
LONGEST_LABEL = limits.NAME_LENGTH.most
_SECONDS_TO_WAIT = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\ud800-\udfff]")

Labels = dict[str, str]
"""By a photo's `location`, its class or "unknown"."""


def locator() -> Callable[[str], str]:
    """A function that spells a file's place in one way, whatever links lead to its folder."""
    real_folder = lru_cache(maxsize=None)(os.path.realpath)

    def location(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    return location


def fits_in_a_row(path: str) -> bool:
    """Whether a file's name would be read from a CSV file as it was written."""
    return not _CONTROL_CHARACTER.search(path) and path == path.rstrip() and "\\" not in path.replace(os.sep, "/")


def clean_label(text: str) -> str:
    """A typed label as `fit` and `update` will read it.

    >>> clean_label("  sea   gull "), clean_label("UNKNOWN")
    ('sea gull', 'unknown')
    """
    label = " ".join(text.split())
    if not 0 < len(label) <= LONGEST_LABEL or _CONTROL_CHARACTER.search(label):
        raise RCDError(f"A class needs a name of 1 to {LONGEST_LABEL} visible characters; got {text[:40]!r}.")
    if means_not_labelled(label):
        raise RCDError(f"A label file reads {label!r} as no label. Choose another name, or withdraw the decision.")
    if not _is_one_name(label):
        raise RCDError(f"A label file reads {label!r} as a list of labels. Name the class without the brackets.")
    return class_name(label)


def _is_one_name(label: str) -> bool:
    try:
        return names_in(label) == (label,)
    except ValueError:
        return False


class DecisionsFile:
    """Rows of `path,label`. Other columns, and rows on other photos, are kept."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        if self.path.exists() and not self.path.is_file():
            raise RCDError(f"The decisions need a CSV file, and {path} is not a file. Choose another with --decisions.")
        self._threads = threading.RLock()
        self._contents: bytes | None = None
        self._columns = list(COLUMNS)
        self._rows: dict[str, list[dict[str, str]]] = {}
        self._labels: Labels = {}
        self.labels()
        with self._locked():
            remove_partials(self.path)

    def labels(self) -> Labels:
        """What the file holds now. It is the same object for as long as the file is the same; do not change it."""
        with self._threads:
            contents = read_limited(self.path) if self.path.exists() else b""
            if contents != self._contents:
                self._read(has_rows=bool(contents.strip()))
                self._contents = contents
            return self._labels

    @contextmanager
    def changing(self) -> Iterator[tuple[Labels, dict[str, str | None]]]:
        """Yield the present labels and a place for changes, which are then saved. None withdraws a decision."""
        with self._locked():
            changes: dict[str, str | None] = {}
            yield self.labels(), changes
            if changes:
                self._write(changes)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._threads, FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=_SECONDS_TO_WAIT):
                yield
        except Timeout as error:
            raise RCDError(f"Another review holds {self.path}, and does not let go. Stop that one.") from error
        except OSError as error:
            raise RCDError(
                f"Cannot write {self.path}: {error.strerror}. Mend that, or choose another file with --decisions."
            ) from error

    def _read(self, has_rows: bool) -> None:
        table = read_table(self.path, COLUMNS, ("part",), all_columns=True) if has_rows else []
        rows, labels, location = defaultdict(list), {}, locator()
        for row in table:
            place = location(os.path.join(self.path.parent, row["path"].replace("\\", "/")))
            rows[place].append(row.cells)
            if row["label"]:
                labels[place] = class_name(" ".join(row["label"].split()))
        has_parts = any(row["part"] for row in table)
        self._columns = [name for name in table[0].cells if has_parts or name != "part"] if table else list(COLUMNS)
        self._rows, self._labels = dict(rows), labels

    def _write(self, changes: Mapping[str, str | None]) -> None:
        rows = dict(self._rows)
        for place, label in changes.items():
            old = rows.get(place) or [{"path": self._written(place), "part": TRAIN}]
            # A row that says more than the decision stays, without its label.
            kept = [row for row in old if label or any(row[name] for name in row.keys() - {*COLUMNS, "part"})]
            rows[place] = [row | {"label": label or ""} for row in kept]
        cells = ([row.get(name) for name in self._columns] for same in rows.values() for row in same)
        # Without the mark, Excel reads names outside ASCII wrongly, and saves them so.
        text = csv_text(self._columns, cells)
        contents = text.encode("utf-8" if text.isascii() else "utf-8-sig")
        write_bytes(self.path, contents)
        labels = {place: label for place, label in {**self._labels, **changes}.items() if label}
        self._contents, self._rows, self._labels = contents, rows, labels

    def _written(self, place: str) -> str:
        """The path from this file's folder if the photo lies below that, so that both can move together."""
        relative = place.removeprefix(os.path.join(self.path.parent, ""))
        return (f"./{relative}" if relative[0].isspace() else relative).replace(os.sep, "/")
