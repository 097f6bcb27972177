"""Opening, identifying and hashing image files, mending a JPEG that lacks its end marker, and making one to show."""

import hashlib
import io
import os
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import IO, TypeVar

from PIL import Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import is_descriptor

Fact = TypeVar("Fact")

# Not all that Pillow opens: for some formats, such as EPS, it runs another program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000")
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
}
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".3gp", ".flv", ".ogv", ".h264"),
}
A_VIDEO = "a video, and videos are not read; save its frames as images"
# MP4 and QuickTime, AVI, and Matroska or WebM.
_VIDEO_START = re.compile(rb"(?s).{4}ftyp(iso|mp4|avc|qt|M4V|3g)|RIFF.{4}AVI |\x1a\x45\xdf\xa3")
_SECONDS_TO_SETTLE = 3
_JPEG_QUALITY = 85

register_heif_opener()
Image.preinit()
_JPEG_END = b"\xff\xd9"
# Within picture data, 0xFF is followed by 0x00, by a restart marker or by more 0xFF.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_BETWEEN_SCANS = (b"\xff\xc4", b"\xff\xda", b"\xff\xdd")
_FILLERS = (b"", b"\x5a\xa5\x3c" * 32)


def suffix_of(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file does, or when a link is turned to another."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def until_the_file_changes(size: int) -> Callable[[Callable[..., Fact]], Callable[..., Fact]]:
    """Remember the last `size` results of a function whose first argument is a file's path."""

    def decorate(function: Callable[..., Fact]) -> Callable[..., Fact]:
        remembered = lru_cache(size)(lambda version, *arguments: function(*arguments))

        @wraps(function)
        def call(path: str | Path, *arguments: object) -> Fact:
            with reading(path):
                status = os.stat(path)
            # A file that changed a moment ago could change again within the same tick of its clock.
            if time.time() - max(status.st_mtime, status.st_ctime) <= _SECONDS_TO_SETTLE:
                return function(path, *arguments)
            return remembered(file_version(status), os.fspath(path), *arguments)

        return call

    return decorate


@until_the_file_changes(2**17)
def file_digest(path: str | Path) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal. It is remembered until the file changes.

    Args:
        path: The file. One that cannot be read raises `RCDError`.
    """
    digest = hashlib.sha256()
    with reading(path), open_file(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def read_file(path: str | Path) -> bytes:
    with reading(path), open_file(path) as file:
        limits.IMAGE_FILE.check(path)  # Whatever its extension, since all of it goes into memory.
        return file.read()


class FileInMemory(io.BytesIO):
    """What a file held when it was read, under its path as the `name`."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(read_file(path))
        self.name = os.fspath(path)


def starts_like_an_image(path: str | Path) -> bool:
    """Whether Pillow finds the header of a supported format in this file."""
    try:
        with open_file(path) as file:
            identify(file)
    except Exception:
        return False
    return True


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any failure in the block into a message that names the image."""
    try:
        yield
    except RCDError:
        raise
    except Exception as error:  # Decoders answer a damaged file with anything from SyntaxError to struct.error.
        raise RCDError(f"Cannot read {name}: {_cause(error)}.") from error


def open_file(path: str | Path) -> IO[bytes]:
    """Open a plain file, or a pipe from the shell. Any other pipe or device could keep us waiting for ever."""
    mode = os.stat(path).st_mode
    if suffix_of(path) in VIDEO_SUFFIXES:
        raise ValueError(f"it is {A_VIDEO}")
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        return open(limits.IMAGE_FILE.check(path) if suffix_of(path) in IMAGE_SUFFIXES else path, "rb")
    if is_descriptor(path):
        return io.BytesIO(limits.IMAGE_FILE.read(path))
    raise ValueError("it is a pipe or a device, not a file")


def identify(file: IO[bytes]) -> Image.Image:
    """Read an image's header as `Image.open` does, but without Pillow's limit on pixels.

    That limit refuses a 200-megapixel phone photo, and is the host program's to set. `MAX_PIXELS` is ours.
    """
    start = file.read(16)
    if not start:
        raise ValueError("the file is empty")
    for name in FORMATS:
        if name not in Image.OPEN:
            Image.init()
        opener, accepts = Image.OPEN.get(name, (None, None))
        # In the place of True, a format that this Pillow cannot decode answers with a text.
        if opener and accepts and accepts(start) is True:
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return opener(file, "")
    raise ValueError(f"it is {A_VIDEO}") if _VIDEO_START.match(start) else UnidentifiedImageError


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return "it is larger than Pillow's MAX_IMAGE_PIXELS allows for this format; scale it down"
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or not an image in a supported format"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def as_jpeg(image: Image.Image, longest_side: int = 1800) -> bytes:
    """An RGB image for a page. The image itself is shrunk."""
    image.thumbnail((longest_side, longest_side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()


def with_end_marker(content: bytes) -> bytes | None:
    """A JPEG file with a proper end, as some cameras fail to write it, or None if any of its picture is missing.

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
        pictures = {hash(identify(io.BytesIO(body + filler + _JPEG_END)).tobytes()) for filler in _FILLERS}
    except OSError:
        return None
    return body + _JPEG_END if len(pictures) == 1 else None
