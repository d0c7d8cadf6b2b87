"""Positive definite systems, in steps short enough for a deadline or Ctrl-C to get in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time

Operator = Callable[[Array], Array]

# Rough speeds, for choosing between methods.
FLOP = 2e-11  # seconds, within a matrix product
CELL = 5e-10  # seconds to read one number of an array
CALL = 1e-4  # seconds of overhead in one step

FORCING = 0.03  # the relative residual at which conjugate gradients stop, in a Newton step

_PANEL = 1024
_WORK_AT_ONCE = 1e10  # operations
_WORTH_SHARING = 2e9
_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_JITTERS = (1e-14, 1e-11, 1e-8, 1e-5, 1e-2)  # relative to the diagonal


def factoring_seconds(size: int, terms: int = 0) -> float:
    """To form a matrix of this size from so many outer products, and factor it."""
    return FLOP * size**2 * (terms + size) + CELL * size * (8 * terms + 16 * size)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial() -> Iterator[None]:
    """Keep BLAS to one thread, but for large products.

    Most steps are too small to share, and numpy's threads would fight scipy's.
    """
    token = _threads.set(max((library["num_threads"] for library in _blas().info()), default=1))
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _threads.reset(token)


def _shared(work: float) -> Any:
    """A context in which so many operations get all threads again, if they are worth it."""
    return _blas().limit(limits=_threads.get()) if work > _WORTH_SHARING else nullcontext()


def gram(A: Array) -> Array:
    """AᵀA."""
    step = max(int(_WORK_AT_ONCE / max(A.shape[1], 1) ** 2), 64)
    with _shared(A.size * A.shape[1]):
        total = A[:step].T @ A[:step]
        for start in range(step, len(A), step):
            check_time()
            total += A[start : start + step].T @ A[start : start + step]
    return total


def gram_of_columns(parts: list[Array]) -> Array:
    """AᵀA for an A that is given as one wide part and any narrow ones, which spares a copy of the first."""
    first, others = parts[0], np.hstack([parts[0][:, :0], *parts[1:]])
    mixed = others.T @ first
    return np.block([[gram(first), mixed.T], [mixed, others.T @ others]])


def cholesky(matrix: Array) -> Array:
    """L, in the lower triangle; that of a large matrix by panels."""
    if len(matrix) <= 2 * _PANEL:
        upper, failed = lapack.dpotrf(matrix.T, clean=False)
        if failed:
            raise np.linalg.LinAlgError
        return upper.T
    L = np.zeros_like(matrix)
    for start in range(0, len(L), _PANEL):
        check_time()
        stop = start + _PANEL
        with _shared(np.inf):
            panel = matrix[start:, start:stop] - L[start:, :start] @ L[start:stop, :start].T
        L[start:stop, start:stop] = corner = cholesky(panel[:_PANEL])
        L[stop:, start:stop] = solve_triangular(corner, panel[_PANEL:].T, lower=True, check_finite=False).T
    return L


def inverse(matrix: Array) -> Operator:
    """Solves with the matrix, whose diagonal is raised in place until it can be factored."""
    diagonal = matrix.diagonal().copy()
    for jitter in _JITTERS:
        np.fill_diagonal(matrix, diagonal * (1 + jitter))
        try:
            upper = cholesky(matrix).T
        except np.linalg.LinAlgError:
            continue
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
    """An approximate solution, and whether it reached `accuracy`, as measured in the diagonal's scale."""
    scale, shape = diagonal**-0.5, (len(b), len(b))
    scaled = LinearOperator(shape, lambda v: scale * product(scale * v), dtype=float)
    M = preconditioner and LinearOperator(shape, lambda v: preconditioner(v / scale) / scale, dtype=float)
    found, failure = cg(scaled, scale * b, rtol=accuracy, maxiter=limit, M=M, callback=lambda _: check_time())
    return scale * found, not failure
