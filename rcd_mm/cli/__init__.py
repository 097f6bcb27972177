"""The subcommands of `rcd` that need torch. Each parses, calls and prints; `rcd_mm_commands` lists them."""

from rcd_runtime.cli import main

__all__ = ["main"]
