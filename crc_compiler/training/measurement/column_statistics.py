"""Column statistics of the observed rows, and the sample on which iterations run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows, join

_FEWEST_SAMPLED = 2000
_CHEAP_WORK = 500_000  # rows × (features² + 20), below which a step costs too little to sample for
_FEWEST_VALUES = 200  # of each column in the sample
_MOST_SAMPLED = 200_000
_GOLDEN = (5**0.5 - 1) / 2
_ROUNDING = 1e-14


def counted_rows(total: float, rows: int, fractional: int) -> float:
    """How many rows the data are worth. Whole weights are repeats; others only tell rows' importance."""
    return float(rows if fractional else total)


@dataclass(frozen=True)
class ColumnStatistics:
    """Sums over the values that are present. Without `by_column`, the rows are only counted."""

    rows: Rows
    by_column: bool

    @cached_property
    def _totals(self) -> tuple[float, Any, Any]:
        return self.rows.total(
            lambda block: (
                block.weight.sum(),
                np.count_nonzero(block.weight),
                np.count_nonzero(block.weight % 1),
            )
        )

    @property
    def count(self) -> float:
        return counted_rows(*self._totals)

    @property
    def weighted_rows(self) -> int:
        return int(self._totals[1])

    @property
    def has_whole_weights(self) -> bool:
        return not self._totals[2]

    @cached_property
    def _sums(self) -> tuple[Array, Array, Array]:
        def work(block: Block) -> tuple[Array, Array, Array]:
            X = block.dense()
            present = ~np.isnan(X)
            counts = np.count_nonzero(present[block.weight > 0], axis=0)
            return counts, block.weight @ present, block.weight @ np.where(present, X, 0)

        return self.rows.total(work)

    @property
    def present(self) -> Array:
        """The number of values in each column."""
        return self._sums[0]

    @cached_property
    def centres_and_spreads(self) -> tuple[Array, Array]:
        """The means and the standard deviations."""
        weight = np.maximum(self._sums[1], 1e-300)
        mean = self._sums[2] / weight

        def work(block: Block) -> tuple[Array, Array]:
            offsets = _offsets(block, mean)
            return block.weight @ offsets, block.weight @ offsets**2

        drift, squares = (total / weight for total in self.rows.total(work))
        variance = squares - drift**2
        return mean + drift, np.sqrt(variance * (variance > (_ROUNDING * mean) ** 2))

    def statistic(self, name: str) -> Array:
        """data.rows, data.std or data.cov. The last has the correlations that gaps at the mean would give."""
        if name == "data.rows":
            return np.full((1, 1), self._totals[0])
        mean, spread = self.centres_and_spreads
        if name == "data.std":
            return spread[None]
        products = self.rows.total(lambda block: ((part := _offsets(block, mean)).T * block.weight) @ part)
        factors = spread / np.sqrt(np.where(spread > 0, products.diagonal(), 1))
        return (products * np.outer(factors, factors))[None]

    @property
    def share(self) -> float:
        """The share of the rows in the sample.

        One correction on all N rows brings a sample of 2·√(N·features) within their own error.
        """
        count, width = self.rows.count, self.rows.features
        size = max(_FEWEST_SAMPLED, 2 * np.sqrt(count * width), _CHEAP_WORK / (width**2 + 20))
        rarest = self.present.min() if self.by_column else self._totals[1]
        size = max(size, min(_FEWEST_VALUES * count / max(rarest, 1), _MOST_SAMPLED))
        return 1.0 if 2 * size > count else size / count


def _offsets(block: Block, mean: Array) -> Array:
    offsets = block.dense() - mean
    offsets[np.isnan(offsets)] = 0
    return offsets


def sampled(rows: Rows, share: float) -> Block:
    """This share of the rows, evenly spread. It goes by their positions, so chunks make no difference."""
    if share == 1 and not rows.distributed:
        return rows.whole
    return join(rows.map(partial(_share_of, share)))


def _share_of(share: float, block: Block) -> Block:
    return block[np.flatnonzero(evenly_spread(block.index, share))]


def evenly_spread(index: Array, share: float) -> Array:
    """Which of these positions belong to this share of the rows."""
    return index * _GOLDEN % 1 < share
