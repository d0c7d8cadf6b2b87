"""Any other convex function, known by its values and subgradients: a proximal bundle model.

Near a centre c the function is replaced by

    max over k of (aₖ + gₖ·w)  +  ½·(w − c)ᵀB(w − c),

where the cuts aₖ + gₖ·w are its tangents at earlier centres, and B is its curvature, measured by
differences of subgradients. The maximum is smoothed as any other (see `maximum`). Each round adds the cut at
the last point and moves the centre there, so the function itself is evaluated once a round. At a kink the
cuts' dual variables give the mixture of subgradients that a certificate needs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.function import Curvature, Expansion, Function, Jacobian, Minorant
from crc_compiler.solvers.functions.maximum import SmoothedMaximum

_SPARE_CUTS = 4  # kept beside those whose dual variable is positive
_STEP = 0.1  # of the differences, relative to the centre
_STALE = 0.3  # the relative move after which B is measured again
_LEAST_SMOOTHING = 1e-10
_MEASURED_ROWS = 12
_MOST_MEASURED = 300  # entries; past it B is a multiple of the identity


@dataclass(frozen=True, kw_only=True)
class General(Function):
    """A function with no known structure. It `expands` only if it is finite everywhere."""

    expands: bool = True

    def first_multipliers(self, w: Array) -> Bundle:
        intercept, slope = self.cut(w)
        return Bundle(self, w, intercept[None], slope[None], np.ones((1, len(intercept))))

    def expand(self, w: Array, multipliers: Bundle, mu: float) -> Expansion:
        return _BundleExpansion(self, w, multipliers, mu)

    def cut(self, w: Array) -> tuple[Array, Array]:
        """The intercept and the slope of each value's tangent at w."""
        value, slope = self.formula.gradient(self.factor * w)
        slope = np.broadcast_to(slope * self.factor, (len(value), len(w)))
        return value[:, 0] - slope @ w, slope

    def length(self, w: Array) -> float:
        """The size of w, where that of typical entries is 1."""
        return float(np.linalg.norm(w / self.sizes))

    def mean_curvature(self, w: Array, weights: Array, roughly: bool) -> Array:
        """B, averaged over a few of the values by their weights; `roughly`, as a multiple of the identity."""
        used = np.flatnonzero(weights > 0) if weights.any() else np.arange(len(weights))
        few = used[:: -(-len(used) // _MEASURED_ROWS)]
        shares = weights[few] / weights[few].sum() if weights.any() else np.full(len(few), 1 / len(few))
        factor = self.factor[few] if len(self.factor) > 1 else self.factor
        some = replace(self, formula=self.formula.rows(few), factor=factor)
        step = _STEP * (self.length(w) or 1.0)
        if roughly or len(w) > _MOST_MEASURED:
            move = np.random.default_rng(0).choice([-1.0, 1.0], len(w)) * step / np.sqrt(len(w)) * self.sizes
            rise = shares @ (some.cut(w + move)[1] - some.cut(w - move)[1]) @ move / (2 * step**2)
            return rise / self.sizes**2
        base = shares @ some.cut(w)[1]
        moved = np.array([shares @ some.cut(w + move)[1] for move in np.diag(step * self.sizes)])
        scaled = np.nan_to_num((moved - base) * self.sizes / step, nan=0.0, posinf=0.0, neginf=0.0)
        values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
        return (vectors * np.maximum(values, 0)) @ vectors.T / np.outer(self.sizes, self.sizes)


@dataclass
class Bundle:
    """The cuts (cuts × values, and × entries), their dual variables, and B with its point."""

    function: General
    centre: Array
    intercepts: Array
    slopes: Array
    duals: Array
    curvature: Array | None = None
    measured_at: Array | None = None
    settling: bool = False  # whether the last round moved the centre little, so that a full B will last

    def times(self, step: Array) -> Array:
        """B·step; 0 until B has been measured."""
        if self.curvature is None:
            return 0 * step
        return self.curvature @ step if self.curvature.ndim == 2 else self.curvature * step

    @cached_property
    def smoothing(self) -> Array:
        """The smoothing at μ = 1, which makes a kink between the newest cuts as stiff as any other."""
        apart = np.linalg.norm((self.slopes - self.slopes[-1]) * self.function.sizes, axis=2)
        spread, height = (self.duals * apart**2).sum(axis=0), self.function.height
        return np.maximum(spread / height, _LEAST_SMOOTHING * height)


class _BundleExpansion(Expansion):
    def __init__(self, function: General, w: Array, bundle: Bundle, mu: float):
        self.function, self.w, self.bundle = function, w, bundle
        cuts = bundle.intercepts + bundle.slopes @ w
        self.maximum = SmoothedMaximum(cuts, bundle.duals, mu * bundle.smoothing)
        self.duals = self.maximum.duals if len(cuts) > 1 else bundle.duals
        self.mixed = np.einsum("kr,krn->rn", self.duals, bundle.slopes)
        self.proximal_slope = bundle.times(w - bundle.centre)
        self.value = self.maximum.value + self.proximal_slope @ (w - bundle.centre) / 2
        self.jacobian = Jacobian.of(self.mixed + self.proximal_slope, by_entry=False)

    @property
    def minorant(self) -> Minorant:
        return Minorant((self.duals * self.bundle.intercepts).sum(axis=0), Jacobian.of(self.mixed, False))

    @cached_property
    def _cut(self) -> tuple[Array, Array]:
        if np.array_equal(self.w, self.bundle.centre):
            return self.bundle.intercepts[-1], self.bundle.slopes[-1]
        return self.function.cut(self.w)

    @property
    def slack(self) -> Array:
        intercept, slope = self._cut
        short = intercept - self.minorant.intercept + (slope - self.mixed) @ self.w
        return np.abs(short) + self.proximal_slope @ (self.w - self.bundle.centre)

    @property
    def multipliers(self) -> Bundle:
        bundle, (intercept, slope) = self.bundle, self._cut
        # For each value, keep the active cuts and then the highest.
        count = int(np.count_nonzero(self.duals, axis=0).max()) + _SPARE_CUTS
        kept = np.argsort(np.where(self.duals > 0, -np.inf, -self.maximum.values), axis=0)[:count]
        values = np.arange(len(intercept))
        found = Bundle(
            self.function,
            self.w,
            np.vstack([bundle.intercepts[kept, values], intercept]),
            np.concatenate([bundle.slopes[kept, values], slope[None]]),
            np.vstack([self.duals[kept, values], 0 * intercept]),
        )
        found.settling = self._is_near(bundle.centre)
        if bundle.settling and bundle.measured_at is not None and self._is_near(bundle.measured_at):
            found.curvature, found.measured_at, found.settling = bundle.curvature, bundle.measured_at, True
        return found

    def _is_near(self, point: Array) -> bool:
        return self.function.length(self.w - point) <= _STALE * self.function.length(self.w)

    def curvature(self, weights: Array) -> Curvature:
        bundle = self.bundle
        if bundle.curvature is None:  # it is first asked for at the centre, where it adds nothing yet
            bundle.curvature = self.function.mean_curvature(self.w, weights, roughly=not bundle.settling)
            bundle.measured_at = self.w
        active = self.duals > 0
        cut, value = np.nonzero(active & (active.sum(axis=0) > 1))
        means = np.einsum("kr,krn->rn", active / active.sum(axis=0), bundle.slopes)
        kinks = Jacobian.of(bundle.slopes[cut, value] - means[value], by_entry=False)
        outer = [(kinks, (weights / self.maximum.smoothing)[value])] if len(cut) else []
        total = weights.sum() * bundle.curvature
        return Curvature(outer=outer, dense=total) if total.ndim == 2 else Curvature(total, outer)
