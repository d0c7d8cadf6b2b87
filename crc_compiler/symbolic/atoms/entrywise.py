"""Functions by entry that sympy lacks, or would rewrite in ways that are wrong or slow for arrays."""

from __future__ import annotations

from functools import reduce
from typing import Any, ClassVar

import numpy as np
import sympy as sp
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.symbolic.atoms import intervals
from crc_compiler.symbolic.atoms.base import Atom, Cones, Kind, Slope, Writer, bracketed
from crc_compiler.symbolic.atoms.elementary import Exp
from crc_compiler.symbolic.atoms.intervals import Interval
from crc_compiler.symbolic.atoms.symbols import Term, has_minus_sign, variables

_FEW_PARTS = 8  # of a maximum, up to which every pair is compared


class Abs(Atom):
    keyword, stands_for, homogeneous, numpy = "abs", sp.Abs, True, "np.abs({})"
    is_nonnegative, slopes = True, (Slope.WITH_SIZE,)
    value: ClassVar[Any] = staticmethod(np.abs)
    sympy = staticmethod(sp.Abs)

    @classmethod
    def build(cls, *arguments: Term) -> Term:
        return cls(*arguments)

    @classmethod
    def eval(cls, x: Term) -> Term:
        if x.is_extended_nonnegative:
            return x
        if x.is_extended_nonpositive:
            return -x
        factors = sp.Mul.make_args(-x if has_minus_sign(x) else x)
        scale = [f for f in factors if f.is_positive]
        rest = sp.Mul(*(f for f in factors if f not in scale))
        return None if rest == x else sp.Mul(*scale) * cls(rest)

    def _eval_power(self, exponent: Term) -> Term:
        return self.args[0] ** exponent if exponent.is_even else None

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return abs(x[0])

    @classmethod
    def derivative(cls, i: int, y: Array, *x: Any) -> Any:
        return np.sign(x[0])

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        size = cones.magnitude(args[0])
        return Max.epigraph(cones, size, -size)

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        return cp.abs(*x)

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return bracketed(write(args[0]), "|", "|")


class Extreme(Atom):
    repeats, homogeneous, slopes = True, True, (Slope.RISING,)
    direction: ClassVar[int]

    @classmethod
    def eval(cls, *parts: Term) -> Term:
        flat = [p for whole in parts for p in (whole.args if isinstance(whole, cls) else [whole])]
        # Among many parts, only those that differ by a number are compared.
        rivals: dict[Term, list[Term]] = {}
        for part in flat:
            kept = rivals.setdefault(part.as_coeff_Add()[1] if len(flat) > _FEW_PARTS else None, [])
            if not any(cls._beats(other, part) for other in kept):
                kept[:] = [*(other for other in kept if not cls._beats(part, other)), part]
        winners = sorted((part for kept in rivals.values() for part in kept), key=lambda p: not variables(p))
        if len(winners) == 1:
            return winners[0]
        return None if tuple(winners) == parts else cls(*winners)

    @classmethod
    def _beats(cls, one: Term, other: Term) -> bool:
        return one == other or bool((cls.direction * (one - other)).is_extended_nonnegative)

    def _eval_is_extended_nonnegative(self) -> bool | None:
        enough = any if self.direction > 0 else all
        return enough(part.is_extended_nonnegative for part in self.args) or None

    @classmethod
    def value(cls, *x: Any) -> Array:
        return reduce(np.maximum if cls.direction > 0 else np.minimum, x)

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        pick = max if cls.direction > 0 else min
        return intervals.between(pick(part.a for part in x), pick(part.b for part in x))

    @classmethod
    def adjoint(cls, weight: Array, i: int, y: Array, *x: Any) -> Array:
        chosen = x[i] == y
        if chosen.any():
            for later in x[i + 1 :]:
                chosen = chosen & (later != y)
        return weight * chosen

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return "\\" + cls.keyword + bracketed(", ".join(map(write, args)), r"\{", r"\}")


class Max(Extreme):
    keyword, direction, numpy = "max", 1, "np.maximum({}, {})"
    sympy = staticmethod(sp.Max)

    @property
    def ramp(self) -> Term:
        """x, if this is pos(x)."""
        return self.args[0] if self.args[1:] == (0,) else None

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        t = cones.new(*args)
        for part in args:
            cones.require(Kind.NONNEGATIVE, t - cones.above(part))
        return t

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        is_ramp = len(x) == 2 and isinstance(x[1], int) and x[1] == 0
        return cp.pos(x[0]) if is_ramp else cp.maximum(*x)

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return f"pos({write(args[0])})" if args[1:] == (0,) else super().text(write, *args)

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        return bracketed(write(args[0])) + "_{+}" if args[1:] == (0,) else super().latex(write, *args)


class Min(Extreme):
    keyword, direction, numpy = "min", -1, "np.minimum({}, {})"
    sympy = staticmethod(sp.Min)

    @classmethod
    def hypograph(cls, cones: Cones, *args: Term) -> Term:
        t = cones.new(*args)
        for part in args:
            cones.require(Kind.NONNEGATIVE, cones.below(part) - t)
        return t

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        return cp.minimum(*x)


class XLogX(Atom):
    """x·log(x), which is 0 at 0."""

    keyword, numpy = "xlogx", "-special.entr({})"

    @classmethod
    def eval(cls, x: Term) -> Term:
        if x.is_zero:
            return sp.S.Zero
        return x * sp.log(x) if x.is_number else None

    def fdiff(self, argindex: int = 1) -> Term:
        return sp.log(self.args[0]) + 1

    @classmethod
    def value(cls, *x: Any) -> Array:
        return special.xlogy(x[0], x[0])

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return RelEntr.enclosure(x[0], x[0].ctx.one)

    @classmethod
    def derivative(cls, i: int, y: Array, *x: Any) -> Any:
        return np.log(x[0]) + 1

    @classmethod
    def domain(cls, *args: Term) -> tuple[Term, ...]:
        return args

    @classmethod
    def expanded(cls, *args: Term) -> Term:
        return args[0] * sp.log(args[0])

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        return RelEntr.epigraph(cones, args[0], sp.S.One)

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        return -cp.entr(*x)

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        (x,) = args
        factor = write.wrap(x) if x.is_Add or x.could_extract_minus_sign() else write(x)
        return rf"{factor} \log {write.wrap(x)}"

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return sp.Piecewise((0, sp.Eq(args[0], 0)), (cls.expanded(*args), True))


class RelEntr(Atom):
    """x·log(x / y), which is 0 at x = 0 for y ≥ 0."""

    keyword, kinds, homogeneous = "rel_entr", ("entries", "entries"), True
    numpy, slopes = "special.rel_entr({}, {})", (Slope.ANY, Slope.FALLING)
    value = staticmethod(special.rel_entr)

    def fdiff(self, argindex: int = 1) -> Term:
        x, y = self.args
        return sp.log(x / y) + 1 if argindex == 1 else -x / y

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        mass = intervals.nonnegative(x[0])
        if mass == 0:
            return 0 * intervals.nonnegative(x[1])
        return mass * (intervals.log(mass) - intervals.log(x[1]))

    @classmethod
    def derivative(cls, i: int, y: Array, *x: Any) -> Any:
        ratio = np.where((x[0] == 0) & (x[1] == 0), 1, x[0] / x[1])
        return -ratio if i else np.log(ratio) + 1

    @classmethod
    def domain(cls, *args: Term) -> tuple[Term, ...]:
        return args

    @classmethod
    def expanded(cls, *args: Term) -> Term:
        return args[0] * sp.log(args[0]) - args[0] * sp.log(args[1])

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        t = cones.new(*args)
        cones.require(Kind.EXPONENTIAL, -t, cones.exact(args[0]), cones.below(args[1]))
        return t

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        return cp.rel_entr(*x)

    @classmethod
    def latex(cls, write: Writer, *args: Term) -> str:
        x, y = args
        factor = write.wrap(x) if x.is_Add or x.could_extract_minus_sign() else write(x)
        return rf"{factor} \log \frac{{{write.small(x)}}}{{{write.small(y)}}}"

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return sp.Piecewise((0, sp.Eq(args[0], 0)), (args[0] * sp.log(args[0] / args[1]), True))


class LogAddExp(Atom):
    """log(exp(a) + exp(b) + …), which does not overflow."""

    repeats, numpy, slopes = True, "np.logaddexp({}, {})", (Slope.RISING,)

    def _eval_derivative(self, x: Term) -> Term:
        # Written so that x appears once where it can, and may be isolated.
        first, *others = self.args
        shares = (1 / sp.Add(*(sp.exp(other - part) for other in self.args)) for part in others)
        return first.diff(x) + sp.Add(*((p - first).diff(x) * s for p, s in zip(others, shares, strict=True)))

    @classmethod
    def value(cls, *x: Any) -> Array:
        return reduce(np.logaddexp, x)

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return intervals.log(sum(map(intervals.exp, x)))

    @classmethod
    def derivative(cls, i: int, y: Array, *x: Any) -> Any:
        return np.exp(x[i] - y)

    @classmethod
    def expanded(cls, *args: Term) -> Term:
        return args[0] + sp.log(sp.Add(*(sp.exp(part - args[0]) for part in args)))

    @classmethod
    def epigraph(cls, cones: Cones, *args: Term) -> Term:
        t = cones.new(*args)
        cones.require(Kind.NONNEGATIVE, 1 - sp.Add(*(Exp.epigraph(cones, part - t) for part in args)))
        return t

    @classmethod
    def cvxpy(cls, cp: Any, *x: Any) -> Any:
        return cp.logistic(x[0]) + x[1] if len(x) > 1 else cp.logistic(x[0])

    @classmethod
    def cvxpy_arguments(cls, by_row: bool, *args: Term) -> tuple[Term, ...] | None:
        """log(exp(x) + exp(c)) is c + logistic(x − c)."""
        x, *others = sorted(args, key=lambda part: not variables(part))
        if len(others) != 1 or variables(others[0]):
            return None
        return (x,) if others[0] == 0 else (x - others[0], others[0])

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return sp.log(sp.Add(*map(sp.exp, args)))

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return write(cls.sympy(*args))

    latex = text
