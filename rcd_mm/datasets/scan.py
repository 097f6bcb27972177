"""Finding the images under a folder."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rcd_mm.errors import RCDError

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
}
# A camera's raw file starts like a TIFF, but Pillow would read only its thumbnail.
_RAW_SUFFIXES = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".sr2", ".pef", ".srw", ".3fr", ".erf", ".iiq"}
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(?:hei[cx]|mif1|avif)", re.DOTALL
)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


@dataclass
class Listing:
    """What lies under a folder, as sorted paths relative to it, with forward slashes."""

    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


def list_folder(root: str | Path) -> Listing:
    """Walk sub-folders and links, past hidden files and those that operating systems leave behind."""
    listing = Listing()

    def walk(folder: str, prefix: str, ancestors: set[str]) -> None:
        real = Path(os.path.realpath(folder))
        if str(real) in ancestors:
            return
        ancestors = ancestors | {str(real), *map(str, real.parents)}
        try:
            with os.scandir(folder) as found:
                children = sorted(found, key=lambda child: child.name)
        except OSError as error:
            raise RCDError(f"Cannot list the folder {folder}: {error.strerror}.") from error
        for child in children:
            if child.name.startswith(".") or child.name.lower() in _SYSTEM_NAMES:
                continue
            # DirEntry.is_dir saves a system call, but raises on a link that points at itself.
            if os.path.isdir(child) if child.is_symlink() else child.is_dir():
                listing.folders.append(prefix + child.name)
                walk(child.path, f"{prefix}{child.name}/", ancestors)
            else:
                (listing.images if _is_image(child.path) else listing.other_files).append(prefix + child.name)

    walk(os.fspath(root), "", set())
    return listing


def _is_image(path: str) -> bool:
    """An image's extension is enough, so that a damaged image is reported. Any other file is judged by its content."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in _RAW_SUFFIXES or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return _IMAGE_SIGNATURE.match(file.read(12)) is not None
    except OSError:
        return False


def find_images(paths: Iterable[str | Path]) -> list[str]:
    """Each file as it is given, and the images under each folder."""
    found = []
    for path in map(str, paths):
        if os.path.isdir(path):
            found += [os.path.join(path, image) for image in list_folder(path).images]
        elif os.path.lexists(path):
            found.append(path)
        else:
            raise RCDError(f"There is no file or folder {path}.")
    return found
