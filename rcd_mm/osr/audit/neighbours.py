"""Each photo's distances to the photos around it, in a time that grows linearly with the number of photos.

A distance is 1 less the cosine. Up to `BLOCK_ROWS` photos, all pairs are compared. Past that, photos meet only within
blocks, made in three ways: by label, by the class that they resemble, and by direction. A distance may then come out
too long, but never too short.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_ROWS = 2048
NEIGHBOURS = 3


class Neighbours(NamedTuple):
    """One row a photo. A distance is infinite where there is no such photo."""

    to_typical: Tensor
    """The mean distance to the `NEIGHBOURS` nearest typical photos of other groups, of any class."""
    to_classmates: Tensor
    """The same for photos of its class, typical or not."""
    to_rivals: Tensor
    """The same for photos of other classes."""
    to_twin: Tensor
    """The distance to the nearest photo of its class, of any group."""
    to_rival_twin: Tensor
    """The same for other classes."""
    twin: Tensor
    rival_twin: Tensor
    """The rows of those two photos."""


def find_neighbours(unit: Tensor, labels: Tensor, groups: Tensor, closest: Tensor, is_typical: Tensor) -> Neighbours:
    """Search features of unit length. `closest` is the class that each photo resembles."""
    distances = torch.full((5, len(unit)), math.inf)
    twins = torch.zeros(2, len(unit), dtype=torch.long)
    for rows in _blocks(unit, labels, closest):
        found, found_twins = _search(unit[rows], labels[rows], groups[rows], is_typical[rows])
        twins[:, rows] = torch.where(found[-2:] < distances[-2:, rows], rows[found_twins], twins[:, rows])
        distances[:, rows] = torch.minimum(found, distances[:, rows])
    return Neighbours(*distances, *twins)


def _search(unit: Tensor, labels: Tensor, groups: Tensor, is_typical: Tensor) -> tuple[Tensor, Tensor]:
    distances = (unit @ unit.T).neg_().add_(1).clamp_(min=0).fill_diagonal_(math.inf)
    same_class, same_group = labels[:, None] == labels, groups[:, None] == groups
    classmates, rivals = distances.masked_fill(~same_class, math.inf), distances.masked_fill(same_class, math.inf)
    twins = classmates.min(dim=1), rivals.min(dim=1)
    means = [
        _mean_of_nearest(candidates.masked_fill_(same_group, math.inf))
        for candidates in (distances.masked_fill_(~is_typical, math.inf), classmates, rivals)
    ]
    return torch.stack([*means, *(twin.values for twin in twins)]), torch.stack([twin.indices for twin in twins])


def _mean_of_nearest(distances: Tensor) -> Tensor:
    nearest = distances.topk(min(NEIGHBOURS, len(distances)), largest=False).values
    means = nearest.masked_fill(nearest.isinf(), math.nan).nanmean(dim=1)
    return means.masked_fill(means.isnan(), math.inf)


def _blocks(unit: Tensor, labels: Tensor, closest: Tensor) -> Iterator[Tensor]:
    rows = torch.arange(len(unit))
    yield from _blocks_by_direction(unit, rows, torch.Generator().manual_seed(0))
    if len(rows) > BLOCK_ROWS:
        yield from _blocks_by_class(labels)
        yield from _blocks_by_class(closest)


def _blocks_by_direction(unit: Tensor, rows: Tensor, rng: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows along the line between two of them, until they fit a block. Near copies seldom part."""
    if len(rows) <= BLOCK_ROWS:
        yield rows
        return
    first, second = unit[rows[torch.randint(len(rows), (2,), generator=rng)]]
    for half in rows[(unit[rows] @ (first - second)).argsort()].chunk(2):
        yield from _blocks_by_direction(unit, half, rng)


def _blocks_by_class(classes: Tensor) -> Iterator[Tensor]:
    """Pack whole classes into blocks, and deal out a class that is too large for one."""
    packed: list[Tensor] = []
    size = 0
    for rows in classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist()):
        hands = math.ceil(len(rows) / BLOCK_ROWS)
        for hand in (rows[start::hands] for start in range(hands)):
            if size + len(hand) > BLOCK_ROWS:
                yield torch.cat(packed)
                packed, size = [], 0
            packed.append(hand)
            size += len(hand)
    yield torch.cat(packed)
