"""A kernel model as a linear model on the rows of L, where K = LLᵀ (Theorem 5)."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.metrics.pairwise import pairwise_kernels

from crc_compiler.errors import DataError
from crc_compiler.terms.evaluate import Array

MOST_EXACT_ROWS = 20_000
_COPIES = 4  # of the Gram matrix, at the peak of a fit


@dataclass(frozen=True)
class Gram:
    """A kernel with its arguments, on features that are first standardised by `scaling`."""

    name: str
    arguments: dict[str, float]
    scaling: tuple[Array, Array] | None = None

    def __call__(self, X: Any, Y: Any) -> Array:
        X, Y = (
            (self._ready(part) for part in (X, Y))
            if self.name != "rbf" or sparse.issparse(X)
            else self._centred(X, Y)
        )
        return np.asarray(pairwise_kernels(X, Y, metric=self.name, **self.arguments))

    def _ready(self, X: Any) -> Any:
        X = X.toarray() if sparse.issparse(X) else X
        return X if self.scaling is None else (X - self.scaling[0]) / self.scaling[1]

    def _centred(self, X: Any, Y: Any) -> tuple[Array, Array]:
        """Distances come from inner products, which a large offset would ruin."""
        X, Y = self._ready(X), self._ready(Y)
        return X - Y[0], Y - Y[0]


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


def factorise(gram: Gram, X: Any, components: int | None, seed: Any) -> Factor:
    count = X.shape[0]
    if components is not None and components < count:
        chosen = np.sort(np.random.default_rng(seed).choice(count, components, replace=False))
        columns = _dense(X[:, chosen]) if gram.name == "precomputed" else gram(X, X[chosen])
        small = cholesky(columns[chosen])
        L = linalg.solve_triangular(small.L[small.pivots], columns[:, small.pivots].T, lower=True).T
        return Factor(np.ascontiguousarray(L), chosen[small.pivots])
    needed = _COPIES * 8 * count**2
    if count > MOST_EXACT_ROWS or needed > _memory():
        raise DataError(
            f"an exact kernel model of {count:,} rows needs about {needed / 1e9:.0f} GB, and the limit is "
            f"{MOST_EXACT_ROWS:,} rows or the machine's memory; "
            "set n_components=1000 (--n-components) for a Nyström model"
        )
    K = np.array(_dense(X)) if gram.name == "precomputed" else gram(X, X)
    if not np.isfinite(K).all():
        raise DataError("the kernel overflows on these features; use standardize=True or a smaller gamma")
    if gram.name != "precomputed" and gram.arguments.get("degree", 1) % 1 == 0:
        return replace(cholesky(K), products=lambda rows: gram(X[rows], X[rows]))
    factor, probe = cholesky(K.copy()), np.random.default_rng(0).normal(size=(count, 4))
    if np.abs(K @ probe - factor.L @ (factor.L.T @ probe)).max() > 1e-4 * np.abs(K).max() * np.sqrt(count):
        raise DataError("the kernel matrix must be symmetric and positive semidefinite, and is not")
    return factor


def _dense(X: Any) -> Array:
    return X.toarray() if sparse.issparse(X) else X


def _memory() -> float:
    try:
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except (AttributeError, ValueError, OSError):  # Windows does not say
        return np.inf
