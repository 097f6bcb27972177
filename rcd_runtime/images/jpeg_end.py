"""Reading a JPEG file that lacks only its end marker, as some cameras and interrupted copies leave it."""

import io
import re
from collections.abc import Callable
from typing import IO

from PIL import Image

_END = b"\xff\xd9"
# Within picture data, 0xFF is followed by 0x00, by a restart marker or by more 0xFF.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_BETWEEN_SCANS = (b"\xff\xc4", b"\xff\xda", b"\xff\xdd")
_FILLERS = (b"", b"\x5a\xa5\x3c" * 32)


def with_end_marker(content: bytes, identify: Callable[[IO[bytes]], Image.Image]) -> bytes | None:
    """The file with a proper end, or None if any of its picture is missing.

    A decoder makes up what is missing without a word. So the file is decoded with two different fillers before the
    marker: if both give one picture, none of it came from a filler.
    """
    file = io.BytesIO(content)
    is_progressive = identify(file).info.get("progressive")
    end = file.tell()
    while marker := _MARKER.search(content, end):
        if not is_progressive or marker[0] not in _BETWEEN_SCANS:
            break
        end = marker.end() + max(2, int.from_bytes(content[marker.end() : marker.end() + 2], "big"))
    body = content[: marker.start()] if marker else content
    if end >= len(body):
        return None
    try:
        pictures = {hash(identify(io.BytesIO(body + filler + _END)).tobytes()) for filler in _FILLERS}
    except OSError:
        return None
    return body + _END if len(pictures) == 1 else None
