"""Coordinates in which the table is well conditioned.

Solvers work with unknowns x, and columns Z with Z·x = X·w + b. A preconditioning step
subtracts from some columns a combination of others, as a step of Gram–Schmidt does, and its inverse is exact.

    Z[:, targets] = X[:, targets] − X[:, sources]·C,        x[sources] = w[sources] + C·w[targets].

The first takes a large offset out of a column; later ones take nearly collinear columns apart. Those
products cancel, so they are computed in more than double precision (by Ozaki's splitting), and each cell of Z
is right to its own last digits. The intercept is the last entry, with a column of ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, design, joined

_SAMPLED_CELLS = 50_000
_LARGE_OFFSET = 30.0  # spreads
_TAIL = 30.0  # the most spreads that all but a few cells of a column may reach
_COLLINEAR = 1e-3  # the share of a column that the others do not explain
_MOST_PRECONDITIONED = 400  # columns; past it, looking for collinear ones costs as much as a fit
_MOST_STEPS = 4
_ROUNDING = 16 * np.finfo(float).eps
_LEADING_BITS = 20  # so that products of the leading parts add up exactly


def accurate_product(A: Array, B: Array) -> Array:
    """A·B, with about six more digits than a plain product keeps through cancellation."""
    balance = _power_of_two(np.abs(B).max(axis=1, keepdims=True, initial=0))
    A, B = A * balance.T, B / balance
    lead_A, lead_B = _leading(A, axis=1), _leading(B, axis=0)
    return lead_A @ lead_B + (lead_A @ (B - lead_B) + (A - lead_A) @ B)


def _power_of_two(x: Array) -> Array:
    return np.ldexp(1.0, np.frexp(x)[1])


def _leading(A: Array, axis: int) -> Array:
    grid = np.ldexp(_power_of_two(np.abs(A).max(axis=axis, keepdims=True, initial=0)), -_LEADING_BITS)
    return np.round(A / grid) * grid


@dataclass(frozen=True)
class PreconditioningStep:
    """`noise` is, for each target, the rounding error of its typical cell."""

    sources: Array
    targets: Array
    coefficients: Array
    noise: Any = 0.0

    def applied(self, X: Array) -> Array:
        """The new columns. A cell that cancels to within the rounding error of its terms is 0."""
        Z = X.copy()
        if self.sources.tolist() == [X.shape[1]]:
            Z[:, self.targets] -= self.coefficients
            return Z
        terms = design(X)[:, np.append(self.sources, self.targets)]
        combination = np.vstack([-self.coefficients, np.eye(len(self.targets))])
        cells = accurate_product(terms, combination)
        noise = _ROUNDING * np.abs(terms) @ np.abs(combination) + self.noise
        Z[:, self.targets] = np.where(np.abs(cells) > noise, cells, 0.0)
        return Z

    def unknowns(self, w: Array) -> Array:
        combination = np.hstack([np.eye(len(self.sources)), self.coefficients])
        x, used = w.copy(), np.atleast_2d(w)[:, np.append(self.sources, self.targets)]
        np.atleast_2d(x)[:, self.sources] = accurate_product(combination, used.T).T
        return x


@dataclass(frozen=True)
class Basis:
    """The map between unknowns x and the *model* (w, b′), on which the regularizer and the penalty act.

    `level` was taken from the targets. b′ = b + origin·w is the score at the row that `standardize` centres
    on. `sizes` and `model_sizes` are those of typical entries; an unknown of size 0 is fixed at 0.
    """

    sizes: Array
    model_sizes: Array
    preconditioning: tuple[PreconditioningStep, ...] = ()
    level: float = 0.0
    origin: Array | None = None  # None unless the penalty uses b

    @cached_property
    def keeps_weights(self) -> bool:
        """Whether x's entries are the weights themselves, and no function uses the intercept."""
        intercept = len(self.sizes) - 1
        return self.origin is None and all(
            step.sources.tolist() == [intercept] for step in self.preconditioning
        )

    @property
    def has_intercept(self) -> bool:
        return bool(self.sizes[INTERCEPT])

    @property
    def fixed(self) -> Array:
        """Which of the functions' arguments are held at 0."""
        return self.sizes == 0

    @property
    def argument_sizes(self) -> Array:
        return self.model_sizes

    def within(self, largest: Array) -> Basis:
        """The same, with no weight's size above what the penalty lets it be."""
        limits = joined(largest, np.inf)
        return replace(
            self, sizes=np.minimum(self.sizes, limits), model_sizes=np.minimum(self.model_sizes, limits)
        )

    def arguments(self, model: Array) -> Array:
        """What the regularizer and the penalty are functions of."""
        return model

    def matrix(self) -> Any:
        """T, sparse."""
        size = len(self.sizes)
        T = sparse.eye_array(size, format="csr")
        for step in self.preconditioning:
            cells = np.repeat(step.sources, len(step.targets)), np.tile(step.targets, len(step.sources))
            T = T - T @ sparse.csr_array((step.coefficients.ravel(), cells), (size, size))
        if self.origin is not None:
            at_origin = sparse.csr_array(joined(self.origin, 1)[None]) @ T
            T = sparse.vstack([T[: len(self.origin)], at_origin], format="csr")
        return T

    def model(self, x: Array) -> Array:
        model = self.step(x)
        model[INTERCEPT] += self.level
        return model

    def step(self, x: Array) -> Array:
        """T·x, the change in the model for a change in x. The last axis is the entries."""
        model = x.copy()
        for step in reversed(self.preconditioning):
            model[..., step.sources] -= model[..., step.targets] @ step.coefficients.T
        if self.origin is not None:
            model[INTERCEPT] += model[WEIGHTS] @ self.origin
        return model

    def slope_in_unknowns(self, y: Array) -> Array:
        """Tᵀ·y. The last axis is the entries."""
        y = y.copy()
        if self.origin is not None:
            y[WEIGHTS] += y[INTERCEPT][..., None] * self.origin
        for step in self.preconditioning:
            y[..., step.targets] -= y[..., step.sources] @ step.coefficients
        return y

    def slope_in_model(self, y: Array) -> Array:
        """T⁻ᵀ·y."""
        y = y.copy()
        for step in reversed(self.preconditioning):
            y[..., step.targets] += y[..., step.sources] @ step.coefficients
        if self.origin is not None:
            y[WEIGHTS] -= y[INTERCEPT][..., None] * self.origin
        return y

    def intercept(self, model: Array) -> Any:
        """b, as the user gets it."""
        return model[INTERCEPT] - (0.0 if self.origin is None else model[WEIGHTS] @ self.origin)

    def model_of(self, w: Array, b: Any) -> Array:
        return joined(w, b if self.origin is None else b + w @ self.origin)

    def with_scores_of(self, model: Array, x: Array) -> Array:
        """The model, with a free intercept moved so that it scores the centre of the rows as x does."""
        if self.origin is not None or not self.has_intercept:
            return model
        return joined(model[WEIGHTS], model[INTERCEPT] + x[INTERCEPT] - self.unknowns(model)[INTERCEPT])

    def unknowns(self, model: Array) -> Array:
        """The x whose scores are exactly those of the model that the user gets."""
        x = joined(model[WEIGHTS], self.intercept(model) - self.level)
        for step in self.preconditioning:
            x = step.unknowns(x)
        return x

    def columns(self, X: Array) -> Array:
        """Z, for dense rows."""
        for step in self.preconditioning:
            X = step.applied(X)
        return X


def spreads(X: Any, centred: bool) -> tuple[Array, Array]:
    """Each column's centre and spread, such that a few huge cells change neither; 0 if it has none."""
    count, n_columns = X.shape
    if sparse.issparse(X):
        return np.zeros(n_columns), _sparse_spreads(X)
    centre = np.sort(X, axis=0)[count // 2] if centred else np.zeros(n_columns)
    deviations = np.sort(np.abs(X - centre), axis=0)
    differing = np.count_nonzero(deviations, axis=0)
    typical = deviations[count - 1 - differing // 2, np.arange(n_columns)]
    # Where most cells are tiny, as in probabilities or a kernel's factor, the others set the weight's size.
    large = deviations[count - 1 - np.minimum(differing // 2, _few(count)), np.arange(n_columns)]
    return centre, np.maximum(1.5 * typical, large / _TAIL) * np.sqrt(differing / count)


def _sparse_spreads(X: Any) -> Array:
    """The geometric mean stands for the median, which would take a sort."""
    (count, n_columns), cells = X.shape, np.abs(X.data)
    stored = np.bincount(X.indices, cells > 0, n_columns)
    logs = np.bincount(X.indices, np.log(np.where(cells > 0, cells, 1)), n_columns)
    typical = np.exp(logs / np.maximum(stored, 1))
    is_far = cells > _TAIL * typical[X.indices]
    if is_far.any():
        columns, far = X.indices[is_far], cells[is_far]
        counts, rank = (
            np.bincount(columns, minlength=n_columns),
            np.minimum(stored // 2, _few(count)).astype(int),
        )
        many = np.flatnonzero(counts > rank)
        typical[many] = far[np.lexsort((far, columns))][(np.cumsum(counts) - 1 - rank)[many]] / _TAIL
    return typical * np.sqrt(stored / count)


def _few(count: int) -> int:
    """How many cells of a column may be huge without setting its size."""
    return max(2, count // 50)


def _filled(spread: Array) -> Array:
    return np.where(spread > 0, spread, np.median(spread[spread > 0]) if spread.any() else 1.0)


def _explained(A: Array, target: Array) -> Array:
    """Least squares on the columns that explain more than is left over.

    A coefficient that only fits noise would carry its column's huge cells into the target.
    """
    rough = np.linalg.lstsq(A, target)[0]
    left = max(float(np.linalg.norm(target - A @ rough)), _COLLINEAR**4 * float(np.linalg.norm(target)))
    used = np.abs(rough) * np.linalg.norm(A, axis=0) > left
    found = np.zeros(len(rough))
    for _ in range(2):  # the second refines the first
        found[used] += np.linalg.lstsq(A[:, used], target - A @ found)[0]
    return found


def _collinear(X: Array, spread: Array, usable: Array) -> PreconditioningStep | None:
    """The step that takes from each nearly dependent column what the independent ones explain."""
    columns = np.flatnonzero(usable)
    A = design(X / spread)[:, columns]
    A /= np.maximum(np.abs(A).max(axis=1, keepdims=True, initial=0), 1)  # a huge cell counts as one row
    lengths = np.linalg.norm(A, axis=0)
    columns, A, lengths = columns[lengths > 0], A[:, lengths > 0], lengths[lengths > 0]
    if not 1 < len(columns) < len(A):
        return None
    gram = A.T @ A / np.outer(lengths, lengths)
    if np.linalg.eigvalsh(gram)[0] > _COLLINEAR**2:
        return None
    first = np.where(columns == X.shape[1], 2.0, 1.0)  # the intercept's column is never a target
    R, order = linalg.qr(A / lengths * first, mode="r", pivoting=True)
    rank = int(np.count_nonzero(np.abs(R.diagonal()) > _COLLINEAR))
    if rank == len(columns):
        return None
    sources, targets = order[:rank], order[rank:]
    C = np.column_stack([_explained(A[:, sources], A[:, target]) for target in targets])
    scale = joined(spread, 1.0)[columns]
    C = C * scale[targets] / scale[sources, None]
    return PreconditioningStep(columns[sources], columns[targets], C, _ROUNDING * scale[targets])


def _preconditioned(preconditioning: tuple[PreconditioningStep, ...], level: float, block: Block) -> Block:
    X = Basis(np.zeros(0), np.zeros(0), preconditioning).columns(block.X)
    return replace(block, X=X, offset=block.offset - level if level else block.offset)


def conditioned(rows: Rows, level: float | None, unit: float, fixed: Array) -> tuple[Rows, Basis]:
    """The rows in good coordinates. `level` is None without an intercept; `fixed` marks weights held at 0."""
    n, free = rows.features, level is not None
    X = rows.sample(max(_SAMPLED_CELLS // n, 32 if n > _MOST_PRECONDITIONED else 3 * n)).X
    is_dense = not sparse.issparse(X)
    if not is_dense:
        X = rows.sample(_SAMPLED_CELLS).X
    centre, spread = spreads(X, free)
    usable = joined(~fixed, free)
    model_sizes = unit / joined(_filled(spread), 1.0)
    preconditioning = []
    if is_dense and len(offset := np.flatnonzero(np.abs(centre) > _LARGE_OFFSET * spread)):
        preconditioning.append(PreconditioningStep(np.array([n]), offset, centre[None, offset]))
        X = preconditioning[0].applied(X)
    spread = _filled(spread)
    while (
        is_dense
        and n <= _MOST_PRECONDITIONED
        and len(preconditioning) < _MOST_STEPS
        and (found := _collinear(X, spread, usable))
    ):
        preconditioning.append(found)
        X = found.applied(X)
        left = spreads(X, free)[1]
        spread = np.where(left > 0, left, spread)
    taken = (level or 0.0) * is_dense
    if preconditioning or taken:
        rows = rows.changed(partial(_preconditioned, tuple(preconditioning), taken))
    return rows, Basis(usable * unit / joined(spread, 1.0), model_sizes, tuple(preconditioning), taken)
