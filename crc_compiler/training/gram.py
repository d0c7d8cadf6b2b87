"""Kernels, and a kernel model as a linear model on the rows of L, where K = LLᵀ (Theorem 5)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.metrics.pairwise import pairwise_kernels

from crc_compiler.arrays import Array, filled
from crc_compiler.errors import DataError, option
from crc_compiler.resources import check_time, require_memory
from crc_compiler.solvers.objective.span import KernelMatrix

MOST_EXACT_ROWS = 20_000
_CELLS_AT_ONCE = 1 << 21
_SCORED_AT_ONCE = 1 << 24  # cells of the kernel matrix
_COPIES = 4  # of the Gram matrix, at the peak of factoring it
_MOST_DENSE_CELLS = 2_000_000  # past it, sparse features stay sparse


@dataclass(frozen=True)
class Gram:
    """A kernel with its arguments, on features that are first standardised by `scaling`."""

    name: str
    arguments: dict[str, float]
    scaling: tuple[Array, Array] | None = None

    def __call__(self, X: Any, Y: Any) -> Array:
        X, Y = self._ready(X, Y)
        return np.asarray(pairwise_kernels(X, Y, metric=self.name, **self.arguments))

    def _ready(self, X: Any, Y: Any) -> tuple[Any, Any]:
        """Both, scaled. Dense rows are centred for the RBF kernel, whose distances an offset would ruin."""
        mean, deviation = self.scaling or (0.0, 1.0)
        cells = (X.shape[0] + Y.shape[0]) * X.shape[1]
        if sparse.issparse(X) or sparse.issparse(Y):
            if cells > _MOST_DENSE_CELLS and (self.name != "polynomial" or not np.any(mean)):
                return sparse.csr_array(X) * (1 / deviation), sparse.csr_array(Y) * (1 / deviation)
            require_memory(
                16 * cells, "centring these sparse features", f"leave out {option('standardize', True)}"
            )
        X, Y = ((filled(part) - mean) / deviation for part in (X, Y))
        return (X - Y[0], Y - Y[0]) if self.name == "rbf" else (X, Y)

    def rows_of(self, X: Any) -> Callable[[Array], Array]:
        """Gives any rows of the kernel matrix of X."""
        if self.name == "precomputed":
            return lambda rows: filled(X[rows])
        X = self._ready(X, X)[0]
        if sparse.issparse(X):  # columns that are empty cost time in every product
            X = sparse.csr_array(X)[:, np.unique(sparse.csr_array(X).indices)]
        if self.name != "rbf" or sparse.issparse(X):
            return lambda rows: _finite(pairwise_kernels(X[rows], X, metric=self.name, **self.arguments))
        # −γ‖x − y‖² is one product of the rows (2γx, −γ‖x‖², −γ) and (y, 1, ‖y‖²).
        squares, ones, gamma = np.einsum("ij,ij->i", X, X), np.ones(len(X)), self.arguments["gamma"]
        left, right = (
            gamma * np.column_stack([2 * X, -squares, -ones]),
            np.vstack([X.T, ones, _finite(squares)]),
        )

        def rbf(rows: Array) -> Array:
            exponents = left[rows] @ right
            exponents[np.arange(len(rows)), rows] = 0
            return np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)

        return rbf

    @property
    def is_semidefinite(self) -> bool:
        """Whether it is so on any rows."""
        return self.name != "precomputed" and self.arguments.get("degree", 1) % 1 == 0


@dataclass(frozen=True)
class KernelExpansion:
    """w = Σ αᵢ·φ(xᵢ) over the support rows, with a row of α for each score. A linear kernel has no `gram`."""

    gram: Gram | None
    support: Array
    vectors: Any  # empty for a precomputed kernel
    coefficients: Array

    def scores(self, X: Any) -> Array:
        """Without the intercept."""
        assert self.gram
        if self.gram.name == "precomputed":
            return np.asarray(X[:, self.support] @ self.coefficients.T)
        size = max(1, _SCORED_AT_ONCE // len(self.support))
        parts = [
            self.gram(X[i : i + size], self.vectors) @ self.coefficients.T for i in range(0, X.shape[0], size)
        ]
        return np.vstack(parts)


@dataclass(frozen=True)
class Factor:
    """L, and the rows whose part of it is triangular."""

    L: Array
    pivots: Array
    products: Callable[[Array], Array] | None = None  # a part of K, if that is quicker than from L

    def expansion(self, w: Array, rows: Array | None = None) -> tuple[Array, Array]:
        """Rows and coefficients α with Σ α·L[row] = w, if these rows can give it."""
        if rows is None:
            return self.pivots, linalg.solve_triangular(self.L[self.pivots].T, w, lower=False)
        part = self.L[rows]
        small = cholesky(self.products(rows) if self.products else part @ part.T)
        return rows[small.pivots], linalg.cho_solve((small.L[small.pivots], True), part[small.pivots] @ w)


def cholesky(K: Array) -> Factor:
    """Pivoted, so that a singular K and duplicated rows give a thinner L."""
    upper, failed = linalg.lapack.dpotrf(K.T, lower=0, clean=1)
    if not failed and upper.diagonal().min() ** 2 > 1e-6 * K.diagonal().max():  # three times as quick
        return Factor(upper.T, np.arange(len(K)))
    tolerance = 1e-12 * max(K.diagonal().max(), 1e-300)
    packed, order, rank, _ = linalg.lapack.dpstrf(K.T, tol=tolerance, lower=0, overwrite_a=1)
    L = np.zeros((len(K), max(rank, 1)))
    for start in range(0, len(K) if rank else 0, 512):
        L[order[start : start + 512] - 1] = np.tril(packed.T[start : start + 512, :rank], start)
    if not rank:
        raise DataError("the kernel is 0 for every row; check its arguments and the features")
    return Factor(L, order[:rank] - 1)


def _nystrom(gram: Gram, X: Any, chosen: Array) -> Factor:
    """L = K[:, chosen]·R⁻¹, where RᵀR = K[chosen, chosen]; by blocks of rows, so that it can be stopped."""

    def columns(rows: Any, others: Array) -> Array:
        return filled(X[rows][:, others]) if gram.name == "precomputed" else gram(X[rows], X[others])

    small = cholesky(columns(chosen, chosen))
    triangle, chosen = small.L[small.pivots], chosen[small.pivots]
    L, size = np.empty((X.shape[0], len(chosen))), max(_CELLS_AT_ONCE // len(chosen), 1)
    for start in range(0, len(L), size):
        check_time()
        part = columns(slice(start, start + size), chosen)
        L[start : start + size] = linalg.solve_triangular(triangle, part.T, lower=True, check_finite=False).T
    return Factor(_finite(L), chosen)


def factorise(gram: Gram, X: Any, components: int | None, seed: Any) -> Factor:
    count = X.shape[0]
    if components is not None and components < count:
        what = f"a Nyström model of {count:,} rows and {components:,} components"
        require_memory(_COPIES * 8 * count * components, what, "lower n_components")
        chosen = np.sort(np.random.default_rng(seed).choice(count, components, replace=False))
        return _nystrom(gram, X, chosen)
    require_exact(count, _COPIES)
    K = _finite(np.array(filled(X))) if gram.name == "precomputed" else _finite(gram(X, X))
    check_time()
    if gram.is_semidefinite:
        return replace(cholesky(K), products=lambda rows: gram(X[rows], X[rows]))
    factor, probe = cholesky(K.copy()), np.random.default_rng(0).normal(size=(count, 4))
    if np.abs(K @ probe - factor.L @ (factor.L.T @ probe)).max() > 1e-4 * np.abs(K).max() * np.sqrt(count):
        raise DataError("the kernel matrix must be symmetric and positive semidefinite, and is not")
    return factor


@dataclass(frozen=True)
class FeatureSpace:
    """A kernel on the training rows. What it computes is kept, for all classes and all points of a path."""

    gram: Gram
    X: Any
    components: int | None
    seed: Any

    @cached_property
    def factor(self) -> Factor:
        return factorise(self.gram, self.X, self.components, self.seed)

    @cached_property
    def matrix(self) -> KernelMatrix:
        require_exact(self.X.shape[0], 3)
        if not self.gram.is_semidefinite:
            _ = self.factor  # which checks it
        return KernelMatrix(self.gram.rows_of(self.X), self.X.shape[0])


def _finite(K: Array) -> Array:
    if not np.isfinite(K).all():
        advice = f"use {option('standardize', True)} or a smaller gamma"
        raise DataError(f"the kernel overflows on these features; {advice}")
    return K


def require_exact(count: int, copies: int) -> None:
    """Refuse an exact kernel model that would hold too many copies of K."""
    what, size = f"an exact kernel model of {count:,} rows", copies * 8 * count**2
    remedy = f"set {option('n_components', 1000)} for a Nyström model"
    require_memory(size, what, remedy)
    if count > MOST_EXACT_ROWS:
        raise DataError(
            f"{what} would take about {size / 1e9:.0f} GB, and the limit is {MOST_EXACT_ROWS:,} rows; "
            f"{remedy}"
        )
