"""Split files: which classes are known, and the tiers of the unknown ones."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcd_runtime.data.names import check_class_name, portable
from rcd_runtime.utils import limits
from rcd_runtime.utils.constants import ALL_TIERS, KNOWN_TIER, UNKNOWN_NAME
from rcd_runtime.utils.errors import RCDError, suggest
from rcd_runtime.utils.tabular import read_json

PUBLISHED_SPLITS = {file.stem: file for file in sorted((Path(__file__).parent / "published_splits").glob("*.json"))}
CLASSIC_SPLITS = Path(__file__).parent / "published_splits" / "classic" / "splits.json"
_FORM = 'Expected {"known": ["cat", "dog"], "unknown": {"easy": ["car"], "hard": ["fox"]}}.'


@dataclass(frozen=True)
class Split:
    name: str
    known: list[str]
    """In the order of their labels."""
    tier_by_class: dict[str, str]
    """The unknown classes."""

    def __iter__(self) -> Iterator[str]:
        return iter([*self.known, *self.tier_by_class])


def read_split(split: str | Path) -> Split:
    """A split from a JSON file, or a published one by its name.

    >>> len(read_split("aircraft").known)
    50
    """
    if not Path(split).is_file() and (classic := _classic_splits().get(str(split))):
        return Split(str(split), classic["known"], dict.fromkeys(classic.get("unknown", ()), ALL_TIERS))
    is_published = split in PUBLISHED_SPLITS and not Path(split).is_file()
    file = PUBLISHED_SPLITS[str(split)] if is_published else Path(split)
    if not file.is_file():
        raise RCDError(
            f"There is no split file {split}. Give a JSON file, one of {', '.join(PUBLISHED_SPLITS)}, or a classic "
            "one such as cifar10_0." + suggest(str(split), [*PUBLISHED_SPLITS, *_classic_splits()])
        )
    sections = _read_sections(file)
    known = _class_list(file, "known", sections["known"])
    unknown = sections.get("unknown") or {}
    tiers = unknown if isinstance(unknown, dict) else {ALL_TIERS: unknown}

    places = [(name, KNOWN_TIER) for name in known]
    for tier, names in tiers.items():
        if list(tiers) != [ALL_TIERS]:
            check_tier_name(tier, str(file))
        places += [(name, tier) for name in _class_list(file, tier, names)]
    tier_by_class: dict[str, str] = {}
    for name, tier in places:
        if name in tier_by_class:
            lists = " and in ".join(map(_list_name, dict.fromkeys((tier_by_class[name], tier))))
            raise RCDError(f"{file} names the class {name!r} twice, in {lists}. Keep one.")
        tier_by_class[name] = tier
    unknown_classes = {name: tier for name, tier in tier_by_class.items() if tier != KNOWN_TIER}
    return Split(str(split) if is_published else file.name, known, unknown_classes)


def _classic_splits() -> dict[str, dict[str, list[str]]]:
    """The splits of MNIST, SVHN, CIFAR and TinyImageNet. Where one names no unknown classes, all others are."""
    return {name: split for name, split in json.loads(CLASSIC_SPLITS.read_bytes()).items() if name != "credit"}


def check_tier_name(tier: str, where: str) -> None:
    if tier.strip().casefold() in ("", KNOWN_TIER, ALL_TIERS):
        raise RCDError(f"{where}: a tier cannot be called {tier!r}, a name that results reserve. Choose another.")


def _list_name(tier: str) -> str:
    return {KNOWN_TIER: '"known"', ALL_TIERS: '"unknown"'}.get(tier, f'the unknown tier "{tier}"')


def _read_sections(file: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen = set()
        for key, _ in pairs:
            if key.strip().casefold() in seen:
                raise RCDError(f"{file} has the key {key!r} twice. Merge the two.")
            seen.add(key.strip().casefold())
        return {portable(key.strip()): value for key, value in pairs}

    # Numbers stay text, since they are names here.
    options = {"parse_int": str, "parse_float": str, "object_pairs_hook": without_repeats}
    content = read_json(file, f"Check its commas and double quotes. {_FORM}", limits.SPLIT_FILE, **options)
    sections = {key.casefold(): value for key, value in content.items()} if isinstance(content, dict) else {}
    for key in sections:
        # Other keys, such as a credit, are welcome; a misspelt "unknown" would silently lose the tiers.
        if key not in ("known", "unknown") and (hint := suggest(key, ("known", "unknown"))):
            raise RCDError(f"{file} has the key {key!r}, which is not part of a split.{hint}")
    if not sections.get("known"):
        raise RCDError(f"{file} lists no known classes. {_FORM}")
    return sections


def _class_list(file: Path, key: str, names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise RCDError(f"{file}: {_list_name(key)} must be a list of class names, none of them empty. {_FORM}")
    if any(name.strip().casefold() == UNKNOWN_NAME for name in names):
        raise RCDError(f"{file} lists {UNKNOWN_NAME!r}, which is never a class: its images are unknown. Remove it.")
    limits.CLASSES.check(len(names), file)
    for name in names:
        check_class_name(name)
    return [portable(name.strip()) for name in names]
