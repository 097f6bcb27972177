"""Where a fit trains: a hidden folder inside the model's, so that any model there stays as it is until the end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rcd_mm.store.checkpoints import remove_checkpoints
from rcd_mm.store.ownership import POINTER_FILE, claim, latest_checkpoint, own_files, remove
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_bytes, write_text

_FOLDER = ".unfinished_fit"
_REQUEST_FILE = "request"
_FIRST_RELEASE = "# begun by the first release"
_RELEASED_MARKER = "unfinished_fit.py"


class UnfinishedFit:
    """The work in progress in `out`, which the caller holds. A request is the text of a fit's config."""

    def __init__(self, out: Path) -> None:
        self.folder = out / _FOLDER
        self._request_file = self.folder / _REQUEST_FILE
        if _RELEASED_MARKER in own_files(out):
            self._move_released_run_here(out)

    def is_first_release(self) -> bool:
        return self._stored_request() == _FIRST_RELEASE

    def was_started(self, request: str) -> bool:
        """Whether there is work to go on with: a checkpoint, which knows its own run, or this very request."""
        return latest_checkpoint(self.folder) is not None or self._stored_request() == request

    @contextmanager
    def workplace(self, request: str, is_first_release: bool) -> Iterator[Path]:
        """Yield the folder to train in. It stays after an interruption, and after a refusal if it holds training."""
        earlier = self._stored_request()
        write_text(self._request_file, _FIRST_RELEASE if is_first_release else request)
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

    def _move_released_run_here(self, out: Path) -> None:
        """Take over a fit of the first release, which trained in the model's folder itself."""
        latest = latest_checkpoint(out)
        if latest and latest.name in own_files(out) and latest.is_file():
            write_text(self._request_file, _FIRST_RELEASE)
            claim(self.folder, [latest.name, POINTER_FILE])
            write_bytes(self.folder / latest.name, latest.read_bytes())
            write_text(self.folder / POINTER_FILE, latest.name)
            remove_checkpoints(out)
        remove(out, [_RELEASED_MARKER])
