"""How the regularizer reaches the rows.

Each end of a row's interval is moved by gᵢ(±w). That is a sum of terms, and each term is a non-negative
*mix* of some function's values. Where few values serve all rows they are *hoisted*: evaluated once, and in
a cone program held by unknowns v, in which the rows are linear. Otherwise each row has a value of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.data.rows import Block
from crc_compiler.solvers.functions.function import Function, Jacobian


class Mix(ABC):
    """A non-negative matrix M, of rows × values. `apply` and `adjoint` also take a column for each rival."""

    @abstractmethod
    def apply(self, values: Array) -> Any:
        """M·values."""

    @abstractmethod
    def adjoint(self, weights: Array) -> Array:
        """Mᵀ·weights."""

    def apply_to(self, rows: Array, values: Array) -> Any:
        """Some rows of M·values."""
        return self.apply(values)[rows]

    def adjoint_of(self, rows: Array, weights: Array, count: int) -> Array:
        """Mᵀ·weights, where only some of the `count` rows have any."""
        return self.adjoint(np.bincount(rows, weights, count))

    @abstractmethod
    def times(self, jacobian: Jacobian, rows: Array) -> Array:
        """These rows of M·J, or one row that stands for all."""

    @abstractmethod
    def affine(self, values: Affine) -> Affine:
        """M·values in a cone program, as a column."""


class Shared(Mix):
    """All rows take the one value."""

    def apply(self, values: Array) -> Any:
        return values[0]

    def adjoint(self, weights: Array) -> Array:
        return weights.sum(axis=0, keepdims=True)

    def apply_to(self, rows: Array, values: Array) -> Any:
        return values[0]

    def adjoint_of(self, rows: Array, weights: Array, count: int) -> Array:
        return self.adjoint(weights)

    def times(self, jacobian: Jacobian, rows: Array) -> Array:
        return jacobian.rows(slice(None))

    def affine(self, values: Affine) -> Affine:
        return values


class Own(Mix):
    """Each row takes its own value."""

    def apply(self, values: Array) -> Any:
        return values

    def adjoint(self, weights: Array) -> Array:
        return weights

    def times(self, jacobian: Jacobian, rows: Array) -> Array:
        return jacobian.rows(rows)

    def affine(self, values: Affine) -> Affine:
        return values.reshape(-1, 1)


@dataclass(frozen=True)
class Weighted(Mix):
    """Any dense or sparse M."""

    matrix: Any

    def apply(self, values: Array) -> Any:
        return self.matrix @ values

    def adjoint(self, weights: Array) -> Array:
        return (weights.T @ self.matrix).T

    def times(self, jacobian: Jacobian, rows: Array) -> Array:
        part = self.matrix[rows].toarray() if sparse.issparse(self.matrix) else self.matrix[rows]
        return part * jacobian.left if jacobian.matrix is None else part @ jacobian.rows(slice(None))

    def affine(self, values: Affine) -> Affine:
        return values.reshape(1, -1).transform(sparse.csr_array(self.matrix)).reshape(-1, 1)


Mixes = dict[int, Mix]  # by side; a side that the term does not move is left out


@dataclass(frozen=True)
class Hoisted:
    """A term whose `count` values serve all rows. `mix` gives M for a block and a side."""

    function: Function
    count: int
    mix: Callable[[Block, int], Mix]


@dataclass(frozen=True)
class ByRow:
    """A term with a value for each row. `function` makes it from a block and each row's direction ±1."""

    function: Callable[[Block, Array], Function]
    even: bool

    def on(self, block: Block, sides: tuple[int, ...]) -> list[tuple[Function, Mixes]]:
        if self.even:
            return [(self.function(block, np.ones((1, 1))), dict.fromkeys(sides, Own()))]
        return [(self.function(block, side * block.sign[:, None]), {side: Own()}) for side in sides]


@dataclass(frozen=True)
class Terms:
    """The regularizer on one block: the hoisted terms' mixes, and the rows' own functions with theirs."""

    hoisted: list[Mixes]
    own: list[tuple[Function, Mixes]]

    @property
    def mixes(self) -> list[Mixes]:
        return [*self.hoisted, *(mixes for _, mixes in self.own)]

    def moves(self, values: list[Array], side: int) -> Any:
        """Each row's g at this side, from the values of all terms."""
        pairs = zip(self.mixes, values, strict=True)
        return sum(mixes[side].apply(value) for mixes, value in pairs if side in mixes)

    def weights(self, multipliers: dict[int, Array]) -> list[Array]:
        """The weight on each value of each term, from the rows' multipliers on each side."""
        return [sum(mix.adjoint(multipliers[side]) for side, mix in mixes.items()) for mixes in self.mixes]  # type: ignore[misc]


@dataclass(frozen=True)
class Regularizer:
    """The whole regularizer; with no terms, none."""

    hoisted: tuple[Hoisted, ...] = ()
    by_row: tuple[ByRow, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.hoisted or self.by_row)

    @property
    def count(self) -> int:
        """The number of hoisted values."""
        return sum(term.count for term in self.hoisted)

    def separate(self, values: Any) -> list[Any]:
        """All hoisted values, as those of each term."""
        ends = np.cumsum([term.count for term in self.hoisted])
        return [values[..., end - term.count : end] for term, end in zip(self.hoisted, ends, strict=True)]

    def on(self, block: Block, sides: tuple[int, ...]) -> Terms:
        hoisted = [{side: term.mix(block, side) for side in sides} for term in self.hoisted]
        return Terms(hoisted, [pair for term in self.by_row if len(block) for pair in term.on(block, sides)])
