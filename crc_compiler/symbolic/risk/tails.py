"""The cvar of X = Σ xⱼ·δⱼ, for independent and symmetric δⱼ, by inverting its Laplace transform.

With M(z) = E[exp(z·X)] = Π m(xⱼ·z), and a contour that crosses the real axis at some a > 0,

    P(X > t) = 1/(2πi)·∫ M(z)·exp(−z·t)/z dz,        E[pos(X − t)] = 1/(2πi)·∫ M(z)·exp(−z·t)/z² dz.

The first gives the quantile t at which the tail has the mass q, and the cvar is t + E[pos(X − t)]/q. Its
gradient comes from under the second. `a` is near the saddle point, so no digits cancel at any level, and the
trapezoid rule converges geometrically (Trefethen and Weideman, 2014):

- Laplace's transform is rational, so the contour can be a hyperbola, along which the integrand dies quickly.
- A bounded law's grows to the right, so its contour is a vertical line, which ends in a smooth filter.
- A sum of few Rademacher entries is enumerated. For more, a trace of Gaussian noise smooths the atoms.

Rows are scaled to ‖x‖ = 1. Under a bounded law, X and t are measured from X's largest value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.errors import SolveError
from crc_compiler.resources import check_time

_CELLS_AT_ONCE = 1 << 18
_MOST_ENUMERATED = 16  # entries
_SMOOTHING_BIAS = 5e-4  # the most that the Gaussian trace adds to the cvar, at ‖x‖ = 1
_ALIASING = 22.0  # the logarithm of the factor by which the trapezoid rule's error lies below the result
_NODE_COUNTS = 64 * 4 ** np.arange(7)
_FEWEST_LATTICE_NODES = 1024  # the transform of a sum on a lattice dies out, and then returns
_NEGLIGIBLE = 1e-6  # the share of the integrand that the filter may touch; it loses far less
_FILTER_ORDER = 8
_BEND = np.pi / 8  # of the hyperbola's asymptotes from the vertical; at π/4 a Gaussian would not decay
_HYPERBOLA = 0.1 * np.arange(180)
_TILT_STEPS, _QUANTILE_STEPS = 24, 100
_MASS_ACCURACY = 1e-11


@dataclass(frozen=True)
class Transform:
    """A law of one entry, less its largest value `top` (0 if it has none), at complex w with Re w ≥ 0."""

    top: float
    value: Callable[[Array], Array]  # E[exp(w·(δ − top))]
    log_slope: Callable[[Array], Array]  # the derivative of its logarithm
    has_atoms: bool = False


def _uniform_value(w: Array) -> Array:
    return np.where(w == 0, 1, -np.expm1(-2 * w) / (2 * w))


def _uniform_log_slope(w: Array) -> Array:
    series = w / 3 - w**3 / 45 + 2 * w**5 / 945 - 1
    return np.where(np.abs(w) < 0.03, series, -2 * np.exp(-2 * w) / np.expm1(-2 * w) - 1 / w)


UNIFORM = Transform(1.0, _uniform_value, _uniform_log_slope)
RADEMACHER = Transform(
    1.0, lambda w: (1 + np.exp(-2 * w)) / 2, lambda w: 2 / (1 + np.exp(-2 * w)) - 2, has_atoms=True
)
LAPLACE = Transform(0.0, lambda w: 1 / (1 - w * w), lambda w: 2 * w / (1 - w * w))


@np.errstate(all="ignore")
def tail_mean(law: Transform, x: Array, level: Array) -> tuple[Array, Array]:
    """Each row's cvar at 0 ≤ level < 1, and its gradient, for x ≥ 0."""
    rows = max(len(x), len(level))
    x, level = np.broadcast_to(x, (rows, x.shape[1])), np.broadcast_to(level, (rows, 1))
    peak = x.max(axis=1, keepdims=True)
    size = peak * np.linalg.norm(x / peak, axis=1, keepdims=True)
    # X is symmetric, so its best outcomes mirror its worst, and together they have the mean 0.
    mass = np.minimum(level, 1 - level)
    value, gradient = np.where(np.isfinite(peak), 0.0, np.inf), np.zeros(x.shape)
    ordinary = np.flatnonzero((size > 0) & (mass > 0))
    if len(ordinary):
        unit = x[ordinary] / size[ordinary]
        is_few = law.has_atoms and x.shape[1] <= _MOST_ENUMERATED
        found = _enumerated(unit, mass[ordinary]) if is_few else _inverted(law, unit, mass[ordinary])
        share = mass[ordinary] / (1 - level[ordinary])
        value[ordinary], gradient[ordinary] = found[0] * share * size[ordinary], found[1] * share
    return value, gradient


def _chunks(count: int, cells_each: int) -> Iterator[slice]:
    size = max(_CELLS_AT_ONCE // cells_each, 1)
    for start in range(0, count, size):
        check_time()
        yield slice(start, start + size)


def _enumerated(x: Array, mass: Array) -> tuple[Array, Array]:
    """Over all patterns of signs."""
    count, gradient = 2 ** x.shape[1], np.empty(x.shape)
    signs = _sign_patterns(x.shape[1])
    for rows in _chunks(len(x), count):
        outcomes, wanted = x[rows] @ signs.T, mass[rows] * count
        ranks = count - np.ceil(wanted).astype(int)
        quantile = np.take_along_axis(np.partition(outcomes, np.unique(ranks)), ranks, axis=1)
        above, tied = outcomes > quantile, outcomes == quantile
        rest = (wanted - above.sum(axis=1, keepdims=True)) / tied.sum(axis=1, keepdims=True)
        gradient[rows] = (above + rest * tied) @ signs / wanted
    return (gradient * x).sum(axis=1, keepdims=True), gradient


@cache
def _sign_patterns(width: int) -> Array:
    return 1.0 - 2 * (np.arange(2**width)[:, None] >> np.arange(width) & 1)


@dataclass(frozen=True)
class _Tilted:
    """The law of X, reweighted by exp(a·X). Each array has one row for each row of x."""

    law: Transform
    x: Array
    mass: Array
    trace: Array  # the variance of the Gaussian part
    a: Array

    def rows(self, picks: slice | Array) -> _Tilted:
        return _Tilted(self.law, self.x[picks], self.mass[picks], self.trace[picks], self.a[picks])

    @cached_property
    def cumulant(self) -> Array:
        entries = np.log(self.law.value(self.x * self.a))
        return entries.sum(axis=1, keepdims=True) + self.trace * self.a**2 / 2

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation. A complex step differentiates the first."""
        step = 1e-9 * self.a
        z = self.a + 1j * step
        mean = (self.x * self.law.log_slope(self.x * z)).sum(axis=1, keepdims=True) + self.trace * z
        return mean.real, np.sqrt(np.maximum(mean.imag / step, 0))

    @property
    def log_tail(self) -> Array:
        """The logarithm of a low estimate of the mass that lies near the tilted mean and above it."""
        mean, deviation = self.moments
        return self.cumulant - self.a * mean - np.log(2 + np.sqrt(2 * np.pi) * self.a * deviation)

    def integrand(self, z: Array) -> Array:
        """M(z)/M(a)."""
        found = np.exp(self.trace * (z**2 - self.a**2) / 2)
        for entries in _chunks(self.x.shape[1], z.size):
            x = self.x[:, entries, None]
            found *= (self.law.value(x * z[:, None]) / self.law.value(x * self.a[:, None])).prod(axis=1)
        return found


def _saddle(law: Transform, x: Array, mass: Array) -> _Tilted:
    """The tilt under which the quantile is an ordinary outcome, by bisection."""
    gaussian_cvar = np.exp(-(special.ndtri(mass) ** 2) / 2) / (np.sqrt(2 * np.pi) * mass)
    tilted = _Tilted(law, x, mass, law.has_atoms * (_SMOOTHING_BIAS / gaussian_cvar) ** 2, np.ones_like(mass))
    low = np.full(mass.shape, 0.0 if law.top else np.log(0.5))
    high = (
        -np.log(mass) + np.log(1 / _SMOOTHING_BIAS) + 4 if law.top else -np.log(x.max(axis=1, keepdims=True))
    )
    for _ in range(_TILT_STEPS):
        middle = (low + high) / 2
        is_short = replace(tilted, a=np.exp(middle)).log_tail > np.log(mass)
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    return replace(tilted, a=np.exp(low))


def _inverted(law: Transform, x: Array, mass: Array) -> tuple[Array, Array]:
    value, gradient = np.empty(mass.shape), np.empty(x.shape)
    tilted, pending = _saddle(law, x, mass), np.arange(len(x))
    fewest = _FEWEST_LATTICE_NODES if law.has_atoms else 0
    counts = _NODE_COUNTS[fewest <= _NODE_COUNTS] if law.top else [len(_HYPERBOLA)]
    for count in counts:
        for chunk in _chunks(len(pending), count):
            rows = pending[chunk]
            own = tilted.rows(rows)
            z, weights = _line(own, count) if law.top else _hyperbola(own)
            terms = own.integrand(z)
            sizes = np.abs(terms / z**2)
            # Far out, the phases of a law with atoms are as good as random, so its terms add in squares.
            rest = np.linalg.norm(sizes[:, count // 2 :], 2 if law.has_atoms else 1, axis=1)
            is_done = rest <= _NEGLIGIBLE * sizes.sum(axis=1)
            is_done |= not law.top or count == counts[-1]
            if is_done.any():
                found = _integrals(own.rows(is_done), z[is_done], (terms * weights)[is_done])
                value[rows[is_done]], gradient[rows[is_done]] = found
                pending[chunk][is_done] = -1
        pending = pending[pending >= 0]
    return value, gradient


def _line(tilted: _Tilted, count: int) -> tuple[Array, Array]:
    """Nodes and weights on a vertical line. The rule adds copies of the tail at multiples of a period."""
    period = (_ALIASING - np.log(tilted.mass)) / tilted.a + 8 * tilted.moments[1]
    step, k = 2 * np.pi / period, np.arange(count)
    weights = np.exp(np.log(np.finfo(float).eps) * (k / count) ** _FILTER_ORDER)
    weights[0] /= 2
    return tilted.a + 1j * step * k, weights * step / np.pi


def _hyperbola(tilted: _Tilted) -> tuple[Array, Array]:
    """Nodes and weights on a hyperbola that passes between the poles at 0 and at 1 / max(x)."""
    a, u = tilted.a, _HYPERBOLA
    room = np.minimum(np.minimum(a, 1 / tilted.x.max(axis=1, keepdims=True) - a), 1 / tilted.moments[1])
    z = a + 2 * room * (np.sin(_BEND + 1j * u) - np.sin(_BEND))
    weights = 2 * room * np.cos(_BEND + 1j * u) * u[1] / np.pi
    weights[:, 0] /= 2
    return z, weights


def _integrals(tilted: _Tilted, z: Array, terms: Array) -> tuple[Array, Array]:
    """The cvar and its gradient, from the weighted values of M(z)/M(a) on the upper half of a contour."""
    law, x = tilted.law, tilted.x
    t, terms = _quantile(tilted, z, terms)
    largest = law.top * x.sum(axis=1, keepdims=True)
    value = largest + t + (terms / z**2).real.sum(axis=1, keepdims=True)
    gradient = np.empty(x.shape)
    for entries in _chunks(x.shape[1], z.size):
        slopes = law.log_slope(x[:, entries, None] * z[:, None])
        gradient[:, entries] = law.top + (slopes @ (terms / z)[:, :, None])[:, :, 0].real
    return value, gradient + x * tilted.trace * terms.real.sum(axis=1, keepdims=True)


def _quantile(tilted: _Tilted, z: Array, terms: Array) -> tuple[Array, Array]:
    """t by Newton's method within a bracket, and the terms times exp(−z·t)·M(a)/q."""
    (mean, deviation), a = tilted.moments, tilted.a
    log_ratio = tilted.cumulant - np.log(tilted.mass)
    median = -tilted.law.top * tilted.x.sum(axis=1, keepdims=True)
    low, high = np.maximum(mean - 2 * deviation - 2 / a, median), log_ratio / a  # Chernoff's bound
    t = np.clip(mean, low, high)
    for _ in range(_QUANTILE_STEPS):
        shifted = terms * np.exp(log_ratio - z * t)
        excess = (shifted / z).real.sum(axis=1, keepdims=True) - 1
        is_found = (np.abs(excess) <= _MASS_ACCURACY) | (high - low <= _MASS_ACCURACY * 1e-3 / a)
        if is_found.all():
            break
        low, high = np.where(excess > 0, t, low), np.where(excess > 0, high, t)
        newton = t + excess / shifted.real.sum(axis=1, keepdims=True)
        t = np.where(is_found, t, np.where((low < newton) & (newton < high), newton, (low + high) / 2))
    if not (np.abs(excess) < _NEGLIGIBLE * 100).all():
        raise SolveError("the quantile of this noise could not be bracketed; use a less extreme level")
    return t, shifted
