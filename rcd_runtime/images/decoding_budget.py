"""A cap on the pixels that all threads decode at once, and so on the memory that decoding takes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PIXELS_AT_ONCE = 64_000_000
"""An image that is larger than this is decoded alone."""


class _Budget:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.taken, self.freed = 0, threading.Condition()


_budget = _Budget()
if hasattr(os, "register_at_fork"):
    # A loader's worker inherits none of the threads that would give their pixels back.
    os.register_at_fork(after_in_child=_budget.reset)


@contextmanager
def room_to_decode(pixels: int) -> Iterator[None]:
    """Wait until this many more pixels fit under the cap."""
    with _budget.freed:
        _budget.freed.wait_for(lambda: not _budget.taken or _budget.taken + pixels <= PIXELS_AT_ONCE)
        _budget.taken += pixels
    try:
        yield
    finally:
        with _budget.freed:
            _budget.taken -= pixels
            _budget.freed.notify_all()
