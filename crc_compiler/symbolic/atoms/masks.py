"""Constants with their zero or infinite entries set apart, so that a cone form has finite coefficients."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic.atoms.base import Atom, Writer
from crc_compiler.symbolic.atoms.symbols import Literal, Term, symbols


class Mask(Atom):
    """Finite, whatever its argument is."""

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return f"{cls.__name__.lower()}({write(args[0])})"


def _may_hold_zeros(weights: Term) -> bool:
    """A vector counts as positive even if it has zeros."""
    return any(s.dims and not (isinstance(s, Literal) and s.is_positive) for s in symbols(weights))


class Support(Mask):
    """Of constant weights: 1 where they are positive, and else 0."""

    numpy, is_nonnegative = "np.sign({})", True
    value: ClassVar[Any] = staticmethod(np.sign)

    @classmethod
    def eval(cls, weights: Term) -> Term:
        return None if _may_hold_zeros(weights) else sp.S.One


class Nonzero(Mask):
    """Constant weights, with 1 in place of 0."""

    numpy, is_positive = "np.where({0} > 0, {0}, 1)", True

    @classmethod
    def eval(cls, weights: Term) -> Term:
        return None if _may_hold_zeros(weights) else weights

    @classmethod
    def value(cls, *x: Any) -> Array:
        return np.where(x[0] > 0, x[0], 1.0)


class Infinite(Mask):
    """1 where its argument is infinite, and else 0."""

    numpy = "np.where(np.isinf({}), 1.0, 0.0)"

    @classmethod
    def value(cls, *x: Any) -> Array:
        return 1.0 * np.isinf(x[0])


class Finite(Mask):
    """Its argument, with 0 in place of ∞."""

    numpy = "np.nan_to_num({}, posinf=0, neginf=0)"

    @classmethod
    def value(cls, *x: Any) -> Array:
        return np.where(np.isinf(x[0]), 0.0, x[0])


class At(Mask):
    """At(p, edge): 1 in the rows where the parameter has this value, and else 0."""

    is_nonnegative = True

    @classmethod
    def value(cls, *x: Any) -> Array:
        return 1.0 * (x[0] == x[1])


class Off(At):
    """1 in the other rows."""

    @classmethod
    def value(cls, *x: Any) -> Array:
        return 1.0 * (x[0] != x[1])


class Except(Mask):
    """Except(p, edge, other): the parameter, with an ordinary value in place of the edge."""

    def _eval_is_positive(self) -> bool | None:
        return self.args[0].is_positive

    @classmethod
    def value(cls, *x: Any) -> Array:
        return np.where(x[0] == x[1], x[2], x[0])
