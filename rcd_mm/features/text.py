"""From class names to plain sentences, and from those to vectors, which are kept in the feature cache."""

import os
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rcd_mm.features.cache import CacheTable, cache_folder
from rcd_mm.features.encoder import weights_digest
from rcd_mm.models.backbones.text_tower import encode_texts
from rcd_runtime.utils.errors import RCDError

_PROMPT = "this is a photo of {}."
_LEADING_NUMBER = re.compile(r"^(\d+[._]|0\d+[ -]|n\d{8}[ _-])[ _-]*(?=[^\W\d])")
_WORD_BREAK = re.compile(r"[_-]|(?<=[a-z]{2})(?=[A-Z][a-z])")
_FOLDER_KEY = "FOLDER"
"""No text is in upper case."""


def class_text(name: str, description: str = "") -> str | None:
    """The sentence that stands for a class, or None if that would hold no word of it.

    >>> class_text("001.Black_footed_Albatross"), class_text("Golden-Delicious")
    ('this is a photo of black footed albatross.', 'this is a photo of golden delicious.')
    >>> class_text("7"), class_text("7", "A dented T-piece.")
    (None, 'this is a photo of a dented t-piece.')
    """
    words = " ".join((description or _WORD_BREAK.sub(" ", _LEADING_NUMBER.sub("", name))).split())
    return _PROMPT.format(words.lower().rstrip(".")) if any(map(str.isalpha, words)) else None


def text_vectors(backbone: nn.Module, name: str, texts: Sequence[str]) -> Tensor:
    """N x d: the unit vectors of the texts, by the text tower that belongs to a backbone.

    Args:
        backbone: The vision tower. Its last weights and the last part of `name` say which cached vectors suit it.
        name: Their model on the hub, or its folder. A stored model knows only the last part of a folder's path, so the
            cache remembers the rest.
        texts: In lower case.
    """
    *_, last_part = backbone.get_submodule("network").children()
    digest = weights_digest(last_part)
    table = CacheTable(cache_folder() / "texts" / f"{digest[:32]}.{os.path.basename(name)[:100]}.sqlite")
    if os.path.isabs(name):
        table.write({_FOLDER_KEY: os.fsencode(name)})
    found = table.read([_FOLDER_KEY, *texts])
    if missing := [text for text in dict.fromkeys(texts) if text not in found]:
        folder = os.fsdecode(found.get(_FOLDER_KEY, b""))
        if not (os.path.isdir(folder) or "/" in name):
            raise RCDError(f"The text tower lies in a folder named {name!r}, which is not known here or has moved.")
        vectors = encode_texts(folder if os.path.isdir(folder) else name, missing)
        found |= (computed := {text: each.tobytes() for text, each in zip(missing, vectors.numpy(), strict=True)})
        table.write(computed)
    return torch.frombuffer(bytearray().join(found[text] for text in texts), dtype=torch.float32).view(len(texts), -1)
