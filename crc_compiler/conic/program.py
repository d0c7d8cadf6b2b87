"""A cone program in numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.cones import ConeBlock, Kind
from crc_compiler.errors import DataError


class CuttingPlanes(Protocol):
    """The tangents that stand for a convex function with no cone form."""

    def slacks(self, above: Affine, argument: Affine) -> Iterator[Affine]:
        """What must be non-negative for `above` to lie over the tangents at `argument`."""

    def refine(self, x: Array, above: Array, tolerance: float) -> bool:
        """Add tangents at x, unless `above` already bounds the function there."""


@dataclass(frozen=True)
class Constraint:
    """Where a linear constraint lies among the entries of all blocks, and by what it was divided."""

    start: int
    divisors: Array

    def multipliers(self, multipliers: Array) -> Array:
        """Its own, from those of the whole program."""
        own = multipliers[self.start : self.start + self.divisors.size]
        return own.reshape(self.divisors.shape) / self.divisors


@dataclass
class ConeProgram:
    """Minimise Σ `linear` + Σ `squares`² + ½ xᵀ`hessian`x over the leading unknowns, under `blocks`."""

    unknowns: int = 0
    blocks: list[ConeBlock] = field(default_factory=list)
    linear: list[Affine] = field(default_factory=list)
    squares: list[Affine] = field(default_factory=list)
    hessian: np.ndarray | None = None
    curves: list[tuple[CuttingPlanes, Affine, Affine]] = field(default_factory=list)
    sizes: Array | None = None  # of the unknowns at the solution, if they are known and far from 1

    def copy(self) -> ConeProgram:
        lists = (list(self.blocks), list(self.linear), list(self.squares))
        return ConeProgram(self.unknowns, *lists, self.hessian, list(self.curves), self.sizes)

    def variable(self, rows: int = 1, width: int = 1) -> Affine:
        cells = np.arange(rows * width)
        self.unknowns += cells.size
        return Affine(cells, cells + self.unknowns - cells.size, np.ones(cells.size), np.zeros((rows, width)))

    def require(self, kind: Kind, *parts: Affine, alpha: np.ndarray | None = None) -> None:
        for block in kind.cone.blocks(parts, alpha):
            entries = block.entries
            if not (np.isfinite(entries.constant).all() and np.isfinite(entries.weights).all()):
                raise DataError(
                    "a formula is infinite or undefined at these parameter values; give finite ones"
                )
            if entries.constant.size:  # a cone is the same at any scale; a solver is not
                self.blocks.append(replace(block, entries=entries * (1 / entries.row_sizes())))

    def constrain(self, kind: Kind, entries: Affine) -> Constraint:
        """Require finite entries to be 0, or non-negative, so that their multipliers can be read."""
        start = sum(block.entries.constant.size for block in self.blocks)
        self.require(kind, entries)
        return Constraint(start, entries.reshape(-1, 1).row_sizes().reshape(entries.shape))

    def with_tangents(self) -> ConeProgram:
        """The relaxation in which the tangents found so far stand for the curves."""
        relaxed = self.copy()
        for tangents, above, argument in self.curves:
            for slack in tangents.slacks(above, argument):
                relaxed.require(Kind.NONNEGATIVE, slack)
        return relaxed
