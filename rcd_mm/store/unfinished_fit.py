"""Where a fit trains: a hidden folder inside the model's, so that any model there stays as it is until the end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rcd_mm.store.checkpoints import remove_checkpoints
from rcd_mm.store.model_files import holds_model
from rcd_mm.store.model_folder import load_model
from rcd_mm.store.ownership import POINTER_FILE, claim, latest_checkpoint, own_files, remove
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes, write_text

_FOLDER = ".unfinished_fit"
_REQUEST_FILE = "request"
_FORMAT_1 = "# begun by the first release"
_FORMAT_1_MARKER = "unfinished_fit.py"


class UnfinishedFit:
    """The work in progress in `out`, which the caller holds. A request is a text that says what is fitted."""

    def __init__(self, out: Path) -> None:
        self.folder = out / _FOLDER
        self._request_file = self.folder / _REQUEST_FILE
        if _FORMAT_1_MARKER in own_files(out):
            self._move_format_1_run_here(out)

    def is_format_1(self, or_finished: bool) -> bool:
        """Whether a release of format 1 began this fit or, with `or_finished`, wrote the model beside it."""
        out = self.folder.parent
        # Such a model has no recipe, even after `calibrate` has saved it in a later format.
        is_finished = or_finished and holds_model(out) and load_model(out)[1].recipe is None
        return is_finished or self._stored_request() == _FORMAT_1

    def began_with(self, setting: str) -> bool | None:
        """Whether the config of the network in progress has this text, or None if no network is in progress."""
        request = self._stored_request() or ""
        return setting in request if "train_dataloader" in request else None

    def was_started(self, request: str) -> bool:
        """Whether there is work to go on with: a checkpoint, which knows its own run, or this very request."""
        return latest_checkpoint(self.folder) is not None or self._stored_request() == request

    @contextmanager
    def workplace(self, request: str, is_format_1: bool) -> Iterator[Path]:
        """Yield the folder to train in. It stays after an interruption, and after a refusal if it holds training."""
        earlier = self._stored_request()
        write_text(self._request_file, _FORMAT_1 if is_format_1 else request)
        try:
            yield self.folder
        except RCDError:
            if earlier is not None:
                write_text(self._request_file, earlier)
            elif latest_checkpoint(self.folder) is None:
                self._discard()
            raise
        self._discard()

    def _stored_request(self) -> str | None:
        return self._request_file.read_bytes().decode() if self._request_file.is_file() else None

    def _discard(self) -> None:
        # These two come first, so that what a kill leaves of the rest does not pass for work to go on with.
        for name in (POINTER_FILE, _REQUEST_FILE):
            (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def _move_format_1_run_here(self, out: Path) -> None:
        """Take over a fit of format 1, which trained in the model's folder itself."""
        latest = latest_checkpoint(out)
        if latest and latest.name in own_files(out) and latest.is_file():
            write_text(self._request_file, _FORMAT_1)
            claim(self.folder, [latest.name, POINTER_FILE])
            write_bytes(self.folder / latest.name, latest.read_bytes())
            write_text(self.folder / POINTER_FILE, latest.name)
            remove_checkpoints(out)
        remove(out, [_FORMAT_1_MARKER])
