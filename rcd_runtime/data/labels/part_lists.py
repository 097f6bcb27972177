"""Which part each image is in, where no label file says so: by YOLO's settings, by lists of names, or by its folder."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from rcd_runtime.data.catalogue import PARTS, TRAIN
from rcd_runtime.data.labels.label_file import Cause, LabelFile, Labels
from rcd_runtime.data.meanings import part_named, part_of_path
from rcd_runtime.data.names import portable, quoted
from rcd_runtime.scan import has_image_suffix

VOC_LISTS = "ImageSets"
_IN_NO_PART = Cause("of images that are in no part, which --columns part=none takes too,")


def stem_of(name: str) -> str:
    return portable(name.rpartition(".")[0] if has_image_suffix(name) else name)


def lists_among(paths: Iterable[Path]) -> list[tuple[Path, str]]:
    """The text files that are named after a part, such as VOC's `ImageSets/Main/val.txt`, each with that part."""
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    texts = [path for path in texts if path.parts[-3:-1] == (VOC_LISTS, "Main")] or texts
    named = ((path, part_named(path.stem.removeprefix("autosplit_").replace("trainval", TRAIN))) for path in texts)
    return [(path, part) for path, part in named if part]


def _part_by_folder(image: Path, root: Path) -> str:
    # Darknet and CVAT call the folders obj_train_data and so on.
    return part_of_path(os.path.relpath(image, root).replace(os.sep, "/").replace("obj_", "")) or ""


class PartLists:
    """Folders and lists of images, each with its part. A list that names none of the `stems` is passed over."""

    def __init__(self, places: Sequence[tuple[Path, str]], stems: Container[str]) -> None:
        # The first place wins, so an image of `trainval` that `val` lists too is in `val`.
        places = sorted(places, key=lambda pair: ("trainval" in pair[0].stem, PARTS.index(pair[1])))
        self.folders = [(place, part) for place, part in places if place.is_dir()]
        self.lists: dict[Path, str] = {}
        self._listed: dict[str, list[tuple[list[str], str]]] = defaultdict(list)
        for place, part in places:
            for _, line in LabelFile(place).lines() if place.is_file() else ():
                *folders, name = line.replace("\\", "/").split("/")
                if (stem := stem_of(name)) in stems:
                    self._listed[stem].append((folders[::-1], part))
                    self.lists[place] = part
        self.parts = {*self.lists.values(), *(part for _, part in self.folders)}

    def part_of(self, image: Path, root: Path) -> str:
        """The part, or nothing. A folder's name counts only for a part that no place stands for."""
        by_name = _part_by_folder(image, root)
        within = [(len(place.parts), part) for place, part in self.folders if image.is_relative_to(place)]
        if within:
            return max(within, key=lambda pair: pair[0])[1]

        def likeness(listed: tuple[list[str], str]) -> tuple[int, bool]:
            are_same = map(str.__eq__, listed[0], reversed(image.parent.parts))
            return sum(takewhile(bool, are_same)), listed[1] == by_name

        if listed := self._listed.get(stem_of(image.name)):
            return max(listed, key=likeness)[1]
        return "" if by_name in self.parts else by_name


def give_parts(labels: Labels, images: Sequence[Path], lists: PartLists, root: Path, ignore: bool) -> None:
    """Give each row the part of its image, which `images` holds in the rows' order."""
    part_by_image = {image: lists.part_of(image, root) for image in set(images)}
    found = {part_by_image[image] for image, row in zip(images, labels.rows, strict=True) if not row.cause}
    # A lone folder called train beside others may be a class.
    if len(found) < 2 or (found == {TRAIN, ""} and not lists.parts):
        return
    if ignore:
        # Folders that are named after parts keep them, as they do with any label file.
        if any(not part or part != _part_by_folder(image, root) for image, part in part_by_image.items()):
            labels.obeyed.add("part")
        return
    labels.files += lists.lists
    labels.taken += [f"parts from {quoted(path.name for path in lists.lists)}"] if lists.lists else []
    for at, (image, row) in enumerate(zip(images, labels.rows, strict=True)):
        is_outside = not part_by_image[image] and TRAIN in found and not row.cause
        labels.rows[at] = row._replace(cause=_IN_NO_PART) if is_outside else row._replace(part=part_by_image[image])
