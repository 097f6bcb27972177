"""What the readers of label files take and give, and their registry."""

import codecs
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rcd_runtime.data.labels.sheets import Sheet, csv_sheet, records_sheet
from rcd_runtime.images.decoding import Box
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.tabular import read_limited, text_lines

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".json", *JSON_LINES_SUFFIXES)
"""The files that are tried when a folder is given."""


class NoLabelsError(RCDError):
    """A file lists no labelled image that is here. In a folder, that does not spoil the other label files."""


class NoImagesError(NoLabelsError):
    """A file is meant to hold labels, but is empty or none of its images is here."""


class Row(NamedTuple):
    """One image, or one box in it, as the file has it."""

    line: int
    path: str
    names: tuple[str, ...]
    """Its labels. Only a row with exactly one is used."""
    part: str = ""
    group: str = ""
    box: Box | None = None


class Trust(IntEnum):
    """How sure it is that a file which lies in a folder holds that folder's labels."""

    GUESSED = 0
    """No column has a usual name for labels."""
    NAMED = 1
    EXPORTED = 2
    """A labelling tool wrote it."""


@dataclass
class Labels:
    """What a reader found in a file."""

    format: str
    """For messages, such as "COCO's JSON"."""
    rows: list[Row]
    taken: list[str] = field(default_factory=list)
    """Where each thing came from, such as "labels from 'breed'"."""
    ignored: list[str] = field(default_factory=list)
    """The columns or fields that were not used."""
    notes: list[str] = field(default_factory=list)
    trust: Trust = Trust.NAMED
    unit: str = "line"
    """What a row's `line` counts."""
    is_literal: bool = False
    """Whether this is our own `path,label` file, in which nothing is inferred from the images' folders."""
    holds_votes: bool = False
    """Whether rows that disagree on an image are normal, and leave the image out rather than stop the reading."""


@dataclass
class LabelFile:
    """A file that may hold labels. Each view of it is made once, however many readers look."""

    path: Path
    columns: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def content(self) -> bytes:
        return read_limited(self.path)

    def lines(self) -> Iterator[tuple[int, str]]:
        """The number and the text of each line that is not blank."""
        numbered = enumerate(map(str.strip, text_lines(self.path, self.content)), start=1)
        return ((number, line) for number, line in numbered if line)

    @property
    def is_blank(self) -> bool:
        return not self.content.lstrip(codecs.BOM_UTF8 + b" \t\r\n")

    @cached_property
    def is_json(self) -> bool:
        return self.path.suffix.lower() in (".json", *JSON_LINES_SUFFIXES)

    @cached_property
    def json(self) -> Any:
        """The value of a JSON file, the list of a file of JSON lines, or else None."""
        if self.path.suffix.lower() in JSON_LINES_SUFFIXES:
            return [self._parsed(line, f"{self.path}, line {number},") for number, line in self.lines()]
        return self._parsed(self.content, str(self.path)) if self.is_json else None

    @cached_property
    def sheet(self) -> Sheet | None:
        """The file as a table, if it is a CSV file or a list of JSON objects."""
        if self.is_json:
            return records_sheet(self.path, self.json)
        return csv_sheet(self.path, self.content, self.columns)

    @staticmethod
    def _parsed(text: str | bytes, where: str) -> Any:
        try:
            return json.loads(text)
        except UnicodeDecodeError as error:
            raise RCDError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error
        except ValueError as error:
            raise RCDError(f"{where} is not valid JSON ({error}). Export it again.") from error


Reader = Callable[[LabelFile], Labels | None]
READERS: list[tuple[int, Reader]] = []


def reader(order: int = 0) -> Callable[[Reader], Reader]:
    """Register a function that returns a file's `Labels`, or None if the file is of another format.

    Readers are tried from the lowest `order` up, so one that takes many kinds of file has a high one.
    """

    def register(read: Reader) -> Reader:
        READERS.append((order, read))
        READERS.sort(key=lambda entry: entry[0])
        return read

    return register
