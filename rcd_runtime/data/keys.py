"""How the files that we write name a photo by its contents, and how a photo is found again from that."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from rcd_runtime.data.samples import KEY_DIGITS, Sample
from rcd_runtime.scan import has_image_suffix
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import is_descriptor

KEY_COLUMN = "key"
KEY_PREFIX = "sha256:"
"""It keeps a spreadsheet from reading a key as a number, and tells our column from another that is called `key`."""
MOST_LISTED_FILES = 200_000
MOST_SEARCHED_BYTES = 5 * 10**9

_DIGITS = re.compile(rf"[0-9a-f]{{{KEY_DIGITS}}}")


def key_text(key: int) -> str:
    """A `Sample.key` as files hold it: the first digits of the photo's SHA-256.

    >>> key_text(0x12E45)
    'sha256:000000000012e45'
    """
    return f"{KEY_PREFIX}{key:0{KEY_DIGITS}x}"


def key_in(text: str | None) -> int | None:
    """The key in a cell, or None if it holds no whole one. Audits of 0.1.0 lack the prefix.

    >>> key_in("SHA256:00000000000000F"), key_in("00000000000000f"), key_in("1.2E+14"), key_in("")
    (15, 15, None, None)
    """
    digits = (text or "").strip().lower().removeprefix(KEY_PREFIX)
    return int(digits, 16) if _DIGITS.fullmatch(digits) else None


def file_key(path: str | os.PathLike) -> int | None:
    """The key of what a file holds now, or None if it cannot be read. A pipe has none, since it can be read once."""
    with suppress(RCDError):
        if os.path.isfile(path) and not is_descriptor(os.fspath(path)):
            return Sample(os.fspath(path)).key()
    return None


def find_by_key(
    keys: Collection[int], names: Collection[str], folders: Iterable[str], limited: bool = True
) -> dict[int, str]:
    """A file for each of these keys that is found under the folders.

    Args:
        keys: The photos to find.
        names: The names that their files once had. Such files are read first.
        folders: Where to look, the likeliest first.
        limited: Whether to list only `MOST_LISTED_FILES` under each, and read `MOST_SEARCHED_BYTES` under other names.
    """
    found: dict[int, str] = {}
    for path in _likeliest_first(names, folders, limited) if keys else ():
        if (key := file_key(path)) is not None and key in keys:
            found.setdefault(key, path)
            if len(found) == len(keys):
                break
    return found


def _likeliest_first(names: Collection[str], folders: Iterable[str], limited: bool) -> Iterator[str]:
    listed: set[str] = set()
    renamed, size = [], 0
    for folder in folders:
        for path in islice(_files_under(folder, listed), MOST_LISTED_FILES if limited else None):
            if os.path.basename(path).strip() in names:
                yield path
            elif has_image_suffix(path):
                renamed.append(path)
    for path in filter(os.path.isfile, renamed):
        if limited and (size := size + os.path.getsize(path)) > MOST_SEARCHED_BYTES:
            return
        yield path


def _files_under(top: str, listed: set[str]) -> Iterator[str]:
    """The visible files, past folders that are `listed` already or may not be read."""
    for folder, below, names in os.walk(top):
        is_new = folder not in listed
        listed.add(folder)
        below[:] = sorted(name for name in below if is_new and not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(names) if is_new and not name.startswith("."))
