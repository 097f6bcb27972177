"""Find the photos that must be left out together, because each would leak the answer for the others.

The distance of two photos is 1 - the cosine of their features. Two photos of one class are near-duplicates if their
distance is a small share of the median distance in that class, or of that between classes. Neither ratio depends on the
backbone's scale. The second finds bursts in a class that consists of little else, whose own median is short.
Near-duplicates are joined, the closest pair first, until a group would hold more than half of its class.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from rcd_mm.osr.kernel import unit_rows
from rcd_runtime.utils.errors import RCDError

NEIGHBOURS = 16
"""How many of a photo's nearest neighbours in its class are considered. Longer bursts are joined through theirs."""
BLOCK_ROWS = 1024
"""A larger class is searched in blocks of similar photos."""
SEARCHES = 4
"""How often such a class is cut into blocks, since one cut can part two near-duplicates."""
SAME_PHOTO = 1e-6
"""A distance that rounding alone can cause."""


@dataclass(frozen=True)
class NearDuplicateRule:
    """When two photos are joined. benchmarks/kernel/validation.py compares the defaults with their neighbours.

    Args:
        closeness: A distance up to this share of the class's median distance makes two photos near-duplicates.
        closeness_between: So does one up to this share of the median distance between classes, ...
        widest: ... as long as it is within this share of the class's median.
        largest_share: The most of its class that a group may reach by joining.
    """

    closeness: float = 0.5
    closeness_between: float = 0.2
    widest: float = 0.7
    largest_share: float = 0.5


DEFAULT_RULE = NearDuplicateRule()


def find_near_duplicates(
    features: Tensor, labels: Tensor, given_groups: Tensor, rule: NearDuplicateRule = DEFAULT_RULE
) -> Tensor:
    """Each row's group, numbered from 0 in the order of their first rows.

    Args:
        features: N x d, not normalised.
        labels: N class numbers. Photos of no class (-1) are searched like a class.
        given_groups: The user's groups, or -1 for none. They are never split, and may span classes.
        rule: When two photos are joined.

    >>> features = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0.01, 0], [0, 0, 1], [1, 1, 1]])
    >>> find_near_duplicates(features, torch.tensor([0, 0, 0, 0, 1]), torch.tensor([-1, -1, -1, 7, 7])).tolist()
    [0, 1, 0, 2, 2]
    """
    if features.ndim != 2 or not labels.shape == given_groups.shape == features.shape[:1]:
        raise RCDError(
            f"Finding near-duplicates needs one label and one group for each row of features; got features of shape "
            f"{tuple(features.shape)}, {labels.numel()} labels and {given_groups.numel()} groups."
        )
    features, labels = features.detach().cpu(), labels.cpu()
    between_classes = _median_between_classes(features, labels)
    groups = DisjointSet(range(len(labels)))
    # A given group may span classes, so each root keeps the count of its photos in every class.
    counts = [{label: 1} for label in labels.tolist()]
    limits = {label: rule.largest_share * size for label, size in Counter(labels.tolist()).items()}

    def join(first: int, second: int, always: bool) -> None:
        ours, theirs = counts[first := groups[first]], counts[second := groups[second]]
        if first != second and (always or all(ours[k] + theirs[k] <= limits[k] for k in ours.keys() & theirs.keys())):
            groups.merge(first, second)
            counts[groups[first]] = ours | {label: ours.get(label, 0) + count for label, count in theirs.items()}

    first_rows: dict[int, int] = {}
    for row, given in enumerate(given_groups.tolist()):
        if given >= 0:
            join(first_rows.setdefault(given, row), row, always=True)
    for rows in rows_by_class(labels):
        if len(rows) < 2:
            continue
        pairs, distances = _close_pairs(unit_rows(features[rows].float()), between_classes, rule)
        for (first, second), distance in zip(rows[pairs].tolist(), distances.tolist(), strict=True):
            join(first, second, always=distance <= SAME_PHOTO)
    numbers: dict[int, int] = {}
    return torch.tensor([numbers.setdefault(groups[row], len(numbers)) for row in groups], dtype=torch.long)


def rows_by_class(labels: Tensor) -> tuple[Tensor, ...]:
    """The row numbers of each value of `labels`, the lowest value first."""
    return labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist())


def _median_between_classes(features: Tensor, labels: Tensor) -> float:
    """The median distance of known photos of different classes, from a sample; 0 if it holds only one class."""
    known = (labels >= 0).nonzero().flatten()
    rows = known[torch.randperm(len(known), generator=torch.Generator().manual_seed(0))[: 2 * BLOCK_ROWS]]
    distances = _distances(unit_rows(features[rows].float()))[labels[rows, None] != labels[rows]]
    return float(distances.median()) if len(distances) else 0.0


def _close_pairs(units: Tensor, between_classes: float, rule: NearDuplicateRule) -> tuple[Tensor, Tensor]:
    """The near-duplicates in one class, as P x 2 row numbers and their distances, the closest first."""
    generator = torch.Generator().manual_seed(0)
    centred = units - units.mean(0)  # keeps small distances accurate in float32
    sample = centred[torch.randperm(len(units), generator=generator)[:BLOCK_ROWS]]
    within = float(_distances(sample).nanmedian())
    wider = min(rule.closeness_between * between_classes, rule.widest * within)
    cut_off = max(rule.closeness * within, wider, SAME_PHOTO)
    pairs, distances = [], []
    for _ in range(SEARCHES if len(units) > BLOCK_ROWS else 1):
        for block in _blocks(centred, torch.arange(len(units)), generator):
            nearest, neighbours = _distances(centred[block]).topk(min(NEIGHBOURS, len(block) - 1), largest=False)
            row, rank = (nearest <= cut_off).nonzero(as_tuple=True)
            pairs.append(torch.stack([block[row], block[neighbours[row, rank]]], dim=1))
            distances.append(nearest[row, rank])
    ordered, order = torch.cat(distances).sort(stable=True)
    return torch.cat(pairs)[order], ordered


def _distances(rows: Tensor) -> Tensor:
    """|a - b|^2 / 2 for all pairs, and NaN on the diagonal, which `topk` takes for the largest value."""
    halves = rows.square().sum(1) / 2
    return (halves[:, None] + halves - rows @ rows.T).fill_diagonal_(torch.nan)


def _blocks(centred: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Cut `rows` in two along a direction in which they vary much, until every part is a block."""
    if len(rows) <= BLOCK_ROWS:
        yield rows
        return
    sample = centred[rows[torch.randint(len(rows), (256,), generator=generator)]]
    sample -= sample.mean(0)
    direction = (sample @ sample[0]) @ sample  # one step of the power method
    order = torch.cat([centred[chunk] @ direction for chunk in rows.split(BLOCK_ROWS)]).argsort(stable=True)
    cut = int(len(rows) * (0.4 + 0.2 * torch.rand((), generator=generator)))  # so that equal rows are cut anew too
    for part in rows[order].tensor_split([cut]):
        yield from _blocks(centred, part, generator)
