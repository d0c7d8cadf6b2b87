"""What the atoms' enclosures share, on top of mpmath's interval arithmetic.

An enclosure of f on an interval holds f(x) for every x of it at which f is defined. An interval's ends are
`.a` and `.b`, and `.ctx` is the context that holds its precision.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from mpmath.ctx_iv import MPIntervalContext

Interval = Any

_LARGEST_EXPONENT = 1e300  # exp(x) takes work in proportion to the digits of x


class Undefined(Exception):
    """A term is infinite or undefined on the whole of an interval."""


@cache
def context(bits: int) -> Any:
    """A context for each precision: mpmath's global one would be shared with other threads."""
    found = MPIntervalContext()
    found.prec = bits
    return found


def between(low: Interval, high: Interval) -> Interval:
    """From the lower end of one interval to the upper end of another."""
    return low.ctx.mpf([low.a, high.b])


def hull(*parts: Interval) -> Interval:
    return between(min(part.a for part in parts), max(part.b for part in parts))


def increasing(function: Callable[[Interval], Interval], x: Interval) -> Interval:
    """The enclosure of an increasing function, from its values at the ends."""
    return between(function(x.a), function(x.b))


def nonnegative(x: Interval) -> Interval:
    """The part of an interval that is not negative."""
    if x.b < 0:
        raise Undefined
    return between(max(x.a, x.ctx.zero), x)


def exp(x: Interval) -> Interval:
    iv, limit = x.ctx, x.ctx.mpf(_LARGEST_EXPONENT)
    low = iv.zero if x.a < -limit else iv.exp(min(x.a, limit))
    high = iv.inf if x.b > limit else iv.exp(max(x.b, -limit))
    return between(low, high)


def log(x: Interval) -> Interval:
    if x.b <= 0:
        raise Undefined
    return x.ctx.log(nonnegative(x))


def power(base: Interval, exponent: Interval) -> Interval:
    if base == 0:
        if exponent.a < 0:
            raise Undefined
        return base**exponent
    is_whole = exponent.a == exponent.b and float(exponent).is_integer()
    if is_whole or exponent == 0.5:
        return (base if is_whole else nonnegative(base)) ** exponent
    return exp(exponent * base.ctx.log(nonnegative(base)))
