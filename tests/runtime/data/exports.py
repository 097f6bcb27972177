"""One photo set, written as each tool exports it. Every writer takes the photos and a folder, and returns DATA."""

import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

from PIL import Image

ROBOFLOW_PARTS = {"train": "train", "val": "valid", "test": "test"}
WRITERS = {}


class Photo(NamedTuple):
    path: Path
    label: str
    part: str


def writer(function):
    WRITERS[function.__name__] = function
    return function


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_rows(path, header, rows, **dialect):
    with open(write_text(path, ""), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def boxes(catalogue):
    """The name of each entry's image, its label, and its corners in whole pixels."""
    found = []
    for entry in catalogue.entries:
        with Image.open(entry.path) as image:
            scale = [side / unit for side, unit in zip(image.size, entry.box.frame or image.size, strict=True)]
        corners = (round(corner * factor) for corner, factor in zip(entry.box, scale * 2, strict=False))
        found.append((Path(entry.path).name, entry.label, *corners))
    return sorted(found)


def causes(catalogue):
    """How many annotations of the first label file are left out for each cause. Every sum must add up."""
    assert [tally.unexplained for tally in catalogue.tallies] == [0] * len(catalogue.tallies)
    tally = catalogue.tallies[0]
    return {
        cause.removeprefix(f"{tally.unit} ").removesuffix(f" in {tally.source}"): len(names)
        for cause, names in tally.left_out.items()
    }


def place(photo, folder, name=None):
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(photo.path, folder / (name or photo.path.name)))


def by_part(photos):
    return {part: [photo for photo in photos if photo.part == part] for part in ROBOFLOW_PARTS}.items()


def classes_of(photos):
    """In an order that is not the sorted one, so that a reader cannot get the numbers right by sorting."""
    return sorted({photo.label for photo in photos}, reverse=True)


@writer
def class_folders(photos, root):
    for photo in photos:
        place(photo, root / photo.part / photo.label)
    return root


@writer
def roboflow_folders(photos, root):
    write_text(root / "README.roboflow.txt", "This dataset was exported via roboflow.com")
    for photo in photos:
        place(photo, root / ROBOFLOW_PARTS[photo.part] / photo.label, f"{photo.path.stem}_png.rf.{'0a' * 16}.png")
    return root


@writer
def roboflow_classes_csv(photos, root):
    classes = [*classes_of(photos), "Unlabeled"]
    for part, own in by_part(photos):
        folder = root / ROBOFLOW_PARTS[part]
        rows = [[place(each, folder).name, *(f" {int(each.label == name)}" for name in classes)] for each in own]
        write_rows(folder / "_classes.csv", ["filename", *(f" {name}" for name in classes)], rows)
    return root


@writer
def kaggle_ids(photos, root):
    for part, own in by_part(photos):
        rows = [(place(each, root / f"{part}_images").stem, each.label) for each in own]
        write_rows(root / f"{part}.csv", ("id", "breed"), rows)
    write_rows(root / "sample_submission.csv", ("id", "breed"), [(row[0], "nonsense") for row in rows])
    return root


@writer
def kaggle_names(photos, root):
    rows = [(place(photo, root / "images").name, photo.label, 3, photo.part.title()) for photo in photos]
    return write_rows(root / "labels.csv", ("image_id", "label", "age", "split"), rows)


@writer
def fastai(photos, root):
    rows = [
        (place(each, root / "train").name, each.label, each.part == "val") for each in photos if each.part != "test"
    ]
    write_rows(root / "train.csv", ("fname", "labels", "is_valid"), rows)
    rows = [(place(each, root / "test").name, each.label) for each in photos if each.part == "test"]
    write_rows(root / "test.csv", ("fname", "labels"), rows)
    return root


@writer
def hugging_face_csv(photos, root):
    rows = [(place(each, root / "data" / each.part).relative_to(root), "a photo", each.label) for each in photos]
    write_rows(root / "metadata.csv", ("file_name", "text", "label"), rows)
    return root


@writer
def hugging_face_jsonl(photos, root):
    for part, own in by_part(photos):
        folder = root / {"val": "validation"}.get(part, part)
        records = [{"file_name": place(each, folder).name, "label": each.label} for each in own]
        write_text(folder / "metadata.jsonl", "".join(f"{json.dumps(record)}\n" for record in records))
    return root


def choice(*names, control="choice"):
    return {"from_name": control, "to_name": "image", "type": "choices", "value": {"choices": list(names)}}


@writer
def label_studio_json(photos, root):
    tasks = [
        {
            "id": number,
            "data": {"image": f"/data/upload/7/{number:08x}-{place(photo, root / photo.part).name}"},
            "annotations": [{"result": [choice(photo.label)]}, {"result": [choice("slip")], "was_cancelled": True}],
            "predictions": [{"result": [choice("a guess")]}],
        }
        for number, photo in enumerate(photos)
    ]
    return write_text(root / "project-7-at-2024-05-01.json", json.dumps(tasks, indent=1))


def flat_tasks(photos, root):
    for number, photo in enumerate(photos):
        address = f"/data/local-files/?d=my%20photos/{place(photo, root / photo.part).relative_to(root)}"
        yield {"annotation_id": number, "annotator": 1, "choice": photo.label, "id": number, "image": address}


@writer
def label_studio_csv(photos, root):
    tasks = list(flat_tasks(photos, root))
    write_rows(root / "project-7.csv", tasks[0], (task.values() for task in tasks), quoting=csv.QUOTE_NONNUMERIC)
    return root


@writer
def label_studio_json_min(photos, root):
    return write_text(root / "project-7.json", json.dumps(list(flat_tasks(photos, root))))


def write_list(path, lines):
    return write_text(path, "".join(f"{name} {label}\n" for name, label in lines))


@writer
def cvat_folders(photos, root):
    shutil.copy(photos[0].path, write_text(root / "train" / "no_label" / "frame.png", ""))
    return class_folders(photos, root)


@writer
def cvat_lists(photos, root):
    classes = classes_of(photos)
    write_text(root / "synsets.txt", "\n".join(classes))
    for part, own in by_part(photos):
        lines = [(place(each, root / "images").name, classes.index(each.label)) for each in own]
        write_list(root / f"{part.title()}.txt", lines)
    return root


@writer
def mmpretrain_lists(photos, root):
    classes = classes_of(photos)
    for part, own in by_part(photos):
        folders = [root / part / (each.label if part != "val" else "") for each in own]
        paths = [place(each, folder).relative_to(root / part) for each, folder in zip(own, folders, strict=True)]
        write_list(root / "meta" / f"{part}.txt", zip(paths, (classes.index(each.label) for each in own), strict=True))
    return root


@writer
def openood_lists(photos, root):
    classes, images, lists = classes_of(photos), root / "images_classic", root / "benchmark_imglist" / "shapes"
    for part, own in by_part(photos):
        paths = [place(each, images / "shapes" / part / each.label).relative_to(images) for each in own]
        write_list(lists / f"{part}_shapes.txt", zip(paths, (classes.index(each.label) for each in own), strict=True))
    return lists


@writer
def openmmlab_json(photos, root):
    classes = classes_of(photos)
    for part, own in by_part(photos):
        items = [{"img_path": place(each, root / part).name, "gt_label": classes.index(each.label)} for each in own]
        content = {"metainfo": {"classes": classes}, "data_list": items}
        write_text(root / "annotations" / f"{part}.json", json.dumps(content))
    return root


def scenes(photos, folder):
    """Paste each photo on a larger picture, and yield the picture's name, the photo and its left, top and size."""
    folder.mkdir(parents=True, exist_ok=True)
    for photo in photos:
        with Image.open(photo.path) as image:
            scene = Image.new("RGB", (100, 80), "yellow")
            scene.paste(image, (30, 10))
        scene.save(folder / photo.path.name)
        yield photo.path.name, photo, (30, 10, *image.size)


@writer
def box_csv(photos, root):
    rows = [
        (name, 100, 80, photo.label, x, y, x + width, y + height, photo.part)
        for name, photo, (x, y, width, height) in scenes(photos, root / "images")
    ]
    header = ("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "set")
    return write_rows(root / "_annotations.csv", header, rows)


@writer
def coco(photos, root):
    classes = classes_of(photos)
    for part, own in by_part(photos):
        found = list(enumerate(scenes(own, root / f"{part}2017")))
        content = {
            "images": [{"id": n, "file_name": name, "width": 100, "height": 80} for n, (name, _, _) in found],
            "categories": [{"id": number, "name": name} for number, name in enumerate(["unused", *classes])],
            "annotations": [
                {"id": n, "image_id": n, "category_id": classes.index(photo.label) + 1, "bbox": box, "iscrowd": 0}
                for n, (_, photo, box) in found
            ],
        }
        write_text(root / "annotations" / f"instances_{part}2017.json", json.dumps(content))
    return root
