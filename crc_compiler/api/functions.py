"""Convex functions, as users hold them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.atoms.symbols import Term
from crc_compiler.cones.assembly import assemble
from crc_compiler.convex.function import Convex, Route
from crc_compiler.convex.implicit import Solving
from crc_compiler.errors import DataError, SolveError
from crc_compiler.frontend.cases import Bound, Cases
from crc_compiler.frontend.chain import Chain
from crc_compiler.frontend.model import Model, blaming_values
from crc_compiler.frontend.parameters import Setting
from crc_compiler.frontend.survey import Pick, Shown, survey
from crc_compiler.programs.program import Program
from crc_compiler.terms import printing


def as_numbers(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        raise DataError(f"{what} must be numbers, but is {str(value)[:60]!r}") from None
    if array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise DataError(f"{what} must be one finite number or a flat list of them, but is {str(value)[:60]}")
    return array.reshape(1, -1)


class ConvexFunction:
    """A convex function with symbolic parameters. Give their values as keywords.

    It prints in the language. A formula that holds for only part of the parameters' range ends in
    `for CONDITION`; calling the function with other values derives their own formula.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> g = crc.conjugate("a * d^2")
    >>> str(g), g(3, a=2)
    ('s^2/(4*a)', 1.125)
    """

    def __init__(self, model: Model, cases: Cases[Any], pick: Pick, pick_conjugate: Pick | None = None):
        self._model, self._cases, self._pick = model, cases, pick
        self._pick_conjugate = pick_conjugate or (lambda derived: pick(derived).conjugate)

    @cached_property
    def _shown(self) -> Shown:
        with blaming_values():
            return survey(self._model, self._cases, self._pick)

    def _bound(self, size: int, names: Any, values: dict[str, Any], lowered: bool = False) -> Bound[Any]:
        model, vector = self._model, bool(self._model.fear.x.dims)
        if size != 1 and not vector:
            raise DataError(
                f"this is a function of one number, but is given {size}; for a sum by entry, use sum(…), "
                f"and otherwise give '{model.fear.x.name}' the type 'vector'"
            )
        with blaming_values():
            bound_values = model.binder(values, Setting(size if vector else None, names)).bind(
                self._cases.inputs
            )
            return model.derive(
                self._cases, bound_values, lambda d: self._pick(d).lowered if lowered else self._pick(d)
            )

    def _instance(self, bound: Bound[Any], size: int, values: dict[str, Any]) -> tuple[Convex, Solving]:
        """The function of a vector of this size, and the evaluator that holds its parameters."""
        return self._pick(bound.derived), bound.evaluator()

    def _probe(self, point: Any, values: dict[str, Any]) -> tuple[float, Any]:
        names = list(point.keys()) if hasattr(point, "keys") else None
        array = as_numbers([point[name] for name in names] if names else point, "the point")
        bound = self._bound(array.size, names, values)
        function, evaluator = self._instance(bound, array.size, values)
        value, slope = function.probe(evaluator, array)
        if isinstance(chain := bound.derived, Chain) and chain.under_law:
            chain.under_law.warn_of_thin_tail(array if function is chain.regularizer else slope, evaluator)
        return float(value[0, 0]) + 0.0, slope[0] + 0.0 if np.ndim(point) or names else float(slope[0, 0])

    def __call__(self, point: Any, /, **values: Any) -> float:
        """The value; `inf` outside the domain."""
        return self._probe(point, values)[0]

    def subgradient(self, point: Any, /, **values: Any) -> Any:
        """A subgradient. For a regularizer at w, it is the worst disturbance."""
        value, slope = self._probe(point, values)
        if value == np.inf or not np.isfinite(slope).all():
            raise DataError(
                f"there is no subgradient at {point}: it lies outside the domain, or on a vertical edge"
            )
        return slope

    def conjugate(self) -> ConvexFunction:
        """The Legendre–Fenchel conjugate. That of a derived function is the stated one."""
        return type(self)(self._model, self._cases, self._pick_conjugate, self._pick)

    @property
    def has_formula(self) -> bool:
        """False when the function is shown as the optimisation that defines it."""
        return self._shown.function.has_formula

    @property
    def conditions(self) -> list[str]:
        """What the printed formula needs of the parameters, beyond their types and what was assumed.

        That is its `for` clause, and what the stated function needs in order to be convex.
        """
        return [printing.text(term) for term in (*self._shown.restrictions, *self._shown.requirements)]

    def to_cvxpy(self, x: Any, /, **values: Any) -> tuple[Any, list[Any]]:
        """An expression and constraints whose least value is the function at the affine cvxpy expression x.

        Minimise the expression or bound it from above, and add the constraints to the problem.
        """
        import cvxpy as cp

        from crc_compiler.programs import to_cvxpy

        x = x if isinstance(x, cp.Expression) else cp.Constant(as_numbers(x, "the point")[0])
        if not x.is_affine() or x.size != max(x.shape, default=1):
            raise DataError("to_cvxpy takes an affine cvxpy expression that is a number or a vector")
        function, evaluator = self._instance(self._bound(x.size, None, values, lowered=True), x.size, values)
        route, form = function.lowered
        if route is Route.CUTS:
            raise SolveError(
                f"{self} has no cone form: neither it nor its conjugate is built from linear, "
                "second-order, power "
                "and exponential cones; bound it by tangents from subgradient(), as fit does"
            )
        program = Program()
        program.linear.append(assemble(program, form, {function.x: program.variable(1, x.size)}, evaluator))
        unknowns = to_cvxpy.unknowns(program, x)
        return to_cvxpy.objective(program, unknowns), [
            to_cvxpy.constraint(b, unknowns) for b in program.blocks
        ]

    def sympy(self) -> Any:
        """A sympy expression, in which operations on vectors, such as `norm`, are undefined functions."""
        return printing.plain_sympy(self._shown.function.term)

    def _formula(self) -> Term:
        return self._shown.formula

    def latex(self) -> str:
        """The formula, for a document that loads amsmath and amssymb."""
        return printing.latex(self._formula())

    def __str__(self) -> str:
        return printing.text(self._formula())

    def __repr__(self) -> str:
        needs = " and ".join(map(printing.text, self._shown.requirements))
        return f"<ConvexFunction {self._shown.function.x.name} ↦ {self}{needs and ', given ' + needs}>"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"
