"""The dual point of a joint problem: each row's shares θ of its rivals (see `joint_losses`).

A free intercept needs each class to give as much share as it takes. With the flows F[y, k] = Σ weightᵢ·θₖᵢ
over the rows of class y, and the Laplacian L of F + Fᵀ, the potentials p solve L·p = inflow − outflow. The
flows F·(1 − (pₖ − p_y)) would balance. A share may only fall, so the factors are cut at 1, and this is
repeated until only rounding error is left.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.certificate.dual_point import AffineMinorant, Dual, RowMinorants, RowSlopes
from crc_compiler.solvers.functions.function import Function, Jacobian, Minorant
from crc_compiler.solvers.functions.stacks import Minorants
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.joint import JointRows
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS

_NOTHING = AffineMinorant(0.0, 0.0)
_ROUNDING = 1e-14  # of the whole flow
_BALANCINGS = 200


@dataclass(frozen=True)
class JointRowDual:
    """The minorants of a block's losses, of the regularizer's terms, and of their domains' indicators."""

    rows: JointRows
    weights: Array
    shares: Array  # 0 for a row's own class
    terms: list[Minorants]
    boundaries: AffineMinorant = _NOTHING

    @property
    def block(self) -> Block:
        return self.rows.block

    def scaled(self, factors: Array) -> JointRowDual:
        return replace(self, weights=self.weights * factors)

    def minorants(self) -> RowMinorants:
        in_unknowns, in_values = self.rows.adjoint(self.weights * self.shares)
        value = self.weights @ self.rows.objective.loss.intercept(self.shares)
        value += sum(np.vdot(own, term.intercept) for own, term in zip(in_values, self.terms, strict=True))
        in_weights = self.rows.in_weights([term.jacobians for term in self.terms], in_values)
        return AffineMinorant(float(value), 0.0, in_unknowns, in_weights), _NOTHING, self.boundaries

    def by_row(self, basis: Basis, x: Array, hoisted: list[Minorant]) -> RowSlopes:
        rows, slopes = np.flatnonzero(self.shares.any(axis=0) * self.weights), self.weights * self.shares
        jacobians, w = [term.jacobians for term in self.terms], basis.model(x)[WEIGHTS]
        values = [
            own.intercept + own.jacobians.apply(term.pair.differences(w))
            for term, own in zip(self.rows.terms, self.terms, strict=True)
        ]
        heights = self.weights * self.rows.objective.loss.intercept(self.shares)
        heights += (slopes * self.rows.leads(x, values)).sum(axis=0)
        in_scores = self.rows.row_gradients([], slopes, rows)
        in_all = self.rows.row_gradients(jacobians, slopes, rows) if jacobians else in_scores
        return RowSlopes(rows, in_scores, in_all, heights[rows])

    def flows(self) -> Array:
        count, slopes = len(self.shares), self.weights * self.shares
        return np.column_stack([np.bincount(self.rows.labels, taken, count) for taken in slopes])


@dataclass(frozen=True)
class JointDual(Dual):
    @classmethod
    def of(
        cls, x: Array, total: Callable[[Any], Any], penalties: list[tuple[Function, Minorants]], **others: Any
    ) -> JointDual:
        additive = [(function, _summed(minorants)) for function, minorants in penalties]
        return cls(x, total(JointRowDual.minorants), total, [], additive, **others)

    def balanced(self) -> AffineMinorant:
        if (factors := _balancing(self.total(JointRowDual.flows))) is None:
            return _NOTHING
        losses, _, boundaries = self.total(partial(_rebalanced, factors))
        losses.in_unknowns[INTERCEPT] = 0.0  # it is so but for rounding error
        return losses + boundaries


def _summed(minorants: Minorants) -> Minorant:
    """Of the sum over the classes: a single value, whose slope has a row for each."""
    slopes = minorants.jacobians.adjoint(np.ones(minorants.intercept.shape))
    return Minorant(minorants.intercept.sum().reshape(1), Jacobian(np.ones(1), np.ones((1, 1)), slopes))


def _rebalanced(factors: Array, dual: JointRowDual) -> RowMinorants:
    return replace(dual, shares=dual.shares * factors.T[:, dual.rows.labels]).minorants()


def _balancing(flows: Array) -> Array | None:
    """Factors in [0, 1] under which the flows balance; None if none were found."""
    factors, rounding = np.ones(flows.shape), _ROUNDING * flows.sum()
    for _ in range(_BALANCINGS if np.isfinite(rounding) else 0):
        kept = flows * factors
        excess = kept.sum(axis=0) - kept.sum(axis=1)
        if np.abs(excess).max() <= rounding:
            return factors
        links = kept + kept.T
        potentials = np.linalg.solve(np.diag(links.sum(axis=0) + rounding) - links, excess)
        factors *= np.clip(1 - (potentials - potentials[:, None]), 0, 1)
    return None
