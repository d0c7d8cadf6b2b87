"""Functions that are defined by an optimisation, or by a procedure. The evaluator computes them itself."""

from __future__ import annotations

from typing import Any

import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic.atoms.base import Atom, Writer
from crc_compiler.symbolic.atoms.intervals import Interval
from crc_compiler.symbolic.atoms.symbols import Shape, Term, Var, shape, symbols, variable


class Binder(Atom):
    """Its second argument is a variable that is local to its first."""

    @property
    def bound(self) -> Term:
        return self.args[1]

    @property
    def by_entry(self) -> bool:
        """Whether each entry of the result has an optimisation of its own."""
        return bool(shape(self))

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        """A sketch, by which spellings are compared. `presentation` gives the form that parses."""
        return f"min({write(args[0])} for {write(args[1])})"


class Minimize(Binder):
    """Minimize(body, variable); by entry if the body is a vector. A positive variable stays positive."""

    keeps_constraints = True

    @classmethod
    def eval(cls, body: Term, bound: Term) -> Term:
        return None if bound in symbols(body) else body

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])


class Conjugate(Binder):
    """Conjugate(body, x, s) = sup ⟨s, x⟩ − body; by entry if x is a scalar."""

    @property
    def dims(self) -> Shape:
        return () if shape(self.bound) else max(shape(self.args[0]), shape(self.args[2]), key=len)


def conjugate_at(s: Term, f: Term, x: Var, name: str = "z") -> Term:
    """f*(s) by its definition, with a variable of its own in place of x."""
    z = variable(name, x.dims)
    return Conjugate(f.xreplace({x: z}), z, s)


class Group(Atom):
    """Its argument, held together where sympy would spread it over what surrounds it."""

    homogeneous, numpy = True, "({})"

    @classmethod
    def eval(cls, x: Term) -> Term:
        return x if isinstance(x, Atom) or not x.args else None

    def fdiff(self, argindex: int = 1) -> Term:
        return sp.S.One

    @classmethod
    def stable(cls, term: Term) -> Term:
        return term.args[0]

    @classmethod
    def expanded(cls, *args: Term) -> Term:
        return args[0]

    sympy = expanded

    @classmethod
    def enclosure(cls, *x: Any) -> Interval:
        return x[0]

    @classmethod
    def text(cls, write: Writer, *args: Term) -> str:
        return write(args[0])

    latex = text


class Opaque(Atom):
    """Opaque(term, label): computed as `term`, but shown as `label` and never taken apart."""

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])

    @classmethod
    def stable(cls, term: Term) -> Term:
        return term.args[0]

    @classmethod
    def sympy(cls, *args: Term) -> Term:
        return args[1]


class Generated(Atom):
    """An array that a law makes from its arguments: quadrature nodes, their weights, or seeded draws."""

    @classmethod
    def value(cls, *x: Any) -> Array:
        raise NotImplementedError
