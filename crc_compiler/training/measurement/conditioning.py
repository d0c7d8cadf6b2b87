"""What a row's readings say of its true values.

True rows have the mean μ and the covariance T = P⁻¹, and a reading x has the error covariance V. Then

    m = μ + T(T + V)⁻¹(x − μ),      S = T − T(T + V)⁻¹T.

They are computed as S = WᵀW and m = x − SP(x − μ), with x at μ where it is missing; `roots` gives W.
A limit first counts as missing, and `limits` then corrects m and S. Rows go by batches, so that no array has
rows × n × n numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from crc_compiler.arrays import Array
from crc_compiler.data.rows import distinct
from crc_compiler.training.measurement.limits import truncated
from crc_compiler.training.measurement.roots import DenseRoot, root_of

_BATCH_CELLS = 1_600_000  # of W, so that it stays in the cache
_MOST_BATCHED = 64  # features; past that, LAPACK on one row at a time is quicker
_PROBED_ROWS = 100  # that are searched for equal error bars
_FEWEST_SHARING = 32  # rows with equal error bars that are worth a solve of their own


@dataclass(frozen=True)
class Readings:
    """Rows as observed, with NaN for a missing value, and the covariance of their errors.

    `V` is a diagonal or a matrix, for each row or once for all. It must be finite. `limits` is −1 where a
    value is an upper limit, 1 where it is a lower one, and otherwise 0.
    """

    X: Array
    V: Array
    limits: Array | None = None

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: Array) -> Readings:
        limits = None if self.limits is None else self.limits[rows]
        return Readings(self.X[rows], self.V[rows] if len(self.V) > 1 else self.V, limits)

    def first(self, count: int) -> Readings:
        """The first columns."""
        V = self.V[:, :count] if self.V.ndim == 2 else self.V[:, :count, :count]
        return Readings(self.X[:, :count], V, None if self.limits is None else self.limits[:, :count])

    @cached_property
    def measured(self) -> Readings:
        """The same, with each limit as a missing value."""
        return self if self.limits is None else Readings(np.where(self.limits, np.nan, self.X), self.V)

    @cached_property
    def with_limits(self) -> list[tuple[Array, Readings]]:
        """The rows that have a limit, in batches."""
        if self.limits is None:
            return []
        rows, size = np.flatnonzero(self.limits.any(axis=1)), max(_BATCH_CELLS // self.X.shape[1] ** 2, 1)
        return [(batch, self[batch]) for batch in np.split(rows, range(size, len(rows), size)) if len(batch)]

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

    @property
    def shares(self) -> Array:
        """As a mixture of one."""
        return np.ones(1)

    @property
    def components(self) -> tuple[Population, ...]:
        return (self,)

    def first(self, count: int) -> Population:
        """The marginal law of the first columns."""
        return Population(self.mean[:count], self.covariance[:count, :count])

    def means(self, readings: Readings) -> Array:
        """m for each row."""
        return self.expected(readings, None)[0]

    def expected(self, readings: Readings, weights: Array | None) -> tuple[Array, Array]:
        """The E step: m for each row, and Σ weight·S if there are weights."""
        means, total, _ = self._given_values(readings.measured, weights)
        for rows, mean, change, _ in self._given_limits(readings):
            means[rows] = mean
            if weights is not None:
                total += np.tensordot(weights[rows], change, 1)
        return means, total

    def likelihoods(self, readings: Readings) -> tuple[Array, Array]:
        """m for each row, and its log-likelihood but for a constant that the population does not change."""
        measured = readings.measured
        means, _, log_determinants = self._given_values(measured, None, with_determinants=True)
        offsets = np.where(measured.missing, 0, measured.X - self.mean)
        squares = (offsets * ((means - self.mean) @ self.precision)).sum(axis=1)
        varying = np.ix_(self._deviation > 0, self._deviation > 0)
        logs = -(squares + log_determinants + np.linalg.slogdet(self.covariance[varying])[1]) / 2
        for rows, mean, _, log_chances in self._given_limits(readings):
            means[rows] = mean
            logs[rows] += log_chances
        return means, logs

    def times(self, readings: Readings, w: Array) -> Array:
        """S·w for each row. There may be a w for each."""
        found, w = np.zeros(readings.X.shape), np.broadcast_to(w, readings.X.shape)
        for rows, columns, root in self._roots(readings.measured):
            cells = self._cells(rows, columns)
            found[cells] = root.transposed_times(root.times(w[cells].T)).T
        for rows, _, change, _ in self._given_limits(readings):
            found[rows] += np.einsum("rab,rb->ra", change, w[rows])
        return found

    def covariances(self, readings: Readings) -> Array:
        """S for each row."""
        found = np.zeros((len(readings), *self.covariance.shape))
        for rows, columns, root in self._roots(readings.measured):
            W = np.ascontiguousarray(root.W.transpose(2, 0, 1))
            found[np.ix_(rows, columns, columns)] = W.swapaxes(1, 2) @ W
        for rows, _, change, _ in self._given_limits(readings):
            found[rows] += change
        return found

    def _given_values(
        self, readings: Readings, weights: Array | None, with_determinants: bool = False
    ) -> tuple[Array, Array, Array]:
        settled = readings.missing | (readings.uncertain & (self._deviation == 0))
        means, log_determinants = np.where(settled, self.mean, readings.X), np.zeros(len(readings))
        gradients, total = (means - self.mean) @ self.precision, np.zeros_like(self.covariance)
        for rows, columns, root in self._roots(readings):
            cells = self._cells(rows, columns)
            means[cells] -= root.transposed_times(root.times(gradients[cells].T)).T
            if weights is not None:
                total[np.ix_(columns, columns)] += root.total_covariance(weights[rows])
            if with_determinants:
                log_determinants[rows] = 2 * np.log(root.diagonal).sum(axis=0)
        return means, total, log_determinants

    def _given_limits(self, readings: Readings) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Each batch's rows, their m, the change in their S, and the log-probability of their limits."""
        for rows, batch in readings.with_limits:
            assert batch.limits is not None
            before = self.covariances(batch.measured)
            m, S, log_chances = truncated(
                self.means(batch.measured), before, batch.X, batch.variances, batch.limits
            )
            yield rows, m, S - before, log_chances

    def _cells(self, rows: Array, columns: Array) -> Any:
        return np.ix_(rows, columns) if len(columns) < len(self.mean) else rows

    @cached_property
    def _deviation(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def precision(self) -> Array:
        """P, by way of the correlations, so that units make no difference."""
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
                P = self.precision[columns[:, None], columns]
                yield rows, columns, root_of(P, V, ~readings.missing[examples][:, columns])
