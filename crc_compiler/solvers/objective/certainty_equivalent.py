"""A risk whose divergence goes by outcome, as an optimised certainty equivalent (Ben-Tal and Teboulle).

For the divergence E[φ(Q)], and for the ball E[φ(Q)] ≤ 0, the risk of X is

    min over t of  t + E[φ*(X − t)],      and      min over t and λ ≥ 0 of  t + λ·E[φ*((X − t)/λ)].

The slope of φ* is the density Q. So t is the root of E[Q] = 1, and λ that of E[φ(Q)] = 0. The kinks of φ* are
smoothed as any other. The apex at λ = 0, where all outcomes tie, is smoothed by a least λ.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from crc_compiler.arrays import Array, multiply
from crc_compiler.solvers.functions.scalar import Piecewise, SmoothedPieces

T = TypeVar("T")
_MOST_STEPS = 200
_TOLERANCE = 1e-13  # of E[Q] − 1 and of E[φ(Q)]
_LEAST_SCALE = 0.05  # λ, in smoothings
_SHARP = 1e-11  # the smoothing with which the exact value is sought
_ENOUGH = 1e-11  # typical losses, by which the exact value may be overstated
_GROWTH = 4.0


@dataclass(frozen=True)
class Tilt:
    """The smoothed φ* at one t and λ."""

    chances: Array
    shift: float
    scale: float
    smoothed: SmoothedPieces
    scale_is_free: bool = False

    def mean(self, entries: Any) -> float:
        return float(self.chances @ np.broadcast_to(entries, self.smoothed.t.shape)[:, 0])

    @property
    def density(self) -> Array:
        return self.smoothed.slope[:, 0]

    @property
    def value(self) -> float:
        return self.shift + self.scale * self.mean(self.smoothed.value)

    @cached_property
    def curvatures(self) -> Array:
        """In each outcome, with t and λ held."""
        return self.chances * self.smoothed.curvature[:, 0] / self.scale

    @property
    def absorbed(self) -> Array:
        """The changes in the outcomes that a change in t or λ takes up, as columns."""
        return np.column_stack([np.ones(len(self.chances)), *[self.smoothed.t] * self.scale_is_free])


@dataclass(frozen=True)
class CertaintyEquivalent:
    """`conjugate` is φ*, and `height` a typical loss."""

    conjugate: Piecewise
    is_ball: bool
    height: float
    last: dict[str, float] = field(default_factory=dict)  # t and λ, from which the next search starts

    def value(self, outcomes: Array, chances: Array) -> float:
        """Any t and λ give an upper bound, and so does the worst outcome."""
        if outcomes.max() - chances @ outcomes <= _ENOUGH * self.height:
            return float(outcomes.max())
        with np.errstate(all="ignore"):
            tilt = self.tilted(outcomes, chances, None, _SHARP, _ENOUGH)
            shift = max(tilt.shift, outcomes.max() - tilt.scale * float(np.min(self.conjugate.high)))
            exact = self.conjugate.smooth(((outcomes - shift) / tilt.scale)[:, None], None, 1.0, 1.0)
            found = shift + tilt.scale * tilt.mean(exact.maximum.exact)
        return float(np.fmin(found, outcomes.max()))

    def divergence(self, tilt: Tilt) -> float:
        """At least α(Q), with the price of what rounding has left of the two conditions."""
        excess = -tilt.mean(tilt.smoothed.intercept)
        price = abs(tilt.shift * (tilt.mean(tilt.smoothed.slope) - 1))
        return price + (tilt.scale * max(excess, 0.0) if self.is_ball else excess)

    def tilted(
        self, outcomes: Array, chances: Array, multipliers: Any, mu: float, enough: float = 0.0
    ) -> Tilt:
        """At the best t and λ; or within `enough` of their value, in typical losses."""
        stiffness = self.conjugate.largest_jump / (mu if self.is_ball else mu * self.height)
        spread = float(np.sqrt(chances @ (outcomes - chances @ outcomes) ** 2))
        least = _LEAST_SCALE * mu * self.height

        def at_scale(scale: float) -> Tilt:
            def of_shift(shift: float) -> tuple[float, float, Tilt]:
                arguments = ((outcomes - shift) / scale)[:, None]
                tilt = Tilt(
                    chances, shift, scale, self.conjugate.smooth(arguments, multipliers, stiffness, 1.0),
                    bool(self.is_ball and scale > least),
                )  # fmt: skip
                total = tilt.mean(tilt.smoothed.slope) if np.isfinite(tilt.value) else np.inf
                if abs(total - 1) <= _TOLERANCE:
                    return 0.0, 0.0, tilt
                return np.log(total), -tilt.curvatures.sum() / total, tilt

            start = self.last.get("shift", float(chances @ outcomes))
            tilt = _root(of_shift, start, spread + least, enough * self.height)
            self.last["shift"] = tilt.shift
            return tilt

        def of_scale(logarithm: float) -> tuple[float, float, Tilt]:
            tilt = at_scale(max(np.exp(logarithm), least))
            u, curvatures = tilt.smoothed.t, tilt.curvatures * tilt.scale
            excess = tilt.mean(multiply(tilt.smoothed.slope, u) - tilt.smoothed.value)
            if abs(excess) <= _TOLERANCE or (excess < 0 and not tilt.scale_is_free):
                return 0.0, 0.0, tilt
            centred = u[:, 0] - curvatures @ u[:, 0] / curvatures.sum()
            return excess, -curvatures @ centred**2 * tilt.scale_is_free, tilt

        if not self.is_ball:
            return at_scale(1.0)
        start = max(spread * self.last.get("scale", 1.0), least)
        tilt = _root(of_scale, np.log(start), 1.0, enough * self.height / start)
        if tilt.scale_is_free and spread:
            self.last["scale"] = tilt.scale / spread
        return tilt


def _root(falling: Callable[[float], tuple[float, float, T]], x: float, step: float, enough: float) -> T:
    """Newton's method within a bracket, on a function's value and slope. NaN counts as positive.

    It ends at a value of 0, or where the value times the bracket's width is `enough`.
    """
    low, high, before, kept = -np.inf, np.inf, np.inf, None
    for _ in range(_MOST_STEPS):
        value, slope, found = falling(x)
        kept = found if kept is None or value < np.inf else kept
        low, high = (low, x) if value < 0 else (x, high)
        if value == 0 or abs(value) * (high - low) <= enough:
            break
        newton = x - value / slope if slope < 0 else np.nan
        if newton == x:
            break
        if high - low == np.inf:
            far = x - step if value < 0 else x + step
            x, step = newton if abs(newton - x) < step else far, _GROWTH * step
        else:
            x = newton if low < newton < high and abs(value) < before / 2 else (low + high) / 2
            before = abs(value)
        if not low < x < high:
            break
    assert kept is not None
    return kept
