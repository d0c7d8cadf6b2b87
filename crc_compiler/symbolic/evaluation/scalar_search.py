"""Minimise many convex functions of one variable at once, by cutting planes.

Inside the domain, a value and a slope give a tangent that bounds the function from below. Outside it, the
violation v and its slope give a feasibility cut: the domain lies beyond t − v / v′. A search ends when the
tangents and cuts leave no room below the best value, when the cuts leave no point, or on a ray along
which the fall does not slow down. Anything else is reported as unsure.

A cut is valid only if v is convex, which a convex domain does not imply. Unless that is known, the search
looks behind the cuts that decided it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from crc_compiler.arrays import Array

Probe = Callable[[Array], tuple[Array, Array]]  # a point to its value and slope
Hint = tuple[Array, Array]  # where to look first, and how far from there to look next

_ACCURACY = 1e-13
_ROUNDING = 4e-16
_FAR = 1e100
_REMOTE, _CANCELLING = 1e7, 1e12  # from where rounding is looked for, and where it may swamp a slope
_NOISE = 1e-7
_STEPS = 300
_BEHIND = 1e-9  # the relative gain at which to look behind a cut
_OFF_BOUNDARY = 0.618  # a start that is unlikely to lie on a constraint, where the chain rule may meet 0·∞
_STARTS = [sign * 2.0**power for power in (0, -1, 1, 2, -3, 4, -8, 8, 20, -25, 50) for sign in (1, -1)]
# An end of the bracket is a stack of these. Outside the domain its value is ∞ and its slope is the
# violation's, or nan if no cut is known; its limit is then the cut's root, not the point that was probed.
_LIMIT, _VALUE, _SLOPE, _POINT = range(4)


@dataclass(frozen=True)
class SearchDomain:
    """The domain, as where `violation` is at most 0."""

    violation: Probe
    is_convex: bool


@dataclass
class Bracket:
    """The least value is at `best`, unless the domain is `empty` or the function `unbounded`.

    The slopes at `low`, `high` and `cut` cancel under the weights `share`, 1 − `share` and `multiplier`.
    `blind` marks a minimum on an edge of the domain that no cut describes.
    """

    best: Array
    low: Array
    high: Array
    share: Array
    cut: Array
    multiplier: Array
    empty: Array
    unbounded: Array
    unsure: Array
    blind: Array
    value: Array
    behind_cut: Array  # a point that a cut has ruled out, though it would be better than `best`; else nan


def turning_share(probe: Probe, kinks: Array) -> float:
    """The share of the kinks that lie before the minimiser, if each adds as much to the slope."""
    first, last = probe(kinks.min(axis=1)[:, None] - 1)[1], probe(kinks.max(axis=1)[:, None] + 1)[1]
    return float(np.nan_to_num(np.median(first / (first - last))).clip(0, 1))


def _ranked(kinks: Array, rank: int) -> list[Array]:
    """The kink of this rank in each row, between its two neighbours."""
    parted = np.partition(kinks, rank, axis=1)
    return [
        parted[:, :rank].max(axis=1)[:, None],
        parted[:, [rank]],
        parted[:, rank + 1 :].min(axis=1)[:, None],
    ]


def at_kink(kinks: Array, share: float) -> Hint:
    rank = int(np.clip(share * kinks.shape[1], 1, kinks.shape[1] - 2))
    before, at, after = _ranked(kinks, rank)
    return at, np.maximum(np.minimum(at - before, after - at) / 2, 1e-14 * np.abs(at) + 1e-30)


def _end_at(probe: Probe, violation: Probe | None, cuts_deep: bool, t: Array) -> Array:
    value, slope = probe(t)
    outside = np.isnan(value) | np.isnan(slope) | (value == np.inf)
    limit = t
    if outside.any():
        excess, tilt = violation(t) if violation else (np.nan, np.nan)
        cuts = outside & np.isfinite(tilt) & ((excess > 0) | ((excess == 0) & (tilt != 0)))
        limit = np.where(cuts_deep & cuts & (tilt != 0), t - excess / tilt, t)
        value, slope = (
            np.where(outside, np.inf, value),
            np.where(outside, np.where(cuts, tilt, np.nan), slope),
        )
    return np.stack(np.broadcast_arrays(limit, value, slope, t))


def _without_false_cut(new: Array, near: Array) -> Array:
    """A cut that points away from a feasible point tells only that its own point lies outside."""
    is_cut = np.isinf(new[_VALUE]) & (near[_VALUE] < np.inf)
    is_false = is_cut & (new[_SLOPE] * (new[_POINT] - near[_POINT]) <= 0)
    if not is_false.any():
        return new
    return np.where(is_false, [new[_POINT], new[_VALUE], np.nan * new[_SLOPE], new[_POINT]], new)


def _next_point(low: Array, high: Array, crossing: Array, step: int, positive: bool) -> Array:
    """A point strictly between two finite limits."""
    a, b = low[_LIMIT], high[_LIMIT]
    width = b - a
    middle = a + width * np.where(positive & (a == 0), 0.1, 0.5)
    # The secant is quick where the function is smooth, and the tangents' crossing at a kink.
    secant = a - low[_SLOPE] * width / (high[_SLOPE] - low[_SLOPE])
    t = (crossing, secant, crossing, secant, middle)[step % 5]
    t = np.where(np.isfinite(low[_VALUE] + high[_VALUE]) & (t > a) & (t < b), t, middle)
    remote = (a * b > 0) & (width > 1e3 * np.minimum(np.abs(a), np.abs(b)))
    t = np.where(remote, np.sign(a) * np.sqrt(a * b), t)
    if step % 3 == 2:
        return t
    for end, side in ((low, 1), (high, -1)):
        # A minimum often lies on a constraint, so look just inside a cut.
        nudge = 2 * _ROUNDING * np.maximum(np.abs(end[_LIMIT]), width * 0.1)
        on_cut = np.isinf(end[_VALUE]) & np.isfinite(end[_SLOPE]) & (nudge < width)
        t = np.where(on_cut, end[_LIMIT] + side * nudge, t)
    return t


def _noise(probe: Probe, t: Array) -> Array:
    """The rounding error of the function near t, by how far it fails to be convex."""
    curvatures = np.diff([probe(t * (1 + k * 1.1e-7))[0] for k in range(-4, 5)], 2, axis=0)
    return -np.where(np.isfinite(curvatures), curvatures, 0).min(axis=0)


def minimise(
    probe: Probe, positive: bool, hint: Hint | None = None, constraint: SearchDomain | None = None
) -> Bracket:
    """The minimum of each function. A hint is dropped unless its two points enclose the minimiser."""
    violation = constraint.violation if constraint else None
    found = _minimise(probe, positive, hint, violation, cuts_deep=True)
    if constraint is None or constraint.is_convex:
        return found
    is_cut = ~np.isnan(found.behind_cut)
    if is_cut.any():
        is_cut &= constraint.violation(np.where(is_cut, found.behind_cut, found.best))[0] < 0
    if not (is_cut | found.empty).any():
        return found
    bisected = _minimise(probe, positive, None, violation, cuts_deep=False)
    is_better = bisected.value < found.value
    return Bracket(
        **{name: np.where(is_better, vars(bisected)[name], own) for name, own in vars(found).items()}
    )


def _minimise(
    probe: Probe, positive: bool, hint: Hint | None, violation: Probe | None, cuts_deep: bool
) -> Bracket:
    """Without `cuts_deep`, a cut says only on which side of its point the domain lies."""
    end_at = partial(_end_at, probe, violation, cuts_deep)
    start = 0.0 if violation is None else _OFF_BOUNDARY
    if positive:
        start = 1.0
    first, stride = hint or (np.full((1, 1), start), np.ones((1, 1)))
    new = end_at(first)
    for guess in (guess for guess in _STARTS if guess > 0 or not positive):
        if not (lost := np.isnan(new[_SLOPE])).any():
            break
        new = np.where(lost, end_at(np.where(lost, guess, new[_POINT])), new)

    lost = np.isnan(new[_SLOPE])
    high = np.zeros_like(new) + np.array([np.inf, np.inf, np.nan, np.nan])[:, None, None]
    low = high.copy()
    low[_LIMIT] = 0 if positive else -np.inf
    done, near, fall = lost, new, np.zeros(lost.shape)
    empty, unbounded, crossed, steady = (np.zeros(lost.shape, dtype=bool) for _ in range(4))
    record = np.full(lost.shape, np.inf)
    reach = 1.0
    for step in range(_STEPS):
        new = _without_false_cut(new, near) if violation else new
        right = np.where(np.isnan(new[_SLOPE]), new[_POINT] > near[_POINT], new[_SLOPE] >= 0)
        low, high = np.where(done | right, low, new), np.where(~done & right, new, high)
        low[_LIMIT] = np.maximum(low[_LIMIT], 0) if positive else low[_LIMIT]
        near = np.where((low[_VALUE] <= high[_VALUE]) & ~np.isnan(low[_POINT]), low, high)
        found = near[_VALUE] < np.inf
        width = high[_LIMIT] - low[_LIMIT]
        open_ended = np.isinf(width)
        enclosed = np.isfinite(low[_VALUE] + high[_VALUE] + low[_SLOPE] + high[_SLOPE])
        rise = low[_VALUE] - high[_VALUE] + high[_SLOPE] * width
        crossing = low[_LIMIT] + rise / (high[_SLOPE] - low[_SLOPE])
        span = np.where(open_ended, 1 + np.abs(near[_LIMIT]), width)
        span = np.where(enclosed, np.abs(crossing - near[_LIMIT]), span)
        gap = np.abs(near[_SLOPE]) * span
        size = np.abs(near[_VALUE]) + np.minimum(np.abs(near[_LIMIT]), 1) * 1e-3 + 1e-4
        closed = width <= 4 * _ROUNDING * np.abs(near[_LIMIT])
        # With no other end, only a fall that is dying out can be trusted to stop.
        tight = (gap <= _ACCURACY * size) & (~open_ended | (gap < fall))
        bracketed = found & (tight | closed | (near[_SLOPE] == 0))
        steady = np.where(
            ~done & open_ended & (np.abs(near[_LIMIT]) < _CANCELLING), gap >= 0.99 * fall, steady
        )
        record = np.fmin(record, near[_VALUE])

        # Cuts that cross by a rounding error may still leave one point, which gets one more look.
        empty |= ~done & ~found & (crossed | (new[_SLOPE] == 0) | (positive & (high[_LIMIT] < 0)))
        crossed = closed
        far = ~done & open_ended & (np.abs(near[_LIMIT]) > _FAR)
        unbounded |= far & found & (gap >= 0.99 * fall) | (near[_VALUE] == -np.inf)
        lost = lost | (far & ~unbounded & ~bracketed)
        fall = gap
        done = done | bracketed | empty | unbounded | lost
        if done.all():
            break
        if hint and step and (open_ended & ~done).any():  # from a remote start, rounding could mislead us
            return _minimise(probe, positive, None, violation, cuts_deep)
        least_stride = 0.0 if hint else 1e-3 * np.abs(near[_LIMIT])
        stride = np.maximum(reach if step else stride, least_stride)
        outward = np.where(np.isinf(high[_LIMIT]), low[_LIMIT] + stride, high[_LIMIT] - stride)
        reach = min(reach * (3 if step < 8 else reach**0.2), 1e120)
        t = np.where(open_ended, outward, _next_point(low, high, crossing, step, positive))
        t = np.maximum(t, 0) if positive else t
        new = end_at(np.where(done, np.nan_to_num(near[_POINT], nan=1.0), t))

    best = np.nan_to_num(near[_POINT], nan=1.0)
    other = np.where(low[_VALUE] <= high[_VALUE], high, low)
    if (remote := found & ~unbounded & (np.abs(best) > _REMOTE)).any():
        # Far out, cancellation can fake a minimum. If the fall was steady until then, it has no end.
        allowed = np.clip(1e-14 * np.abs(best), _NOISE * size, 1e-4 * size)
        noisy = remote & (np.maximum(near[_VALUE] - record, _noise(probe, best)) > allowed)
        levelled = np.abs(other[_SLOPE] * best) > 1e-3 * size
        unbounded |= noisy & steady & ~levelled
        lost = lost | (noisy & ~unbounded)
    steeper = high[_SLOPE] > low[_SLOPE]
    share = np.where(
        enclosed & steeper, high[_SLOPE] / (high[_SLOPE] - low[_SLOPE]), low[_VALUE] <= high[_VALUE]
    )
    at_edge = found & np.isinf(other[_VALUE]) & ~np.isnan(other[_POINT])
    multiplier = np.where(at_edge & np.isfinite(other[_SLOPE]), -near[_SLOPE] / other[_SLOPE], 0.0)
    blind = at_edge & np.isnan(other[_SLOPE]) & (np.abs(near[_SLOPE]) * (1 + np.abs(best)) > 1e-6 * size)
    ruled_out = other[_POINT] - best
    matters = at_edge & (np.abs(near[_SLOPE] * ruled_out) > _BEHIND * size)
    return Bracket(
        best=best,
        low=np.where(found & (share > 0), low[_POINT], best),
        high=np.where(found & (share < 1), high[_POINT], best),
        share=share,
        cut=np.where(multiplier > 0, other[_POINT], best),
        multiplier=multiplier,
        empty=empty,
        unbounded=unbounded,
        unsure=lost | ~done,
        blind=blind,
        value=np.where(unbounded, -np.inf, near[_VALUE]),
        behind_cut=np.where(
            matters, best + _BEHIND * size / np.abs(near[_SLOPE]) * np.sign(ruled_out), np.nan
        ),
    )
