"""How strongly the other photos speak against each photo's label.

The kernel head follows single photos closely, so one wrong label disturbs its answers for the neighbours. It only names
the candidate classes here. Three smoother judges compare them with the label, each without the photo itself: linear
ridge regression, the class means and the nearest photos.
"""

import math

import torch
from torch import Tensor

from rcd_mm.osr.audit.neighbours import Neighbours
from rcd_mm.osr.kernel import unit_rows

# We chose these values with benchmarks/kernel/audit.py.
RIDGE = 3.0
"""In units of the mean eigenvalue of the features' scatter."""
JUDGES = (0.65, 0.25, 0.1)
"""The weights of the ridge regression, the class means and the nearest photos."""

_TINY = 1e-6


def doubt_labels(unit: Tensor, labels: Tensor, candidates: Tensor, near: Neighbours) -> tuple[Tensor, Tensor]:
    """Each photo's doubt, and the best other class among its N x t `candidates`.

    The doubt is that class's lead over the label: about -1 for a usual photo, and 1 for a usual photo of that class.
    """
    classes = torch.cat([labels[:, None], candidates], dim=1)
    sums = torch.zeros(int(classes.max()) + 1, unit.shape[1]).index_add_(0, labels, unit)
    sizes = labels.bincount(minlength=len(sums))
    is_no_rival = (candidates == labels[:, None]) | (sizes[candidates] == 0)
    leads = torch.zeros(candidates.shape)
    judged = _ridge_logits(unit, classes, sums, sizes), _likeness_to_means(unit, classes, sums)
    for weight, logits in zip(JUDGES, judged, strict=False):
        lead = (logits[:, 1:] - logits[:, :1]).masked_fill(is_no_rival, -math.inf)
        leads += weight * lead / _usual_size(lead.amax(dim=1))
    doubt, columns = leads.max(dim=1)
    nearness = near.to_classmates - near.to_rivals
    doubt += JUDGES[2] * (nearness / _usual_size(nearness)).nan_to_num(nan=0, posinf=0, neginf=0)
    return doubt, candidates.gather(1, columns[:, None])[:, 0]


def _ridge_logits(unit: Tensor, classes: Tensor, sums: Tensor, sizes: Tensor) -> Tensor:
    """The leave-one-out logits of `classes`, whose first column is the label."""
    origin = unit.mean(dim=0)
    centred = unit - origin
    scatter = centred.T @ centred
    scatter.diagonal().add_(max(RIDGE * float(scatter.diagonal().mean()), _TINY))
    solved = centred @ torch.linalg.inv(scatter)
    leverages = (solved * centred).sum(dim=1)
    logits = _products(solved, sums - sizes[:, None] * origin, classes)
    logits[:, 0] -= leverages
    return logits / (1 - leverages[:, None]).clamp(min=_TINY)


def _likeness_to_means(unit: Tensor, classes: Tensor, sums: Tensor) -> Tensor:
    likeness = _products(unit, unit_rows(sums), classes)
    likeness[:, 0] = (unit * unit_rows(sums[classes[:, 0]] - unit)).sum(dim=1)
    return likeness


def _products(points: Tensor, class_vectors: Tensor, classes: Tensor) -> Tensor:
    return torch.stack([class_vectors[column].mul_(points).sum(dim=1) for column in classes.T], dim=1)


def _usual_size(leads: Tensor) -> float:
    finite = leads[leads.isfinite()]
    return max(float(finite.abs().median()), _TINY) if len(finite) else 1.0
