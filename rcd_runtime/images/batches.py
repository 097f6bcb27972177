"""The one loop that turns images into batches of pixels, outside any data loader."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import numpy as np

from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.threads import batched, live_batches, prefetched

Item = TypeVar("Item")

BATCH_SIZE = 32


@dataclass(frozen=True)
class Batch(Generic[Item]):
    items: list[Item]
    pixels: list[np.ndarray | RCDError]
    """For each item, its pixels or why it could not be read."""
    keys: list[int | None]
    """For each item, the key that `fetch` gave."""

    def whole(self) -> list[np.ndarray]:
        """The pixels of all items, for work that cannot go on without one. It raises the first fault."""
        if fault := next((each for each in self.pixels if isinstance(each, RCDError)), None):
            raise fault
        return cast(list[np.ndarray], self.pixels)


def read_in_batches(
    prepare: Callable[[Item], np.ndarray],
    items: Iterable[Item],
    size: int = BATCH_SIZE,
    in_threads: bool = True,
    live: bool = False,
    fetch: Callable[[Item], tuple[Item, int | None]] = lambda item: (item, None),
) -> Iterator[Batch[Item]]:
    """Prepare the items in order, a few batches ahead of the caller, so that they decode while the network runs.

    With `live`, a batch ends early when the next item is slow to come. `fetch` gives what to prepare in an item's
    place, such as a file's contents, and its key.
    """
    limits.BATCH.check(size)

    def read(item: Item) -> tuple[Item, np.ndarray | RCDError, int | None]:
        try:
            contents, key = fetch(item)
            return item, prepare(contents), key
        except RCDError as fault:
            return item, fault, None

    if live:
        batches = live_batches(read, items, size)
    else:
        batches = batched(prefetched(read, items, 2 * size) if in_threads else map(read, items), size)
    return (Batch(*map(list, zip(*rows, strict=True))) for rows in batches)
