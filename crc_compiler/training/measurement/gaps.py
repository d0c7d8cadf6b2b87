"""Offsets in the score for gaps that tell of the outcome. They are no slopes, and leave those as they are.

With each row's score statistic u and information h under the fitted model, a step of Fisher's scoring on
the indicators G of the telling columns' gaps is (GᵀhG)⁻¹Gᵀu.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.training.measurement.significance import exceeds_chance

Scoring = Callable[[Block, Array], tuple[Array, Array]]  # a block and its rows' offsets, to u and h
Gaps = Callable[[Block], Array]
_PRIOR = 0.25  # rows' information, which keeps an offset finite where a gap tells the label for certain
_TOLERANCE = 0.01  # standard errors
_MOST_STEPS = 20


def gap_offsets(rows: Rows, gaps: Gaps, scoring: Scoring, with_constant: bool) -> Array:
    """One for each column, and then one for all rows, which is 0 unless `with_constant`."""
    offsets, columns = np.zeros(rows.features + 1), _telling(rows, gaps, scoring)
    if not len(columns):
        return offsets
    columns = np.append(columns, rows.features) if with_constant else columns
    for _ in range(_MOST_STEPS):
        score, information, typical, count = rows.total(partial(_sums, gaps, scoring, offsets, columns))
        prior = _PRIOR * typical / count
        step = np.linalg.solve(information + prior * np.eye(len(columns)), score - prior * offsets[columns])
        offsets[columns] += step
        if step @ information @ step < _TOLERANCE**2:
            break
    return offsets


def _telling(rows: Rows, gaps: Gaps, scoring: Scoring) -> Array:
    """The columns whose gaps go with u, by a score test that allows for an offset in all rows."""

    def sums(block: Block) -> tuple[Array, ...]:
        u, h = scoring(block, np.zeros(len(block)))
        G = np.column_stack([gaps(block), np.ones(len(block))])
        return (block.weight * u) @ G, (block.weight * h) @ G, (block.weight**2 * h) @ G

    u, h, variance = rows.total(sums)
    share = h[:-1] / h[-1]
    variances = (1 - share) ** 2 * variance[:-1] + share**2 * (variance[-1] - variance[:-1])
    return np.flatnonzero(exceeds_chance(u[:-1] - share * u[-1], variances) & (share > 0) & (share < 1))


def _sums(gaps: Gaps, scoring: Scoring, offsets: Array, columns: Array, block: Block) -> tuple[Array, ...]:
    G = np.column_stack([gaps(block), np.ones(len(block))])
    u, h = scoring(block, G @ offsets)
    G, h = G[:, columns], block.weight * h
    return (block.weight * u) @ G, (G.T * h) @ G, h.sum(), block.weight.sum()
