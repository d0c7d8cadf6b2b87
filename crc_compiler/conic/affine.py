"""Arrays of affine functions of a program's unknowns, as sparse triplets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import multiply


@dataclass(frozen=True)
class Affine:
    """Entry `cells[k]` of the flattened (rows, width) array holds `weights[k]` times unknown `columns[k]`."""

    cells: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    constant: np.ndarray

    __array_ufunc__ = None  # so that `array * affine` comes here

    @classmethod
    def of(cls, value: Any) -> Affine:
        if isinstance(value, Affine):
            return value
        none = np.zeros(0, dtype=np.intp)
        return cls(none, none, np.zeros(0), np.atleast_2d(np.asarray(value, dtype=float)))

    @classmethod
    def from_matrix(cls, matrix: Any, constant: np.ndarray) -> Affine:
        triplets = sparse.coo_array(matrix)
        return cls(triplets.row.astype(np.intp), triplets.col.astype(np.intp), triplets.data, constant)

    @property
    def shape(self) -> tuple[int, int]:
        return self.constant.shape

    def matrix(self, unknowns: int = 0) -> sparse.csr_array:
        size = (self.constant.size, unknowns or self.columns.max(initial=0) + 1)
        return sparse.csr_array((self.weights, (self.cells, self.columns)), shape=size)

    def at(self, x: np.ndarray) -> np.ndarray:
        moved = np.bincount(self.cells, self.weights * x[self.columns], minlength=self.constant.size)
        return self.constant + moved.reshape(self.shape)

    def take(self, cells: np.ndarray) -> Affine:
        """The entries at these flat positions, in their shape."""
        order = np.argsort(self.cells, kind="stable")
        sizes = np.bincount(self.cells, minlength=self.constant.size)
        counts = sizes[cells.ravel()]
        firsts = (np.cumsum(sizes) - sizes)[cells.ravel()] - (np.cumsum(counts) - counts)
        source = order[np.repeat(firsts, counts) + np.arange(counts.sum())]
        targets = np.repeat(np.arange(cells.size), counts)
        return Affine(targets, self.columns[source], self.weights[source], self.constant.ravel()[cells])

    def __getitem__(self, key: Any) -> Affine:
        return self.take(np.arange(self.constant.size).reshape(self.shape)[key])

    def broadcast(self, shape: tuple[int, ...]) -> Affine:
        shape = np.broadcast_shapes(self.shape, shape)
        if shape == self.shape:
            return self
        return self.take(np.broadcast_to(np.arange(self.constant.size).reshape(self.shape), shape))

    def __add__(self, other: Any) -> Affine:
        other = Affine.of(other)
        a, b = self.broadcast(other.shape), other.broadcast(self.shape)
        return _joined([a, b], [a.cells, b.cells], a.constant + b.constant)

    def __mul__(self, factor: Any) -> Affine:
        a = self.broadcast(np.shape(factor))
        factor = np.broadcast_to(factor, a.shape)
        with np.errstate(invalid="ignore"):
            return Affine(
                a.cells, a.columns, a.weights * factor.ravel()[a.cells], multiply(a.constant, factor)
            )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Affine:
        return self + Affine.of(other) * -1.0

    def row_sizes(self) -> np.ndarray:
        """Each row's largest weight, or 1."""
        sizes = np.zeros(self.shape[0])
        np.maximum.at(sizes, self.cells // self.shape[1], np.abs(self.weights))
        return np.where(sizes > 0, sizes, 1.0)[:, None]

    def sum(self) -> Affine:
        """Each row's sum."""
        cells = self.cells // max(self.shape[1], 1)
        return Affine(cells, self.columns, self.weights, self.constant.sum(axis=1, keepdims=True))

    def reshape(self, *shape: int) -> Affine:
        return Affine(self.cells, self.columns, self.weights, self.constant.reshape(shape))

    def transform(self, matrix: Any) -> Affine:
        """Each row times a matrix: a sparse (m, width) one, or a dense (rows, m, width) one."""
        if sparse.issparse(matrix):
            return Affine.from_matrix(matrix @ self.matrix(), (matrix @ self.constant[0])[None])
        a = self.broadcast((1, matrix.shape[2]))
        if len(a.constant) == 1:
            flat = matrix.reshape(-1, matrix.shape[2])
            constant = (flat @ a.constant[0]).reshape(matrix.shape[:2])
            return Affine.from_matrix(sparse.csr_array(flat) @ a.matrix(), constant)
        rows = len(a.constant)
        blocks = np.broadcast_to(matrix, (rows, *matrix.shape[1:]))
        diagonal = sparse.bsr_array((blocks, np.arange(rows), np.arange(rows + 1))).tocsr()
        return Affine.from_matrix(diagonal @ a.matrix(), (blocks @ a.constant[:, :, None])[:, :, 0])


def side_by_side(parts: list[Affine]) -> Affine:
    rows = max(len(part.constant) for part in parts)
    parts = [part.broadcast((rows, 1)) for part in parts]
    starts = np.cumsum([0] + [part.shape[1] for part in parts])
    cells = []
    for part, start in zip(parts, starts, strict=False):
        row, column = np.divmod(part.cells, max(part.shape[1], 1))
        cells.append(row * starts[-1] + start + column)
    return _joined(parts, cells, np.hstack([part.constant for part in parts]))


def _joined(parts: list[Affine], cells: list[np.ndarray], constant: np.ndarray) -> Affine:
    columns, weights = [p.columns for p in parts], [p.weights for p in parts]
    return Affine(np.concatenate(cells), np.concatenate(columns), np.concatenate(weights), constant)
