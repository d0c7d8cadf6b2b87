"""Σⱼ φⱼ(wⱼ): a function of one number for each entry. It has a prox, and its conjugate is Σⱼ φⱼ*(yⱼ)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.function import (
    INSIDE,
    Curvature,
    Curvatures,
    Expansion,
    Function,
    Jacobian,
    Minorant,
)
from crc_compiler.solvers.functions.scalar import Piecewise


@dataclass(frozen=True, kw_only=True)
class Separable(Function):
    """Σⱼ φⱼ(factor·wⱼ), or with `by_entry` its parts."""

    scalar: Piecewise
    has_prox = True

    def expand(self, w: Array, multipliers: Any, mu: float) -> Expansion:
        return _SeparableExpansion(self, w, multipliers, mu)

    @property
    def batches(self) -> bool:
        return self.rows == 1 and not self.by_entry

    def split(self) -> tuple[Function, Function | None]:
        finite, boundaries = self.scalar.split()
        return replace(self, scalar=finite), replace(
            self, scalar=boundaries, floor=0.0
        ) if boundaries else None

    def conjugate_value(self, y: Array) -> Array:
        by_search = self.scalar.oracle_conjugate and not self.by_entry
        if by_search and (stated := super().conjugate_value(y)) is not None:
            return stated
        return self.reduced(self.scalar.conjugate(y / self.factor))

    def tilted_minorant(
        self, own: Array, wanted: Array, w: Array, price: float
    ) -> tuple[float, Array] | None:
        own, wanted = self.admitted(own[None]), self.admitted(wanted[None])
        before, after = (-self.scalar.conjugate(slope / self.factor) for slope in (own, wanted))
        cheap = (before - after) + (own - wanted) * w <= price / len(w)
        intercept = float(np.where(cheap, after, before).sum())
        return (intercept, np.where(cheap, wanted, own)[0]) if np.isfinite(intercept) else None

    def admitted(self, y: Array) -> Array:
        return np.clip(y / self.factor, *self.scalar.slopes) * self.factor

    def admissible_share(self, y: Array) -> float:
        slopes, (least, most) = y / self.factor, self.scalar.slopes
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.where(slopes > most, most / slopes, np.where(slopes < least, least / slopes, np.inf))
        return float(np.clip(INSIDE * shares.min(), 0, 1))

    @property
    def modulus(self) -> Any:
        return (self.scalar.modulus * self.factor**2 * np.ones((1, len(self.sizes))))[0]

    @property
    def is_smooth(self) -> bool:
        return not (self.scalar.kinks or self.scalar.has_boundary)

    def smooths_well(self, by_row: bool) -> bool:
        # The rows' boundaries for one entry are parallel, which leaves their multipliers undetermined.
        return not (self.scalar.has_boundary if by_row else self.scalar.is_steep)

    @property
    def kinks_by_entry(self) -> bool:
        return not self.is_smooth

    @cached_property
    def dead_zone(self) -> tuple[Array, Array] | None:
        scalar, zero = self.scalar, np.zeros((1, len(self.sizes)))
        tangents = [branch.tangent(zero) for branch in scalar.branches]
        top = np.max([tangent.value + zero for tangent in tangents], axis=0)
        slopes = [np.where(tangent.value >= top, tangent.slope, np.nan) for tangent in tangents]
        least = np.where(scalar.low == 0, -np.inf, np.fmin.reduce(slopes))
        most = np.where(scalar.high == 0, np.inf, np.fmax.reduce(slopes))
        if not (np.all(least < most) and np.all(scalar.low <= 0) and np.all(scalar.high >= 0)):
            return None
        return (least * self.factor)[0], (most * self.factor)[0]

    @cached_property
    def argument_sizes(self) -> Array:
        return np.abs(self.factor) * self.sizes

    @cached_property
    def stiffness(self) -> Array:
        """That of the rows at least, and enough to round a kink within a typical size."""
        of_kinks = self.scalar.largest_jump / self.argument_sizes * bool(self.scalar.kinks)
        return self.height / self.argument_sizes**2 + of_kinks + self.scalar.modulus

    def reduced(self, entries: Array) -> Array:
        """The k values, from those of the entries."""
        return entries[0] if self.by_entry else entries.sum(axis=1)


class _SeparableExpansion(Expansion):
    def __init__(self, function: Separable, w: Array, multipliers: Any, mu: float):
        self.function = function
        band = mu * function.argument_sizes
        t = function.factor * w
        if len(t) < function.rows:  # the rows may differ in their boundaries alone
            t = np.broadcast_to(t, (function.rows, len(w)))
        self.scalar = function.scalar.smooth(t, multipliers, function.stiffness / mu, band)
        self.value = function.reduced(self.scalar.value)
        self.jacobian = Jacobian.of(self.scalar.slope * function.factor, function.by_entry)

    @property
    def minorant(self) -> Minorant:
        intercepts = np.broadcast_to(self.scalar.intercept, self.scalar.value.shape)
        return Minorant(self.function.reduced(intercepts), self.jacobian)

    @property
    def slack(self) -> Array:
        return self.function.reduced(self.scalar.slack)

    @property
    def multipliers(self) -> Any:
        return self.scalar.multipliers

    def curvature(self, weights: Array) -> Curvature:
        entries = self.scalar.curvature * self.function.factor**2
        return Curvature(weights * entries[0] if self.function.by_entry else weights @ entries)

    def curvatures(self, weights: Array) -> Curvatures:
        return Curvatures(weights[:, None] * self.scalar.curvature * self.function.factor**2)

    @property
    def margin(self) -> Array:
        return self.scalar.margin.min(axis=1)

    def stopped(self, step: Array) -> Array:
        factor = self.function.factor[0]
        return (
            step if self.function.is_smooth else self.scalar.stopped(self.function.factor * step)[0] / factor
        )

    def snap(self, w: Array) -> Array:
        factor, scalar = self.function.factor, self.function.scalar
        if self.function.is_smooth:
            return w
        snapped = self.scalar.snapped
        moved = (snapped != factor * w).any(axis=0)
        w = np.where(moved, (snapped / factor)[np.abs(snapped / factor - w).argmax(axis=0), range(len(w))], w)
        ends = np.broadcast_arrays(scalar.low / factor, scalar.high / factor, snapped)[:2]
        return np.clip(w, np.minimum(*ends).max(axis=0), np.maximum(*ends).min(axis=0))
