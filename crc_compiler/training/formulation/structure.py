"""Finding in a regularizer or a penalty the parts that reduce to a function of one number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sympy as sp
from scipy import sparse

from crc_compiler import arrays
from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.bundle import General
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.functions.radial import DiagonalMetric, FullMetric, Radial
from crc_compiler.solvers.functions.separable import Separable
from crc_compiler.solvers.functions.tabulated import Tabulated
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, split_factor, symbols, variable, variables
from crc_compiler.symbolic.calculus import patterns
from crc_compiler.symbolic.canonical.cone_form import ConeForm
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.evaluation.probing import is_explicit
from crc_compiler.symbolic.expressions.algebra import leaves, summands
from crc_compiler.training.formulation.formulas import Compiled, Symbolic
from crc_compiler.training.formulation.scalars import PieceLayout, layout_of


@dataclass(frozen=True)
class ByEntry:
    """Σ body(t = xⱼ)."""

    body: Term
    t: Var


@dataclass(frozen=True)
class OfNorm:
    """body(t = ‖root·(weights·x)‖), with no root for a plain 2-norm."""

    body: Term
    t: Var
    weights: Term
    root: Term | None


Form = ByEntry | OfNorm


@lru_cache(maxsize=512)
def form_of(term: Term, x: Var) -> Form | None:
    """How a term reduces to a function of one number, if it does."""
    t = variable("t")
    if term == 0 or not x.dims or (shape(term) and leaves(term) == [x]):
        return ByEntry(term.xreplace({x: t}), t)
    found = patterns.as_profile(term, x, sums_too=True)
    if found and (isinstance(found.gauge, atoms.QuadNorm) or found.gauge.args[1:] == (2,)):
        weights, core = split_factor(found.gauge.args[0], frozenset([x]))
        root = atoms.Root(found.gauge.args[1]) if isinstance(found.gauge, atoms.QuadNorm) else None
        ridge = (
            weights == 1
            and root is None
            and split_factor(found.profile, frozenset([found.r]))[1] == found.r**2
        )
        if core == x and not ridge:
            return OfNorm(found.profile, found.r, weights, root)
    body = patterns.as_entry_function(term, x, t)
    return None if body is None else ByEntry(body, t)


def grouped(term: Term, x: Var) -> list[Term]:
    """The term as a sum of parts that each have a `Form`; the term alone if it has one, or they have not."""
    if form_of(term, x):
        return [term]
    groups: dict[Any, Term] = {}
    for part in summands(term):
        form = form_of(part, x)
        key = (form.weights, form.root) if isinstance(form, OfNorm) else type(form)
        groups[key] = groups.get(key, 0) + part
    return list(groups.values()) if all(form_of(part, x) for part in groups.values()) else [term]


def separately(term: Term, x: Var, lowered: Callable[[Term], ConeForm | None]) -> list[Symbolic] | None:
    """The parts of `grouped`, if there are several, and each has a cone form and so is convex."""
    parts = grouped(term, x)
    if len(parts) == 1:
        return None
    found = [Symbolic(part, (x,), form) for part in parts if (form := lowered(part))]
    return found if len(found) == len(parts) else None


def factors(term: Term, s: Var, by_row: frozenset[str]) -> list[tuple[Term, Term]] | None:
    """The term as Σ c·h(s), where only the non-negative c hold per-row values."""
    found = []
    for part in summands(term):
        outer, rest = split_factor(part, variables(part))
        base, power = rest.as_base_exp()
        inner = sp.S.One
        if any(symbol.name in by_row for symbol in symbols(rest)):
            if isinstance(base, atoms.Norm) and base.args[1] == power:
                inner, entry = split_factor(base.args[0], frozenset([s]))
                inner, rest = atoms.Abs(inner) ** power, atoms.Abs(entry) ** power
            elif isinstance(rest, atoms.Sum):
                inner, rest = split_factor(rest.args[0], frozenset([s]))
        if any(symbol.name in by_row for symbol in symbols(rest)) or not _is_never_negative(outer * inner):
            return None
        found.append((outer * inner, rest))
    return None if term.has(atoms.Indicator) else found


def _is_never_negative(constant: Term) -> bool:
    """sympy leaves the sign of a root open unless it knows that the root is real."""
    return all(
        factor.is_extended_nonnegative or (factor.is_Pow and factor.exp.is_integer is False)
        for factor in sp.Mul.make_args(constant)
    )


@dataclass(frozen=True)
class Recipe:
    """Makes a term's `Function` from its parameters' values, which may be those of any rows.

    `example` holds values that show every case: those of all rows, or of a few and the extremes.
    """

    symbolic: Symbolic
    columns: slice
    sizes: Array  # of the entries of the model that it takes
    height: Any
    floor: float = 0.0
    cone_size: float = 1.0
    form: Form | None = None
    layout: PieceLayout | None = None
    radii: list[float] = field(default_factory=list)  # the first rows' typical norm, which then serves all

    @classmethod
    def of(cls, symbolic: Symbolic, example: ConicEvaluator, **known: Any) -> Recipe:
        form = form_of(symbolic.term, *symbolic.arguments) if len(symbolic.arguments) == 1 else None
        layout = layout_of(form.body, form.t, example, rising=isinstance(form, OfNorm)) if form else None
        return cls(symbolic, form=form, layout=layout, **known)

    def function(self, evaluator: ConicEvaluator, factor: Array, rows: int = 1) -> Function:
        """`factor` multiplies the argument: units by entry, or directions by row."""
        term, form = self.symbolic.term, self.form
        known: dict[str, Any] = {
            "formula": Compiled(self.symbolic, evaluator, self.cone_size), "factor": factor, "rows": rows,
            "columns": self.columns, "sizes": self.sizes, "height": self.height, "floor": self.floor,
            "by_entry": bool(shape(term)),
        }  # fmt: skip
        if isinstance(form, ByEntry) and self.layout:
            return Separable(
                scalar=self.layout.in_numbers(evaluator, np.abs(factor[:1]) * self.sizes), **known
            )
        if isinstance(form, OfNorm) and (self.layout or rows == 1):
            metric = self._metric(form, evaluator, factor)
            radius = self._radius(metric)
            if 0 < radius < np.inf:
                profile = Compiled(Symbolic(form.body, (form.t,), self.symbolic.form), evaluator)
                radial = partial(Radial, metric=metric, profile=profile.value, radius=radius, **known)
                if self.layout:
                    return radial(scalar=self.layout.in_numbers(evaluator, radius))
                if (table := Tabulated(profile.gradient, radius)).is_finite:
                    return radial(scalar=table)
        finite = is_explicit(term) and not term.has(atoms.Indicator, atoms.Conjugate)
        return General(expands=finite and not shape(term), **known)

    def _metric(self, form: OfNorm, evaluator: ConicEvaluator, factor: Array) -> DiagonalMetric | FullMetric:
        weights = evaluator.thin(form.weights) if form.root is None else evaluator.value(form.weights)
        if sparse.issparse(weights):
            return DiagonalMetric(weights**2)
        if factor.shape[1] > 1 or weights.shape[1] == 1:  # a direction makes no difference to a norm
            weights = weights * np.abs(factor[:1]) * np.ones(len(self.sizes))
        if form.root is not None:
            weights = arrays.multiply(*arrays.aligned(evaluator.matrix(form.root), weights))
        return FullMetric(weights) if weights.ndim == 3 else DiagonalMetric(weights**2)

    def _radius(self, metric: DiagonalMetric | FullMetric) -> float:
        if not self.radii:
            total = metric.total(np.ones(metric.count) / metric.count)
            squares = total.diagonal if total.dense is None else total.dense.diagonal()
            self.radii.append(float(np.sqrt(np.mean(squares * self.sizes**2))) or 1.0)
        return self.radii[0]
