"""The option `--columns`, with which a user settles how a label file is read."""

import os
import re
from collections.abc import Mapping

from rcd_runtime.utils.errors import RCDError, suggest

Columns = str | Mapping[str, str] | None

NONE = "none"
BOX_LAYOUTS = ("xyxy", "xywh", "cxcywh")
KEYS = ("path", "label", "part", "group", "attribute", "box", *BOX_LAYOUTS, "images")
_EXAMPLE = "path=filename,label=species"


def parse_columns(columns: Columns) -> dict[str, str]:
    """The choices by their keys. A column that is to be ignored has an empty name.

    >>> parse_columns("path=File name, label=Genus, species,part=none")
    {'path': 'File name', 'label': 'Genus, species', 'part': ''}
    """
    if isinstance(columns, str):
        pairs = [pair.partition("=") for pair in re.split(r"[,;](?=[^,;=]*=)", columns) if pair.strip()]
    else:
        pairs = [(str(key), "=", str(name)) for key, name in (columns or {}).items()]
    chosen: dict[str, str] = {}
    for written, equals, name in pairs:
        key, name = written.strip().casefold(), name.strip()
        if not equals or key not in KEYS or key in chosen:
            raise RCDError(
                f"--columns takes each of {', '.join(KEYS)} once, as in {_EXAMPLE}; got {written.strip()!r}."
                + (suggest(key, KEYS) if key not in KEYS else "")
            )
        chosen[key] = "" if name.casefold() == NONE else name
        if not chosen[key] and key not in ("part", "group", "box"):
            raise RCDError(f"--columns {key}= needs a name, as in {_EXAMPLE}.")
    if chosen.get("box") or len(chosen.keys() & {"box", *BOX_LAYOUTS}) > 1:
        raise RCDError(
            "--columns takes boxes in one of the forms xyxy=LEFT:TOP:RIGHT:BOTTOM, xywh=LEFT:TOP:WIDTH:HEIGHT and "
            "cxcywh=X:Y:WIDTH:HEIGHT, or with one column that holds all four. box=none ignores boxes."
        )
    if "images" in chosen:
        chosen["images"] = os.path.abspath(os.path.expanduser(chosen["images"]))
    return chosen


def wants_class_folders(columns: Columns) -> bool:
    """Whether this is `--columns none`, which passes over any label file in a folder."""
    return isinstance(columns, str) and columns.strip().casefold() == NONE


def columns_text(columns: Columns) -> str | None:
    """The choices as they are typed, and valid in any working directory."""
    if wants_class_folders(columns):
        return NONE
    return ",".join(f"{key}={name or NONE}" for key, name in parse_columns(columns).items()) or None
