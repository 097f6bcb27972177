"""Working through many images in threads, with a bound on how many wait in memory."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_BATCH_WAIT_SECONDS = 0.01


def usable_cores() -> int:
    """The cores that a job scheduler has given this process, which may be fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def network_threads() -> int:
    """The usable cores, or fewer if OMP_NUM_THREADS says so, as it does for torch."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(asked)) if asked.isdecimal() and int(asked) else usable_cores()


def decoding_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, usable_cores()))


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def prefetched(work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 64) -> Iterator[Result]:
    """Run `map` in threads, so that images decode while the network runs. At most `ahead` results wait in memory."""
    pool = decoding_pool()
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def queued_batches(waiting: queue.SimpleQueue[Item | None], size: int, patience: float = 0) -> Iterator[list[Item]]:
    """What is put in the queue, up to a None. A batch ends early if nothing comes for `patience` seconds."""
    while (item := waiting.get()) is not None:
        batch = [item]
        with suppress(queue.Empty):
            while len(batch) < size and (item := waiting.get(timeout=patience)) is not None:
                batch.append(item)
        yield batch
        if item is None:
            return


def live_batches(work: Callable[[Item], Result], items: Iterable[Item], size: int) -> Iterator[list[Result]]:
    """Run `map` in threads and yield batches of up to `size`. None waits for an item that is slow to come.

    A source such as a camera blocks whoever asks it for the next item, so a thread of its own does the asking.
    """
    pool, room, stopped = decoding_pool(), threading.Semaphore(2 * size), threading.Event()
    arrived: queue.SimpleQueue[Future[Result] | None] = queue.SimpleQueue()
    failures: list[BaseException] = []

    def pull() -> None:
        try:
            for item in items:
                arrived.put(pool.submit(work, item))
                room.acquire()
                if stopped.is_set():
                    break
        except BaseException as error:
            failures.append(error)
        arrived.put(None)

    threading.Thread(target=pull, daemon=True).start()
    try:
        for futures in queued_batches(arrived, size, _BATCH_WAIT_SECONDS):
            room.release(len(futures))
            yield [future.result() for future in futures]
        if failures:
            raise failures[0]
    finally:
        stopped.set()
        room.release()
        pool.shutdown(cancel_futures=True)
