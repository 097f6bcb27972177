"""The one exception for a user's mistake."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


class RCDError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy; the command line exits with 2."""


def attempt(work: Callable[..., Result], *arguments: Any) -> Result | RCDError:
    """The result of the call or else its `RCDError`, so that one bad image does not stop the others."""
    try:
        return work(*arguments)
    except RCDError as fault:
        return fault


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near.

    >>> suggest("Sparow", ["Sparrow", "Gull"])
    " Did you mean 'Sparrow'?"
    """
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def cause_of(error: BaseException, longest: int = 200) -> str:
    """Another library's error as one short line, to be quoted in ours."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:longest]


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Whether torch found a GPU full. Only CUDA's allocator has an exception class for that."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "_ALLOC_FAILED"))


def is_out_of_main_memory(error: BaseException) -> bool:
    """Whether Python, NumPy or torch was refused memory for the CPU."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
