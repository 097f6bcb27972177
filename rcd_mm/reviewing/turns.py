"""Sharing the model among the page's requests and the background work."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from rcd_runtime.data.names import portable
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.progress import log

Result = TypeVar("Result")


class Turns:
    """Runs one piece of work at a time, in the order of asking. A lock would let a busy loop keep all others out."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "rcd-review")

    def run(self, work: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        try:
            turn = self._worker.submit(work, *arguments, **options)
        except RuntimeError as error:  # It has been closed, or Python is ending.
            raise CancelledError from error
        return turn.result()

    def close(self) -> None:
        """Finish the work that has begun, which may be the writing of a model, and drop the rest."""
        self._worker.shutdown(cancel_futures=True)


def message_of(error: Exception) -> str:
    """What the page says of a failure. One that is no user's mistake also goes to the log, with its traceback."""
    if isinstance(error, RCDError | OSError):
        return portable(str(error))
    log.error(f"The review met a fault: {cause_of(error)}", exc_info=error)
    return f"This is a fault of rcd: {portable(cause_of(error))}"
