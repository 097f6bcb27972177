"""The values that carry images from one step to the next, whether they lie in files or in memory."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rcd_runtime.images.decoding import (
    Crop,
    ImageSource,
    detached,
    header_of,
    load_image,
    stored_values,
)
from rcd_runtime.images.files import file_digest, read_file
from rcd_runtime.utils.constants import ALL_TIERS, UNKNOWN, UNKNOWN_NAME

_FIELD_BY_KEY = {"sample_id": "id", "gt_label": "label"}
_FIELD_BY_KEY |= {name: name for name in ("label_name", "tier", "group", "attribute")}
KEY_DIGITS = 15


@dataclass(frozen=True, eq=False)
class Sample:
    """One image, or one box in an image, with what is known about it."""

    source: ImageSource
    id: str = ""
    label: int = UNKNOWN
    label_name: str = UNKNOWN_NAME
    tier: str = ALL_TIERS
    group: str = ""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Anything more that its data set hands to the pipeline, such as `banner_rows`."""
    contents: bytes | None = None
    """The file's bytes, in a `snapshot`."""
    attribute: str = ""

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "Sample":
        """The sample that an MMEngine data set describes with this dictionary. Its `img` comes before `img_path`."""
        fields = {name: info[key] for key, name in _FIELD_BY_KEY.items() if key in info}
        extras = {key: info[key] for key in info.keys() - {*_FIELD_BY_KEY, "img", "img_path", "sample_idx"}}
        return cls(info["img_path"] if info.get("img") is None else info["img"], **fields, extras=extras)

    def info(self) -> dict[str, Any]:
        """The dictionary with which a pipeline starts."""
        info = {**self.extras, **{key: getattr(self, name) for key, name in _FIELD_BY_KEY.items()}}
        if isinstance(self.source, Crop):
            info["img"] = self.source if self.contents is None else replace(self.source, image=self.contents)
        elif self.path is None:
            info["img"] = self.source
        elif self.contents is not None:
            info["img_bytes"] = self.contents
        return info | {"img_path": self.path}

    @property
    def path(self) -> str | None:
        """The file, or None for an image in memory. For a box it is the whole image's file."""
        image = self.source.image if isinstance(self.source, Crop) else self.source
        return str(image) if isinstance(image, str | Path) else None

    def open(self, short_side: int | None = None, **rule: Any) -> Image.Image:
        return load_image(self.source, short_side, **rule)

    def snapshot(self) -> "Sample":
        """This sample with its file read once, so that its digest and its pixels come from the same bytes."""
        return self if self.path is None else replace(self, contents=read_file(self.path))

    def digest(self) -> str:
        """The SHA-256 of the file's bytes, or of the pixels in memory, in hexadecimal. A box's covers its corners."""
        if isinstance(self.source, Crop):
            corners = np.array([*self.source.box[:4], *self.source.box.frame], "<f8").tobytes()
            return hashlib.sha256(replace(self, source=self.source.image).digest().encode() + corners).hexdigest()
        if self.contents is not None:
            return hashlib.sha256(self.contents).hexdigest()
        if self.path is not None:
            return file_digest(self.path)
        if isinstance(self.source, np.ndarray):
            pixels = self.source
        elif header_of(self.source).is_deep:
            pixels = stored_values(self.source)
        else:
            # Decoding a copy leaves an unread image unread, and so able to give what its file gives.
            pixels = np.asarray(load_image(detached(self.source)))
        return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()

    def key(self) -> int:
        """60 bits of the digest: enough to know the image again, and nothing of its content or name."""
        return int(self.digest()[:KEY_DIGITS], 16)


@dataclass(frozen=True)
class Partition:
    """The known classes, and the part that each image plays in making a model."""

    classes: list[str]
    training: list[Sample]
    held_out: list[Sample]
    """Known images that set the threshold."""
    background: list[Sample]
    """Images of no known class."""
