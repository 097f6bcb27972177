"""Open-set validation from known training images alone: some of their classes play unknown."""

import random
from collections import defaultdict
from dataclasses import replace

from rcd_runtime.data.catalogue import TEST, TRAIN, Catalogue, Entry
from rcd_runtime.data.selection import Selection
from rcd_runtime.utils.errors import RCDError

TRAINING_SHARE = 0.7


def validation_fold(selection: Selection, index: int, count: int, most_classes: int = 0) -> Catalogue:
    """The fold `index` of `count`, whose test part holds no test image.

    Each class plays unknown in one fold. Of the others, 30% of the groups are asked about, and the rest train.
    `most_classes` limits the number of known classes, and 0 keeps all.
    """
    units: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in selection.known(TRAIN):
        units[entry.label][f"group {entry.group}" if entry.group else entry.id].append(entry)
    names = random.Random(0).sample(sorted(units), len(units))
    stand_ins = names[index::count]
    known = [name for name in names if name not in stand_ins]
    if not 0 <= index < count <= len(names) or len(known) < 2:
        raise RCDError(
            f"Cannot make {count} folds of the {len(names)} known classes of {selection.catalogue.source}: each fold "
            "needs one class to play unknown and two to train on. Use fewer folds, or more classes."
        )
    rng, part_by_unit = random.Random(index), dict[str, str]()
    entries = [entry._replace(part=TEST) for name in stand_ins for unit in units[name].values() for entry in unit]
    for name in rng.sample(known, most_classes or len(known)):
        cut = round(TRAINING_SHARE * len(units[name]))
        for place, key in enumerate(rng.sample(list(units[name]), len(units[name]))):
            # A group that spans classes stays where its first class put it.
            part = part_by_unit.setdefault(key, TRAIN if place < cut else TEST)
            entries += [entry._replace(part=part) for entry in units[name][key]]
    if not any(entry.part == TEST and entry.label not in stand_ins for entry in entries):
        raise RCDError(f"{selection.catalogue.source} has too few images or groups in a class to validate on some.")
    return replace(selection.catalogue, entries=entries + selection.background(), has_parts=True)
