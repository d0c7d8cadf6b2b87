"""All classes in one problem. The model has a row (w, b) for each class.

    minimise  Σₖ penalties(wₖ, bₖ)  +  aggregator( loss(u) ),

where the lead of rival k over the class y of row i is

    uₖᵢ = zₖᵢ − z_yᵢ + gᵢ(w_y − wₖ).

So each class has a regularizer of its own rows, which is taken at its difference from each rival.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.functions.stacks import Jacobians, values_at
from crc_compiler.solvers.objective.joint_losses import JointLoss
from crc_compiler.solvers.objective.problem import Objective, Point, Problem
from crc_compiler.solvers.objective.regularizer import Mix, Regularizer
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, design, joined

FORWARD = 1  # the side of a row's interval at which g is taken at +w
_CELLS_AT_ONCE = 1 << 21
_UNFELT = -16.0  # a lead at which a rival has a probability of 1e-7


@dataclass(frozen=True)
class JointObjective(Objective):
    """`datafit` is the loss against a single rival, and `regularizer` is empty."""

    loss: JointLoss
    classes: Array  # the rows' labels that occur, in order
    by_class: tuple[Regularizer, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.classes), len(self.basis.sizes)

    @property
    def is_robust(self) -> bool:
        return any(self.by_class)

    def losses(self, block: Block, point: Point, terms: Any = None, scores: Any = None) -> Array:
        rows = JointRows(self, block)
        with np.errstate(invalid="ignore"):
            leads = rows.exact_leads(point)
            return np.where(np.isfinite(leads).all(axis=0), self.loss.value(leads, rows.own), np.inf)


@dataclass(frozen=True)
class JointProblem(Problem):
    objective: JointObjective

    @property
    def shared_functions(self) -> list[Function]:
        """Those of one class stand for all."""
        return [*self.objective.penalties, *(term.function for term in self.objective.by_class[0].hoisted)]

    @cached_property
    def own_functions(self) -> list[Function]:
        regularizer = self.objective.by_class[0]
        if not regularizer.by_row:
            return []
        return [function for function, _ in regularizer.on(self.rows.sample(2), (FORWARD,)).own]

    def falls_apart(self, point: Point) -> bool:
        """Whether some classes are so far from all others that no row feels a rival among those."""

        def felt(block: Block) -> Array:
            rows, found = JointRows(self.objective, block), np.zeros((self.objective.scores,) * 2, dtype=bool)
            rivals, near = np.nonzero(rows.exact_leads(point) > _UNFELT)
            found[rows.labels[near], rivals] = True
            return found

        return bool(connected_components(self.rows.total(felt), directed=False)[0] > 1)


@dataclass(frozen=True)
class Pairs:
    """One class against each of its rivals, on the block's rows of that class."""

    label: int
    rivals: Array
    rows: Array

    def differences(self, by_class: Array) -> Array:
        return by_class[self.label] - by_class[self.rivals]

    def add_adjoint(self, by_class: Array, by_rival: Array) -> None:
        """Add the adjoint of `differences`."""
        by_class[self.label] += by_rival.sum(axis=0)
        by_class[self.rivals] -= by_rival


@dataclass(frozen=True)
class PairTerm:
    """A term of one class's regularizer."""

    pair: Pairs
    function: Function
    mix: Mix


class JointRows:
    """A block, sorted into classes. Leads and their slopes have the shape (classes, rows)."""

    def __init__(self, objective: JointObjective, block: Block):
        self.objective, self.block = objective, block
        self.labels = np.searchsorted(objective.classes, block.label)
        self.own = self.labels, np.arange(len(block))

    @cached_property
    def pairs(self) -> list[Pairs]:
        every = np.arange(len(self.objective.classes))
        return [
            Pairs(y, np.delete(every, y), np.flatnonzero(self.labels == y)) for y in np.unique(self.labels)
        ]

    @cached_property
    def terms(self) -> list[PairTerm]:
        found = []
        for pair in self.pairs if self.objective.is_robust else []:
            regularizer = self.objective.by_class[pair.label]
            terms = regularizer.on(self.block[pair.rows], (FORWARD,))
            functions = [*(term.function for term in regularizer.hoisted), *(own for own, _ in terms.own)]
            found += [
                PairTerm(pair, f, mixes[FORWARD]) for f, mixes in zip(functions, terms.mixes, strict=True)
            ]
        return found

    def scores(self, x: Array) -> Array:
        X = self.block.X
        scores = np.ascontiguousarray((X @ x[WEIGHTS].T).T) if sparse.issparse(X) else x[WEIGHTS] @ X.T
        scores += x[INTERCEPT][:, None]
        return scores

    def in_unknowns(self, in_scores: Array) -> Array:
        """The adjoint of `scores`."""
        return joined(in_scores @ self.block.X, in_scores.sum(axis=1))

    def score_matrix(self, classes: Array, rows: Array) -> Any:
        """The sparse matrix that takes the flat unknowns to just these scores."""
        own = sparse.hstack([sparse.csr_array(self.block.X[rows]), np.ones((len(rows), 1))], format="csr")
        columns = own.indices + np.repeat(classes * own.shape[1], np.diff(own.indptr))
        return sparse.csr_array((own.data, columns, own.indptr), (len(rows), np.prod(self.objective.shape)))

    def moved(self, scores: Array, values: list[Array]) -> Array:
        """The scores, to which each rival's g is added in place."""
        for term, value in zip(self.terms, values, strict=True):
            by_rival = np.atleast_2d(term.mix.apply(value.T))
            scores[:, _run(term.pair.rows)] += np.insert(by_rival, term.pair.label, 0, axis=1).T
        return scores

    def in_values(self, slopes: Array) -> list[Array]:
        """The adjoint of `moved`, in each term's values."""
        return [t.mix.adjoint(slopes[:, _run(t.pair.rows)].T).T[t.pair.rivals] for t in self.terms]

    def leads(self, x: Array, values: list[Array]) -> Array:
        leads = self.moved(self.scores(x), values)
        leads -= leads[self.own]
        return leads

    def exact_leads(self, point: Point) -> Array:
        values = [values_at(term.function, term.pair.differences(point.w)) for term in self.terms]
        return self.leads(point.x, values)

    def in_scores(self, slopes: Array) -> Array:
        """Slopes in the leads, changed in place to those in the scores."""
        slopes[self.own] = 0
        slopes[self.own] = -slopes.sum(axis=0)
        return slopes

    def adjoint(self, slopes: Array) -> tuple[Array, list[Array]]:
        """That of `leads`, in the unknowns and in each term's values. It overwrites the slopes."""
        return self.in_unknowns(self.in_scores(slopes)), self.in_values(slopes)

    def in_weights(self, jacobians: list[Jacobians], in_values: list[Array]) -> Array:
        """The slopes in each class's weights, through the terms."""
        found = np.zeros(self.objective.shape)[WEIGHTS]
        for term, own, weights in zip(self.terms, jacobians, in_values, strict=True):
            term.pair.add_adjoint(found, own.adjoint(weights))
        return found

    def lead_gradients(
        self, jacobians: list[Jacobians], chosen: Array
    ) -> Iterator[tuple[Pairs, Array, Array]]:
        """Some `chosen` rows at a time, with each lead's gradient in the difference of the unknowns.

        The gradients have the shape (rivals, rows, entries). Without `jacobians`, they leave g out.
        """
        basis = self.objective.basis
        count = max(_CELLS_AT_ONCE // int(np.prod(self.objective.shape)), 1)
        for pair in self.pairs:
            within = np.flatnonzero(chosen[pair.rows])
            own = [(term, j) for term, j in zip(self.terms, jacobians, strict=False) if term.pair is pair]
            for some in (within[start : start + count] for start in range(0, len(within), count)):
                gradients = -design(self.block.dense(pair.rows[some]))[None]
                for term, jacobian in own:
                    gradients = gradients + basis.slope_in_unknowns(joined(jacobian.mixed(term.mix, some), 0))
                yield pair, pair.rows[some], gradients

    def row_gradients(self, jacobians: list[Jacobians], slopes: Array, rows: Array) -> Array:
        """For each of these rows, which are in order, the gradient of Σ slope·lead in all unknowns, flat."""
        found, chosen = np.empty((len(rows), np.prod(self.objective.shape))), np.zeros(len(self.block), bool)
        chosen[rows] = True
        for pair, some, gradients in self.lead_gradients(jacobians, chosen):
            found[np.searchsorted(rows, some)] = combined(
                pair, slopes[pair.rivals][:, some, None] * gradients
            )
        return found


def combined(pair: Pairs, by_rival: Array) -> Array:
    """Slopes of shape (rivals, rows, entries) in the differences, as each row's slope in all unknowns."""
    rivals, rows, entries = by_rival.shape
    found = np.empty((rows, rivals + 1, entries))
    found[:, pair.label] = by_rival.sum(axis=0)
    found[:, pair.rivals] = -by_rival.swapaxes(0, 1)
    return found.reshape(rows, -1)


def _run(rows: Array) -> Any:
    """A slice where the rows adjoin, as those of a class do in memory."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
