"""Dividing photos among jobs that do not talk to each other."""

import hashlib
import os
import re

from rcd_runtime.utils.errors import RCDError


def parse_shard(text: str) -> tuple[int, int]:
    """The index and the number of shards in "I/N"."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise RCDError(f"--shard is I/N with I from 0 to N - 1, so four jobs take 0/4 to 3/4; got {text!r}.")
    return int(found[1]), int(found[2])


def in_shard(name: str, index: int, shards: int) -> bool:
    """Whether a photo belongs to a shard. Its name alone decides, so a photo that is added moves no other."""
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8], "big") % shards == index
