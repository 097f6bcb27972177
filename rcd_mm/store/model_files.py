"""Replacing a model's files so that, at every instant, the old model or the new one loads.

Each new file is first written whole under a hidden name, the description last. Renaming the weights is the one step
that changes models: a reader takes whichever description fits the weights that it finds. The next writer finishes or
undoes what a kill has left.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rcd_mm.store.ownership import claim, refuse_foreign, remove, writing_folder
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import PARTIAL_SUFFIX, naming_failures, written_beside

FORMAT_VERSION = 2
WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"
MODEL_FILES = (WEIGHTS_FILE, DESCRIPTION_FILE)
_STAGED_SUFFIX = ".rcd_next"
_READS_BESIDE_A_WRITER = 3


def _staged(folder: Path, name: str) -> Path:
    return folder / f".{name}{_STAGED_SUFFIX}"


def versions_of(folder: Path, name: str) -> list[Path]:
    """The file, and the new version of it that a kill may have kept from taking its place."""
    return [path for path in (folder / name, _staged(folder, name)) if path.is_file()]


def holds_model(folder: Path) -> bool:
    return (folder / WEIGHTS_FILE).is_file() and bool(versions_of(folder, DESCRIPTION_FILE))


@contextmanager
def writing_model(folder: Path, overwrite: bool) -> Iterator[None]:
    """Hold a folder that is new, empty or ours. A model in it is refused, unless `overwrite` is set."""
    with writing_folder(folder, overwrite):
        _settle(folder)
        refuse_foreign(folder, MODEL_FILES)
        if holds_model(folder) and not overwrite:
            raise RCDError(f"{folder} already holds a model. Choose another folder, or pass --overwrite.")
        yield


def replace_model_files(folder: Path, contents: Mapping[str, bytes | None]) -> None:
    """Put the weights, the description and any other files in place together. None deletes a file of ours."""
    written = {name: data for name, data in contents.items() if data is not None}
    _settle(folder)
    claim(folder, written)
    try:
        for name in sorted(written, key=lambda name: (name == DESCRIPTION_FILE, name != WEIGHTS_FILE)):
            # A link is replaced and not followed, since it may lead into another model or a download cache.
            with naming_failures(folder / name), written_beside(_staged(folder, name), like=folder / name) as partial:
                partial.write_bytes(written[name])
        _staged(folder, WEIGHTS_FILE).replace(folder / WEIGHTS_FILE)
    finally:
        _settle(folder)
    remove(folder, contents.keys() - written.keys())


def _settle(folder: Path) -> None:
    """Finish a replacement whose weights are in place, and undo any other."""
    description, weights = _staged(folder, DESCRIPTION_FILE), folder / WEIGHTS_FILE
    others = [path for path in folder.glob(f".*{_STAGED_SUFFIX}") if path != description]
    is_committed = description.is_file() and weights.is_file() and _staged(folder, WEIGHTS_FILE) not in others
    if is_committed and _fits(json.loads(description.read_bytes()), weights.read_bytes()):
        for path in (*others, description):
            path.replace(folder / path.name[1:].removesuffix(_STAGED_SUFFIX))
    else:
        for path in (description, *others):
            if path.exists():
                path.unlink()
    for partial in folder.glob(f".*{_STAGED_SUFFIX}.*{PARTIAL_SUFFIX}"):
        partial.unlink()


def read_model_files(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The description and the weights that belong to it. It needs no lock."""
    for _ in range(_READS_BESIDE_A_WRITER):
        weights = limits.ARRAY_FILE.read(folder / WEIGHTS_FILE)
        for path in versions_of(folder, DESCRIPTION_FILE):
            with suppress(FileNotFoundError):  # A writer has just renamed it.
                description = json.loads(limits.SETTINGS_FILE.read(path))
                if _fits(description, weights):
                    return description, weights
    raise RCDError(f"{WEIGHTS_FILE} is damaged, or belongs to another model. Copy both files again.")


def _fits(description: dict[str, Any], weights: bytes) -> bool:
    if description["format_version"] > FORMAT_VERSION:
        raise RCDError(
            f"its format is {description['format_version']}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade rcd_mm."
        )
    return zlib.crc32(weights) == description["weights_crc32"]
