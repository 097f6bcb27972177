"""Reading COCO's JSON, with what CVAT and COCO Camera Traps add to it."""

from collections.abc import Mapping
from typing import Any

from rcd_runtime.data.labels.boxes import around, in_their_units, make_box, turned
from rcd_runtime.data.labels.columns import BOX_LAYOUTS
from rcd_runtime.data.labels.label_file import BURST, Cause, LabelFile, Labels, Row, Trust, field_names
from rcd_runtime.images.decoding import Box
from rcd_runtime.utils.errors import RCDError

_CROWD = Cause("that mark a crowd")
_NO_BOX = Cause("that have a shape and no box")
_READ = {"id", "image_id", "category_id", "iscrowd", "attributes", "rotation", "file_name", "width", "height"}


def read_coco(file: LabelFile) -> Labels | None:
    """Each annotation is one box, or a whole image if it has no shape."""
    content, chosen = file.json, file.columns
    if not (isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()):
        return None
    annotations = content["annotations"]
    images = {str(image["id"]): image for image in content["images"]}
    names = {str(each["id"]): each["name"] for each in content["categories"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise RCDError(f"{file.path} gives two images, or two categories, one id. Export it again.")
    fields, of_images = field_names(annotations), field_names(images.values())
    attributes = field_names(map(_attributes, annotations))
    layout = next((layout for layout in BOX_LAYOUTS if chosen.get(layout) in fields), "")
    box_field, group, attribute = chosen.get(layout, "bbox"), chosen.get("group", BURST), chosen.get("label")
    # CVAT, whose annotations have attributes, calls every mask a crowd. So do others, which then have nothing else.
    has_crowds = not all(map(_is_crowd, annotations))

    rows = []
    for number, annotation in enumerate(annotations, start=1):
        try:
            image, name = images[str(annotation["image_id"])], names[str(annotation["category_id"])]
            box = _box(annotation, layout or "xywh", box_field, (image.get("width") or 0, image.get("height") or 0))
        except KeyError as error:
            raise RCDError(
                f"{file.path}, annotation {number}: there is no image, category or field {error}."
            ) from error
        except ValueError as error:
            raise RCDError(f"{file.path}, annotation {number}: {error}.") from error
        name = _attributes(annotation).get(attribute) if attribute in attributes else name
        cause = None
        if _is_crowd(annotation) and not (_is_mask(annotation) and ("attributes" in annotation or not has_crowds)):
            cause = _CROWD
        elif not box and "box" not in chosen and (annotation.get("segmentation") or annotation.get("keypoints")):
            cause = _NO_BOX
        burst = "" if image.get(group) in (None, "unknown") else str(image[group])
        rows.append(Row(number, str(image["file_name"]), () if name is None else (str(name),), "", burst, box, cause))

    rows, unit = in_their_units(rows)
    labels = Labels("COCO's JSON", rows, len(annotations), trust=Trust.EXPORTED, unit="annotation", holds_votes=True)
    labels.images = [str(image["file_name"]) for image in images.values()]
    labels.taken = [f"labels from {attribute if attribute in attributes else 'categories'!r}"]
    labels.taken += [f"groups from {group!r}"] if group in of_images else []
    labels.taken += [f"boxes from {box_field!r}, {unit}"] if any(r.box for r in rows) and "box" not in chosen else []
    labels.ignored = sorted((fields | of_images | attributes) - _READ - {box_field, group, attribute})
    applies = {"label": attribute in attributes, "group": (group or BURST) in of_images, layout: True}
    labels.obeyed = {key for key in applies if applies[key]}
    labels.assumed_sizes = "" if layout else box_field
    return labels


def _attributes(annotation: Mapping[str, Any]) -> Mapping[str, Any]:
    return attributes if isinstance(attributes := annotation.get("attributes"), dict) else {}


def _is_crowd(annotation: Mapping[str, Any]) -> bool:
    return annotation.get("iscrowd") in (1, "1")


def _is_mask(annotation: Mapping[str, Any]) -> bool:
    return isinstance(annotation.get("segmentation"), dict)


def _box(annotation: Mapping[str, Any], layout: str, field: str, frame: tuple[float, float]) -> Box | None:
    if annotation.get(field):
        # A rectangle is written as it was before turning, and a mask as it is.
        angle = _attributes(annotation).get("rotation") or annotation.get("rotation")
        box = make_box(layout, annotation[field], frame)
        return box if _is_mask(annotation) else turned(box, float(angle or 0))
    polygons = [] if _is_mask(annotation) else annotation.get("segmentation") or []
    corners = [corner for polygon in polygons for corner in zip(polygon[::2], polygon[1::2], strict=True)]
    return around(corners, frame) if corners else None
