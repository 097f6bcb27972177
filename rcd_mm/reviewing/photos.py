"""The photos that a review was given. The page knows each by a number, so it can ask for no other file."""

import io
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from PIL import Image

from rcd_mm.inspection.inspector import Photos, find_photos
from rcd_mm.reviewing.decisions import locator
from rcd_runtime.data.names import portable
from rcd_runtime.data.photo_rule import rule_of
from rcd_runtime.images.decoding import load_image
from rcd_runtime.utils.errors import RCDError

_THUMBNAIL_SHORT_SIDE, _THUMBNAIL_SIDE = 256, 384
_LARGE_SIDE = 1800
_KEPT_THUMBNAILS = 4096
_JPEG_QUALITY = 85


class ReviewPhotos:
    """The new photos, and after them those training photos that have been found."""

    def __init__(self, photos: Photos, pipeline: Sequence[Mapping[str, Any]]) -> None:
        self.paths: list[str] = []
        self.names: list[str] = []
        self.id_at: dict[str, int] = {}
        self._keys: dict[int, int] = {}
        self._ids_by_key: dict[int, list[int]] = defaultdict(list)
        self._location, self._lock = locator(), threading.Lock()
        # A deep or transparent image must look here as it does to the model.
        self._rule = rule_of(pipeline)
        self.thumbnail = lru_cache(_KEPT_THUMBNAILS)(self._thumbnail)
        for path, name in find_photos(photos).items():
            self.add(path, name)
        self.new_photos = len(self.paths)

    def add(self, path: str, name: str) -> int:
        """The number of the file, which is new unless the file is here already."""
        place = self._location(path)
        with self._lock:
            if place not in self.id_at:
                self.paths.append(place)
                self.names.append(portable(name))
                self.id_at[place] = len(self.paths) - 1
        return self.id_at[place]

    def identify(self, photo: int, key: int) -> None:
        """Record a photo's `Sample.key`."""
        with self._lock:
            if photo not in self._keys:
                self._keys[photo] = key
                self._ids_by_key[key].append(photo)

    def with_key(self, key: int | None) -> int | None:
        copies = self._ids_by_key.get(key) if key is not None else None
        return copies[0] if copies else None

    def is_readable(self, photo: int) -> bool:
        return photo in self._keys

    def copies_of(self, photo: int) -> list[int]:
        """All photos with this one's contents, itself included. It must have been read."""
        if photo not in self._keys:
            raise RCDError(f"There is no readable photo with the number {photo}.")
        return self._ids_by_key[self._keys[photo]]

    def large(self, photo: int) -> bytes:
        return as_jpeg(load_image(self.paths[photo], **self._rule), _LARGE_SIDE)

    def _thumbnail(self, photo: int) -> bytes:
        return as_jpeg(load_image(self.paths[photo], _THUMBNAIL_SHORT_SIDE, **self._rule), _THUMBNAIL_SIDE)


def as_jpeg(image: Image.Image, longest_side: int = _LARGE_SIDE) -> bytes:
    image.thumbnail((longest_side, longest_side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
