"""Reading the shapes of CVAT's XML, Pascal VOC, LabelMe and YOLO.

globox reads each rectangle, polygon and YOLO row. Its readers of whole files are not used, since they drop other shapes
and every angle without a word, and stop at a blank line.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

from globox import BoundingBox, ParsingError

from rcd_runtime.data.labels.boxes import around, make_box, turned
from rcd_runtime.data.labels.label_file import Cause, LabelFile, Labels, Row, Trust, field_names, unread_kind
from rcd_runtime.data.meanings import part_named
from rcd_runtime.images.decoding import SHARES, Box

Shape = TypeVar("Shape")
Frame = tuple[Any, Any]

# globox asserts that a box does not end before it starts.
_DAMAGE = (ParsingError, AssertionError, LookupError, TypeError, ValueError, OverflowError)
_DAMAGED = Cause("that are damaged")
_MARKED = Cause("that are marked as deleted or to be ignored", is_expected=True)
_NOT_IN_SHARES = Cause("whose numbers are no shares of the image")
_PREDICTED = Cause("that end in a confidence, as predictions do")
_TAG_BESIDE_SHAPES = Cause("of whole images, which --columns box=none takes in the place of the shapes,")
_SHAPE_BESIDE_TAGS = Cause("of shapes, since box=none takes those of whole images,", is_expected=True)
_CVAT_READ = {"label", "rotation", "points", "xtl", "ytl", "xbr", "ybr", "cx", "cy", "rx", "ry"}
_CVAT_READ |= {"left", "top", "width", "height", "id", "name", "subset"}
_VOC_READ = {"filename", "size", "imagesize", "object", "name", "bndbox", "polygon", "deleted", "rotation"}
_LABELME_READ = {"shapes", "flags", "imagePath", "imageWidth", "imageHeight", "label", "points", "shape_type"}
_LABELME_OUTLINES = ("rectangle", "oriented_rectangle", "polygon", "mask")
_LABELME_IGNORE = "__ignore__"
# A corner of an oriented box may lie outside the image.
_SHARES_AT_MOST = (-0.5, 1.5)


def _with_box(row: Row, read: Callable[[Shape, Frame], Box | Cause | None], shape: Shape, frame: Frame) -> Row:
    """The row with the box around this shape, or with the cause why it has none."""
    try:
        found = read(shape, frame)
    except _DAMAGE:
        found = _DAMAGED
    return row._replace(cause=found) if isinstance(found, Cause) else row._replace(box=found)


def _corners(box: BoundingBox, frame: Frame) -> Box:
    return make_box("xyxy", box.ltrb, frame)


def choose_shapes_or_tags(labels: Labels, columns: Mapping[str, str]) -> None:
    """Where whole images have labels as well as their shapes, the two are no classes of one model."""
    kinds = {bool(row.box) for row in labels.rows if not row.cause}
    if len(kinds) > 1:
        wants_tags = "box" in columns
        cause = _SHAPE_BESIDE_TAGS if wants_tags else _TAG_BESIDE_SHAPES
        labels.rows = [r._replace(cause=r.cause or cause) if bool(r.box) == wants_tags else r for r in labels.rows]


def read_cvat(file: LabelFile) -> Labels | None:
    """CVAT's XML for images, with shapes or tags."""
    root = file.xml
    if root is None or root.tag != "annotations":
        return None
    images, attribute, ignores_parts = root.findall("image"), file.columns.get("label"), file.columns.get("part") == ""
    attributes = {each.get("name", "") for image in images for each in image.iterfind("*/attribute")}
    rows: list[Row] = []
    for node in root:
        if node.tag == "image":
            part = "" if ignores_parts else part_named(node.get("subset", "")) or ""
            for shape in node:
                values = {each.get("name"): each.text for each in shape.iterfind("attribute")}
                name = values.get(attribute) if attribute in attributes else shape.get("label")
                row = Row(len(rows) + 1, node.get("name", ""), (name or "",), part)
                rows.append(_with_box(row, _cvat_box, shape, (node.get("width", 0), node.get("height", 0))))
        elif node.tag == "track":
            rows += [Row(len(rows) + 1, node.get("label", ""), (), cause=unread_kind("track"))] * len(node)
    found = sum(len(node) or node.tag != "image" for node in root if node.tag not in ("version", "meta"))
    labels = Labels("CVAT's XML", rows, found, trust=Trust.EXPORTED, unit="annotation", holds_votes=True)
    labels.images = [image.get("name", "") for image in images]
    fields = field_names(node.attrib for image in images for node in (image, *image))
    labels.ignored = sorted((fields - _CVAT_READ | attributes) - {attribute})
    if attribute in attributes:
        labels.obeyed.add("label")
        labels.taken.append(f"labels from {attribute!r}")
    if any(part_named(image.get("subset", "")) for image in images):
        labels.obeyed |= {"part"} if ignores_parts else set()
        labels.taken += [] if ignores_parts else ["parts from 'subset'"]
    if root.find("track") is not None:
        labels.notes.append('To use the tracks of a video, export it as "CVAT for images", with its images.')
    choose_shapes_or_tags(labels, file.columns)
    return labels


def _cvat_box(shape: Element, frame: Frame) -> Box | Cause | None:
    values, angle = shape.attrib, float(shape.get("rotation") or 0)
    match shape.tag:
        case "tag":
            return None
        case "box":
            return turned(_corners(BoundingBox.from_cvat(shape), frame), angle)
        case "polygon":
            return around((point.split(",") for point in values["points"].split(";")), frame)
        case "mask":
            return make_box("xywh", [values[key] for key in ("left", "top", "width", "height")], frame)
        case "ellipse":
            numbers = values["cx"], values["cy"], 2 * float(values["rx"]), 2 * float(values["ry"])
            return turned(make_box("cxcywh", numbers, frame), angle, is_ellipse=True)
    return unread_kind(shape.tag)


def read_voc(file: LabelFile) -> Labels:
    """The objects of one image, in Pascal VOC's XML or in that of LabelMe's web tool."""
    root = file.xml
    assert root is not None
    image, objects = (root.findtext("filename") or "").strip(), list(root.iter("object"))
    width, height = (
        (root.findtext(f"size/{side}") or root.findtext(f"imagesize/{count}") or "").strip() or 0
        for side, count in (("width", "ncols"), ("height", "nrows"))
    )
    rows = [
        _with_box(Row(number, image, (node.findtext("name") or "",)), _voc_box, node, (width, height))
        for number, node in enumerate(objects, start=1)
    ]
    fields = {child.tag for node in (root, *objects) for child in node} - {"attributes"}
    fields |= {name.text or "" for name in root.iterfind("object/attributes/attribute/name")}
    return Labels("Pascal VOC", rows, len(objects), ignored=sorted(fields - _VOC_READ))


def _voc_box(node: Element, frame: Frame) -> Box | Cause:
    if (node.findtext("deleted") or "").strip() == "1":
        return _MARKED
    if node.find("bndbox") is not None:
        angle = node.findtext("attributes/attribute[name='rotation']/value")
        return turned(_corners(BoundingBox.from_xml(node), frame), float(angle or 0))
    if points := node.findall("polygon/pt"):
        return around(([point.findtext(axis, "") for axis in "xy"] for point in points), frame)
    return unread_kind(next((child.tag for child in node if len(child)), "object without a box"))


def read_labelme(file: LabelFile) -> Labels:
    """The shapes of one image, and the flags that label all of it."""
    content = file.json
    image, shapes = str(content.get("imagePath") or "").replace("\\", "/"), content["shapes"]
    frame = content.get("imageWidth") or 0, content.get("imageHeight") or 0
    flags = [name for name, is_set in (content.get("flags") or {}).items() if is_set]
    rows = [
        _with_box(Row(number, image, (str(shape.get("label") or ""),)), _labelme_box, shape, frame)
        for number, shape in enumerate(shapes, start=1)
    ]
    cause = _MARKED if _LABELME_IGNORE in flags else None
    rows += [Row(len(rows) + 1, image, (name,), cause=cause) for name in flags]
    ignored = sorted(field_names([content, *shapes]) - _LABELME_READ)
    return Labels("LabelMe's JSON", rows, len(shapes) + len(flags), ignored=ignored)


def _labelme_box(shape: dict[str, Any], frame: Frame) -> Box | Cause:
    kind = shape.get("shape_type") or "polygon"
    if shape.get("label") == _LABELME_IGNORE:
        return _MARKED
    if kind == "circle":
        centre, on_rim = shape["points"]
        return make_box("cxcywh", [*centre, *[2 * math.dist(centre, on_rim)] * 2], frame)
    return _corners(BoundingBox.from_labelme(shape), frame) if kind in _LABELME_OUTLINES else unread_kind(str(kind))


def read_yolo(file: LabelFile, has_keypoints: bool = False) -> Labels:
    """The rows of one image: boxes, or the polygons of segments and oriented boxes. A row's label is its number."""
    lines = [(number, line.replace(",", ".").split()) for number, line in file.lines()]
    rows = [
        _with_box(Row(number, "", (words[0],)), _yolo_box, words[:5] if has_keypoints else words, SHARES)
        for number, words in lines
    ]
    return Labels("YOLO", rows, len(lines), ignored=["keypoints"] * has_keypoints, unit="line")


def _yolo_box(words: list[str], frame: Frame) -> Box | Cause:
    number, *shares = map(float, words)
    if not number.is_integer():
        return _DAMAGED
    if not all(_SHARES_AT_MOST[0] <= share <= _SHARES_AT_MOST[1] for share in shares):
        return _NOT_IN_SHARES
    if len(shares) > 4 and len(shares) % 2:
        return _PREDICTED
    read = BoundingBox.from_yolo_v5 if len(shares) == 4 else BoundingBox.from_yolo_seg
    return _corners(read(" ".join(words), image_size=frame), frame)
