"""Telling the folders that plainly are no class, such as those of masks, thumbnails or a tool's plots."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from rcd_runtime.data.meanings import is_never_a_class, may_hold_derived_images, only_holds_files
from rcd_runtime.data.names import loose_key

_DERIVED_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|thumb|thumbnail|preview|small)$")
_PLAIN_WORDS = ("images", "thumbnails")

ByFolder = Mapping[str, Sequence[str]]
"""For each of the folders that lie side by side, the paths of its images within it."""


def helper_folders(images: ByFolder, in_every_part: Container[str] = ()) -> dict[str, str]:
    """Those of these folders that are no class, each with what its images are, in words that follow "Left out".

    A name such as `masks` can be a class's, so it takes a second sign: what lies beside the folder, or in it.
    `images` and `thumbnails` are classes only if they are among those `in_every_part`, beside two other classes.

    >>> list(helper_folders({"cat": ["a.jpg"], "dog": ["b.jpg"], "masks": ["a.png", "b.png"], "JPEGImages": ["c.jpg"]}))
    ['JPEGImages', 'masks']
    >>> helper_folders({"hats": ["0.jpg"], "gloves": ["0.jpg"], "masks": ["0.jpg"]})
    {}
    """
    derived = list(filter(may_hold_derived_images, images))
    others = {name: paths for name, paths in images.items() if name not in derived}
    found = [name for name in images if is_never_a_class(name)]
    if sum(name not in found and not only_holds_files(name) for name in others) > 1:
        found = [name for name in found if not (name in in_every_part and name.casefold() in _PLAIN_WORDS)]
    if derived and others and all(map(only_holds_files, others)):
        found = list(images)
    elif any(map(only_holds_files, found)):
        found += derived
    else:
        found += [name for name in derived if _mirrors_classes(images[name], others)]
    causes = dict.fromkeys(found, "images in folders that are named for a kind of file or a tool, and so are no class")
    repeating = _repeating_the_classes({name: paths for name, paths in images.items() if name not in causes})
    return causes | dict.fromkeys(repeating, "images in folders that hold the other classes again, and so are no class")


def derived_images(paths: Sequence[str]) -> Iterator[str]:
    """The masks or thumbnails among one class's images: those in a folder so named, whose originals lie beside it.

    >>> list(derived_images(["images/a.jpg", "masks/a_mask.png", "b.jpg", "thumbs/b.jpg", "2024/b.jpg"]))
    ['masks/a_mask.png', 'thumbs/b.jpg']
    """
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    for folder in (each for each in by_folder if may_hold_derived_images(os.path.basename(each))):
        parent = os.path.dirname(folder)
        beside = [each for each in by_folder if os.path.dirname(each) == parent and _holds_originals(each)]
        originals = {_stem(path) for each in (parent, *beside) for path in by_folder.get(each, ())}
        if 2 * sum(_stem(path) in originals for path in by_folder[folder]) > len(by_folder[folder]):
            yield from by_folder[folder]


def _holds_originals(folder: str) -> bool:
    name = os.path.basename(folder)
    return only_holds_files(name) and not may_hold_derived_images(name)


def _stem(path: str) -> str:
    return _DERIVED_ENDING.sub("", os.path.splitext(os.path.basename(path))[0].casefold())


def _mirrors_classes(paths: Sequence[str], classes: ByFolder) -> bool:
    """Whether most of these files are named after images of several classes. A name that classes share says nothing."""
    owners = defaultdict(set)
    for name, images in classes.items():
        for image in images:
            owners[_stem(image)].add(name)
    mirrored = Counter(min(names) for path in paths if len(names := owners[_stem(path)]) == 1)
    return len(mirrored) > 1 and 2 * mirrored.total() > len(paths)


def _repeating_the_classes(images: ByFolder) -> Iterator[str]:
    """The folders most of whose images lie in folders that are named after two or more of the plain ones."""
    plain = {loose_key(name) for name, paths in images.items() if any("/" not in path for path in paths)}
    for name, paths in images.items():
        inner = Counter(folder for path in paths for folder in path.split("/")[:-1])
        repeated = [count for folder, count in inner.items() if loose_key(folder) in plain and folder != name]
        if len(repeated) > 1 and 2 * sum(repeated) > len(paths):
            yield name
