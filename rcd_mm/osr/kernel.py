"""The kernel head: a Gaussian process on features of unit length, which is kernel ridge regression with a variance.

    k(a, b) = exp((a . b - 1) / m)      m = the mean of 1 - a . b over pairs of known photos
    C = (K + noise I)^-1                T = one-hot labels; a row of zeros for a photo of no class
    logits(x) = k(x) C T                variance(x) = 1 + noise - k(x) C k(x)'
    score(x) = max logits(x) - variance_weight variance(x)

It is exact for a few thousand photos, and uses a fixed number of centres (Nystrom) for more. Too few centres a class
cannot tell the classes apart. The process then learns one output g(x), 1 for known photos and 0 for those of no
class, and the logit of a class is g(x) k(x, the class's mean direction).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rcd_mm.osr.answers import Answers
from rcd_mm.osr.kernel_solvers import (
    CHUNK_ROWS,
    REPELLED,
    ExactSolver,
    LeaveOutAnswers,
    NystromSolver,
    batches_of_groups,
    similarity,
)
from rcd_runtime.utils.errors import RCDError

KERNEL_STATE = ("origin", "scale", "centres", "weights", "whitening", "class_points", "prior_variance", "penalty")
"""The tensors that prediction needs. `class_points` has no rows unless the logits come from class means."""

STATE_VALUES = 24_900_000
"""The most float32 values in a state: just under 100 MB."""
LEAST_WIDTH = 1e-5
"""Keeps the rounding of float32 features from counting as a difference between photos."""
LEAST_KNOWNNESS = 0.01
"""The floor of g(x). At 0 or below, it would erase or reverse the order of the classes."""
MOST_CLASSES_LEFT_OUT = 50
"""Enough classes for an average, where leaving one out is costly."""


@dataclass(frozen=True)
class KernelSettings:
    """benchmarks/kernel/validation.py compares these values with their neighbours."""

    noise: float = 0.03
    width: float = 1.0
    """A factor on m."""
    variance_weight: float = 0.5
    most_exact_photos: int = 4000
    centres: int = 2048
    least_centres_per_class: int = 4
    """With fewer, the logits come from class means."""


DEFAULT_SETTINGS = KernelSettings()


def kernel_outputs(state: Mapping[str, Tensor], features: Tensor) -> tuple[Tensor, Tensor]:
    """The N x k logits and the N scores of raw features, in the precision of the state. Exports to ONNX."""
    points = _place(features.to(state["origin"].dtype), state["origin"], state["scale"])
    similar = similarity(points, state["centres"])
    logits = similar @ state["weights"]
    if state["class_points"].shape[0]:
        logits = logits.clamp(LEAST_KNOWNNESS, 1.0) * similarity(points, state["class_points"])
    white = similar.to(state["whitening"].dtype) @ state["whitening"]
    variances = state["prior_variance"] - (white * white).sum(1)
    return logits, logits.amax(1) - state["penalty"] * variances


def fit_kernel(
    features: Tensor,
    labels: Tensor,
    num_classes: int,
    groups: Tensor | None = None,
    settings: KernelSettings = DEFAULT_SETTINGS,
    repelled: Tensor | None = None,
) -> "KernelFit":
    """Fit the head, on the CPU, to N x d raw features. The label -1 marks a photo of no class.

    Rows with the same number in `groups` are left out together; the groups do not change the model. `repelled`
    marks rows of no class whose targets are -1 instead of 0. They lower all logits near them alike.

    >>> fit = fit_kernel(torch.tensor([[9.0, 1], [8, 2], [1, 9], [2, 8]]), torch.tensor([0, 0, 1, 1]), 2)
    >>> fit.left_out().closest.tolist()
    [0, 0, 1, 1]
    """
    groups = torch.arange(len(labels)) if groups is None else groups
    if features.ndim != 2 or not labels.shape == groups.shape == features.shape[:1]:
        raise RCDError(
            f"The kernel head needs one label and one group for each row of features; got features of shape "
            f"{tuple(features.shape)}, {labels.numel()} labels and {groups.numel()} groups."
        )
    if not (labels >= 0).any():
        raise RCDError("The kernel head needs at least one photo of a known class, but got none.")
    if labels.min() < -1 or labels.max() >= num_classes:
        raise RCDError(
            f"Labels must be 0 to {num_classes - 1}, or -1 for a photo of no class; "
            f"got {int(labels.min())} to {int(labels.max())}."
        )
    if not torch.stack(features.aminmax()).isfinite().all():
        raise RCDError("Cannot fit the kernel head: the features hold NaN or inf. Check the backbone's weights.")
    labels = labels.cpu().long()
    targets = labels if repelled is None else labels.masked_fill(repelled, REPELLED)
    return KernelFit(features.detach().cpu(), labels, targets, num_classes, groups.cpu(), settings)


class KernelFit:
    """A fitted head, made by `fit_kernel`. Leaving rows out drops the centres among them, and keeps the width."""

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        targets: Tensor,
        num_classes: int,
        groups: Tensor,
        settings: KernelSettings,
    ) -> None:
        self._features, self._labels, self._groups, self._settings = features, labels, groups, settings
        self._origin, mean_distance = _origin_and_mean_distance(features, labels)
        self._scale = (settings.width * mean_distance).clamp(min=LEAST_WIDTH).rsqrt()
        self._class_sums: Tensor | None = None
        self._solver = self._solve(targets, num_classes)
        class_points = features[:0] if self._class_sums is None else self._class_points(self._class_sums)
        state = {
            "origin": self._origin,
            "scale": self._scale,
            "centres": self._solver.centres,
            "weights": self._solver.weights,
            "whitening": self._solver.whitening,
            "class_points": class_points,
            "prior_variance": torch.tensor(1 + settings.noise),
            "penalty": torch.tensor(settings.variance_weight),
        }
        self.state = {name: state[name].float().clone(memory_format=torch.contiguous_format) for name in KERNEL_STATE}

    @property
    def form(self) -> str:
        """'exact', 'centres' or 'class means'."""
        if isinstance(self._solver, ExactSolver):
            return "exact"
        return "centres" if self._class_sums is None else "class means"

    def left_out(self) -> Answers:
        """For every row, what the model would have answered had it never seen that row's group."""
        rows, parts = [], []
        for forgotten, logits in self._without_groups(torch.arange(len(self._labels)), self._groups):
            rows.append(forgotten.rows)
            parts.append(Answers.from_logits(self._scores(logits, forgotten.variances), logits))
        return Answers.joined(parts).take(torch.cat(rows).argsort())

    def class_left_out(self) -> Tensor:
        """For every row, its float64 score had its whole class been unknown.

        It is NaN for photos of no class. Past the exact form, it is also NaN outside an evenly spread sample of
        `MOST_CLASSES_LEFT_OUT` classes.
        """
        classes = self._labels[self._labels >= 0].unique()
        if self.form != "exact" and len(classes) > MOST_CLASSES_LEFT_OUT:
            classes = classes[torch.arange(MOST_CLASSES_LEFT_OUT) * len(classes) // MOST_CLASSES_LEFT_OUT]
        rows = torch.isin(self._labels, classes).nonzero().flatten()
        scores = torch.full(self._labels.shape, math.nan, dtype=torch.float64)
        for forgotten, logits in self._without_groups(rows, self._labels[rows]):
            if logits.shape[1] > 1:  # a lone class keeps its logit, which is now 0
                logits = logits.scatter(1, self._labels[forgotten.rows, None], -math.inf)
            scores[forgotten.rows] = self._scores(logits, forgotten.variances)
        return scores

    def _solve(self, targets: Tensor, num_classes: int) -> ExactSolver | NystromSolver:
        """Fit the best form whose state stays within `STATE_VALUES`."""
        settings, labels, (count, width) = self._settings, self._labels, self._features.shape
        if count <= min(settings.most_exact_photos, _affordable_centres(width + num_classes, width)):
            return ExactSolver(self._points(torch.arange(count)), targets, num_classes, settings.noise)
        centres = min(settings.centres, _affordable_centres(width + num_classes, width))
        centre_labels, columns = targets, num_classes
        if centres < settings.least_centres_per_class * num_classes:
            self._class_sums = _class_sums(self._features, labels, torch.arange(count), num_classes)
            targets, columns = targets.clamp(max=0), 1
            # The class means alone can exceed the limit, and the variance still needs some centres.
            centres = min(settings.centres, max(_affordable_centres(width + 1, width * (num_classes + 1)), 256))
        return NystromSolver(self._points, _centre_rows(centre_labels, centres), targets, columns, settings.noise)

    def _points(self, rows: Tensor) -> Tensor:
        return _place(self._features[rows].double(), self._origin, self._scale)

    def _class_points(self, sums: Tensor) -> Tensor:
        """Place each class's mean direction. A class without photos goes so far away that its logit is 0."""
        return _place(sums, self._origin, self._scale).masked_fill(sums.norm(dim=1, keepdim=True) < 1e-6, 1e6)

    def _scores(self, logits: Tensor, variances: Tensor) -> Tensor:
        return logits.amax(1) - self._settings.variance_weight * variances

    def _without_groups(self, rows: Tensor, groups: Tensor) -> Iterator[tuple[LeaveOutAnswers, Tensor]]:
        """Chunks of `rows` with their logits, each row's from a fit without its group."""
        for batch in batches_of_groups(rows, groups):
            if self._class_sums is None:
                yield from ((forgotten, forgotten.means) for forgotten in self._solver.forget(batch))
            else:
                yield from self._class_means_without(batch, self._class_sums)

    def _class_means_without(self, batch: Tensor, sums: Tensor) -> Iterator[tuple[LeaveOutAnswers, Tensor]]:
        """The logits of the form with class means, where a group moves the mean of each class that it touches."""
        class_points, moved = self._class_points(sums), []
        for rows in batch:
            rows = rows[self._labels[rows] >= 0]
            classes, local_labels = self._labels[rows].unique(return_inverse=True)
            removed = _class_sums(self._features, local_labels, rows, len(classes))
            moved.append((classes, self._class_points(sums[classes] - removed)))
        done, group_size = 0, batch.shape[1]
        for forgotten in self._solver.forget(batch):  # in the order of `batch`: whole groups, or parts of one
            points = self._points(forgotten.rows)
            similar = similarity(points, class_points)
            first_line, last_line = done // group_size, (done + len(points) - 1) // group_size
            for line in range(first_line, last_line + 1):
                span = slice(max(line * group_size - done, 0), (line + 1) * group_size - done)
                classes, moved_points = moved[line]
                similar[span, classes] = similarity(points[span], moved_points)
            done += len(points)
            yield forgotten, forgotten.means.clamp(LEAST_KNOWNNESS, 1.0) * similar


def unit_rows(features: Tensor) -> Tensor:
    return features / torch.linalg.vector_norm(features, dim=1, keepdim=True).clamp(min=1e-12)


def _place(features: Tensor, origin: Tensor, scale: Tensor) -> Tensor:
    """Turn features into points. Subtracting the origin changes no distance, but spares float32 a cancellation."""
    return (unit_rows(features) - origin) * scale


def _origin_and_mean_distance(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the known photos' unit features, and the mean of |a - b|^2 / 2 = 1 - a . b over their pairs."""
    known = (labels >= 0).nonzero().flatten()
    origin = _class_sums(features, torch.zeros_like(known), known, 1)[0] / len(known)
    squares = [(unit_rows(features[rows].double()) - origin).square().sum() for rows in known.split(CHUNK_ROWS)]
    return origin, torch.stack(squares).sum() / max(len(known) - 1, 1)


def _class_sums(features: Tensor, labels: Tensor, rows: Tensor, num_classes: int) -> Tensor:
    """Sum the unit features of `rows`, whose labels are given, by class."""
    sums = torch.zeros(num_classes + 1, features.shape[1], dtype=torch.float64)
    for chunk, chunk_labels in zip(rows.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=True):
        sums.index_add_(0, chunk_labels + 1, unit_rows(features[chunk].double()))
    return sums[1:]


def _affordable_centres(values_per_centre: int, other_values: int) -> int:
    """The largest n for which n (n + values_per_centre) + other_values is within `STATE_VALUES`."""
    room = max(STATE_VALUES - other_values, 0)
    return (math.isqrt(values_per_centre**2 + 4 * room) - values_per_centre) // 2


def _centre_rows(labels: Tensor, count: int) -> Tensor:
    """Draw rows from the classes in turn, so that a small class has centres too."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    sorted_labels, order = labels[shuffled].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    return shuffled[turn.argsort(stable=True)[:count]]
