"""Progress bars and notices. They go to standard error, so that standard output holds results alone."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track as rich_track

Item = TypeVar("Item")

# Markup is off because file and class names may hold square brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """`items`, with a bar while a terminal is watching."""
    if not console.is_terminal:
        return items
    return rich_track(items, description, total=total, console=console, transient=True)
