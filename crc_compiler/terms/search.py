"""Minimise many convex functions of one variable at once, bracketing each from both sides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Probe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # a point to its value and slope
Hint = tuple[np.ndarray, np.ndarray]  # where to look first, and how far from there to look next

_ACCURACY = 1e-13
_FAR = 1e100
_STARTS = [sign * 2.0**power for power in (0, -1, 1, 2, -3, 4, -8, 8, 20, -25, 50) for sign in (1, -1)]


@dataclass
class Bracket:
    """The minimiser lies between `low` and `high`, whose slopes cancel when `low` has weight `share`."""

    low: np.ndarray
    high: np.ndarray
    share: np.ndarray
    best: np.ndarray
    unbounded: np.ndarray


def turning_share(probe: Probe, kinks: np.ndarray) -> float:
    """The share of the kinks that lie before the minimiser, if each adds as much to the slope."""
    first, last = probe(kinks.min(axis=1)[:, None] - 1)[1], probe(kinks.max(axis=1)[:, None] + 1)[1]
    return float(np.nan_to_num(np.median(first / (first - last))).clip(0, 1))


def at_kink(kinks: np.ndarray, share: float) -> Hint:
    rank = int(np.clip(share * kinks.shape[1], 1, kinks.shape[1] - 2))
    before, at, after = np.sort(kinks, axis=1)[:, rank - 1 : rank + 2].T[:, :, None]
    return at, np.maximum(np.minimum(at - before, after - at) / 2, 1e-14 * np.abs(at) + 1e-30)


def minimise(probe: Probe, positive: bool, hint: Hint | None = None) -> Bracket:
    """A hint is dropped unless its two points enclose the minimiser."""

    def at(t: np.ndarray) -> np.ndarray:
        value, slope = probe(t)
        value = np.where(np.isnan(value) | np.isnan(slope) | (positive & (t <= 0)), np.inf, value)
        return np.stack(np.broadcast_arrays(t, value, slope))

    first, nearby = hint or (np.full((1, 1), float(positive)), np.ones((1, 1)))
    start = at(first)
    for guess in _STARTS:
        if not (lost := start[1] == np.inf).any():
            break
        start = np.where(lost, at(np.where(lost, guess, start[0])), start)

    # Each end is (point, value, slope). An end outside the domain has value ∞.
    nowhere = np.zeros_like(start) + np.inf
    settled = ~np.isfinite(start[1]) | (start[2] == 0)
    low = np.where(settled | (start[2] < 0), start, nowhere * np.array([-1, 1, 1])[:, None, None])
    high = np.where(settled | (start[2] > 0), start, nowhere)
    if positive:
        low[0] = np.maximum(low[0], 0)
    reach = 1.0
    for step in range(150):
        near = np.where(low[1] <= high[1], low, high)
        width, open_ended = high[0] - low[0], np.isinf(high[0] - low[0])
        inside = np.isfinite(low[1] + high[1] + low[2] + high[2])
        crossing = low[0] + (low[1] - high[1] + high[2] * width) / (high[2] - low[2])
        span = np.where(inside, np.abs(crossing - near[0]), np.where(open_ended, 1 + np.abs(near[0]), width))
        size = np.abs(near[1]) + np.minimum(np.abs(near[0]), 1) * 1e-3 + 1e-4
        unbounded = open_ended & (np.abs(near[0]) > _FAR)
        done = settled | unbounded | (np.abs(near[2]) * span <= _ACCURACY * size)
        done |= width <= 4e-16 * np.abs(near[0])
        if done.all():
            break
        if hint and step and (open_ended & ~done).any():  # from a remote start, rounding could mislead us
            return minimise(probe, positive)
        # The secant is quick where the function is smooth, and the tangents' crossing at a kink.
        secant = low[0] - low[2] * width / (high[2] - low[2])
        middle = low[0] + width * np.where(positive & (low[0] == 0), 0.1, 0.5)
        t = (crossing, secant, crossing, secant, middle)[step % 5]
        t = np.where(inside & (t > low[0]) & (t < high[0]), t, middle)
        if (remote := ~open_ended & (low[0] * high[0] > 0) & (width > 1e3 * np.abs(near[0]))).any():
            t = np.where(remote, np.sign(low[0]) * np.sqrt(low[0] * high[0]), t)
        stride = reach if step else nearby
        outward = np.where(np.isinf(high[0]), low[0] + stride, high[0] - stride)
        reach = min(reach * (3 if step < 8 else reach**0.2), 1e120)
        new = at(np.where(done, near[0], np.where(open_ended, outward, t)))
        right = np.where(new[1] < np.inf, new[2] >= 0, new[0] > near[0])
        low, high = np.where(done | right, low, new), np.where(~done & right, new, high)

    share = np.where(inside & (high[2] > low[2]), high[2] / (high[2] - low[2]), low[1] <= high[1])
    low_t, high_t = np.where(share > 0, low[0], near[0]), np.where(share < 1, high[0], near[0])
    return Bracket(low_t, high_t, share, near[0], unbounded)
