"""Gaussian process regression on one-hot labels, and its answers for groups of rows that it is made to forget.

Everything here is float64. A *point* is a feature vector placed so that the kernel is exp(-|a - b|^2 / 2). K is the
kernel matrix, and T holds the one-hot labels, with a row of zeros for the label -1 and one of -1 for `REPELLED`. The
formula for rows that are left out is that of Rasmussen and Williams (2006, section 5.4.2), for a block of rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

REPELLED = -2
"""The label of a row that counts against every class."""
CHUNK_ROWS = 1024
CENTRE_JITTER = 1e-3
"""Added to the centres' kernel matrix. It allows equal centres, and keeps the weights small enough for float32."""


class LeaveOutAnswers(NamedTuple):
    """The regression's answers for some rows, each from a fit without that row's group."""

    rows: Tensor
    means: Tensor
    variances: Tensor


def similarity(points: Tensor, centres: Tensor) -> Tensor:
    """exp(-|a - b|^2 / 2) for every point a and centre b."""
    exponents = points @ centres.T
    exponents -= 0.5 * (centres * centres).sum(1)
    exponents -= 0.5 * (points * points).sum(1, keepdim=True)
    return exponents.exp_()


def _targets(labels: Tensor, columns: int) -> Tensor:
    return (labels[..., None] == torch.arange(columns)).double() - (labels[..., None] == REPELLED).double()


def batches_of_groups(rows: Tensor, groups: Tensor) -> Iterator[Tensor]:
    """Arrange `rows`, whose groups are given, in matrices with one whole group a line.

    >>> [batch.tolist() for batch in batches_of_groups(torch.arange(5), torch.tensor([7, 3, 7, 5, 3]))]
    [[[3]], [[1, 4], [0, 2]]]
    """
    _, group_of_row, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = group_of_row.argsort(stable=True)
    sorted_rows, sorted_sizes = rows[order], sizes[group_of_row[order]]
    for size in sizes.unique().tolist():
        yield from sorted_rows[sorted_sizes == size].view(-1, size).split(max(CHUNK_ROWS // size, 1))


class ExactSolver:
    """Every row is a centre. With C = (K + noise I)^-1, the weights are C T.

    Both solvers predict mean = k(x) weights and variance = 1 + noise - |k(x) whitening|^2.
    """

    def __init__(self, points: Tensor, labels: Tensor, columns: int, noise: float) -> None:
        self.labels, self.columns, self.centres = labels, columns, points
        self.whitening = _inverse_root(similarity(points, points), noise)
        self.weights = self.whitening @ (self.whitening.T @ _targets(labels, columns))

    def forget(self, batch: Tensor) -> Iterator[LeaveOutAnswers]:
        """Answer for each line of `batch`, a matrix of row numbers, without the rows of that line."""
        roots = self.whitening[batch]
        yield _forget_blocks(batch, roots @ roots.mT, self.weights[batch], _targets(self.labels[batch], self.columns))


class NystromSolver:
    """Ridge regression on f(x) = k(x) R, where k(x) looks at a few centres and R R' inverts their kernel matrix.

    With A = F'F + noise I, the variance is noise (1 + f A^-1 f') + 1 - |f|^2. The last two terms are what the centres
    cannot express; without them the variance would be least far from the centres.

    A group that is forgotten takes its centres with it. A photo scores far higher where it is itself a centre, so
    keeping them would lift the threshold.
    """

    def __init__(
        self, points_of: Callable[[Tensor], Tensor], centre_rows: Tensor, labels: Tensor, columns: int, noise: float
    ) -> None:
        self.points_of, self.labels, self.columns, self.noise = points_of, labels, columns, noise
        self.centres = centres = points_of(centre_rows)
        self.centre_of_row = torch.full_like(labels, -1).index_put_((centre_rows,), torch.arange(len(centres)))
        self.centre_root = _inverse_root(similarity(centres, centres), CENTRE_JITTER)
        gram, class_sums = self._sums(torch.arange(len(labels)))
        self.ridge_root = _inverse_root(_on_both_sides(gram, self.centre_root), noise)
        self.both_roots = _times_upper(self.centre_root, self.ridge_root)
        self.white_weights = self.both_roots.T @ class_sums
        self.weights = self.both_roots @ self.white_weights
        explained = -noise * self.ridge_root @ self.ridge_root.T
        explained.diagonal().add_(1 + 1e-7)  # I - noise A^-1 is singular if two centres are equal
        self.whitening = self.centre_root @ torch.linalg.cholesky(explained)

    def forget(self, batch: Tensor) -> Iterator[LeaveOutAnswers]:
        """Answer for each line of `batch`, a matrix of row numbers, without the rows of that line."""
        if batch.shape[1] > len(self.centres):
            for rows in batch:
                yield from self._refit_without(rows)
            return
        white, unexpressed = self._whitened(batch, self._own_directions(batch, self.centre_root))
        own = self._own_directions(batch, self.both_roots)
        white -= white @ own.mT @ own
        targets = _targets(self.labels[batch], self.columns)
        # By the Woodbury identity, these are the exact solver's C and C T for the kernel f(a) . f(b).
        blocks = (torch.eye(batch.shape[1]) - white @ white.mT) / self.noise
        answers = _forget_blocks(batch, blocks, (targets - white @ self.white_weights) / self.noise, targets)
        yield answers._replace(variances=answers.variances + unexpressed.flatten())

    def _refit_without(self, rows: Tensor) -> Iterator[LeaveOutAnswers]:
        """Subtract a group from the sums and solve again, which is cheaper once it outnumbers the centres."""
        gram, class_sums = self._sums(rows)
        root = _inverse_root(-_on_both_sides(gram, self.both_roots), 1.0)
        weights = root.T @ (self.white_weights - self.both_roots.T @ class_sums)
        own_expressed = self._own_directions(rows, self.centre_root)
        own = self._own_directions(rows, _times_upper(self.both_roots, root))
        weights -= own.T @ (own @ weights)
        for chunk in rows.split(CHUNK_ROWS):
            white, unexpressed = self._whitened(chunk, own_expressed)
            white = _times_upper(white, root)
            leverage = white.square().sum(1) - (white @ own.T).square().sum(1)
            yield LeaveOutAnswers(chunk, white @ weights, self.noise * (1 + leverage) + unexpressed)

    def _own_directions(self, groups: Tensor, root: Tensor) -> Tensor:
        """For each group of rows, orthonormal rows that span the rows of `root` for its centres, padded with zeros.

        Dropping a centre fixes its weight at 0, which projects these directions out of the features k(x) root.
        """
        centres = self.centre_of_row[groups]
        centres = centres.topk(int((centres >= 0).sum(-1).max())).values
        directions = root[centres] * (centres >= 0)[..., None]
        gram = directions @ directions.mT + torch.diag_embed(centres < 0)
        return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), directions, upper=False)

    def _sums(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """K'K and K'T, where K holds the similarities of `rows` to the centres."""
        size, band = len(self.centres), 256
        gram, class_sums = self.centres.new_zeros(size, size), self.centres.new_zeros(self.columns + 2, size)
        for chunk in rows.split(CHUNK_ROWS):
            similar = similarity(self.points_of(chunk), self.centres)
            class_sums.index_add_(0, self.labels[chunk] - REPELLED, similar)
            for first in range(0, size, band):  # the upper triangle is enough
                gram[first : first + band, first:].addmm_(similar[:, first : first + band].T, similar[:, first:])
        return gram.triu() + gram.triu(1).T, (class_sums[2:] - class_sums[0]).T

    def _whitened(self, groups: Tensor, own_directions: Tensor) -> tuple[Tensor, Tensor]:
        """f A^-1/2, and 1 - |f|^2 without the groups' own centres. Both keep the shape of `groups`."""
        expressed = _times_upper(similarity(self.points_of(groups.flatten()), self.centres), self.centre_root)
        white = _times_upper(expressed, self.ridge_root).view(*groups.shape, -1)
        expressed = expressed.view_as(white)
        return white, 1 - expressed.square().sum(-1) + (expressed @ own_directions.mT).square().sum(-1)


def _forget_blocks(batch: Tensor, blocks: Tensor, weights: Tensor, targets: Tensor) -> LeaveOutAnswers:
    """For a group G, the means are T_G - (C_GG)^-1 (C T)_G and the variances are the diagonal of (C_GG)^-1."""
    covariances = torch.cholesky_inverse(torch.linalg.cholesky(blocks))
    means = targets - covariances @ weights
    return LeaveOutAnswers(batch.flatten(), means.flatten(0, 1), covariances.diagonal(dim1=1, dim2=2).flatten())


def _inverse_root(matrix: Tensor, ridge: float) -> Tensor:
    """The upper triangular R with R R' = (matrix + ridge I)^-1. Overwrites `matrix`."""
    matrix.diagonal().add_(ridge)
    return _invert_upper(torch.linalg.cholesky(matrix).T)


def _invert_upper(upper: Tensor) -> Tensor:
    """Invert a triangular matrix by halves, which skips most of the zeros that one triangular solve would multiply."""
    if len(upper) <= 256:
        return torch.linalg.solve_triangular(upper, torch.eye(len(upper), dtype=upper.dtype), upper=True).contiguous()
    half, inverse = len(upper) // 2, upper.new_zeros(upper.shape)
    inverse[:half, :half], inverse[half:, half:] = (
        _invert_upper(upper[:half, :half]),
        _invert_upper(upper[half:, half:]),
    )
    inverse[:half, half:] = -_times_upper(inverse[:half, :half] @ upper[:half, half:], inverse[half:, half:])
    return inverse


def _times_upper(rows: Tensor, upper: Tensor, band: int = 256) -> Tensor:
    """rows @ upper, in bands that skip the zeros below the diagonal."""
    ends = range(band, len(upper) + band, band)
    return torch.cat([rows[:, :end] @ upper[:end, end - band : end] for end in ends], dim=1)


def _on_both_sides(symmetric: Tensor, upper: Tensor) -> Tensor:
    """upper' symmetric upper."""
    return _times_upper(_times_upper(symmetric, upper).T, upper)
