"""A risk over rows that lie on Dask.

One pass gathers the rows' losses, and the driver expands the risk at them. To first order the risk is then a
weighted sum, which further passes add up as any other. So the driver holds a few numbers for each row.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers import linalg
from crc_compiler.solvers.objective.aggregator import Coupling, WeightedSum
from crc_compiler.solvers.objective.problem import Objective, Problem

# It gives the gradients of the losses of some of a block's rows.
Gradients = Callable[[Block, Array], Array]


def as_sum(objective: Objective) -> Any:
    """The objective that adds up the losses by the blocks' own weights."""
    return replace(objective, aggregator=WeightedSum(1.0, objective.aggregator.mass))


class GatheredRisk:
    """The risk near some losses. It is the sum on `rows`, whose weights are its slopes, plus `offset`."""

    def __init__(self, problem: Problem, losses: Callable[[Block], Array], multipliers: Any, mu: float):
        indexes, parts = zip(*problem.rows.map(partial(_with_index, losses)), strict=True)
        self.index, gathered = np.concatenate(indexes), np.concatenate(parts)
        self.aggregate = problem.objective.aggregator.expand(
            problem.rows.sample(1), gathered, multipliers, mu
        )
        slopes = self.aggregate.minorant.slopes
        self.rows = problem.rows.changed(partial(_reweighted, self.index, slopes))
        self.offset = self.aggregate.value - float(slopes @ gathered)

    def hessian(self, gradients: Gradients) -> Any:
        """What the risk's own curvature adds to that of the sum: one more pass."""
        if (coupling := self.aggregate.coupling()) is None:
            return 0.0
        gram, mixed = self.rows.total(partial(_coupled, coupling, self.index[coupling.rows], gradients))
        if coupling.mixing is None:
            return gram - mixed.T @ mixed
        return linalg.gram(mixed - coupling.U @ (coupling.U.T @ mixed))


def _with_index(losses: Callable[[Block], Array], block: Block) -> tuple[Array, Array]:
    return block.index, losses(block)


def _reweighted(index: Array, slopes: Array, block: Block) -> Block:
    return replace(block, weight=slopes[np.searchsorted(index, block.index)])


def _coupled(coupling: Coupling, index: Array, gradients: Gradients, block: Block) -> tuple[Any, Array]:
    """With G the scaled gradients: a block's parts of GᵀG and UᵀG, or of mixing·G."""
    own = slice(*np.searchsorted(index, [block.index[0], block.index[-1] + 1]))
    scaled = coupling.scales[own, None] * gradients(block, np.searchsorted(block.index, index[own]))
    if coupling.mixing is None:
        return linalg.gram(scaled), coupling.U[own].T @ scaled
    return 0.0, coupling.mixing[:, own] @ scaled
