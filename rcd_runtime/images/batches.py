"""The one loop that turns images into batches of pixels, outside any data loader."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.threads import batched, live_batches, prefetched

Item = TypeVar("Item")

BATCH_SIZE = 32


@dataclass(frozen=True)
class Batch(Generic[Item]):
    items: list[Item]
    faults: list[RCDError | None]
    """For each item, why it could not be read."""
    readable: list[np.ndarray]
    """The pixels of the items that have no fault."""

    def whole(self) -> list[np.ndarray]:
        """The pixels of all items, for work that cannot go on without one. It raises the first fault."""
        if fault := next(filter(None, self.faults), None):
            raise fault
        return self.readable


def check_batch_size(size: int) -> None:
    if size < 1:
        raise RCDError(f"The batch size must be 1 or more; got {size}.")


def read_in_batches(
    prepare: Callable[[Item], np.ndarray],
    items: Iterable[Item],
    size: int = BATCH_SIZE,
    in_threads: bool = True,
    live: bool = False,
) -> Iterator[Batch[Item]]:
    """Prepare the items in order, a few batches ahead of the caller, so that they decode while the network runs.

    With `live`, a batch ends early when the next item is slow to come.
    """
    check_batch_size(size)

    def read(item: Item) -> tuple[Item, np.ndarray | RCDError]:
        try:
            return item, prepare(item)
        except RCDError as fault:
            return item, fault

    def as_batch(rows: list[tuple[Item, np.ndarray | RCDError]]) -> Batch[Item]:
        faults = [outcome if isinstance(outcome, RCDError) else None for _, outcome in rows]
        readable = [outcome for _, outcome in rows if not isinstance(outcome, RCDError)]
        return Batch([item for item, _ in rows], faults, readable)

    if live:
        return map(as_batch, live_batches(read, items, size))
    return map(as_batch, batched(prefetched(read, items, 2 * size) if in_threads else map(read, items), size))
