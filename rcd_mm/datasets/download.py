"""Downloading a published data set. The work is done in a hidden folder, and the result appears by one rename."""

import os
import shutil
import tarfile
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub.file_download import http_get

from rcd_runtime.data.published import DATA_FOLDER, FINE_GRAINED, Archive, FineGrainedData
from rcd_runtime.images.files import file_digest
from rcd_runtime.utils.errors import RCDError, cause_of, suggest
from rcd_runtime.utils.progress import log, track
from rcd_runtime.version import __version__

# With another encoding, byte ranges and the checksum would not be those of the file.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"rcd_mm/{__version__}"}


def download(name: str, out: str | Path = DATA_FOLDER) -> Path:
    """Download, verify and unpack a data set, or go on with an interrupted download. No existing file is changed.

    Args:
        name: "aircraft" or "cub". "cars" has no public source, so it is only verified if it is there.
        out: The folder in which the data set gets a folder of its own. If `out` has that folder's name, it is that
            folder. The authors' archive is not downloaded again if it lies beside that folder.

    Returns:
        The data set's folder, which serves as `data_root`.
    """
    if name not in FINE_GRAINED:
        raise RCDError(f"There is no data set {name!r}.{suggest(name, FINE_GRAINED)} Take {', '.join(FINE_GRAINED)}.")
    data, out = FINE_GRAINED[name], Path(out).expanduser()
    folder = out if out.name == data.folder else out / data.folder
    if _is_downloaded(data, folder):
        return folder
    if data.archive is None:
        raise RCDError(
            f"{data.name} has no stable public source, so it cannot be downloaded. Get it from {data.origin}, and put "
            f"{data.layout} in {folder}."
        )
    target = folder.resolve()  # The folder may be a link to a larger disk.
    staging = target.with_name(f".{data.folder}.download")
    staging.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(staging / "lock", timeout=0):
            unpacked = _unpack(_fetch(data, data.archive, folder.parent, staging), staging / "unpacked") / data.folder
            _count_images(data, unpacked)
            if target.is_dir():
                target.rmdir()  # This fails if a file has appeared there meanwhile.
            unpacked.rename(target)
    except Timeout as error:
        raise RCDError(f"Another process is downloading {data.name} to {folder}. Wait for it.") from error
    shutil.rmtree(staging)
    return folder


def _is_downloaded(data: FineGrainedData, folder: Path) -> bool:
    """Whether the folder holds the whole data set. One that holds anything else is refused."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return False
    try:
        _count_images(data, folder)
    except RCDError as error:
        problem = str(error).partition(". ")[0].rstrip(".")
        raise RCDError(f"{problem}. Nothing was changed: move {folder} away, or choose another --out.") from error
    log.info(f"{data.name} is in {folder} already.")
    return True


def _count_images(data: FineGrainedData, folder: Path) -> None:
    entries = data.read(folder).entries
    found = sum(os.path.isfile(entry.path) for entry in entries)
    if found != (expected := data.archive.images if data.archive else len(entries)):
        raise RCDError(f"{folder} holds {found:,} of the {expected:,} images of {data.name}.")


def _fetch(data: FineGrainedData, archive: Archive, beside: Path, staging: Path) -> Path:
    """The archive with its checksum verified: the user's copy in `beside`, or else a download in `staging`."""
    name = archive.url.rpartition("/")[2]
    if (own := beside / name).is_file():
        if file_digest(own) == archive.sha256:
            log.info(f"Using {own}, which has the published checksum.")
            return own
        log.warning(f"{own} does not have the published checksum, so it is not used.")
    by_hand = f"download {archive.url} yourself, put it in {beside}, and run the command again"
    with (path := staging / name).open("ab") as file:
        if (done := file.tell()) < archive.size:
            resumed = f", of which {done / archive.size:.0%} is here already" if done else ""
            log.info(f"Downloading {archive.url} ({archive.size / 1e9:.1f} GB{resumed}).")
            try:
                http_get(archive.url, file, resume_size=done, headers=_HEADERS, displayed_filename=name)
            except Exception as error:  # The types of its errors depend on the HTTP client of its version.
                if isinstance(error, OSError) and error.errno:
                    raise
                raise RCDError(
                    f"Cannot download {data.name} ({cause_of(error)}). Run the same command to go on, or {by_hand}."
                ) from error
    log.info(f"Verifying the checksum of {name}.")
    if (digest := file_digest(path)) != archive.sha256:
        path.unlink()
        raise RCDError(
            f"The download of {data.name} has the SHA-256 {digest}, not {archive.sha256}, and was deleted. "
            f"Run the same command again, or {by_hand}."
        )
    return path


def _unpack(archive: Path, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with tarfile.open(archive) as tar:
            # The filter refuses devices, and paths and links that lead out of the folder.
            tar.extractall(folder, track(tar, f"Unpacking {archive.name}"), filter="data")
    except tarfile.TarError as error:
        raise RCDError(f"Cannot unpack {archive} ({cause_of(error)}).") from error
    return folder
