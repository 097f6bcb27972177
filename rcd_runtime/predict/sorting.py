"""Copying or linking photos into a folder for each answer. No photo is ever moved or replaced."""

import filecmp
import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from uuid import uuid4

from rcd_runtime.data.keys import KEY_PREFIX, file_key, key_in
from rcd_runtime.images.files import file_digest
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import PARTIAL_SUFFIX, is_descriptor, naming_failures

_VERDICT_FOLDERS = ("unknown", "unsure")
# What some system refuses in a name, a first dot, which would hide the folder, and a last dot or space.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|%(?=[0-9A-F]{2})|^\.|[. ]$')
_LONGEST_NAME_BYTES = 200


def sort_into(predictions: Iterable[Prediction], folder: str | Path, link: bool = False) -> Counter[str]:
    """Put each photo into `folder`/ANSWER, as a copy or a symbolic link.

    Args:
        predictions: What a model's `predict` or `stream` gave for image files.
        folder: It gets a folder for each class, and `unknown` and `unsure`. No file in it is replaced.
        link: Make symbolic links in the place of copies.

    Returns:
        How many were "placed", were "there already", or were "left out" as unreadable, as no file, or because
        another photo has taken the path since it was answered.
    """
    return Counter(place(prediction, Path(folder).expanduser(), link) for prediction in predictions)


def place(prediction: Prediction, folder: Path, link: bool) -> str:
    """Sort one photo, and say what became of it. A name that another photo has taken gains part of the digest."""
    if prediction.error or prediction.path is None or is_descriptor(prediction.path):
        return "left out"
    photo, home = Path(prediction.path), folder / folder_name(prediction)
    if not photo.is_file() or key_in(prediction.key) not in (None, file_key(photo)):
        return "left out"
    home.mkdir(parents=True, exist_ok=True)
    for digits in (0, 8, 40):
        target = home / _name(photo, file_digest(photo)[:digits])
        if not os.path.lexists(target) and _create(photo, target, link):
            return "placed"
        if target.is_file() and (target.samefile(photo) or filecmp.cmp(photo, target, shallow=False)):
            return "there already"
    raise RCDError(f"Cannot sort {photo}: other files in {home} have every name that it could take.")


def remove_link(outdated: Prediction, folder: Path) -> None:
    """Take away the link that an answer made, once its photo has left that path, since it would show the next one."""
    photo, digest = Path(outdated.path or ""), (outdated.key or "").removeprefix(KEY_PREFIX)
    for link in (folder / folder_name(outdated) / _name(photo, digits) for digits in ("", digest[:8])):
        if link.is_symlink() and link.readlink() == photo.resolve():
            link.unlink()


def _name(photo: Path, digits: str) -> str:
    return f"{_cut(photo.stem)}-{digits}{photo.suffix}" if digits else photo.name


def folder_name(prediction: Prediction) -> str:
    """The class as one safe name, or the verdict of a photo that got no class.

    >>> [folder_name(Prediction("a.jpg", name, True)) for name in ("Sea gull", "../AC/DC", "Unsure")]
    ['Sea gull', '%2E.%2FAC%2FDC', 'Unsure (class)']
    """
    if prediction.prediction is None:
        return prediction.verdict
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", prediction.prediction)
    if _cut(name) != name:
        return f"{_cut(name)}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
    return f"{name} (class)" if name.casefold() in _VERDICT_FOLDERS else name


def _cut(name: str) -> str:
    return os.fsencode(name)[:_LONGEST_NAME_BYTES].decode(errors="ignore")


def _create(photo: Path, target: Path, link: bool) -> bool:
    """Make `target` appear whole, unless another process has just taken the name."""
    partial = target.with_name(f".{uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with naming_failures(target):
            if link:
                target.symlink_to(photo.resolve())
                return True
            shutil.copy2(photo, partial)
            try:
                os.link(partial, target)
            except OSError:  # The name is taken, or this is a memory card, which has no hard links.
                target.touch(exist_ok=False)
                partial.replace(target)
        return True
    except FileExistsError:
        return False
    finally:
        partial.unlink(missing_ok=True)
