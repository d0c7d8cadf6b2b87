"""Cone forms and constant terms as Python source.

The source calls the helpers of `api/standalone.py`, and reads parameters from a mapping `p`, so a
user's name only ever appears inside a string. Arrays have a leading row axis, as in `atoms/arrays.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler import atoms
from crc_compiler.atoms.symbols import Literal, Term, Var, shape, split_factor, symbols, variables
from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.terms.evaluate import Evaluator, NotNumeric

_CONES = {
    Kind.ZERO: "zero",
    Kind.NONNEGATIVE: "nonnegative",
    Kind.HYPOT: "hypot",
    Kind.NORM: "second_order",
    Kind.EXPONENTIAL: "exponential",
    Kind.POWER: "power",
}


class Unprintable(Exception):
    """A constant that takes a numerical search or a quadrature. Its argument is the term."""


def string(text: str) -> str:
    written = repr(text)
    return written if '"' in text or "'" in text else f'"{written[1:-1]}"'


def numbers(value: Any) -> str:
    """A number, or nested lists of them."""
    if np.ndim(value):
        return f"[{', '.join(map(numbers, value))}]"
    written = repr(float(value) + 0.0).removesuffix(".0")
    return written.replace("inf", "np.inf").replace("nan", "np.nan")


@dataclass
class Printer:
    names: dict[Var, str] = field(default_factory=dict)  # the source of symbols that are not read from `p`
    widths: Mapping[Term, str] = field(default_factory=dict)  # lengths that the form's argument sets

    def form(self, form: ConeForm, rows: str) -> list[str]:
        """The body of a function that returns the form's value and its constraints."""
        lines = [f"cones = Cones({rows})"]
        for i, z in enumerate(form.variables, 1):
            self.names[z] = f"t{i}"
            lines.append(f"t{i} = cones.variable({self.length(z.dims[0]) if z.dims else ''})")
        for cone in form.cones:
            parts = [self.affine(part, cone.kind is Kind.ZERO) for part in cone.parts]
            parts += [] if cone.alpha is None else [f"alpha={self.constant(cone.alpha)}"]
            lines.append(f"cones.{_CONES[cone.kind]}({', '.join(parts)})")
        value = [self.affine(form.value), *map(self.affine, form.squares)]
        squares = f", squares=[{', '.join(value[1:])}]" if form.squares else ""
        return [*lines, f"return cones.result({value[0]}{squares})"]

    def length(self, dim: Term) -> str:
        return self.widths.get(dim) or (str(dim) if dim.is_Integer else f"count({self.constant(dim)})")

    def affine(self, term: Term, equation: bool = False) -> str:
        if not variables(term) or isinstance(term, Var):
            return self.constant(term)
        if term.is_Add:
            return _sum([self.affine(part, equation) for part in term.args])
        free = ", free=True" * equation
        if term.is_Mul:
            factor, rest = split_factor(term, variables(term))
            inner = self.affine(rest, equation)
            if factor.is_Number and factor.is_finite:
                return _scaled(factor, f"({inner})" if rest.is_Add else inner)
            sign = -1 if factor.could_extract_minus_sign() else 1
            return _scaled(sign, f"cones.times({self.constant(sign * factor)}, {inner}{free})")
        if isinstance(term, atoms.Product):
            return f"cones.product({self.matrix(term.args[0])}, {self.affine(term.args[1], equation)}{free})"
        if isinstance(term, atoms.Stack):
            return f"stack({', '.join(self.affine(part, equation) for part in term.args)})"
        return self._linear(term, self.affine(term.args[0], equation))

    def _linear(self, term: Term, x: str) -> str:
        """The maps that are written alike for numbers and for cvxpy expressions."""
        if isinstance(term, atoms.Sum):
            return f"total({x})"
        where = [self.length(position) for position in term.args[1:]]
        if isinstance(term, atoms.Embed):
            return f"embed({x}, {', '.join(where)})"
        x = x if isinstance(term.args[0], Var) else f"({x})"
        if isinstance(term, atoms.Slice):
            return f"{x}[:, {where[0]}:{where[1]}]"
        return f"{x}[:, {where[0]}]" if shape(term) else f"{x}[:, [{where[0]}]]"

    def matrix(self, term: Term) -> str:
        """A constant matrix, which may be held as its diagonal."""
        if isinstance(term, Var) and not isinstance(term, Literal):
            return f"p[{string(term.name)}]"
        if isinstance(term, atoms.Diag) and len(shape(term)) == 2:
            return self.constant(term.args[0])
        if isinstance(term, atoms.Root | atoms.Transpose):
            return f"{'root' if isinstance(term, atoms.Root) else 'transpose'}({self.matrix(term.args[0])})"
        return self.constant(term)

    def constant(self, term: Term) -> str:
        if term in self.names:
            return self.names[term]
        if isinstance(term, Literal):
            return f"np.array([{numbers(term.array)}], float)"
        if isinstance(term, Var | atoms.Root | atoms.Diag) and len(shape(term)) == 2:
            return f"in_full({self.matrix(term)})"
        if isinstance(term, Var):
            return self.matrix(term)
        if not symbols(term) and not shape(term):
            try:
                return numbers(Evaluator({}).value(term).item())
            except NotNumeric:
                raise Unprintable(term) from None
        if isinstance(term, atoms.Opaque | atoms.Binder | atoms.Generated):
            raise Unprintable(term)
        return self._whole(term) if hasattr(term, "dims") else self._by_entry(term)

    def _whole(self, term: Term) -> str:
        if isinstance(term, atoms.QuadNorm):
            return self.constant(atoms.Norm(atoms.Product(atoms.Root(term.args[1]), term.args[0]), 2))
        if isinstance(term, atoms.Sum | atoms.Entry | atoms.Slice | atoms.Embed):
            return self._linear(term, self.constant(term.args[0]))
        parts = [self.constant(part) for part in term.args]
        if isinstance(term, atoms.Product) and len(shape(term)) == 1:
            return f"apply({self.matrix(term.args[0])}, np.atleast_2d({parts[1]}))"
        if isinstance(term, atoms.Product):
            return f"np.matmul({parts[0]}, {parts[1]})"
        if isinstance(term, atoms.Stack) and len(shape(term)) == 2:
            return f"np.stack(np.broadcast_arrays({', '.join(parts)}), axis=1)"
        if isinstance(term, atoms.Stack):
            return f"stack({', '.join(parts)})"
        return _call(term, parts)

    def _by_entry(self, term: Term) -> str:
        def operand(part: Term, tight: bool = False) -> str:
            source = self.constant(part)
            if len(shape(term)) == 2 and symbols(part) and not shape(part):
                return f"({source})[:, :, None]"
            compound = symbols(part) and (part.is_Add or part.is_Mul or part.is_Pow)
            return f"({source})" if tight and (compound or source[0] == "-") else source

        if term.is_Add:
            return _sum([operand(part) for part in term.args])
        if term.is_Mul:
            factor, rest = term.as_coeff_Mul()
            if factor != 1 and factor.is_finite:
                return _scaled(factor, operand(rest, rest.is_Add))
            return reduce("multiply({}, {})".format, map(operand, term.args))
        if term.is_Pow and term.exp == sp.S.Half:
            return f"np.sqrt({operand(term.base)})"
        if term.is_Pow:
            base = operand(term.base, True)
            return f"1 / {base}" if term.exp == -1 else f"{base} ** {operand(term.exp, True)}"
        return _call(term, [operand(part) for part in term.args])


def _call(term: Term, parts: list[str]) -> str:
    atom = atoms.atom_of(term)
    if not atom.numpy:
        raise Unprintable(term)
    return atom.source(*parts)


def _sum(parts: list[str]) -> str:
    first, *others = sorted(parts, key=lambda part: part[0] == "-")
    return first + "".join(f" - {part[1:]}" if part[0] == "-" else f" + {part}" for part in others)


def _scaled(factor: Any, source: str) -> str:
    return source if factor == 1 else f"-{source}" if factor == -1 else f"{numbers(factor)} * {source}"
