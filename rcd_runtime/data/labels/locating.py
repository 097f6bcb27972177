"""Finding the files that a label file means, wherever its tool put them and however it wrote their names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import parse_qs, unquote

from rcd_runtime.data.catalogue import TRAIN
from rcd_runtime.data.class_folders import list_data_folder
from rcd_runtime.data.labels.following import follow_keys
from rcd_runtime.data.labels.label_file import LabelFile, Labels, NoImagesError, Row
from rcd_runtime.data.meanings import only_holds_files, part_named, part_of_path, part_within
from rcd_runtime.data.names import portable
from rcd_runtime.scan import Listing, has_image_suffix
from rcd_runtime.utils.errors import RCDError

_SAMPLE_ROWS = 200
_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|\.\./|~/")
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+://")
_LABEL_STUDIO_ADDRESSES = ("/data/upload/", "/data/local-files/?")
_FOLDERS_OF_LABEL_FILES = re.compile(r"meta(data)?|annotations?|labels?|lists?|splits?|csvs?|exports?", re.IGNORECASE)
# Label Studio stores an upload under eight random digits and its own name, less most punctuation.
_UPLOAD_PREFIX = re.compile(r"^.*/[0-9a-f]{8}-(?=[^/]+$)")
_LOST_IN_UPLOAD = str.maketrans(" ", "_", "()[]{},'&#+@!~=;%$")
# A digest, a UUID or a time to the second. A camera's counter is shorter, or is padded with zeros.
_UNIQUE_NAME = re.compile(r"[1-9a-f](?:[-_ t]?[0-9a-f]){13}", re.IGNORECASE)
_OPENOOD_LISTS, _OPENOOD_IMAGES = "benchmark_imglist", ("images_classic", "images_largescale")


class Locator:
    """Looks for the images of label files under `root`. It lists a folder only if it must, and then only once."""

    def __init__(self, root: Path, listing: Listing | None = None, at_hand: Container[int] = ()) -> None:
        self.root, self._at_hand = root, at_hand
        self._listings = {os.path.abspath(root): listing} if listing else {}
        self._keys: dict[str, dict[str, str]] = {}

    def follow_keys(self, file: LabelFile, labels: Labels) -> None:
        """Settle the rows that name their photos by their contents."""
        follow_keys(file, labels, next(self._folders(file)), self._at_hand)

    def paths(self, file: LabelFile, labels: Labels, rows: Sequence[Row]) -> list[str]:
        """The file of each row. One that is not found gets the path at which it should be, for `check` to name."""
        if labels.has_keys:
            return [row.path for row in rows]
        written, doubt = [_as_path(row.path) for row in rows], ""
        sample = written[:: (step := -(-len(written) // _SAMPLE_ROWS))]
        folders = list(dict.fromkeys(self._folders(file)))
        hits = {folder: sum(os.path.isfile(os.path.join(folder, path)) for path in sample) for folder in folders}
        best = max(folders, key=hits.__getitem__)
        if 2 * hits[best] > len(sample):
            return [os.path.join(best, path) for path in written]
        spellings = [written]
        if any(map(_UPLOAD_PREFIX.match, sample)):
            spellings.append([_UPLOAD_PREFIX.sub("", path) for path in written])
        # Masks in annotations/ must not pass for the images beside it, so its parent is searched as a whole.
        for folder in folders[_is_for_label_files(folders[0]) and "images" not in file.columns :]:
            stems = {key.rpartition("/")[2] for key in self._images(folder).values()}
            likely = (
                each for each in spellings if any(_key(name).rpartition("/")[2] in stems for name in each[::step])
            )
            searches = (self._search(folder, file, rows, names) for each in likely for names in _shortened(each))
            most: list[str | None] = []
            for found in searches:
                for at, image in enumerate(() if "images" in file.columns else found):
                    if image and _may_be_another(rows[at].path, written[at], folder, image):
                        found[at] = None
                        doubt = doubt or f" {image!r} has the name of {rows[at].path!r}, but may be another photo."
                most = max(most, found, key=lambda paths: sum(map(bool, paths)))
                if 2 * sum(map(bool, most)) > len(rows):
                    break
            if sum(map(bool, most)) * len(sample) > hits[best] * len(rows):
                return [os.path.join(folder, path or name) for path, name in zip(most, written, strict=True)]
        if any(os.path.isfile(os.path.join(best, path)) for path in written):
            return [os.path.join(best, path) for path in written]
        raise NoImagesError(
            f"None of the images in {file.path} exists; {labels.unit} {rows[0].line} names {rows[0].path!r}. Paths are "
            f"relative to the {'' if file.is_json else 'CSV or list '}file's folder, or name images under it."
            f"{doubt} If the images are elsewhere, pass --columns images=FOLDER."
        )

    def _folders(self, file: LabelFile) -> Iterator[str]:
        """Where the images may lie, the likeliest first."""
        if images := file.columns.get("images"):
            if not os.path.isdir(images):
                raise RCDError(f"There is no folder {images}, which --columns names for the images.")
            yield images
            return
        yield os.fspath(file.path.parent)
        own = Path(os.path.abspath(file.path.parent))
        if _is_for_label_files(own):
            yield os.path.normpath(file.path.parent / "..")
        yield os.fspath(self.root)
        for above in (each.parent for each in (own, *own.parents) if each.name == _OPENOOD_LISTS):
            yield from (os.fspath(above / name) for name in _OPENOOD_IMAGES if (above / name).is_dir())

    def _images(self, folder: str) -> dict[str, str]:
        """The `_key` of each image under the folder."""
        if (place := os.path.abspath(folder)) not in self._keys:
            listing = self._listings.get(place) or list_data_folder(Path(folder))
            self._keys[place] = {image: _key(image) for image in listing.images}
        return self._keys[place]

    def _search(self, folder: str, file: LabelFile, rows: Sequence[Row], names: list[str]) -> list[str | None]:
        """For each name, the image under the folder whose path ends in it."""
        keys = list(map(_key, names))
        # In an address, a plus sign stands for itself or for a space.
        spaced = {key: _key(name.replace("+", " ")) for key, name in zip(keys, names, strict=True) if "+" in name}
        wanted, images_by_key = {*keys, *spaced.values()}, defaultdict(list)
        for image, key in self._images(folder).items():
            for ending in _endings(key):
                if ending in wanted:
                    images_by_key[ending].append(image)
        file_part = part_within(os.path.relpath(file.path, self.root))[0]
        candidates = [images_by_key.get(key) or images_by_key.get(spaced.get(key, key), ()) for key in keys]
        if all(len(images) < 2 for images in candidates):
            return [next(iter(_with_suffix_of(n, images)), None) for n, images in zip(names, candidates, strict=True)]
        return _disambiguate(file, rows, names, candidates, file_part)


def _is_for_label_files(folder: str | Path) -> bool:
    return bool(_FOLDERS_OF_LABEL_FILES.fullmatch(os.path.basename(os.path.abspath(folder))))


def _may_be_another(as_written: str, written: str, top: str, image: str) -> bool:
    """Whether an image under `top` that has the end of a row's path could be a different photo of that name."""
    folder, _, name = written.rpartition("/")
    if not _ELSEWHERE.match(written) or _UPLOAD_PREFIX.match(written) or _UNIQUE_NAME.search(name):
        return False
    is_address = not _ELSEWHERE.match(as_written.replace("\\", "/")) or as_written.startswith(_LABEL_STUDIO_ADDRESSES)
    return not _is_same_folder(folder, os.path.abspath(top), image.rpartition("/")[0], is_address)


@lru_cache(maxsize=4096)
def _is_same_folder(written: str, top: str, found: str, is_address: bool) -> bool:
    """Whether the folder `found` under `top` is the written one in a new place: no folder's name says otherwise."""

    def steps(path: str) -> list[str]:
        return [step for step in reversed(path.split("/")) if step not in ("", ".", "..")]

    is_local = Path(written).is_relative_to(top)
    theirs, ours = steps(Path(written).relative_to(top).as_posix() if is_local else written), steps(found)
    shared = sum(takewhile(bool, map(str.__eq__, map(_key, theirs), map(_key, ours))))
    if 0 < shared == len(theirs):
        return True
    if is_address:  # Whoever fetched the images had to choose a folder for them.
        return all(only_holds_files(name) or part_named(name) for name in ours[shared:])
    return not is_local and shared == len(ours) and (shared > 0 or theirs[:1] == [os.path.basename(top)])


def _disambiguate(
    file: LabelFile, rows: Sequence[Row], names: list[str], candidates: Sequence[Sequence[str]], file_part: str | None
) -> list[str | None]:
    """Choose among files of one name by the row's part, by its label, and by the folder that holds most rows."""
    narrowed: list[Sequence[str]] = []
    by_folder_name: dict[int, dict[str, list[str]]] = {}
    for row, name, images in zip(rows, names, candidates, strict=True):
        if id(images) not in by_folder_name:
            # Indexed once, since a name such as 1.jpg may be in every one of a thousand class folders.
            index = by_folder_name[id(images)] = {}
            for image in images:
                index.setdefault(os.path.basename(os.path.dirname(image)), []).append(image)
        images = _with_suffix_of(name, by_folder_name[id(images)].get(row.names[0]) or images)
        images = [image for image in images if part_of_path(image) == (row.part or file_part or TRAIN)] or images
        narrowed.append([image for image in images if name in image] or images)

    def home(image: str, name: str) -> str:
        return "/".join(image.split("/")[: -name.count("/") - 1])

    held = Counter(home(image, name) for name, images in zip(names, narrowed, strict=True) for image in images)
    by_part = Counter(part_of_path(images[0]) for images in narrowed if images)
    found: list[str | None] = []
    for row, name, images in zip(rows, names, narrowed, strict=True):
        ranked = sorted(images, key=lambda image: -held[home(image, name)])
        # A folder of masks or thumbnails that lacks a few files is still a rival.
        if len(ranked) > 1 and 2 * held[home(ranked[1], name)] > held[home(ranked[0], name)]:
            raise RCDError(
                f"{file.path}: {row.path!r} may be {ranked[0]!r} or {ranked[1]!r}. Name the folder of the images "
                "with --columns images=FOLDER, or write whole paths with their extensions."
            )
        # Where names repeat among the parts, test/5.jpg must not stand in for a missing train/5.jpg.
        own_part = row.part or file_part or TRAIN
        is_elsewhere = ranked and part_of_path(ranked[0]) not in (own_part, None) and not row.part and by_part[own_part]
        found.append(ranked[0] if ranked and not is_elsewhere else None)
    return found


def _as_path(written: str) -> str:
    query = written.partition("/data/local-files/?")[2]
    if query and (local := parse_qs(query.replace("+", "%2B")).get("d")):
        written = "/" + local[0].lstrip("/")  # Label Studio's address for a file in local storage.
    elif written.startswith("/data/upload/"):
        written = unquote(written)
    elif "://" in written and _ADDRESS.match(written):
        written = unquote(written.partition("://")[2].partition("?")[0])
        written = f"/{written.lstrip('/')}"
    return written.replace("\\", "/")


def _shortened(paths: list[str]) -> Iterator[list[str]]:
    """The paths, and then those of another machine without ever more of their first folders, while they stay apart."""
    steps = [[step for step in path.split("/") if step not in ("", ".", "..")] or [""] for path in paths]
    distinct, is_foreign = len(set(map(tuple, steps))), [bool(_ELSEWHERE.match(path)) for path in paths]
    longest = max((len(each) for each, foreign in zip(steps, is_foreign, strict=True) if foreign), default=1)
    for cut in range(min(longest, 32)):
        names = [
            "/".join(each[min(cut, len(each) - 1) :] if foreign else each)
            for each, foreign in zip(steps, is_foreign, strict=True)
        ]
        if len(set(names)) < distinct:
            return
        yield names


def _key(path: str) -> str:
    """A path without what tools change: its case, its extension, its punctuation and a number's padding."""
    path = (path if path.isascii() else portable(path)).casefold().translate(_LOST_IN_UPLOAD)
    folder, slash, stem = (path.rpartition(".")[0] if has_image_suffix(path) else path).rpartition("/")
    number = stem.removesuffix(".0")
    return folder + slash + ((number.lstrip("0") if number.isdigit() else stem) or "0")


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _with_suffix_of(name: str, images: Sequence[str]) -> Sequence[str]:
    if not has_image_suffix(name):
        return images
    suffix = name[name.rfind(".") :].lower()
    return [image for image in images if image.lower().endswith(suffix)]
