"""Positive definite systems, in steps short enough for a deadline or Ctrl-C to get in between."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas
from scipy.sparse.linalg import LinearOperator, cg

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time

Operator = Callable[[Array], Array]

# Rough speeds, for choosing between methods.
FLOP = 2e-11  # seconds, within a matrix product
CELL = 5e-10  # seconds to read one number of an array
CALL = 1e-4  # seconds of overhead in one step

_PANEL = 1024
_WORK_AT_ONCE = 1e10  # operations
_JITTERS = (1e-14, 1e-11, 1e-8, 1e-5, 1e-2)  # relative to the diagonal


def factoring_seconds(size: int, terms: int = 0) -> float:
    """To form a matrix of this size from so many outer products, and factor it."""
    return FLOP * size**2 * (terms + size) + CELL * size * (8 * terms + 16 * size)


def gram(A: Array) -> Array:
    """AᵀA."""
    step = max(int(_WORK_AT_ONCE / max(A.shape[1], 1) ** 2), 64)
    total = A[:step].T @ A[:step]
    for start in range(step, len(A), step):
        check_time()
        total += A[start : start + step].T @ A[start : start + step]
    return total


def cholesky(matrix: Array) -> Array:
    """The lower factor; that of a large matrix by panels."""
    if len(matrix) <= 3 * _PANEL:
        return np.linalg.cholesky(matrix)
    L = np.zeros_like(matrix)
    for start in range(0, len(L), _PANEL):
        check_time()
        stop = start + _PANEL
        panel = matrix[start:, start:stop] - L[start:, :start] @ L[start:stop, :start].T
        L[start:stop, start:stop] = corner = np.linalg.cholesky(panel[:_PANEL])
        L[stop:, start:stop] = np.linalg.solve(corner, panel[_PANEL:].T).T
    return L


def inverse(matrix: Array) -> Operator:
    """Solves with the matrix, whose diagonal is raised in place until rounding lets it be factored."""
    diagonal = matrix.diagonal().copy()
    for jitter in _JITTERS:
        np.fill_diagonal(matrix, diagonal * (1 + jitter))
        try:
            upper = cholesky(matrix).T
        except np.linalg.LinAlgError:
            continue
        # scipy's threads would fight numpy's, so it gets only this serial work.
        return lambda b: blas.dtrsv(upper, blas.dtrsv(upper, b, trans=1))
    return lambda b: b / diagonal


def conjugate_gradients(
    product: Operator,
    b: Array,
    diagonal: Array,
    accuracy: float,
    limit: int,
    preconditioner: Operator | None = None,
) -> tuple[Array, bool]:
    """An approximate solution, and whether it reached `accuracy`, which is measured in the diagonal's scale."""
    scale, shape = diagonal**-0.5, (len(b), len(b))
    scaled = LinearOperator(shape, lambda v: scale * product(scale * v), dtype=float)
    M = preconditioner and LinearOperator(shape, lambda v: preconditioner(v / scale) / scale, dtype=float)
    found, failure = cg(scaled, scale * b, rtol=accuracy, maxiter=limit, M=M, callback=lambda _: check_time())
    return scale * found, not failure
