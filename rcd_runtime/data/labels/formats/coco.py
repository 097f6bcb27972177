"""COCO's JSON. Each annotation is one box, or a whole image if it has no `bbox`."""

from rcd_runtime.data.labels.box_columns import in_their_units, make_box
from rcd_runtime.data.labels.label_file import LabelFile, Labels, Row, Trust
from rcd_runtime.utils.errors import RCDError


def read_coco(file: LabelFile) -> Labels | None:
    content = file.json
    if not (isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()):
        return None
    images = {str(image["id"]): image for image in content["images"]}
    names = {str(category["id"]): (str(category["name"]),) for category in content["categories"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise RCDError(f"{file.path} gives two images, or two categories, one id. Export it again.")
    rows, crowds = [], 0
    for number, annotation in enumerate(content["annotations"], start=1):
        if annotation.get("iscrowd") in (1, "1"):
            crowds += 1
            continue
        try:
            image, name = images[str(annotation["image_id"])], names[str(annotation["category_id"])]
            frame = (image.get("width") or 0, image.get("height") or 0)
            box = make_box("xywh", annotation["bbox"], frame) if annotation.get("bbox") else None
        except KeyError as error:
            raise RCDError(
                f"{file.path}, annotation {number}: there is no image, category or field {error}."
            ) from error
        except ValueError as error:
            raise RCDError(f"{file.path}, annotation {number}: {error}.") from error
        rows.append(Row(number, str(image["file_name"]), name, box=None if "box" in file.columns else box))
    rows, unit = in_their_units(rows)
    taken = ["labels from 'categories'", *([f"boxes from 'bbox', {unit}"] if any(row.box for row in rows) else [])]
    labels = Labels("COCO's JSON", rows, taken, trust=Trust.EXPORTED, unit="annotation", holds_votes=True)
    if crowds:
        labels.notes.append(f"Left out boxes that mark a crowd ({crowds}).")
    return labels
