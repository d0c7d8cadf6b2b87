"""The Newton system of the augmented Lagrangian, and three ways to solve it.

    H = AᵀA + Σ curvatures of g and r + the background's + damping,

where AᵀA is the datafit's Hessian. With a piecewise linear loss, A holds only the rows within a smoothed
kink. With k such rows and n unknowns, the cheapest of these is used:

- Cholesky's factor of H, in k·n² + n³/3 operations;
- conjugate gradients, preconditioned by Woodbury's identity for the diagonal plus AᵀA, in k²·n + k³/3;
- conjugate gradients, preconditioned by the diagonal, in a few reads of those rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.resources import usable_memory
from crc_compiler.solvers import linalg
from crc_compiler.solvers.functions.function import Curvature, Jacobian
from crc_compiler.solvers.newton.lagrangian import RowState, State
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.smoothed_loss import CurvatureFactors
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, joined

_FEWEST_ITERATIONS = 15  # of conjugate gradients; a factor that costs less is taken at once
_MOST_ITERATIONS = 2000
_WOODBURY_ITERATIONS = 6  # typically, for the terms of low rank that it leaves out
_ALWAYS_FACTORED = 500  # unknowns, if the basis mixes them; the diagonal is a poor preconditioner then
_BYTES_A_CELL = 24
_WORTH_GATHERING = 0.75  # the share of curved rows below which a copy of them pays


@dataclass(frozen=True)
class WorkingColumns:
    """The unknowns that a step may change, of which the intercept is the last, and the rows on them."""

    basis: Basis
    index: Array
    block: Block
    known: list[Any] = field(default_factory=list)  # the last curvature factors, and their AᵀA

    @classmethod
    def of(cls, basis: Basis, block: Block, free: Array) -> WorkingColumns:
        chosen = np.flatnonzero(free[WEIGHTS])
        if not free[WEIGHTS].all():
            X = block.X[:, chosen] if sparse.issparse(block.X) else block.X.take(chosen, axis=1)
            block = replace(block, X=X)
        return cls(basis, joined(chosen, len(free) - 1), block)

    def embedded(self, step: Array) -> Array:
        full = np.zeros(len(self.basis.sizes))
        full[self.index] = step
        return full

    def chained(self, slopes: Array, columns: slice) -> Array:
        """Slopes in some of the model's entries (the last axis), as slopes in these unknowns."""
        if len(self.index) < len(self.basis.sizes) and self.basis.keeps_weights and not columns.start:
            found = slopes.take(self.index, axis=-1, mode="clip")
            found[..., self.index >= slopes.shape[-1]] = 0
            return found
        full = np.zeros((*slopes.shape[:-1], len(self.basis.sizes)))
        full[..., columns] = slopes
        full = full if self.basis.keeps_weights else self.basis.slope_in_unknowns(full)
        return full if len(self.index) == full.shape[-1] else full[..., self.index]

    def matrix(self, curvature: Curvature, columns: slice) -> Array:
        """A function's curvature in these unknowns."""
        diagonal = curvature.diagonal * np.ones(columns.stop - columns.start)
        if self.basis.keeps_weights:
            found = np.diag(self.chained(diagonal, columns))
        else:
            found = self.chained(self.chained(np.diag(diagonal), columns).T, columns)
        if curvature.dense is not None:
            found += self.chained(self.chained(curvature.dense, columns).T, columns)
        for jacobian, heights in curvature.outer:
            if len(heights) == 1:
                normal = self.chained(jacobian.rows(slice(None)), columns)
                found += normal.T * (heights * normal)
                continue
            for sign in (1, -1):
                if len(rows := np.flatnonzero(sign * heights > 0)):
                    roots = replace(jacobian, left=jacobian.left * np.sqrt(np.abs(heights)))
                    found += sign * linalg.gram(self.chained(roots.merged(rows), columns))
        return found


def hessian_root(
    rows: RowState, factors: CurvatureFactors, columns: WorkingColumns, jacobians: list[Jacobian | None]
) -> Array:
    """A, in the unknowns. It goes through each term of the regularizer that is given a Jacobian."""
    block, datafit = columns.block, rows.part.objective.datafit
    in_scores = datafit.in_scores(block, factors.coefficients, factors.rows)
    A = np.empty((len(factors.rows), len(columns.index)))
    every_row = len(factors.rows) == len(block) and len(factors.coefficients) == 1
    np.multiply(block.dense(slice(None) if every_row else factors.rows), in_scores, out=A[WEIGHTS])
    A[INTERCEPT] = in_scores[:, 0]
    weights = slice(0, len(columns.basis.sizes) - 1)
    for mixes, jacobian in zip(rows.part.terms.mixes, jacobians, strict=True):
        if jacobian is None or not jacobian.left.any():
            continue
        for side, mix in mixes.items():
            slopes = columns.chained(mix.times(jacobian, factors.rows), weights)
            A += side * factors.coefficients[side][:, None] * slopes
    return A


class Hessian:
    """H at one state, on some columns. `damping` is added to its diagonal."""

    def __init__(self, state: State, columns: WorkingColumns, damping: Array):
        self.state, self.columns, self.damping = state, columns, damping
        self.factors = state.rows.loss.curvature_factors()
        self.curvatures = [(part.curvature, part.function.columns) for part in state.parts]
        self.jacobians = [expansion.jacobian for expansion in (*state.hoisted, *state.rows.own)]

    def solve(self, b: Array, try_iterating: bool) -> tuple[Array, bool]:
        """H⁻¹·b, and whether plain conjugate gradients are still worth trying."""
        n, k, block = len(b), len(self.factors.rows), self.columns.block
        preconditioned = not self.columns.basis.keeps_weights and n <= _ALWAYS_FACTORED
        if self.state.lagrangian.background or preconditioned:
            return self._by_cholesky(b), try_iterating

        cells = block.X.size * k / max(len(block), 1)
        iteration = linalg.CALL + cells * linalg.CELL * (5 if sparse.issparse(block.X) else 1.5)
        terms = 0 if self._gram_is_known else k
        terms += sum(int(np.count_nonzero(h)) for curvature, _ in self.curvatures for _, h in curvature.outer)
        method, seconds, stored = self._by_cholesky, linalg.factoring_seconds(n, terms), n * (k + n)
        woodbury = linalg.factoring_seconds(k, n) + 3 * _WOODBURY_ITERATIONS * iteration
        if 0 < k < n and woodbury < seconds and np.all(self._own_diagonal[WEIGHTS] > 0):
            method, seconds, stored = self._by_woodbury, woodbury, n * k

        # Iterate for as long as a factor would take.
        limit = int(min(seconds / iteration, _MOST_ITERATIONS))
        must_iterate = limit == _MOST_ITERATIONS or _BYTES_A_CELL * stored > usable_memory()
        if must_iterate or (try_iterating and limit > _FEWEST_ITERATIONS):
            found, reached = linalg.conjugate_gradients(self.times, b, self._diagonal, linalg.FORCING, limit)
            if reached or must_iterate:
                return found, True
            try_iterating = False
        return method(b), try_iterating

    def _by_cholesky(self, b: Array) -> Array:
        matrix = self._gram().copy()
        for curvature, columns in self.curvatures:
            matrix += self.columns.matrix(curvature, columns)
        if background := self.state.lagrangian.background:
            weights = slice(0, len(self.state.x) - 1)
            hoisted = [
                self.columns.chained(e.jacobian.rows(slice(None)), weights) for e in self.state.hoisted
            ]
            chain = np.vstack([np.eye(len(self.state.x))[:, self.columns.index], *hoisted])
            matrix += chain.T @ background.hessian @ chain
        matrix.flat[:: len(matrix) + 1] += self.damping
        if not self.columns.basis.has_intercept:
            matrix[INTERCEPT] = matrix.T[INTERCEPT] = 0
            matrix[INTERCEPT][INTERCEPT] = 1
        return linalg.inverse(matrix)(b)

    def _by_woodbury(self, b: Array) -> Array:
        base = self._own_diagonal + self.damping
        base[INTERCEPT] = np.median(base * self.columns.basis.model_sizes[self.columns.index] ** 2)
        base[INTERCEPT] /= self.columns.basis.model_sizes[INTERCEPT] ** 2
        scale, A = base**-0.5, np.vstack(list(self._roots()))
        A[INTERCEPT] *= self.columns.basis.has_intercept
        A *= scale
        small = linalg.gram(A.T)
        small[np.diag_indices_from(small)] += 1
        solve = linalg.inverse(small)

        def preconditioner(v: Array) -> Array:
            return scale * (scale * v - solve(A @ (scale * v)) @ A)

        return linalg.conjugate_gradients(self.times, b, base, linalg.FORCING**2, 100, preconditioner)[0]

    def _gram(self) -> Array:
        """AᵀA, which stays the same from step to step under a squared loss with no regularizer."""
        if not self._gram_is_known:
            self.columns.known[:] = self.factors, sum(map(linalg.gram, self._roots()))
        return self.columns.known[1]

    @cached_property
    def _gram_is_known(self) -> bool:
        known, factors = self.columns.known, self.factors
        if (
            not known
            or self.jacobians
            or factors.coupling
            or known[0].coupling
            or not np.array_equal(known[0].rows, factors.rows)
        ):
            return False
        return np.array_equal(known[0].coefficients[1], factors.coefficients[1])

    def _roots(self) -> Iterator[Array]:
        """A, in parts: the losses' own curvature, and then any risk's."""
        root = partial(hessian_root, self.state.rows, columns=self.columns, jacobians=list(self.jacobians))
        factors = self.factors
        yield root(factors.part(slice(factors.coupled.start)))
        if factors.coupling:
            yield factors.coupling.root_times(root(factors.part(factors.coupled)))

    @cached_property
    def _rows(self) -> tuple[Any, Array, Array]:
        """A table of features, the curved rows' places in it, and their coefficients in the score."""
        block, rows = self.columns.block, self.factors.rows
        datafit = self.state.lagrangian.objective.datafit
        (in_score,) = datafit.in_scores(block, self.factors.coefficients, rows).T
        if len(rows) > _WORTH_GATHERING * len(block):
            return block.X, rows, in_score
        return block.X[rows], np.arange(len(rows)), in_score

    @cached_property
    def _transposed(self) -> Any:
        return self._rows[0].T

    @cached_property
    def _own_diagonal(self) -> Array:
        """Of the curvatures of g and r, less their terms of low rank."""
        full = np.zeros(len(self.state.x))
        for curvature, columns in self.curvatures:
            full[columns] += curvature.diagonal + (
                0 if curvature.dense is None else curvature.dense.diagonal()
            )
        return full[self.columns.index]

    @property
    def _diagonal(self) -> Array:
        X, places, in_score = self._rows
        squares = np.bincount(places, in_score**2, X.shape[0])
        in_weights = squares @ X.power(2) if sparse.issparse(X) else np.einsum("i,ij,ij->j", squares, X, X)
        return joined(in_weights, squares.sum()) + self._own_diagonal + self.damping

    def times(self, step: Array) -> Array:
        """H·step, without the background."""
        (X, places, in_score), columns, factors = self._rows, self.columns, self.factors
        move = columns.embedded(step)
        move = move if columns.basis.keeps_weights else columns.basis.step(move)
        curved = in_score * ((X @ step[WEIGHTS])[places] + step[INTERCEPT])
        terms = [
            (mix, jacobian, side * factors.coefficients[side])
            for mixes, jacobian in zip(self.state.rows.part.terms.mixes, self.jacobians, strict=True)
            for side, mix in mixes.items()
            if jacobian.left.any()
        ]
        for mix, jacobian, coefficients in terms:
            curved += coefficients * mix.apply_to(factors.rows, jacobian.apply(move[WEIGHTS]))
        if factors.coupling:
            curved[factors.coupled] = factors.coupling.gram_times(curved[factors.coupled])
        in_model = np.zeros(len(move))
        for mix, jacobian, coefficients in terms:
            in_model[WEIGHTS] += jacobian.adjoint(
                mix.adjoint_of(factors.rows, coefficients * curved, len(columns.block))
            )
        for curvature, own in self.curvatures:
            in_model[own] += curvature.times(move[own])
        in_rows = np.bincount(places, in_score * curved, X.shape[0])
        product = joined(self._transposed @ in_rows, in_rows.sum()) + columns.chained(in_model, slice(None))
        product[INTERCEPT] *= columns.basis.has_intercept
        return product + self.damping * step
