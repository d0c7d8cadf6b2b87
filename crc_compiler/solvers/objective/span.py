"""Rows that are known only by a kernel, and models w = Σ αᵢ·φ(xᵢ) in their span."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import blas

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.resources import check_time
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, joined

_CELLS_AT_ONCE = 1 << 19
_LINES_AT_ONCE = 64


class KernelMatrix:
    """K, as the features of a block: `K @ α` gives the scores, and `p @ K` is Σ pᵢφᵢ as coefficients."""

    __array_ufunc__ = None  # so that `array @ K` comes here

    def __init__(self, compute: Callable[[Array], Array], count: int):
        self.compute, self.shape = compute, (count, count)
        self.stored = np.empty((count, count))  # only the pages that are written take memory
        self.slots, self.used = np.full(count, -1), 0
        self._last = np.zeros(count), np.zeros(count)

    def _require(self, rows: Array) -> None:
        missing = rows[self.slots[rows] < 0]
        size = max(_CELLS_AT_ONCE // self.shape[0], 1)
        for start in range(0, len(missing), size):
            check_time()
            part = missing[start : start + size]
            self.stored[self.used : self.used + len(part)] = self.compute(part)
            self.slots[part] = self.used + np.arange(len(part))
            self.used += len(part)

    def part(self, rows: Array) -> Array:
        """K on these rows and columns."""
        self._require(rows)
        found = np.empty((len(rows), len(rows)))
        starts = self.slots[rows, None] * self.shape[0]
        for i in range(0, len(rows), _LINES_AT_ONCE):
            lines = slice(i, i + _LINES_AT_ONCE)
            self.stored.take(starts[lines] + rows, out=found[lines], mode="clip")
        return found

    def times(self, alpha: Array) -> Array:
        """K·α, which reads only the rows in which α is not 0."""
        rows = np.flatnonzero(alpha)
        if not len(rows):
            return np.zeros(len(alpha))
        self._require(rows)
        if 2 * len(rows) > self.used:
            return np.bincount(self.slots[rows], alpha[rows], self.used) @ self.stored[: self.used]
        product = np.zeros(len(alpha))
        for slot, coefficient in zip(self.slots[rows].tolist(), alpha[rows].tolist(), strict=True):
            blas.daxpy(self.stored[slot], product, len(product), coefficient)
        return product

    def __matmul__(self, alpha: Array) -> Array:
        if not np.array_equal(alpha, self._last[0]):
            self._last = alpha.copy(), self.times(alpha)
        return self._last[1]

    def __rmatmul__(self, slopes: Array) -> Array:
        return slopes

    @cached_property
    def typical(self) -> float:
        """The squared length of a typical row's features."""
        return float(np.median(self.part(np.arange(min(self.shape[0], 16))).diagonal())) or 1.0

    def norm(self, alpha: Array) -> float:
        return float(np.sqrt(max(alpha @ (self @ alpha), 0)))


class KernelRows(Rows):
    """Rows whose features are a `KernelMatrix`. They are never cut into blocks, or sampled."""

    explicit = False

    @cached_property
    def _blocks(self) -> list[Block]:
        return [self.whole]

    @property
    def enough(self) -> int:
        return self.count

    def sample(self, count: int) -> Block:
        return self.whole

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        return KernelRows(change(self.whole))

    def canonical(self) -> Rows:
        return self


@dataclass(frozen=True)
class KernelBasis(Basis):
    """The unknowns and the model are (α, b), and the functions' arguments (‖w‖, b)."""

    matrix_of_rows: Any = None

    @property
    def fixed(self) -> Array:
        return np.array([False, not self.has_intercept])

    @property
    def argument_sizes(self) -> Array:
        return np.array(
            [self.model_sizes[0] * np.sqrt(self.matrix_of_rows.typical), self.model_sizes[INTERCEPT]]
        )

    def arguments(self, model: Array) -> Array:
        return np.array([self.matrix_of_rows.norm(model[WEIGHTS]), model[INTERCEPT]])

    def slope_in_model(self, y: Array) -> Array:
        """By Cauchy and Schwarz, a slope y in w is no worse than −‖y‖ in ‖w‖."""
        return np.array([-self.matrix_of_rows.norm(y[WEIGHTS]), y[INTERCEPT]])


def in_span(rows: Rows, level: float | None, unit: float) -> tuple[Rows, Basis]:
    """The basis for a kernel's rows. `level` is None without an intercept."""
    K = rows.whole.X
    sizes = joined(np.full(rows.count, unit / K.typical), unit)
    basis = KernelBasis(joined(sizes[WEIGHTS], unit * (level is not None)), sizes, (), level or 0.0, None, K)
    return rows.changed(lambda block: replace(block, offset=block.offset - basis.level)), basis
