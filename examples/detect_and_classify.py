"""Find objects with a detector, then name each one or call it unknown.

Usage: python detect_and_classify.py MODEL PHOTO... [--only bird]

The detector here is DETR, which needs `pip install transformers`. Any other serves if it gives boxes in pixels.
"""

import argparse
from collections.abc import Callable

from PIL import Image

import rcd_mm
from rcd_mm.datasets import load_image

Detector = Callable[[Image.Image], list[list[float]]]


def detr(name: str, only: str | None, confidence: float) -> Detector:
    from transformers import pipeline

    find = pipeline("object-detection", model=name)

    def detect(photo: Image.Image) -> list[list[float]]:
        found = [each["box"] for each in find(photo, threshold=confidence) if only in (None, each["label"])]
        return [[box["xmin"], box["ymin"], box["xmax"], box["ymax"]] for box in found]

    return detect


def report(model: rcd_mm.Model, detect: Detector, paths: list[str], margin: float) -> None:
    for path in paths:
        # Both models get this one upright image, so that the boxes fit it whatever the file's EXIF says.
        photo = load_image(path)
        boxes = detect(photo)
        if not boxes:
            print(f"{path}  nothing found")
        for box, answer in zip(boxes, model.predict_boxes(photo, boxes, margin), strict=True):
            print(f"{path}  {box}  {answer.error or answer.prediction or f'unknown (closest: {answer.closest})'}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Find objects with a detector, then name each or call it unknown.")
    parser.add_argument("model", help="the folder that `rcd fit`, `rcd train` or `rcd adopt` wrote")
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--detector", default="facebook/detr-resnet-50")
    parser.add_argument("--only", metavar="LABEL", help="keep only this label of the detector's, such as bird")
    parser.add_argument("--confidence", type=float, default=0.9, help="the detector's own threshold")
    parser.add_argument("--margin", type=float, default=0.15, help="grow each box by this share on every side")
    args = parser.parse_args()
    report(rcd_mm.load(args.model), detr(args.detector, args.only, args.confidence), args.photos, args.margin)


if __name__ == "__main__":
    main()
