"""Lines of a path and a class number, as MMPretrain, OpenOOD and CVAT's ImageNet export write them."""

import re
from itertools import islice
from pathlib import Path

from rcd_runtime.data.labels.label_file import LabelFile, Labels, Row, Trust
from rcd_runtime.scan import IMAGE_SUFFIXES
from rcd_runtime.utils.constants import UNKNOWN, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError

CVAT_NAMES = "synsets.txt"
NAME_FILES = (CVAT_NAMES, "classes.txt", "class_names.txt", "classnames.txt", "labels.txt")

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# A path may hold spaces. CVAT quotes such a one, but not its extension.
_WITH_SUFFIX = re.compile(rf'([^\t;]*?(?:{_SUFFIX})"?)(?:\s+([^,;\t]*))?', re.IGNORECASE)
_WITHOUT_SUFFIX = re.compile(r'("[^"]+"|[^\s,;"]+)((?: +-?\d{1,9})*)')
_NUMBERS = re.compile(r"-?\d{1,9}(\.0)?(\s+-?\d{1,9}(\.0)?)*")
_NUMBERED_NAME = re.compile(r"(\d{1,9})[\s:,]+(.+)")
_FIRST_LINES = 20


def read_list(file: LabelFile) -> Labels | None:
    if file.is_json or file.path.suffix.lower() in (".csv", ".tsv") or not _is_list(file):
        return None
    if file.columns.keys() - {"images", "part"}:
        return None
    names_file, names = _class_names(file.path)
    rows: list[Row] = []
    labels_by_text: dict[str, tuple[str, ...]] = {"": ()}
    for line, text in file.lines():
        found = _parsed(text)
        if text.startswith("#") or (not rows and not (found and (found[2] or found.re is _WITH_SUFFIX))):
            continue
        if not found:
            raise RCDError(f"{file.path}, line {line}: expected a path, a space and a class number; got {text[:80]!r}.")
        label = (found[2] or "").strip()
        if label not in labels_by_text:
            labels_by_text[label] = _named(label, names, f"{file.path}, line {line}", names_file)
        rows.append(Row(line, found[1].replace('"', ""), labels_by_text[label]))
    is_cvat = names_file is not None and names_file.name == CVAT_NAMES
    title = "CVAT's ImageNet list" if is_cvat else "a list of paths and labels, as MMPretrain and OpenOOD have"
    taken = [f"class names from {names_file.name!r}"] if names_file else []
    taken += [f"{UNKNOWN} as {UNKNOWN_NAME}"] if str(UNKNOWN) in labels_by_text else []
    return Labels(title, rows, taken, trust=Trust.EXPORTED if is_cvat else Trust.NAMED)


def read_openmmlab_json(file: LabelFile) -> Labels | None:
    if not (isinstance(file.json, dict) and "data_list" in file.json):
        return None
    about = file.json.get("metainfo", {})
    names = dict(enumerate(map(str, about.get("classes", ()))))
    names = names or {int(each["id"]): str(each["category_name"]) for each in about.get("categories", ())}
    rows = []
    for number, item in enumerate(file.json["data_list"], start=1):
        label = item.get("gt_label", item.get("img_label", []))
        text = " ".join(str(each) for each in (label if isinstance(label, list) else [label]) if each is not None)
        where = f"{file.path}, item {number}"
        rows.append(Row(number, str(item["img_path"]), _named(text, names, where, file.path) if text else ()))
    taken = ["images from 'img_path'", "labels from 'gt_label'"]
    return Labels("an OpenMMLab annotation file", rows, taken, trust=Trust.EXPORTED, unit="item")


def _parsed(line: str) -> re.Match | None:
    # The length keeps a search through some other file's long line short.
    return (_WITH_SUFFIX.fullmatch(line) or _WITHOUT_SUFFIX.fullmatch(line)) if len(line) < 5000 else None


def _is_list(file: LabelFile) -> bool:
    lines = [text for _, text in islice(file.lines(), _FIRST_LINES) if not text.startswith("#")]
    found = list(filter(None, map(_parsed, lines)))
    has_header = bool(lines) and "\t" in lines[0] and not _parsed(lines[0])
    return 2 * len(found) > len(lines) and not has_header and any(match[2] or "." in match[1] for match in found)


def _class_names(listed: Path) -> tuple[Path | None, dict[int, str]]:
    """The names in a file beside the list or in the folder above: one a line from 0, or each after its number."""
    for path in (folder / name for folder in listed.absolute().parents[:2] for name in NAME_FILES):
        if path.is_file() and not path.samefile(listed):
            lines = [text for _, text in LabelFile(path).lines()]
            if not lines:
                raise RCDError(f"{path} is empty, so {listed.name} has no class names. Fill it in, or delete it.")
            if any(map(_WITH_SUFFIX.fullmatch, lines[:_FIRST_LINES])):
                continue
            numbered = {int(found[1]): found[2] for found in map(_NUMBERED_NAME.fullmatch, lines) if found}
            counts_up = list(numbered) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
            return path, numbered if counts_up else dict(enumerate(lines))
    return None, {}


def _named(label: str, names: dict[int, str], where: str, names_file: Path | None) -> tuple[str, ...]:
    if not _NUMBERS.fullmatch(label):
        if names and label not in names.values():
            raise RCDError(f"{where}: {label!r} is no class number, and no name in {names_file}.")
        return (label,)
    numbers = list(dict.fromkeys(int(float(number)) for number in label.split()))
    if unnamed := [number for number in numbers if names and number != UNKNOWN and number not in names]:
        raise RCDError(
            f"{where}: there is no class {unnamed[0]}; {names_file} names those from {min(names)} to {max(names)}."
        )
    return tuple(UNKNOWN_NAME if number == UNKNOWN else names.get(number, str(number)) for number in numbers)
