"""The augmented Lagrangian of a joint problem, on one block of rows (see `lagrangian` for the method).

With e the gradient of a lead and h the loss's curvature (see `joint_losses`), a row's Hessian is

    Σₖ hₖ·eₖeₖᵀ − mmᵀ,    m = Σₖ hₖ·eₖ / √Σh,

to which g adds its own curvature. Each eₖ touches two classes, so only the Gram matrix of the m is costly.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.dual_point import AffineMinorant
from crc_compiler.solvers.certificate.joint_dual import JointRowDual
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.functions.stacks import Stack
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.joint import JointObjective, JointRows, Pairs, combined
from crc_compiler.solvers.objective.unknowns import WEIGHTS, joined

_FEW = 0.1  # of the leads


class JointRowLagrangian:
    """A block's terms continued past their boundaries, and then the indicators of their domains."""

    def __init__(self, objective: JointObjective, block: Block):
        self.objective, self.rows = objective, JointRows(objective, block)
        halves = [(term.pair, *term.function.split()) for term in self.rows.terms]
        self.functions = [(pair, finite) for pair, finite, _ in halves]
        self.functions += [(pair, boundary) for pair, _, boundary in halves if boundary]


@dataclass(frozen=True)
class WeightedStack:
    """A function's stack, with the slope of the objective in each of its values."""

    pair: Pairs
    function: Function
    stack: Stack
    weights: Array


class JointRowState:
    """A block's part at the unknowns x. Functions that have no multipliers yet get their first ones."""

    def __init__(self, part: JointRowLagrangian, x: Array, multipliers: dict[Any, Any], mu: float):
        self.objective, self.rows = objective, rows = part.objective, part.rows
        w, stacks, count = objective.basis.model(x)[WEIGHTS], [], len(rows.terms)
        for i, (pair, function) in enumerate(part.functions):
            stacks.append(Stack.of(function, pair.differences(w), multipliers.get(i), mu))
            multipliers[i] = stacks[-1].before
        leads = rows.leads(x, [stack.value for stack in stacks[:count]])
        self.loss = objective.loss.smooth(leads, rows.own, multipliers.get("loss"), mu)
        self.aggregate = objective.aggregator.expand(rows.block, self.loss.value, multipliers.get("risk"), mu)
        self.weight = self.aggregate.minorant.slopes
        self.gradient, weights = rows.adjoint(self.weight * self.loss.shares)
        weights += [np.ones(stack.value.shape) for stack in stacks[count:]]
        self.parts = [
            WeightedStack(*placed, stack, own)
            for placed, stack, own in zip(part.functions, stacks, weights, strict=True)
        ]
        self.terms, self.boundaries = self.parts[:count], self.parts[count:]
        self.jacobians = [term.stack.jacobians for term in self.terms]
        self.gradient += self._in_unknowns([p.stack.jacobians.adjoint(p.weights) for p in self.parts])

    def _in_unknowns(self, by_rival: list[Array]) -> Any:
        """From slopes in each part's differences."""
        if not by_rival:
            return 0.0
        found = np.zeros(self.objective.shape)
        for part, slopes in zip(self.parts, by_rival, strict=True):
            part.pair.add_adjoint(found[WEIGHTS], slopes)
        return self.objective.basis.slope_in_unknowns(found)

    def sums(self) -> tuple[float, float, float, Array]:
        """The value, the same with the exact losses, the losses' slack, and the gradient."""
        aggregate, bounded = self.aggregate, sum(float(p.stack.value.sum()) for p in self.boundaries)
        exact = self.weight @ self.loss.exact - aggregate.minorant.cost + aggregate.slack
        slack = self.weight @ self.loss.slack + aggregate.slack
        return aggregate.value + bounded, float(exact + bounded), float(slack), self.gradient

    def slack(self, with_prox: bool) -> float:
        """That of the functions which have a prox, or of the others."""
        chosen = (part for part in self.parts if part.function.has_prox == with_prox)
        return sum(float((np.abs(part.weights) * part.stack.slack).sum()) for part in chosen)

    def lacking(self) -> Array:
        """The slope in the weights that the bundles' cuts lack."""
        found = np.zeros(self.objective.shape)[WEIGHTS]
        for part in (part for part in self.parts if not part.function.has_prox):
            own, cuts = part.stack.jacobians, part.stack.minorants.jacobians
            part.pair.add_adjoint(found, own.adjoint(part.weights) - cuts.adjoint(part.weights))
        return found

    @property
    def multipliers(self) -> dict[Any, Any]:
        """Those of the next round."""
        found: dict[Any, Any] = {i: part.stack.multipliers for i, part in enumerate(self.parts)}
        return found | {"loss": self.loss.multipliers, "risk": self.aggregate.multipliers}

    @cached_property
    def dual(self) -> JointRowDual:
        shares, value, slopes = self.loss.shares.copy(), 0.0, np.zeros(self.objective.shape)[WEIGHTS]
        shares[self.rows.own] = 0
        for part in self.boundaries:
            intercept, jacobians = part.stack.minorants
            value += intercept.sum()
            part.pair.add_adjoint(slopes, jacobians.adjoint(part.weights))
        terms = [term.stack.minorants for term in self.terms]
        return JointRowDual(self.rows, self.weight, shares, terms, AffineMinorant(value, 0.0, 0.0, slopes))

    # The Hessian

    @cached_property
    def _curvature(self) -> tuple[Array, Array]:
        """h, and 1/Σh for each row that has any."""
        h = self.weight * self.loss.curvature()
        total = h.sum(axis=0)
        return h, np.divide(1, total, out=np.zeros(len(total)), where=total > 1e-200)

    @cached_property
    def _curvatures(self) -> list[Any]:
        return [part.stack.curvatures(np.maximum(part.weights, 0)) for part in self.parts]

    @cached_property
    def _coupling(self) -> Any:
        return self.aggregate.coupling()

    def row_gradients(self, rows: Array) -> Array:
        """Of these rows' losses, in the flat unknowns."""
        return self.rows.row_gradients(self.jacobians, self.loss.shares, rows)

    def curved_rows(self) -> int:
        return int(np.count_nonzero(self._curvature[1])) + (len(self._coupling.rows) if self._coupling else 0)

    @cached_property
    def curved_entries(self) -> tuple[Array, Array] | None:
        """Those at which h is positive, if they are few, as they are under the hinge."""
        h = self._curvature[0]
        if self._coupling or np.count_nonzero(h) > _FEW * h.size:
            return None
        classes, rows = np.nonzero(h)
        return classes, rows

    @cached_property
    def _on_entries(self) -> tuple[Any, Array]:
        assert self.curved_entries
        return self.rows.score_matrix(*self.curved_entries), self._curvature[0][self.curved_entries]

    def times(self, step: Array) -> Array:
        """H·step."""
        moves = self.objective.basis.step(step)[WEIGHTS]
        differences = [part.pair.differences(moves) for part in self.parts]
        values = [jacobians.apply(d) for jacobians, d in zip(self.jacobians, differences, strict=False)]
        product, weights = (self._few_times if self.curved_entries else self._all_times)(step, values)
        by_rival = [curvature.times(d) for curvature, d in zip(self._curvatures, differences, strict=True)]
        for own, jacobians, weight in zip(by_rival, self.jacobians, weights, strict=False):
            own += jacobians.adjoint(weight)
        return product + self._in_unknowns(by_rival)

    def _all_times(self, step: Array, values: list[Array]) -> tuple[Array, list[Array]]:
        """The losses' Hessian times a change in the unknowns and in the terms' values."""
        (h, inverse), rows = self._curvature, self.rows
        slopes = rows.moved(rows.scores(step), values)
        if coupling := self._coupling:
            gradients = rows.in_scores(self.loss.shares.copy())[:, coupling.rows] * coupling.scales
            coupled = gradients * coupling.gram_times((gradients * slopes[:, coupling.rows]).sum(axis=0))
        slopes -= np.einsum("kr,kr->r", h, slopes) * inverse
        slopes *= h
        if coupling:
            slopes[:, coupling.rows] += coupled
        return rows.in_unknowns(slopes), rows.in_values(slopes)

    def _few_times(self, step: Array, values: list[Array]) -> tuple[Array, list[Array]]:
        """The same, on the `curved_entries` alone."""
        assert self.curved_entries
        (matrix, h), entries, inverse = self._on_entries, self.curved_entries, self._curvature[1]
        changes, every = matrix @ step.ravel(), np.zeros(self.loss.shares.shape if values else 0)
        if values:
            changes += self.rows.moved(every, values)[entries]
        slopes = h * (changes - (np.bincount(entries[1], h * changes, len(inverse)) * inverse)[entries[1]])
        if values:
            every.fill(0)
            every[entries] = slopes
        return (slopes @ matrix).reshape(step.shape), self.rows.in_values(every)

    def diagonal(self) -> Array:
        """That of H, less the terms of low rank in g."""
        (h, inverse), X = self._curvature, self.rows.block.X
        in_scores = h * (1 - h * inverse)
        found = joined(in_scores @ (X.power(2) if sparse.issparse(X) else X**2), in_scores.sum(axis=1))
        for part, curvature in zip(self.parts, self._curvatures, strict=True):
            found[part.pair.label][WEIGHTS] += curvature.diagonal.sum(axis=0)
            found[part.pair.rivals, :-1] += curvature.diagonal
        return found

    def matrix(self) -> Array:
        """H, on the flat unknowns."""
        (h, inverse), shape = self._curvature, self.objective.shape
        blocks, roots = np.zeros(shape * 2), []
        matrix = blocks.reshape(np.prod(shape), -1)
        for pair, rows, gradients in self.rows.lead_gradients(self.jacobians, inverse > 0):
            weighted = h[:, rows][pair.rivals, :, None] * gradients
            _add_by_rival(blocks, pair, weighted.swapaxes(1, 2) @ gradients)
            roots.append(combined(pair, weighted) * np.sqrt(inverse[rows, None]))
            if sum(map(len, roots)) > len(matrix):  # a Gram matrix of fewer rows is mostly overhead
                matrix -= linalg.gram(np.vstack(roots))
                roots = []
        if roots:
            matrix -= linalg.gram(np.vstack(roots))
        if coupling := self._coupling:
            gradients = self.row_gradients(coupling.rows)
            matrix += linalg.gram(coupling.root_times(coupling.scales[:, None] * gradients))
        for part, curvature in zip(self.parts, self._curvatures, strict=True):
            _add_by_rival(
                blocks, part.pair, chained(self.objective.basis, curvature.matrices(), part.function)
            )
        return matrix


def chained(basis: Basis, matrices: Array, function: Function) -> Array:
    """Hessians in a function's arguments, as Hessians in one class's unknowns."""
    size = len(basis.sizes)
    found = np.zeros((len(matrices), size, size))
    found[:, function.columns, function.columns] = matrices
    return (
        found
        if basis.keeps_weights
        else basis.slope_in_unknowns(basis.slope_in_unknowns(found).swapaxes(1, 2))
    )


def _add_by_rival(blocks: Array, pair: Pairs, matrices: Array) -> None:
    """Add Hessians in a class's differences from its rivals, to blocks[class, entry, class, entry]."""
    label, rivals = pair.label, pair.rivals
    blocks[label, :, label] += matrices.sum(axis=0)
    blocks[rivals, :, rivals] += matrices
    blocks[label, :, rivals] -= matrices
    blocks[rivals, :, label] -= matrices
