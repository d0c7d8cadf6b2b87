"""Where a smooth function of one number is positive and where negative, by interval bisection.

On a box X, the natural enclosure of h is sharpened by that of its derivative (Moore, Kearfott and Cloud,
Introduction to Interval Analysis): if h′(X) has one sign, h(X) lies between its values at the ends, and
otherwise within h(m) + h′(X)·(X − m), for the midpoint m.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms import intervals
from crc_compiler.symbolic.atoms.intervals import Interval, Undefined
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols
from crc_compiler.symbolic.evaluation.enclosures import Enclosures
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.evaluation.frame import Frame

FAR = 1e100  # the line ends here, as it does for a search
_NEAR_ZERO = 1e-100
_BITS = 128
_ORDER = 2  # of the highest derivative that sharpens an enclosure
# Each stretch between these has its own budget, so that one which cannot be decided starves no other.
_LANDMARKS = (-1e4, -1e-4, 0.0, 1e-4, 1e4)
_BOXES = 120


@dataclass(frozen=True)
class Run:
    """A stretch on which a function has this sign or is 0; None if that could not be decided."""

    low: float
    high: float
    sign: int | None

    @property
    def is_point(self) -> bool:
        """Whether it is too short to split: the place of a root."""
        return not self.low < split_point(self.low, self.high) < self.high


def split_point(low: float, high: float) -> float:
    """The middle, on a logarithmic scale if the ends differ much in size."""
    if low < 0 < high:
        return 0.0
    if high <= 0:
        return -split_point(-high, -low) if low < high else low
    if low == 0:
        return min(high / 2, high**2, 1.0) if high > _NEAR_ZERO else 0.0
    return math.sqrt(low) * math.sqrt(high) if high > 4 * low else (low + high) / 2


class Axis:
    """Terms as functions of x, at the parameters of one row, and at their first entry."""

    def __init__(self, x: Var, evaluator: Evaluator, bits: int = _BITS):
        self.x, self.evaluator = x, evaluator
        self._anywhere = Enclosures(evaluator, Frame({}), bits)
        self._on = lru_cache(maxsize=16)(self._on_box)

    def _on_box(self, low: float, high: float) -> Enclosures:
        return self._anywhere.on({self.x: self._anywhere.iv.mpf([low, high])})

    def enclose(self, term: Term, low: float, high: float | None = None) -> Interval:
        return self._on(low, low if high is None else high)(term)

    def is_defined(self, term: Term, at: float) -> bool:
        try:
            self.enclose(term, at)
        except Undefined:
            return False
        return True

    def runs(self, forms: Sequence[Term], low: float, high: float) -> list[Run]:
        """Adjoining runs from low to high. `forms` are equal terms, of which any may decide a box."""
        whole = self._sign(forms, low, high)
        if whole is not None:
            return [Run(low, high, whole)]
        ends = [low, *(mark for mark in _LANDMARKS if low < mark < high), high]
        merged: list[Run] = []
        for run in (run for a, b in pairwise(ends) for run in self._bisect(forms, a, b)):
            start = merged.pop().low if merged and merged[-1].sign == run.sign else run.low
            merged.append(Run(start, run.high, run.sign))
        return merged

    def _bisect(self, forms: Sequence[Term], low: float, high: float) -> list[Run]:
        pending, found = deque([Run(low, high, None)]), []
        for _ in range(_BOXES):
            if not pending:
                break
            box = pending.popleft()
            if (sign := self._sign(forms, box.low, box.high)) is not None or box.is_point:
                found.append(Run(box.low, box.high, sign))
            elif around_root := self._around_simple_root(forms[0], box):
                found += around_root
            else:
                middle = split_point(box.low, box.high)
                pending += [Run(box.low, middle, None), Run(middle, box.high, None)]
        return sorted([*found, *pending], key=lambda run: run.low)

    def _around_simple_root(self, term: Term, box: Run) -> list[Run] | None:
        """The two sides of a root and its place, if the term is monotone on the box and changes sign."""
        if not (self._changes_sign(term, box.low, box.high) and self._is_monotone(term, box)):
            return None
        first, last = (sign_of(self.enclose(term, end)) for end in (box.low, box.high))
        root = box
        while not root.is_point:
            middle = split_point(root.low, root.high)
            sign = sign_of(self.enclose(term, middle))
            if not sign:
                return [Run(box.low, middle, first), Run(middle, box.high, last)]
            root = Run(middle, root.high, None) if sign == first else Run(root.low, middle, None)
        return [Run(box.low, root.low, first), root, Run(root.high, box.high, last)]

    def _is_monotone(self, term: Term, box: Run) -> bool:
        slope = _slope(term, self.x)
        is_bounded = self.enclose(term, box.low, box.high).delta < math.inf  # so it has no pole
        return slope is not None and is_bounded and bool(self._sign([slope], box.low, box.high, _ORDER - 1))

    def _sign(self, forms: Sequence[Term], low: float, high: float, highest: int = _ORDER) -> int | None:
        for order in (0, highest):
            if order and self._changes_sign(forms[0], low, high):
                return None
            for form in forms:
                try:
                    sign = sign_of(self._sharpened(form, low, high, order))
                except Undefined:
                    continue
                if sign is not None:
                    return sign
        return None

    def _changes_sign(self, term: Term, low: float, high: float) -> bool:
        try:
            return {sign_of(self.enclose(term, end)) for end in (low, high)} == {-1, 1}
        except Undefined:
            return False

    def _sharpened(self, term: Term, low: float, high: float, order: int) -> Interval:
        natural = self.enclose(term, low, high)
        if not order or sign_of(natural) is not None:
            return natural
        if term.is_Mul:
            return math.prod(self._sharpened(factor, low, high, order) for factor in term.args)
        if term.is_Pow and self.x not in symbols(term.exp):
            return intervals.power(self._sharpened(term.base, low, high, order), self.enclose(term.exp, low))
        if (derivative := _slope(term, self.x)) is None:
            return natural
        try:
            slope = self._sharpened(derivative, low, high, order - 1)
            if sign_of(slope) is not None and natural.delta < natural.ctx.inf:  # a pole would break it
                return intervals.hull(self.enclose(term, low), self.enclose(term, high))
            middle = (low + high) / 2
            centred = self.enclose(term, middle) + slope * (natural.ctx.mpf([low, high]) - middle)
        except Undefined:
            return natural
        return intervals.between(max(natural.a, centred.a), min(natural.b, centred.b))


def sign_of(x: Interval) -> int | None:
    """The sign of all its numbers but 0; None if it has both."""
    if x.a >= 0:
        return int(x.b > 0)
    return -1 if x.b <= 0 else None


@lru_cache(maxsize=4096)
def _slope(term: Term, x: Var) -> Term | None:
    slope = term.diff(x)
    return None if slope.has(sp.Derivative, atoms.Indicator) else slope
