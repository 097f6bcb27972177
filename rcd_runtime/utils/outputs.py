"""The one rule for whether a file may be replaced: only if it is the same command's earlier output, unchanged since.

What we wrote is known from a hidden record: one beside each single output, and one in each folder of outputs. A file
without a record, such as one from an earlier version, is ours only if its kind recognises its contents.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rcd_runtime.images.files import file_digest
from rcd_runtime.scan import is_image
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import hidden_beside, is_stream, refuse_read_only, replacing, write_json
from rcd_runtime.utils.tabular import read_json

RECORD_NAME = ".written_by_rcd"
_MODEL_ENDINGS = (".onnx", ".onnx.data", ".pth", ".safetensors")


class OutputKind(NamedTuple):
    """What one command writes.

    Args:
        command: As messages name it, such as "rcd predict".
        recognises: Whether a file that no record accounts for is, by its contents, such an output as it was written.
        suffix: The extension of an output that is itself an image or a model.
        model: Tells models apart, if one model's output must not replace another's.
    """

    command: str
    recognises: Callable[[Path], bool]
    suffix: str = ""
    model: str = ""


class Record(NamedTuple):
    """Who wrote a file, and its digest. The digest of the version before is kept too, in case a kill left that one."""

    command: str
    sha256: Sequence[str]
    model: str = ""


def why_not_replace(path: Path, kind: OutputKind, record: Record | None) -> str | None:
    """The end of a sentence that says why this file must stay, or None if `kind` may replace it."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    is_as_recorded = record is not None and path.is_file() and file_digest(path) in record.sha256
    if record and record.command == kind.command:
        if not is_as_recorded:
            return f"which was changed after {kind.command} wrote it"
        return None if record.model == kind.model or kind.recognises(path) else "which holds another model"
    if record and is_as_recorded:
        return f"which {record.command} wrote"
    return None if kind.recognises(path) else f"which {kind.command} did not write, or which was changed since"


def check_output(path: Path, kind: OutputKind, overwrite: bool = False) -> None:
    """Raise `RCDError` unless `kind` may write this single file. Call it before the work, to refuse early.

    Args:
        path: The output. A link is followed, and a pipe or a device is always allowed.
        kind: What will be written.
        overwrite: Allow any file, short of a photo or a part of a model.
    """
    if is_stream(path) and not path.is_dir():
        return
    target = Path(os.path.realpath(path))
    name = target.name.lower()
    is_photo_or_model = is_image(target) or name.endswith(_MODEL_ENDINGS) or (name == "model.json" and target.exists())
    if path.is_dir() or (is_photo_or_model and not (kind.suffix and name.endswith(kind.suffix))):
        raise RCDError(
            f"--out must name a file for the results, and {path} is a folder, an image or a part of a model."
        )
    refuse_read_only(path)
    record = _record_of(path)
    # An image is somebody's photo, unless this command once wrote a picture under that name.
    is_photo = is_image(target) and not (record and record.command == kind.command)
    if (is_photo or not overwrite) and (cause := why_not_replace(path, kind, record)):
        remedy = "Choose another name" + (": no option replaces a photo" if is_photo else ", or pass --overwrite")
        raise RCDError(f"This would replace {str(path)!r}, {cause}. {remedy}.")


@contextmanager
def writing_output(path: Path, kind: OutputKind, overwrite: bool = False, extends: str = "") -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is written, if `check_output` allows that by then.

    Args:
        path: The output.
        kind: What is written.
        overwrite: As for `check_output`.
        extends: The digest of a version of the file that the new one holds whole. Replacing that version loses
            nothing, but if it had been edited, the new one counts as edited too.
    """
    if is_stream(path):
        check_output(path, kind)
        yield path
        return
    with replacing(path) as partial:
        yield partial
        before = file_digest(path) if path.is_file() else None
        check_output(path, kind, overwrite or before == extends)
        digests = [file_digest(partial)]
        if why_not_replace(path, kind, _record_of(path)):
            digests = [] if before == extends else digests
        elif before and before not in digests:
            digests.append(before)
        record = hidden_beside(path, RECORD_NAME)
        record.unlink(missing_ok=True)  # It may be another user's, or a link.
        write_json(record, Record(kind.command, digests, kind.model)._asdict())


def _record_of(path: Path) -> Record | None:
    with suppress(OSError, ValueError, TypeError):
        return Record(**read_json(hidden_beside(path, RECORD_NAME), "Delete it."))
    return None
