"""Terms in interval arithmetic, at any precision and without overflow, one entry at a time.

An atom with no `enclosure` is computed in double precision, and widened by its running error bound.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms import intervals
from crc_compiler.symbolic.atoms.intervals import Interval, Undefined
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, symbols, variables
from crc_compiler.symbolic.evaluation.error_bound import EPSILON, rounding_error
from crc_compiler.symbolic.evaluation.frame import Frame

if TYPE_CHECKING:
    from crc_compiler.symbolic.evaluation.evaluator import Evaluator

PRECISIONS = (256, 1024, 4096)  # bits
_SMALLEST = 1e-300
_DIFFERENCE_STEP = 2.0**-100  # relative


class Enclosures:
    """The terms of one row. `frame` holds the variables that are points, and `box` the intervals."""

    def __init__(
        self, evaluator: Evaluator, frame: Frame, bits: int, box: Mapping[Var, Interval] | None = None
    ):
        self.evaluator, self.frame, self.box = evaluator, frame, box or {}
        self.iv = intervals.context(bits)
        self._known: dict[tuple[Term, int], Interval] = {}
        self._constants: dict[tuple[Term, int], Interval] = {}

    def on(self, box: Mapping[Var, Interval]) -> Enclosures:
        """Those on another box, which share what depends on no variable."""
        found = copy(self)
        found.box, found._known = box, {}
        return found

    def __call__(self, term: Term, entry: int = 0) -> Interval:
        """One entry. Raises Undefined outside the domain, and NotNumeric if there is no enclosure."""
        key = term, entry if entry and shape(term) else 0
        known = self._known if variables(term) else self._constants
        if (found := known.get(key)) is None:
            found = known[key] = self._compute(*key)
        return found

    def entries(self, term: Term) -> list[Interval]:
        return [self(term, entry) for entry in range(self._doubles(term).shape[1])]

    def _compute(self, term: Term, entry: int) -> Interval:
        if term in self.box:
            return self.box[term]
        if not term.args:
            return self._number(term, entry)
        if isinstance(term, atoms.If):
            return self._branches(term, entry)
        atom = atoms.atom_of(term)
        if isinstance(term, atoms.Linear) and variables(term):
            return self._combination(term, entry)
        if not atom.has_enclosure() or (isinstance(term, atoms.Norm) and term.args[1] == sp.oo):
            return self._in_double_precision(term, entry)
        if isinstance(term, atoms.AxisAtom):
            return atom.enclosure(self.entries(term.args[0]), *map(self, term.args[1:]))
        return atom.enclosure(*(self(part, entry) for part in term.args))

    def _number(self, term: Term, entry: int) -> Interval:
        if term.is_Rational:
            return self.iv.mpf(term.p) / term.q
        if term in (sp.pi, sp.E):
            return +(self.iv.pi if term == sp.pi else self.iv.e)
        if term in (sp.oo, sp.zoo, sp.nan):
            raise Undefined
        return self.iv.mpf(_finite_entry(self._doubles(term), entry))

    def _branches(self, term: Term, entry: int) -> Interval:
        condition, then, otherwise = term.args
        holds, found = self(condition, entry), []
        for branch, is_possible in ((then, holds.b > 0), (otherwise, holds.a < 1)):
            with suppress(Undefined):
                found += [self(branch, entry)] if is_possible else []
        if not found:
            raise Undefined
        return intervals.hull(*found)

    def _combination(self, term: Term, entry: int) -> Interval:
        """An entry of a linear map. Its adjoint gives the coefficients."""
        atom, value = atoms.atom_of(term), self._doubles(term)
        operands = atom.operands(term)
        x, unit = list(map(self._doubles, operands)), np.eye(1, value.shape[1], entry)
        total = self.iv.zero
        for i, operand in enumerate(operands):
            if variables(operand) or (isinstance(term, atoms.Stack) and i < len(term.args)):
                coefficients = atom.adjoint(unit, i, value, *x)
                for j in np.flatnonzero(coefficients[0]):
                    total += _finite_entry(coefficients, j) * self(operand, int(j))
        return total

    def _in_double_precision(self, term: Term, entry: int) -> Interval:
        value = _finite_entry(self._doubles(term), entry)
        error = rounding_error(self.evaluator, term, self.frame)
        return value + self.iv.mpf([-1, 1]) * _finite_entry(error, entry)

    def _doubles(self, term: Term) -> Any:
        if symbols(term) & self.box.keys():
            raise atoms.NotNumeric(term)
        with np.errstate(all="ignore"):
            return self.evaluator.trace(term, self.frame)[0]


def _finite_entry(values: Any, entry: Any) -> float:
    value = float(values[0, entry if values.shape[1] > 1 else 0])
    if not np.isfinite(value):
        raise atoms.NotNumeric(value)
    return value


def narrowed(enclosure: Callable[[int], Interval]) -> Interval:
    """An enclosure at rising precision, until it fixes a double or narrows no more."""
    found = enclosure(PRECISIONS[0])
    for bits in PRECISIONS[1:]:
        if found.delta <= EPSILON * abs(found).a + _SMALLEST:
            break
        found, before = enclosure(bits), found
        if not found.delta < before.delta / 2:
            break
    return found


def middle(x: Interval) -> float:
    """The number that stands for an enclosure: 0 if that is in it."""
    return 0.0 if 0 in x else float(x.mid.a)


def value_and_slope(
    evaluator: Evaluator, frame: Frame, term: Term, t: Var, at: float, entry: int
) -> tuple[float, float]:
    """Of a convex term in one number. The slope is a one-sided difference, which needs no chain rule."""
    step = (abs(at) or _DIFFERENCE_STEP) * _DIFFERENCE_STEP

    def height(bits: int, shift: float = 0.0) -> Interval:
        return Enclosures(evaluator, frame, bits, {t: intervals.context(bits).mpf(at) + shift})(term, entry)

    def difference(bits: int) -> Interval:
        try:
            return (height(bits, step) - height(bits)) / step
        except Undefined:
            return (height(bits) - height(bits, -step)) / step

    return middle(narrowed(height)), middle(narrowed(difference))
