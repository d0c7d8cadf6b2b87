"""Convex functions, as users hold them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.cones.program import Program
from crc_compiler.convex.function import Convex, Route
from crc_compiler.convex.implicit import Solving
from crc_compiler.errors import DataError, SolveError
from crc_compiler.frontend.cases import Cases
from crc_compiler.frontend.model import Model, blaming_values
from crc_compiler.frontend.parameters import Setting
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

    >>> import crc_compiler as crc
    >>> g = crc.conjugate("a * d^2")
    >>> str(g), g(3, a=2)
    ('s^2/(4*a)', 1.125)
    """

    def __init__(self, model: Model, cases: Cases[Any], pick: Callable[[Any], Convex]):
        self._model, self._cases, self._pick = model, cases, pick

    @cached_property
    def _shown(self) -> Convex:
        with blaming_values():
            return self._pick(self._model.derive(self._cases, self._model.generic({}), self._pick).derived)

    def _at(
        self, size: int, names: Any, values: dict[str, Any], lowered: bool = False
    ) -> tuple[Convex, Solving]:
        model, vector = self._model, bool(self._shown.x.dims)
        if size != 1 and not vector:
            raise DataError(
                f"this is a function of one number, but is given {size}; for a sum by entry, use sum(…)"
            )
        with blaming_values():
            bound_values = model.binder(values, Setting(size if vector else None, names)).bind(
                self._cases.inputs
            )
            bound = model.derive(
                self._cases, bound_values, lambda d: self._pick(d).lowered if lowered else self._pick(d)
            )
        return self._pick(bound.derived), bound.evaluator()

    def _probe(self, point: Any, values: dict[str, Any]) -> tuple[float, Any]:
        names = list(point.keys()) if hasattr(point, "keys") else None
        array = as_numbers([point[name] for name in names] if names else point, "the point")
        function, evaluator = self._at(array.size, names, values)
        value, slope = evaluator.gradient(function.term, {function.x: array}, function.x)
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
        return ConvexFunction(self._model, self._cases, lambda derived: self._pick(derived).conjugate)

    @property
    def has_formula(self) -> bool:
        """False when the function is shown as the optimisation that defines it."""
        return self._shown.has_formula

    def to_cvxpy(self, x: Any, /, **values: Any) -> tuple[Any, list[Any]]:
        """An expression and constraints whose least value is the function at the affine cvxpy expression x.

        Minimise the expression or bound it from above, and add the constraints to the problem.
        """
        import cvxpy as cp

        from crc_compiler.cones import to_cvxpy

        x = x if isinstance(x, cp.Expression) else cp.Constant(as_numbers(x, "the point")[0])
        if not x.is_affine() or x.size != max(x.shape, default=1):
            raise DataError("to_cvxpy takes an affine cvxpy expression that is a number or a vector")
        function, evaluator = self._at(x.size, None, values, lowered=True)
        route, form = function.lowered
        if route is Route.CUTS:
            raise SolveError(
                f"{self} has no cone form: neither it nor its conjugate is built from linear, "
                "second-order, power "
                "and exponential cones; bound it by tangents from subgradient(), as fit does"
            )
        program = Program()
        program.linear.append(program.add(form, {function.x: program.variable(1, x.size)}, evaluator))
        unknowns = to_cvxpy.unknowns(program, x)
        return to_cvxpy.objective(program, unknowns), [
            to_cvxpy.constraint(b, unknowns) for b in program.blocks
        ]

    def sympy(self) -> Any:
        """A sympy expression, in which operations on vectors, such as `norm`, are undefined functions."""
        return printing.plain_sympy(self._shown.term)

    def latex(self) -> str:
        return printing.latex(self._shown.term)

    def __str__(self) -> str:
        return printing.text(self._shown.term)

    def __repr__(self) -> str:
        return f"<ConvexFunction {self._shown.x.name} ↦ {self}>"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"
