"""What a row's readings say of its true values.

True rows have the mean μ and the covariance T = P⁻¹, and a reading x has the error covariance V. Then

    m = μ + T(T + V)⁻¹(x − μ),      S = T − T(T + V)⁻¹T.

They are computed as S = WᵀW and m = x − SP(x − μ), with x at μ where it is missing; `roots` gives W.
Rows go by batches, so that no array has rows × n × n numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from crc_compiler.arrays import Array
from crc_compiler.data.rows import distinct
from crc_compiler.training.measurement.roots import DenseRoot, root_of

_BATCH_CELLS = 1_600_000  # of W, so that it stays in the cache
_MOST_BATCHED = 64  # features; past that, LAPACK on one row at a time is quicker
_PROBED_ROWS = 100  # that are searched for equal error bars
_FEWEST_SHARING = 32  # rows with equal error bars that are worth a solve of their own


@dataclass(frozen=True)
class Readings:
    """Rows as observed, with NaN for a missing value, and the covariance of their errors.

    `V` is a diagonal or a matrix, for each row or once for all. It must be finite.
    """

    X: Array
    V: Array

    def __len__(self) -> int:
        return len(self.X)

    @cached_property
    def missing(self) -> Array:
        return np.isnan(self.X)

    @property
    def variances(self) -> Array:
        """Of each value."""
        return np.broadcast_to(self.V if self.V.ndim == 2 else np.einsum("rii->ri", self.V), self.X.shape)

    @cached_property
    def uncertain(self) -> Array:
        return self.missing | (self.variances > 0)

    @cached_property
    def batches(self) -> list[tuple[Array, Array]]:
        """Sets of rows, each with the rows that stand for their errors: all of them, or one."""
        rows, width = np.flatnonzero(self.uncertain.any(axis=1)), self.X.shape[1]
        size = max(_BATCH_CELLS // width**2, _MOST_BATCHED) if width <= _MOST_BATCHED else 1
        found = []
        if len(rows) and self._kinds(rows[:_PROBED_ROWS]).max() < len(rows[:_PROBED_ROWS]) - 1:
            kinds = self._kinds(rows)
            counts = np.bincount(kinds)
            common = counts >= min(_FEWEST_SHARING, size)
            order, ends = rows[np.argsort(kinds, kind="stable")], np.cumsum(counts)
            found = [
                order[end - count : end] for end, count in zip(ends[common], counts[common], strict=True)
            ]
            rows = rows[~common[kinds]]
        others = [rows[start : start + size] for start in range(0, len(rows), size)]
        return [(same, same[:1]) for same in found] + [(own, own) for own in others]

    def _kinds(self, rows: Array) -> Array:
        own = [self.V[rows]] if len(self.V) > 1 else []
        return distinct([np.packbits(self.missing[rows], axis=1), *own])[1]


@dataclass(frozen=True)
class Population:
    """The true rows' mean and covariance. A column with no variance is constant; the rest is definite."""

    mean: Array
    covariance: Array

    @property
    def is_valid(self) -> bool:
        """Whether the covariance is as it must be."""
        varying = self.covariance.diagonal() != 0
        symmetric = np.array_equal(self.covariance, self.covariance.T)
        return symmetric and not linalg.lapack.dpotrf(self.covariance + np.diag(~varying))[1]

    def means(self, readings: Readings) -> Array:
        """m for each row."""
        return self.expected(readings, None)[0]

    def expected(self, readings: Readings, weights: Array | None) -> tuple[Array, Array]:
        """The E step: m for each row, and Σ weight·S if there are weights."""
        settled = readings.missing | (readings.uncertain & (self._deviation == 0))
        means = np.where(settled, self.mean, readings.X)
        gradients, total = (means - self.mean) @ self._precision, np.zeros_like(self.covariance)
        for rows, columns, root in self._roots(readings):
            cells = np.ix_(rows, columns) if len(columns) < len(self.mean) else rows
            means[cells] -= root.transposed_times(root.times(gradients[cells].T)).T
            if weights is not None:
                total[np.ix_(columns, columns)] += root.total_covariance(weights[rows])
        return means, total

    def score_variances(self, readings: Readings, coefficients: Array) -> Array:
        """wᵀSw for each row, with a column for each w."""
        found = np.zeros((len(readings), len(coefficients)))
        for rows, columns, root in self._roots(readings):
            for k, w in enumerate(coefficients):
                found[rows, k] = (root.times(w[columns, None]) ** 2).sum(axis=0)
        return found

    def covariances(self, readings: Readings) -> Array:
        """S for each row."""
        found = np.zeros((len(readings), *self.covariance.shape))
        for rows, columns, root in self._roots(readings):
            W = np.ascontiguousarray(root.W.transpose(2, 0, 1))
            found[np.ix_(rows, columns, columns)] = W.swapaxes(1, 2) @ W
        return found

    @cached_property
    def _deviation(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def _precision(self) -> Array:
        """By way of the correlations, so that units make no difference."""
        units = np.where(self._deviation > 0, self._deviation, np.inf)
        products = np.outer(units, units)
        correlation = self.covariance / products + np.diag(self._deviation == 0)
        return linalg.cho_solve(linalg.cho_factor(correlation), np.eye(len(units))) / products

    def _roots(self, readings: Readings) -> Iterator[tuple[Array, Array, DenseRoot]]:
        """Each batch's rows, the columns that are uncertain in any of them, and W on those."""
        for rows, examples in readings.batches:
            columns = np.flatnonzero(readings.uncertain[examples].any(axis=0) & (self._deviation > 0))
            if len(columns):
                V = readings.V[examples] if len(readings.V) > 1 else readings.V
                V = V[:, columns] if V.ndim == 2 else V[:, columns[:, None], columns]
                P = self._precision[columns[:, None], columns]
                yield rows, columns, root_of(P, V, ~readings.missing[examples][:, columns])
