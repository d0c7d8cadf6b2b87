"""An aggregator makes one number of the rows' losses ℓ. The weighted sum is C·Σᵢ weightᵢ·ℓᵢ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.program import ConeProgram
from crc_compiler.data.rows import Block, Rows


@dataclass(frozen=True)
class Coupling:
    """A Hessian RᵀR in the losses of some `rows`, with R = (I − UUᵀ)·mixing·diag(scales)."""

    rows: Array
    scales: Array
    mixing: Any  # sparse, or None for the identity
    U: Array  # orthonormal columns

    def root_times(self, scaled: Array) -> Array:
        """R·v, from scales·v. The first axis is the rows."""
        mixed = scaled if self.mixing is None else self.mixing @ scaled
        found = self.U @ -(self.U.T @ mixed)
        found += mixed
        return found

    def gram_times(self, scaled: Array) -> Array:
        """RᵀR·v but for the scales at either end."""
        projected = self.root_times(scaled)
        return projected if self.mixing is None else projected @ self.mixing


class Reweighting(NamedTuple):
    """An affine minorant of an aggregator: slopes·ℓ − cost."""

    slopes: Array
    cost: float = 0.0


@dataclass(frozen=True)
class Aggregate:
    """An aggregator's augmented Lagrangian at some losses."""

    value: float
    minorant: Reweighting
    slack: float = 0.0  # how far the minorant lies under the exact value
    multipliers: Any = None  # those of the next round
    coupling: Callable[[], Coupling | None] = lambda: None


class Aggregator(ABC):
    """A convex function that rises with each row's loss."""

    is_sum: ClassVar[bool] = False  # so that blocks add up, and rows can be sampled or merged

    @property
    @abstractmethod
    def mass(self) -> float:
        """Its value when every loss is 1."""

    @property
    def expands(self) -> bool:
        """Whether `expand` applies."""
        return True

    @abstractmethod
    def value(self, rows: Rows, losses: Callable[[Block], Array]) -> float:
        """In one pass."""

    @abstractmethod
    def expand(self, block: Block, losses: Array, multipliers: Any, mu: float) -> Aggregate:
        """`mu` is the smoothing, in typical losses."""

    @abstractmethod
    def epigraph(
        self, program: ConeProgram, block: Block, losses: Affine
    ) -> Callable[[Solution], Reweighting]:
        """Add it as the last of a program's linear parts, and return what reads a minorant off a solution."""


@dataclass(frozen=True)
class WeightedSum(Aggregator):
    C: float
    total_weight: float  # of all rows
    is_sum = True

    @property
    def mass(self) -> float:
        return self.C * self.total_weight

    def _slopes(self, block: Block) -> Array:
        return block.weight if self.C == 1 else self.C * block.weight

    def value(self, rows: Rows, losses: Callable[[Block], Array]) -> float:
        return self.C * rows.total(lambda block: float(block.weight @ losses(block)))

    def expand(self, block: Block, losses: Array, multipliers: Any, mu: float) -> Aggregate:
        slopes = self._slopes(block)
        return Aggregate(float(np.dot(slopes, losses)), Reweighting(slopes))

    def epigraph(
        self, program: ConeProgram, block: Block, losses: Affine
    ) -> Callable[[Solution], Reweighting]:
        minorant = Reweighting(self._slopes(block))
        program.linear.append(losses * minorant.slopes[:, None])
        return lambda solution: minorant
