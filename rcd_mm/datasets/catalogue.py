"""The images of a data set with their class names and parts, whatever its form on disk."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rcd_mm.datasets.names import UNKNOWN_NAME, match_names, portable

TRAIN, VAL, TEST = PARTS = ("train", "val", "test")
PART_BY_NAME = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VAL,
    "valid": VAL,
    "validation": VAL,
    "test": TEST,
    "testing": TEST,
}


class Entry(NamedTuple):
    """One image. In data without parts, `part` is `TRAIN`."""

    id: str
    path: str
    label: str
    part: str
    group: str = ""


@dataclass
class Catalogue:
    source: str
    """The folder or file, for messages."""
    entries: list[Entry]
    has_parts: bool = True
    notes: list[str] = field(default_factory=list)
    """What was passed over or reinterpreted in reading."""

    def __post_init__(self) -> None:
        self.entries = sorted(self.entries)

    def part(self, part: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.part == part]

    def class_names(self, *parts: str) -> list[str]:
        """The sorted classes of these parts, or of all."""
        return sorted({entry.label for entry in self.entries if entry.part in (parts or PARTS)} - {UNKNOWN_NAME})

    def rename(self, new_names: dict[str, str], *parts: str) -> None:
        self.entries = [
            entry._replace(label=new_names[entry.label])
            if entry.label in new_names and entry.part in (parts or PARTS)
            else entry
            for entry in self.entries
        ]

    def unify_spelling(self) -> None:
        """Let `test/Sea_Gull` be the class that `train/` calls `sea gull`."""
        for part, earlier in ((VAL, [TRAIN]), (TEST, [TRAIN, VAL])):
            pairs = match_names(self.class_names(part), self.class_names(*earlier))
            new_names = {name: partner for name, partner in pairs.items() if name != partner}
            self.notes += [f"The class {name!r} of {part} is read as {new!r}." for name, new in new_names.items()]
            self.rename(new_names, part)


def class_name(text: str) -> str:
    """The label that a folder's name or a CSV cell stands for."""
    return UNKNOWN_NAME if text.strip().casefold() == UNKNOWN_NAME else portable(text)


def portable_ids(paths: list[str]) -> list[str]:
    """Ids that are the same on every system, unless that would give two files one id."""
    ids = [portable(path) for path in paths]
    return ids if len(set(ids)) == len(ids) else paths
