"""Comparisons, and the functions that turn them into numbers."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic.atoms import intervals
from crc_compiler.symbolic.atoms.base import Atom, AxisAtom, Cones, Kind, Writer, bracketed
from crc_compiler.symbolic.atoms.intervals import Interval
from crc_compiler.symbolic.atoms.symbols import Term, shape, symbols, variables

TRUE, FALSE = sp.S.One, sp.S.Zero
_EQUATION_SLACK = 1e-9  # rounding alone can break an equation, so equations are always forgiven this much
_ROUNDING = 1e-12  # a larger slack is also an absolute one


class Comparison(Atom):
    holds: ClassVar[tuple[int, ...]]  # the signs of `left − right` that satisfy it
    signs: ClassVar[tuple[str, str]]  # in text, as it is and with its sides swapped
    latex_signs: ClassVar[tuple[str, str]]

    @classmethod
    def eval(cls, left: Term, right: Term) -> Term:
        if sp.oo in (left, right) and any(
            not (s.serial or s.is_positive) for s in symbols(left) | symbols(right)
        ):
            return None  # a parameter may yet be given as inf
        gap = sp.S.Zero if left == right else left - right
        known = {-1: gap.is_extended_negative, 0: gap.is_zero, 1: gap.is_extended_positive}
        possible = {sign for sign, fact in known.items() if fact is not False}
        if possible <= set(cls.holds):
            return TRUE
        return None if possible & set(cls.holds) else FALSE

    @classmethod
    def room(cls, a: Array, b: Array, slack: float) -> Array:
        return slack * (np.minimum(np.abs(a), np.abs(b)) + (slack > _ROUNDING))

    @classmethod
    def _written(cls, write: Writer, left: Term, right: Term, signs: tuple[str, str]) -> str:
        """What varies stands on the left."""
        swap = not variables(left) and (variables(right) or (left.is_number and not right.is_number))
        sides = (right, left) if swap else (left, right)
        first, second = (write.wrap(side) if isinstance(side, If) else write(side) for side in sides)
        return f"{first} {signs[bool(swap)]} {second}"

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        """1 if it holds, 0 if it does not, and both if the intervals leave that open."""
        gap = x[0] - x[1]
        possible = {-1: gap.a < 0, 0: 0 in gap, 1: gap.b > 0}
        outcomes = [int(sign in cls.holds) for sign in possible if possible[sign]]
        return gap.ctx.mpf([min(outcomes), max(outcomes)])

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return cls._written(write, args[0], args[1], cls.signs)

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return cls._written(write, args[0], args[1], cls.latex_signs)


class AtMost(Comparison):
    holds, signs, latex_signs = (-1, 0), ("<=", ">="), (r"\leq", r"\geq")
    numpy = "{} <= {}"
    sympy = staticmethod(sp.Le)

    @classmethod
    def value(cls, *x: Any) -> Array:
        a, b, slack = x
        return (a == b) | (a - b <= cls.room(a, b, slack))


class Below(Comparison):
    holds, signs, latex_signs = (-1,), ("<", ">"), ("<", ">")
    numpy = "{} < {}"
    sympy = staticmethod(sp.Lt)

    @classmethod
    def value(cls, *x: Any) -> Array:
        return x[0] < x[1]


class Equal(Comparison):
    holds, signs, latex_signs = (0,), ("==", "=="), ("=", "=")
    numpy = "np.isclose({}, {}, rtol=1e-9, atol=1e-9)"
    sympy = staticmethod(sp.Eq)

    @classmethod
    def value(cls, *x: Any) -> Array:
        a, b, slack = x
        return (a == b) | (np.abs(a - b) <= cls.room(a, b, max(slack, _EQUATION_SLACK)))


class Both(Atom):
    repeats, numpy = True, "np.logical_and({}, {})"
    sympy = staticmethod(sp.And)

    @classmethod
    def eval(cls, *parts: Term) -> Term:
        flat = tuple(dict.fromkeys(c for part in parts for c in conjuncts(part)))
        if FALSE in flat:
            return FALSE
        if len(flat) < 2:
            return flat[0] if flat else TRUE
        return None if flat == parts else cls(*flat)

    @classmethod
    def value(cls, *x: Any) -> Array:
        return reduce(np.logical_and, x)

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return math.prod(x)

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return " and ".join(map(write, args))

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return r",\ ".join(map(write, args))


def conjuncts(condition: Term) -> tuple[Term, ...]:
    if isinstance(condition, Both):
        return condition.args
    return () if condition == TRUE else (condition,)


class Every(AxisAtom):
    """Whether all entries of a condition hold. The language implies it wherever one number is due."""

    numpy = "np.all({}, axis=-1)"

    @classmethod
    def eval(cls, condition: Term) -> Term:
        if isinstance(condition, Both):
            return Both(*map(cls, condition.args))
        return None if shape(condition) else condition

    @classmethod
    def value(cls, *x: Any) -> Array:
        return x[0].all(axis=1, keepdims=True)

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return math.prod(x[0])

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return write(args[0])

    latex = text

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return args[0]


def by_entry(condition: Term) -> Term:
    """What a condition asks of each entry."""
    return condition.args[0] if isinstance(condition, Every) else condition


class Indicator(Atom):
    """0 where the condition holds, else ∞."""

    keyword, kinds = "indicator", ("condition",)
    numpy = "np.where({}, 0.0, np.inf)"

    @classmethod
    def build(cls, *arguments: Term) -> Term:
        return cls(Every(*arguments))

    @classmethod
    def eval(cls, condition: Term) -> Term:
        if isinstance(condition, Both):
            return sp.Add(*map(cls, condition.args))
        return {TRUE: sp.S.Zero, FALSE: sp.oo}.get(condition)

    @property
    def comparison(self) -> Term:
        """The condition, by entry."""
        return by_entry(self.args[0])

    @classmethod
    def value(cls, *x: Any) -> Array:
        return np.where(x[0], 0.0, np.inf)

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        if x[0] == 0:
            raise intervals.Undefined
        return 0 * x[0]

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        whole = by_entry(args[0])
        if not isinstance(whole, Comparison):
            return None
        excess = whole.args[0] - whole.args[1]
        if isinstance(whole, Equal):
            cones.require(Kind.ZERO, cones.exact(excess))
        else:
            cones.require(Kind.NONNEGATIVE, -cones.above(excess))
        return sp.S.Zero

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return r"\iota" + bracketed(write(args[0]), r"\{", r"\}")

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return sp.Piecewise((0, args[0]), (sp.oo, True))


class If(Atom):
    """If(condition, then, otherwise)."""

    homogeneous, numpy = True, "np.where({}, {}, {})"

    @classmethod
    def eval(cls, condition: Term, then: Term, otherwise: Term) -> Term:
        if condition in (TRUE, FALSE):
            return then if condition == TRUE else otherwise
        if otherwise == sp.oo:
            return then + Indicator(condition)
        if then == sp.oo and isinstance(condition, AtMost | Below):
            opposite = Below if isinstance(condition, AtMost) else AtMost
            return otherwise + Indicator(opposite(*condition.args[::-1]))
        return None

    @classmethod
    def stable(cls, term: Term) -> Term:
        """A strict test forgives no rounding, which could lead into a branch where it is undefined."""
        test, then, otherwise = term.args
        if not isinstance(test, AtMost):
            return term
        return If(Below(*test.args[::-1], evaluate=False), otherwise, then, evaluate=False)

    @classmethod
    def value(cls, *x: Any) -> Array:
        return np.where(*x)

    @classmethod
    def adjoint(cls, weight: Array, i: int, y: Array, *x: Any) -> Array:
        return weight * (x[0] == (i == 1))

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        condition, then, otherwise = args
        first = write.wrap(then) if isinstance(then, If) else write(then)
        return f"{first} if {write(condition)} else {write(otherwise)}"

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        rows = [rf"{write(args[1])} & \text{{if }} {write(args[0])}"]
        while isinstance(args[2], If):
            args = args[2].args
            rows.append(rf"{write(args[1])} & \text{{if }} {write(args[0])}")
        last = r"+\infty" if args[2] == sp.oo else write(args[2])
        rows.append(rf"{last} & \text{{otherwise}}")
        return r"\begin{cases} " + r" \\ ".join(rows) + r" \end{cases}"

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return sp.Piecewise((args[1], args[0]), (args[2], True))


def is_constraint(term: Term) -> bool:
    """Whether the term is only ever 0 or ∞."""
    if getattr(term, "keeps_constraints", False):
        return all(map(is_constraint, sp.Add.make_args(term.args[0])))
    return isinstance(term, Indicator)


def times(factor: Term, term: Term) -> Term:
    """A product in which a constraint stays a constraint, as it does in the limit of a small factor."""
    if not term.has(Indicator) or factor.is_negative or factor.has(Indicator):
        return factor * term
    if variables(factor) and not factor.is_positive:
        return factor * term
    return sp.Add(*(t if is_constraint(t) else factor * t for t in sp.Add.make_args(term)))
