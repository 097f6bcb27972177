"""Finding the images under a folder."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rcd_runtime.data.names import quoted
from rcd_runtime.images.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, starts_like_an_image, suffix_of
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.progress import log

# A camera's raw file starts like a TIFF, but Pillow would read only its thumbnail.
_RAW_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".sr2", ".pef"),
    *(".srw", ".3fr", ".erf", ".iiq", ".raf", ".orf", ".rw2"),
}
_SYSTEM_NAMES = {
    *("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "@__thumb", "@recycle", "#recycle", "#snapshot", "__pycache__"),
}
_CAUSE_BY_SUFFIX = {
    **dict.fromkeys(VIDEO_SUFFIXES, "videos, which are not read"),
    **dict.fromkeys(_RAW_SUFFIXES, "a camera's raw files, which are not read"),
}


@dataclass
class Listing:
    """What lies under a folder, as sorted paths relative to it, with forward slashes."""

    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)
    """Links that were not followed, since they lead to a folder that is listed already or lies above the root."""
    hidden: list[str] = field(default_factory=list)
    """Hidden files and folders, and those that operating systems leave behind. No such folder is entered."""


def list_folder(root: str | Path, stands_alone: Callable[[str], bool] = lambda name: False) -> Listing:
    """List sub-folders and links, past hidden files and those that operating systems leave behind.

    Each folder is listed once, and under its own name if it has one here.

    Args:
        root: The folder.
        stands_alone: Given a top folder's name, whether to list it whole even where it shares folders with another,
            as when `val` is a link to `test`.
    """
    listing = Listing()
    real_root = Path(os.path.realpath(root))
    above = {str(real_root), *map(str, real_root.parents)}
    entered: set[tuple[str, str]] = set()
    waiting = deque([""])
    while waiting:
        folder = waiting.popleft()
        top = folder.partition("/")[0]
        place = (top if stands_alone(top) else "", os.path.realpath(os.path.join(root, folder)))
        if folder and (place in entered or place[1] in above):
            listing.repeats.append(folder)
            continue
        entered.add(place)
        listing.folders += [folder] if folder else []
        for child in _children(os.path.join(root, folder) if folder else os.fspath(root)):
            path = f"{folder}/{child.name}" if folder else child.name
            if child.name.startswith(".") or child.name.lower() in _SYSTEM_NAMES:
                listing.hidden.append(path)
            # DirEntry.is_dir saves a system call, but raises on a link that points at itself.
            elif child.is_symlink() and os.path.isdir(child):
                waiting.append(path)  # Links wait until all real folders are listed.
            elif not child.is_symlink() and child.is_dir():
                waiting.appendleft(path)
            else:
                (listing.images if is_image(child.path) else listing.other_files).append(path)
    for paths in vars(listing).values():
        paths.sort(key=lambda path: path.split("/"))
    return listing


def _children(folder: str) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda child: child.name)
    except OSError as error:
        raise RCDError(f"Cannot list the folder {folder}: {error.strerror}.") from error


def unread_media(listing: Listing) -> dict[str, str]:
    """The files that show pictures and are not read, each with words that say so and follow "Left out"."""
    return {path: cause for path in listing.other_files if (cause := _CAUSE_BY_SUFFIX.get(suffix_of(path)))}


def images_under(folder: str | Path) -> list[str]:
    """The images of `list_folder`, with a warning of any videos and raw files."""
    listing = list_folder(folder)
    unread = unread_media(listing)
    for cause in dict.fromkeys(unread.values()):
        paths = [path for path in unread if unread[path] == cause]
        log.warning(f"Left out {cause} ({len(paths):,}), in {folder}: {quoted(paths)}.")
    return listing.images


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_image(path: str | Path) -> bool:
    """Tell an image by its extension, so that a damaged image is reported, and failing that by its content."""
    suffix = suffix_of(path)
    return suffix in IMAGE_SUFFIXES or (suffix not in _RAW_SUFFIXES and starts_like_an_image(path))


def find_images(paths: Iterable[str | Path]) -> list[str]:
    """The paths of images, in order.

    Args:
        paths: Files, which are taken as they are, and folders, which are searched at any depth.
    """
    found = []
    for path in map(str, paths):
        if os.path.isdir(path):
            found += [os.path.join(path, image) for image in images_under(path)]
        elif os.path.lexists(path):
            found.append(path)
        else:
            raise RCDError(f"There is no file or folder {path}.")
    return found
