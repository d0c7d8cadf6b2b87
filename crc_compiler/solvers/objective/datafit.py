"""A datafit maps a block's scores, of shape (rows, k), and the regularizer's values to the rows' losses.

It does so through a few *ends* t for each row, which are affine in both. The interval loss has one score z a
row. With the error e = o − s·z and the regularizer's values g₊ and g₋, its ends are

    t₊ = e + g₊,    t₋ = e − g₋,

and the row pays max(L(t₊), L(t₋)). That is the maximum of L's rising branches at t₊ and its falling ones at
t₋. A classifier has the label as s, and mostly o = 0; a regression has the target as o, and s = 1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.functions.branches import Branch, Tangent
from crc_compiler.solvers.functions.function import Formula
from crc_compiler.solvers.functions.scalar import Piecewise

BySide = dict[int, Any]  # something for each end, by the direction ±1 in which the regularizer moves it
_ALL = slice(None)


@dataclass(frozen=True)
class EndBranch:
    """A branch at one end. Where a branch that turns slopes the other way, it is held at `floor`."""

    branch: Branch
    side: int
    floor: float | None = None

    def tangent(self, t: Array) -> Tangent:
        found = self.branch.tangent(t)
        if self.floor is None:
            return found
        return Tangent(
            *map(np.where, [self.side * found.slope > 0] * 3, found, (self.floor, 0.0, self.floor))
        )

    def curvature(self, t: Array, slope: Array) -> Any:
        found = self.branch.curvature(t, slope)
        return found if self.floor is None else found * (slope != 0)


@dataclass(frozen=True)
class Datafit(ABC):
    """`formula` and `pieces` give the loss as a function of one end, with a block's own parameters."""

    formula: Callable[[Block], Formula]
    pieces: Callable[[Block], Piecewise] | None  # None if they are unknown, or the loss has a domain boundary
    sides: tuple[int, ...]  # the ends that can be the worst one
    floor: float  # the infimum
    attained: bool
    height: float  # what a typical error costs

    @abstractmethod
    def ends(self, block: Block, scores: Any, moves: BySide) -> BySide:
        """Each end as a column, from the scores and the regularizer's values: numbers, or affine forms."""

    @abstractmethod
    def in_scores(self, block: Block, slopes: BySide, rows: Any = _ALL) -> Array:
        """The adjoint of `ends`: the slopes in these rows' scores, from those in their ends."""

    @abstractmethod
    def at_zero(self, block: Block, slopes: BySide) -> Array:
        """Each row's Σ slope·end, where the scores and the regularizer are 0."""

    @abstractmethod
    def value(self, block: Block, ends: BySide) -> Array:
        """Each row's loss, from the formula as the user wrote it."""

    @abstractmethod
    def branches(self, block: Block) -> list[EndBranch]:
        """The differentiable functions of which each row's loss is the maximum."""


class IntervalLoss(Datafit):
    """The worst loss on the interval to which the regularizer can move a row's one score."""

    def ends(self, block: Block, scores: Any, moves: BySide) -> BySide:
        errors = scores * -block.sign[:, None] + block.offset[:, None]
        return {side: errors + moves[side] * side for side in self.sides}

    def in_scores(self, block: Block, slopes: BySide, rows: Any = _ALL) -> Array:
        return (-block.sign[rows] * sum(slopes.values()))[:, None]

    def at_zero(self, block: Block, slopes: BySide) -> Array:
        return block.offset * sum(slopes.values())

    def value(self, block: Block, ends: BySide) -> Array:
        formula = self.formula(block)
        worst = np.max([formula.value(end) for end in ends.values()], axis=0)
        return np.where(np.isfinite(sum(ends.values())), worst, np.inf)[:, 0]

    def branches(self, block: Block) -> list[EndBranch]:
        assert self.pieces
        branches = self.pieces(block).branches
        if len(self.sides) == 1:
            return [EndBranch(branch, self.sides[0]) for branch in branches[:: self.sides[0]]]
        found = []
        for branch in branches:
            falls, rises = np.any(branch.slopes[0] < 0), np.any(branch.slopes[1] > 0)
            if falls and rises:
                found += [EndBranch(branch, side, self.floor) for side in self.sides]
            else:
                found.append(EndBranch(branch, -1 if falls else 1))
        return found
