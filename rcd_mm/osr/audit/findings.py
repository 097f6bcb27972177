"""Find the training photos that deserve a second look: strays, wrong labels and near-duplicates.

No rule holds a fixed cosine. Distances are measured against two that the photos themselves give: the usual distance
from a photo to the typical photos nearest to it, and the usual distance between photos of different classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcd_mm.osr.answers import Answers
from rcd_mm.osr.audit.label_errors import doubt_labels
from rcd_mm.osr.audit.neighbours import Neighbours, find_neighbours
from rcd_mm.osr.kernel import unit_rows
from rcd_runtime.utils.constants import UNKNOWN

OUTLIER, WRONG_LABEL, NEAR_DUPLICATE = "stray", "wrong_label", "near_duplicate"

# We chose these values with benchmarks/kernel/audit.py.
FRINGE = 0.15
"""The share of each class, furthest from its mean, that is not typical. It is wide enough to hold the strays."""
SUSPECT_STRANGENESS = 0.5
PLAIN_STRANGENESS = 0.85
PLAIN_DISTANCE = 1.5
"""A plain stray is this many times as far from typical photos as the median photo of its class."""
PLAIN_SPREAD = 3.0
"""It also lies beyond that median by this many steps from the median to its class's upper quartile."""
VOUCHING = 0.8
"""Classmates vouch for a photo if their distance is under this share of the other classes'."""
LEAST_GROUPS = 5
"""A class with fewer has no plain strays: too little says what belongs to it."""
MOST_PLAIN = 1 / 3
"""If more of a class seems plainly stray, the class is diverse instead."""
DUPLICATE_DISTANCE = 0.1
"""As a share of the usual distance to typical photos."""

_ROUNDING = 1e-5
_SAMPLED_PHOTOS = 256


class Finding(NamedTuple):
    row: int
    kind: str
    """`stray`, `wrong_label` or `near_duplicate`."""
    suggested: int | None
    """The class that the photo seems to belong to, if that is not its label."""
    duplicate_of: int | None
    """The row that a near-duplicate repeats."""
    is_clear_outlier: bool
    """A stray that is plainly no member of any class."""


def audit(features: Tensor, labels: Tensor, groups: Tensor, answers: Answers) -> list[Finding]:
    """At most one finding a photo, the most suspect first. `answers` are the kernel head's, each without its group.

    Plain strays come first, then duplicates across classes, then the other strays and the wrong labels. Duplicates
    within a class come last, one for each group. Photos of no class take no part.
    """
    rows = (labels != UNKNOWN).nonzero().flatten()
    if len(rows) < 2:
        return []
    unit, labels, answers = unit_rows(features[rows].float()), labels[rows], answers.take(rows)
    groups = groups[rows].unique(return_inverse=True)[1]
    class_groups = _count_groups(labels, groups)[labels]
    # Without its group, a class of one group is not there to be answered.
    is_disputed = (answers.closest != labels) & (class_groups > 1)
    is_typical = ~is_disputed & ~_is_fringe(unit, labels)
    near = find_neighbours(unit, labels, groups, answers.closest, is_typical)
    usual = _usual(near.to_typical)
    strangeness = _strangeness(near, usual, _between_classes(unit, labels)).masked_fill(class_groups == 1, 0)
    is_extreme = strangeness >= PLAIN_STRANGENESS
    is_plain = _plain_among(is_extreme, near, labels) & (class_groups >= LEAST_GROUPS)
    doubt, rivals = doubt_labels(unit, labels, answers.best_classes, near)
    doubt = doubt.masked_fill(class_groups == 1, -1)
    is_doubted = doubt > 0
    is_stray = is_extreme | (strangeness >= doubt.clamp(min=SUSPECT_STRANGENESS))

    original = rows.tolist()
    findings: dict[int, Finding] = {}

    def report(row: int, kind: str, twin: int | None = None, plain: bool = False) -> None:
        suggested = int(rivals[row]) if kind != OUTLIER and is_doubted[row] else None
        findings.setdefault(
            row, Finding(original[row], kind, suggested, None if twin is None else original[twin], plain)
        )

    for row in _ranked(is_plain, strangeness):
        report(row, OUTLIER, plain=True)
    duplicate_distance = max(DUPLICATE_DISTANCE * usual, _ROUNDING)
    for row in _ranked(near.to_rival_twin <= duplicate_distance, doubt):
        report(row, NEAR_DUPLICATE, int(near.rival_twin[row]))
    for row in _ranked(is_stray | is_doubted, torch.where(is_stray, strangeness, doubt)):
        report(row, OUTLIER if is_stray[row] else WRONG_LABEL)
    repeated_groups = set()
    for row in _ranked(near.to_twin <= duplicate_distance, -near.to_twin):
        twin, group = int(near.twin[row]), int(groups[row])
        if twin < row and row not in findings and group not in repeated_groups:
            repeated_groups.add(group)
            report(row, NEAR_DUPLICATE, twin)
    return list(findings.values())


def _ranked(is_found: Tensor, suspicion: Tensor) -> list[int]:
    rows = is_found.nonzero().flatten()
    return rows[suspicion[rows].argsort(descending=True, stable=True)].tolist()


def _count_groups(labels: Tensor, groups: Tensor) -> Tensor:
    classes = int(labels.max()) + 1
    return ((groups * classes + labels).unique() % classes).bincount()


def _class_quantile(values: Tensor, labels: Tensor, share: float) -> Tensor:
    """For each photo, this quantile of the values of its class, rounded down to one of them."""
    order = values.argsort()
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount()
    positions = sizes.cumsum(0) - sizes + (share * sizes).long()
    return values[order[positions[labels]]]


def _is_fringe(unit: Tensor, labels: Tensor) -> Tensor:
    sums = torch.zeros(int(labels.max()) + 1, unit.shape[1]).index_add_(0, labels, unit)
    likeness = (unit * sums[labels]).sum(dim=1)
    return likeness < _class_quantile(likeness, labels, FRINGE)


def _usual(values: Tensor) -> float:
    finite = values[values.isfinite()]
    return float(finite.median()) if len(finite) else 0.0


def _between_classes(unit: Tensor, labels: Tensor) -> float:
    """The median distance of photos of different classes, or of any two photos if a sample has only one class."""
    rows = torch.randperm(len(unit), generator=torch.Generator().manual_seed(0))[:_SAMPLED_PHOTOS]
    distances, differ = 1 - unit[rows] @ unit[rows].T, labels[rows, None] != labels[rows]
    return _usual(distances[differ] if differ.any() else distances)


def _strangeness(near: Neighbours, usual: float, between_classes: float) -> Tensor:
    """0 for a photo as near to typical ones as usual, and 1 for one as far from them as the classes are apart.

    Strays of one source resemble each other but carry different labels. So a photo is stranger by as much as it is
    nearer to photos of other classes than to both classmates and typical photos.
    """
    huddling = (torch.minimum(near.to_typical, near.to_classmates) - near.to_rivals).clamp(min=0)
    # Where classes hardly differ, the usual distance keeps noise from counting as strange.
    span = max(between_classes - usual, usual / 2, _ROUNDING)
    return ((near.to_typical - usual + huddling) / span).nan_to_num(nan=0, posinf=0)


def _plain_among(is_extreme: Tensor, near: Neighbours, labels: Tensor) -> Tensor:
    """The extreme photos that stand out in their class too, and for which no classmates vouch."""
    median, upper = (_class_quantile(near.to_typical, labels, share) for share in (0.5, 0.75))
    is_far = near.to_typical > torch.maximum(PLAIN_DISTANCE * median, median + PLAIN_SPREAD * (upper - median))
    is_vouched = near.to_classmates < VOUCHING * torch.minimum(near.to_rivals, near.to_typical)
    is_plain = is_extreme & is_far & ~is_vouched
    return is_plain & (labels.bincount(is_plain.double()) <= MOST_PLAIN * labels.bincount())[labels]
