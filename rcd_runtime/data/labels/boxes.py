"""Making the upright box around any shape, and comparing a file's boxes with the images that they were drawn on."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rcd_runtime.data.catalogue import Entry
from rcd_runtime.data.labels.label_file import Labels, Row
from rcd_runtime.data.names import quoted
from rcd_runtime.images.decoding import SHARES, Box, size_and_orientation
from rcd_runtime.utils.errors import RCDError

Size = tuple[float, ...]
Stored = dict[str, tuple[Size, int]]
"""For the path of each image, its size as it is stored, and its EXIF orientation."""

MEANINGS = {
    "xyxy": "left, top, right and bottom",
    "xywh": "left, top, width and height",
    "cxcywh": "the centre, width and height",
}
# Rounding can take a share of the image a little past 1.
LARGEST_SHARE = 1.05
_SAMPLE_IMAGES = 50
_SHARE_OF_SLIPS = 0.1
# For the EXIF orientations that swap width and height: whether x and y then run backwards.
_RUN_BACKWARDS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def make_box(layout: str, numbers: Sequence[str | float], frame: Sequence[str | float] = ()) -> Box:
    """A box from its four numbers. It raises `ValueError` with the cause if they make none.

    >>> make_box("cxcywh", ["5", "5", "4", "2"])
    Box(left=3.0, top=4.0, right=7.0, bottom=6.0, frame=())
    """
    try:
        x, y, third, fourth = values = list(map(float, numbers))
        size = tuple(map(float, frame))
    except (TypeError, ValueError) as error:
        raise ValueError(f"a box needs four numbers; got {quoted(map(str, numbers))}") from error
    if not all(map(math.isfinite, [*values, *size])):
        raise ValueError(f"a box needs four finite numbers; got {quoted(map(str, numbers))}")
    if layout == "cxcywh":
        x, y = x - third / 2, y - fourth / 2
    right, bottom = (third, fourth) if layout == "xyxy" else (x + third, y + fourth)
    if right < x or bottom < y:
        raise ValueError(f"read as {MEANINGS[layout]}, the box {', '.join(map(str, numbers))} ends before it starts")
    return Box(x, y, right, bottom, size if all(side > 0 for side in size) else ())


def around(points: Iterable[Sequence[str | float]], frame: Sequence[str | float] = ()) -> Box:
    """The box around the corners of a polygon."""
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    return make_box("xyxy", (min(xs), min(ys), max(xs), max(ys)), frame)


def turned(box: Box, degrees: float, pivot: Sequence[float] = (), aspect: float = 1, is_ellipse: bool = False) -> Box:
    """The upright box around a rectangle that is turned clockwise.

    Args:
        box: The rectangle before it was turned.
        degrees: The angle.
        pivot: The point about which it turns. The default is its centre.
        aspect: How many times as long a unit is across as it is down, for a box in shares of the image.
        is_ellipse: Take the box around the ellipse that fills the rectangle.

    >>> [round(corner) for corner in turned(Box(0, 0, 8, 2), 90)[:4]]
    [3, -3, 5, 5]
    """
    if not degrees:
        return box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = (box.right - box.left) * aspect, box.bottom - box.top
    centre = (box.left + box.right) / 2, (box.top + box.bottom) / 2
    x, y = pivot or centre
    across, down = (centre[0] - x) * aspect, centre[1] - y
    sides = (width * cos, height * sin), (width * sin, height * cos)
    width, height = (math.hypot(*pair) if is_ellipse else sum(map(abs, pair)) for pair in sides)
    numbers = x + (across * cos - down * sin) / aspect, y + across * sin + down * cos, width / aspect, height
    return make_box("cxcywh", numbers, box.frame)


def in_their_units(rows: list[Row]) -> tuple[list[Row], str]:
    """The rows with their boxes as shares of the image if no number is larger than that, and the unit in words."""
    if max((max(row.box[:4]) for row in rows if row.box), default=math.inf) > LARGEST_SHARE:
        return rows, "in pixels"
    return [row._replace(box=row.box and row.box._replace(frame=SHARES)) for row in rows], "in shares of the image"


def fit_to_images(source: Path, labels: Labels, entries: list[Entry]) -> list[Entry]:
    """The entries with their boxes on the upright images. `labels` gets a word on whatever did not fit.

    Opening every image would slow the listing down, so that is done only if a sample shows a need.
    """
    boxes = [(entry.path, entry.box) for entry in entries if entry.box]
    paths = list(dict.fromkeys(path for path, box in boxes if box.frame != SHARES))
    stored = _stored(paths[:: len(paths) // _SAMPLE_IMAGES + 1])
    if any(_is_on_its_side(path, box, stored) or _leaves(box, _frame(path, box, stored)) for path, box in boxes):
        stored = _stored(paths)
        entries = _upright(labels, entries, stored)
    framed = [(entry.id, entry.box, _frame(entry.path, entry.box, stored)) for entry in entries if entry.box]
    if not (leaving := [name for name, box, frame in framed if _leaves(box, frame)]):
        return entries
    fit_as_corners = labels.assumed_sizes and all(_fits_as_corners(box, frame) for _, box, frame in framed)
    if fit_as_corners and len(leaving) >= _SHARE_OF_SLIPS * len(framed):
        name = labels.assumed_sizes
        raise RCDError(
            f"{source}: {name!r} seems to hold two corners, and not a corner and a size. Read as {MEANINGS['xywh']}, "
            f"{len(leaving):,} of {len(framed):,} boxes leave their image, and read as {MEANINGS['xyxy']} none does. "
            f"Pass --columns xyxy={name}, or --columns xywh={name} to cut the boxes at the image's edge."
        )
    labels.notes.append(f"Boxes that reach past their image are cut at its edge ({len(leaving):,}): {quoted(leaving)}.")
    return entries


def _stored(paths: Iterable[str]) -> Stored:
    stored: Stored = {}
    for path in paths:
        # An unreadable image is named when the images are checked.
        with suppress(RCDError):
            stored[path] = size_and_orientation(path)
    return stored


def _frame(path: str, box: Box, stored: Stored) -> Size:
    """The size that the label file gives, or else that of the upright image if it has been opened."""
    size, orientation = stored.get(path, ((), 1))
    return box.frame or (size[::-1] if orientation in _RUN_BACKWARDS else size)


def _leaves(box: Box, frame: Size) -> bool:
    spans = zip((box.left, box.top), (box.right, box.bottom), frame, strict=False)
    return any(max(side - start, end) > side * LARGEST_SHARE for start, end, side in spans)


def _fits_as_corners(box: Box, frame: Size) -> bool:
    other = Box(box.left, box.top, box.right - box.left, box.bottom - box.top)
    return other.right > other.left and other.bottom > other.top and not _leaves(other, frame)


def _is_on_its_side(path: str, box: Box, stored: Stored) -> bool:
    """Whether the label file gives the size that the image has before its EXIF tag turns it."""
    size, orientation = stored.get(path, ((), 1))
    return orientation in _RUN_BACKWARDS and box.frame == size != size[::-1]


def _upright(labels: Labels, entries: list[Entry], stored: Stored) -> list[Entry]:
    """Tools that give the size before turning differ in the image that they show. The boxes tell, if only one fits."""
    boxes = {entry: entry.box for entry in entries if entry.box and _is_on_its_side(entry.path, entry.box, stored)}
    leave_stored = sum(_leaves(box, box.frame) for box in boxes.values())
    leave_upright = sum(_leaves(box, box.frame[::-1]) for box in boxes.values())
    if min(leave_stored, leave_upright) >= _SHARE_OF_SLIPS * max(leave_stored, leave_upright):
        return entries
    fit_upright = leave_upright < leave_stored
    labels.taken.append(f"the boxes of turned photos as drawn {'after' if fit_upright else 'before'} turning")
    for entry, box in boxes.items():
        height, width = box.frame
        x_backwards, y_backwards = _RUN_BACKWARDS[stored[entry.path][1]]
        corners = ((width - y if x_backwards else y, height - x if y_backwards else x) for x, y in (box[:2], box[2:4]))
        boxes[entry] = (box if fit_upright else around(corners))._replace(frame=(width, height))
    return [entry._replace(box=boxes.get(entry, entry.box)) for entry in entries]
