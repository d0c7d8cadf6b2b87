"""An aggregator makes one number of the rows' losses ℓ. The weighted sum is C·Σᵢ weightᵢ·ℓᵢ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.data.rows import Block


class Aggregator(ABC):
    """A convex function that rises with each row's loss."""

    @property
    @abstractmethod
    def mass(self) -> float:
        """Its value when every loss is 1."""

    @abstractmethod
    def slopes(self, block: Block) -> Array:
        """Its derivative in the loss of each of these rows."""

    @abstractmethod
    def value(self, block: Block, losses: Array) -> float:
        """These rows' part of its value. A pass adds up those of all blocks."""

    @abstractmethod
    def epigraph(self, block: Block, losses: Affine) -> Affine:
        """The same in a cone program, as a column that is to be summed."""


@dataclass(frozen=True)
class WeightedSum(Aggregator):
    C: float
    total_weight: float  # of all rows

    @property
    def mass(self) -> float:
        return self.C * self.total_weight

    def slopes(self, block: Block) -> Array:
        return block.weight if self.C == 1 else self.C * block.weight

    def value(self, block: Block, losses: Array) -> float:
        return self.C * float(block.weight @ losses)

    def epigraph(self, block: Block, losses: Affine) -> Affine:
        return losses * self.slopes(block)[:, None]
