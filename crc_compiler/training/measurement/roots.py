"""A root W of each true row's covariance S = WᵀW, for a batch of rows.

Exact and missing values are no limits here. Write the true row as x + Bᵀu, where BᵀB = V on the values that
are present and B = I on the missing ones. With the precision P of the population, and D = 1 on the diagonal
of the present values and 0 elsewhere,

    LLᵀ = BPBᵀ + D,      W = L⁻¹B.

The readings' covariance then has the determinant det(T)·det(L)². The last axis of every array is the
rows', or has length 1 if they share W.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import linalg

from crc_compiler.arrays import Array


class DenseRoot:
    """W, written out, and the diagonal of L."""

    def __init__(self, W: Array, diagonal: Array):
        self.W, self.diagonal = W, diagonal

    def times(self, vectors: Array) -> Array:
        """Wv for each row."""
        if self.W.shape[2] == 1:
            return self.W[:, :, 0] @ vectors
        return np.einsum("abr,br->ar", self.W, vectors)

    def transposed_times(self, vectors: Array) -> Array:
        """Wᵀv for each row."""
        return DenseRoot(self.W.swapaxes(0, 1), self.diagonal).times(vectors)

    def total_covariance(self, weights: Array) -> Array:
        """Σ weight·S."""
        if self.W.shape[2] == 1:
            return weights.sum() * self.W[:, :, 0].T @ self.W[:, :, 0]
        weighted = self.W if (weights == 1).all() else self.W * np.sqrt(weights)
        return (weighted @ weighted.swapaxes(1, 2)).sum(axis=0)


class _Factored(DenseRoot):
    """For a diagonal B. Cholesky's method and the substitutions run on all rows at once, an entry at a time.

    On small matrices, that is several times as quick as a call of LAPACK for each.
    """

    def __init__(self, P: Array, B: Array, D: Array):
        # K = B⁻¹L has KKᵀ = P + D/B², which spares the products with B. `pivots` inverts its diagonal.
        self.K, self.pivots = np.empty((len(P), *B.shape)), np.empty(B.shape)
        self.diagonal, squares = np.empty(B.shape), B * B
        for j in range(len(P)):
            column = np.einsum("ikr,kr->ir", self.K[j:, :j], self.K[j, :j], out=self.K[j:, j])
            np.subtract(P[j:, j, None], column, out=column)
            np.sqrt(column[0] * squares[j] + D[j], out=self.diagonal[j])
            np.divide(B[j], self.diagonal[j], out=self.pivots[j])
            column *= self.pivots[j]

    def times(self, vectors: Array) -> Array:
        found = np.array(np.broadcast_to(vectors, self.pivots.shape), order="C")
        for j, entry in enumerate(found):
            entry -= np.einsum("kr,kr->r", self.K[j, :j], found[:j])
            entry *= self.pivots[j]
        return found

    def transposed_times(self, vectors: Array) -> Array:
        found = vectors.copy()
        for j in reversed(range(len(found))):
            found[j] -= np.einsum("kr,kr->r", self.K[j + 1 :, j], found[j + 1 :])
            found[j] *= self.pivots[j]
        return found

    @cached_property
    def W(self) -> Array:  # type: ignore[override]
        W = np.zeros(self.K.shape)
        for j, pivot in enumerate(self.pivots):
            np.einsum("kr,kir->ir", self.K[j, :j] * -pivot, W[:j, :j], out=W[j, :j])
            W[j, j] = pivot
        return W


def root_of(P: Array, V: Array, present: Array) -> DenseRoot:
    """W for rows with these errors, a diagonal or a matrix each, and these values present."""
    if V.ndim == 3:
        return _of_matrices(P, V, present)
    B = np.where(present, np.sqrt(V), 1.0)
    if len(B) > 1:
        return _Factored(P, np.ascontiguousarray(B.T), np.ascontiguousarray(present.T, dtype=float))
    L = linalg.cholesky(P * np.outer(B, B) + np.diag(present[0]), lower=True, check_finite=False)
    return DenseRoot((linalg.lapack.dtrtri(L, lower=1)[0] * B)[:, :, None], L.diagonal()[:, None])


def _of_matrices(P: Array, V: Array, present: Array) -> DenseRoot:
    """B comes from a root of the errors' correlations, so that small errors survive beside large ones."""
    bars = np.sqrt(np.einsum("rii->ri", V)) * present
    units = np.where(bars > 0, bars, np.inf)
    values, vectors = np.linalg.eigh(V / units[:, :, None] / units[:, None, :])
    root = (vectors * np.sqrt(np.maximum(values, 0))[:, None, :]) @ vectors.swapaxes(1, 2)
    identity = np.eye(len(P))
    B = (bars > 0)[:, :, None] * root * bars[:, None, :] + ~present[:, :, None] * identity
    L = np.linalg.cholesky(B @ P @ B.swapaxes(1, 2) + present[:, :, None] * identity)
    W = np.ascontiguousarray(np.linalg.solve(L, B).transpose(1, 2, 0))
    return DenseRoot(W, np.einsum("rii->ir", L))
