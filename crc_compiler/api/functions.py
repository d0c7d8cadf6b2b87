"""Convex functions, as users hold them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from crc_compiler.derivation.cases import Bound, Cases
from crc_compiler.derivation.chain import DualityChain
from crc_compiler.derivation.validity import Pick, Shown, shown_formula
from crc_compiler.errors import DataError
from crc_compiler.language.binding import ParameterBinder, Setting
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.language.stated import CheckedFunction
from crc_compiler.symbolic import printing
from crc_compiler.symbolic.atoms.symbols import Term
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.conjugate.values import value_at
from crc_compiler.symbolic.evaluation.evaluator import Unbracketed

if TYPE_CHECKING:
    from crc_compiler.modelling.embedding import Embedding, Instance
    from crc_compiler.modelling.quantity import Quantity

# A public call and its arguments, which make an object again. Derivations hold locks and closures, and
# number their variables by process, so copies and pickles keep this instead.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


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

    `crc.conjugate`, `Spec.regularizer` and `Spec.discount` give one; do not call the constructor.

    It prints in the language. A formula that holds for only part of the parameters' range ends in
    `for CONDITION`; calling the function with other values derives their own formula.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> g = crc.conjugate("a * d^2")
    >>> str(g), g(3, a=2)
    ('s^2/(4*a)', 1.125)
    """

    def __init__(
        self,
        recipe: Recipe,
        checked: CheckedFunction,
        cases: Cases[Any],
        pick: Pick,
        pick_conjugate: Pick | None = None,
    ):
        self._recipe, self._checked, self._cases, self._pick = recipe, checked, cases, pick
        self._pick_conjugate = pick_conjugate or (lambda derived: pick(derived).conjugate)

    def __reduce__(self) -> Recipe:
        return self._recipe

    @cached_property
    def _shown(self) -> Shown:
        with blaming_values():
            return shown_formula(self._checked, self._cases, self._pick)

    def _bound(self, setting: Setting, values: dict[str, Any]) -> tuple[Bound[Any], frozenset[str]]:
        """The derivation at these values, and the names of those that go by row."""
        checked = self._checked
        if not checked.uncertainty.x.dims:
            if setting.features != 1:
                raise DataError(
                    f"this is a function of one number, but is given {setting.features}; for a sum by entry, "
                    f"use sum(…), and otherwise give '{checked.uncertainty.x.name}' the type 'vector'. "
                    "In cvxpy, a column such as x[:, None] gives a value for each entry"
                )
            setting = replace(setting, features=None)
        with blaming_values():
            binder = ParameterBinder(checked, values, setting)
            return self._cases.at(binder.bind(self._cases.inputs), self._pick), frozenset(binder.per)

    def _instance(
        self, bound: Bound[Any], size: int, values: dict[str, Any]
    ) -> tuple[Convex, ConicEvaluator]:
        """The function of a vector of this size, and the evaluator that holds its parameters."""
        return self._pick(bound.derived), bound.evaluator()

    def _probe(self, point: Any, values: dict[str, Any]) -> tuple[float, Any]:
        names = list(point.keys()) if hasattr(point, "keys") else None
        array = as_numbers([point[name] for name in names] if names else point, "the point")
        bound, _ = self._bound(Setting(array.size, names), values)
        function, evaluator = self._instance(bound, array.size, values)
        value, slope = value_at(function, evaluator, array)
        if isinstance(chain := bound.derived, DualityChain) and chain.under_law:
            chain.under_law.require_accurate(array if function is chain.regularizer else slope, evaluator)
        return float(value[0, 0]) + 0.0, slope[0] + 0.0 if np.ndim(point) or names else float(slope[0, 0])

    def __call__(self, point: Any, /, **values: Any) -> float:
        """The value at a point.

        Parameters
        ----------
        point : number, array of shape (n,) or mapping
            A mapping gives the entries by name.
        **values
            The parameters' values.

        Returns
        -------
        float
            `inf` outside the domain.

        Raises
        ------
        DataError
            If the point is not finite or has the wrong size, or a value is unknown, missing or out of range.
        SolveError
            If the function's value could not be bracketed.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.conjugate("a * d^2")(4, a=2)  # s²/(4a)
        2.0
        """
        return self._probe(point, values)[0]

    def subgradient(self, point: Any, /, **values: Any) -> Any:
        """A subgradient. For a regularizer at w, it is the worst disturbance.

        Parameters
        ----------
        point, **values
            As for calling the function.

        Returns
        -------
        float or ndarray of shape (n,)
            A float if the point is a number.

        Raises
        ------
        DataError
            If the point lies outside the domain or on a vertical edge, or it or a value is faulty.
        SolveError
            If the function's value could not be bracketed.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> g = crc.compile("discount f(d) = indicator(norm(d) <= 0.5)").regularizer
        >>> g.subgradient([3, 4]).round(2).tolist()
        [0.3, 0.4]
        """
        value, slope = self._probe(point, values)
        if value == np.inf or not np.isfinite(slope).all():
            raise DataError(
                f"there is no subgradient at {point}: it lies outside the domain, or on a vertical edge"
            )
        return slope

    def conjugate(self) -> ConvexFunction:
        """The Legendre–Fenchel conjugate.

        Returns
        -------
        ConvexFunction
            That of a derived function is the stated one.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> g = crc.conjugate("a * d^2")
        >>> print(g, g.conjugate())
        s^2/(4*a) a*d^2
        """
        recipe = (ConvexFunction.conjugate, (self,))
        return type(self)(recipe, self._checked, self._cases, self._pick_conjugate, self._pick)

    @property
    def has_formula(self) -> bool:
        """False when the function is shown as the optimisation that defines it. It still evaluates.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.conjugate("a * d^2").has_formula
        True
        """
        return self._shown.function.has_formula

    @property
    def conditions(self) -> list[str]:
        """What the printed formula needs of the parameters, beyond their types and what was assumed.

        That is its `for` clause, and what the stated function needs in order to be convex.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.conjugate("max(a * d, b * d)").conditions
        ['a < b']
        """
        return [printing.text(term) for term in (*self._shown.restrictions, *self._shown.requirements)]

    def to_cvxpy(self, x: Any, /, **values: Any) -> tuple[Any, list[Any]]:
        """The function at a cvxpy expression. Minimise it or bound it from above; never maximise it.

        Parameters
        ----------
        x : cvxpy expression or array
            Affine. A matrix is one point a row; a single column is refused as ambiguous.
        **values
            The parameters' values: numbers, or `cp.Parameter`s. With a matrix, those that are `per row` may
            have a value for each row.

        Returns
        -------
        expression : cvxpy expression
            Convex: a number, or a vector with a value for each row. Its least value is the function's.
        constraints : list
            To be added to the problem.

        Raises
        ------
        DataError
            If x is not affine, or a value is missing or out of range. Solving raises it too, if a
            `cp.Parameter` has moved to where this formula does not hold.
        SolveError
            If the function has no cone form.

        Examples
        --------
        >>> import cvxpy as cp
        >>> import crc_compiler as crc
        >>> g = crc.conjugate("indicator(norm(d, 1) <= r)")
        >>> print(g.to_cvxpy(cp.Variable(3, name="s"), r=2)[0])
        2.0 * norm_inf(s)
        """
        point, values = self._possible(self._point(x), values)
        return self._embedding(point, values).form(point)

    def perspective(self, x: Any, scale: Any, /, **values: Any) -> tuple[Any, list[Any]]:
        """scale·f(x / scale), which is convex in both, and at a scale of 0 is its limit.

        Parameters
        ----------
        x, **values
            As for `to_cvxpy`.
        scale : cvxpy expression or number
            Affine: one number, or one for each row of a matrix. The constraints keep it from being negative.

        Returns
        -------
        expression, constraints
            As for `to_cvxpy`.

        Raises
        ------
        DataError, SolveError
            As for `to_cvxpy`.

        Examples
        --------
        >>> import cvxpy as cp
        >>> import crc_compiler as crc
        >>> scale = cp.Variable()
        >>> value, constraints = crc.conjugate("d^2 / 4").perspective(3, scale)
        >>> print(round(cp.Problem(cp.Minimize(value + scale), constraints).solve("CLARABEL"), 4))
        6.0
        """
        from crc_compiler.modelling import embedding
        from crc_compiler.modelling.quantity import Quantity

        point, scale = self._point(x), embedding.expression(scale, "the scale")
        embedding.require_affine(scale, "the scale", "pass a variable, and bound that by a constraint")
        if scale.size != 1 and not (point.by_row and scale.shape == point.code.shape[:1]):
            raise DataError(
                f"the scale must be one number, or a vector with one for each row of a matrix, but has shape "
                f"{scale.shape}, beside a point of shape {point.code.shape}"
            )
        if not (scale.variables() or scale.parameters() or scale.is_nonneg()):
            raise DataError(f"the scale must be 0 or more, but is {scale.value.min():g}")
        factor = (
            Quantity(scale, 0, True) if scale.size > 1 else Quantity(scale.sum() if scale.ndim else scale)
        )
        point, values = self._possible(point, values)
        value, constraints = self._embedding(point, values).form(point, factor)
        return value, constraints if scale.is_nonneg() else [*constraints, scale >= 0]

    def _point(self, x: Any) -> Quantity:
        from crc_compiler.modelling import embedding

        embedding.require_affine(x := embedding.expression(x, "the point"), "the point")
        return self._laid_out(x)

    def _possible(self, x: Quantity, values: dict[str, Any]) -> tuple[Quantity, dict[str, Any]]:
        """The entries that count, and the values for them."""
        return x, values

    def _laid_out(self, x: Any) -> Quantity:
        from crc_compiler.modelling.quantity import Quantity

        if not self._checked.uncertainty.x.dims:
            if x.ndim == 2 and x.shape[1] == 1:
                return Quantity(x[:, 0], 0, True)
            return Quantity(x.sum() if x.ndim else x) if x.size == 1 else Quantity(x, 1, x.ndim == 2)
        if x.ndim == 2 and x.shape[0] > x.shape[1] == 1:
            raise DataError(
                f"a matrix of shape {x.shape} could be one vector, or so many points of one entry; pass "
                "x[:, 0] for one vector, or one row at a time"
            )
        return Quantity(x if x.ndim else x.reshape((1,), order="C"), 1, x.ndim == 2)

    def _embedding(self, x: Quantity, values: dict[str, Any]) -> Embedding:
        from crc_compiler.modelling.embedding import Embedding

        setting = Setting(x.code.shape[-1] if x.rank else 1, rows=x.code.shape[0] if x.by_row else None)
        for name, parameter in self._checked.parameters.items():
            is_flat = getattr(values.get(name), "shape", ()) == (setting.rows,) == (setting.features,) != (1,)
            if x.by_row and is_flat and parameter.per == "row" and parameter.symbol.dims:
                raise DataError(
                    f"'{name}' must have the matrix's shape {x.code.shape}, since a flat one could go by "
                    "rows or by entries"
                )
        return Embedding(self._checked, partial(self._at, setting), values)

    def _at(self, setting: Setting, values: dict[str, Any]) -> Instance:
        from crc_compiler.modelling.embedding import Instance

        bound, by_row = self._bound(setting, values)
        function, evaluator = self._instance(bound, setting.features or 1, values)
        if not by_row and (not function.has_formula or function.term.has(-sp.oo)):
            with suppress(Unbracketed):
                if function.probe(evaluator, np.zeros((1, setting.features or 1)))[0].item() == -np.inf:
                    raise DataError(
                        "at these values the function is -inf, because its conjugate is nowhere finite, as "
                        "for an empty set; check the order of any bounds"
                    )
        return Instance(function, evaluator, bound, by_row)

    def sympy(self) -> Any:
        """The formula in sympy.

        Returns
        -------
        sympy expression
            Operations on vectors, such as `norm`, are undefined functions in it.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> print(crc.conjugate("a * d^2").sympy())
        s**2/(4*a)
        """
        return printing.plain_sympy(self._shown.function.term)

    def _formula(self) -> Term:
        return self._shown.formula

    def latex(self) -> str:
        r"""The formula in LaTeX.

        Returns
        -------
        str
            For math mode, in a document that loads amsmath and amssymb.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> print(crc.conjugate("a * d^2").latex())
        \frac{s^{2}}{4\, a}
        """
        return printing.latex(self._formula())

    def __str__(self) -> str:
        return printing.text(self._formula())

    def __repr__(self) -> str:
        needs = " and ".join(map(printing.text, self._shown.requirements))
        return f"<ConvexFunction {self._shown.function.x.name} ↦ {self}{needs and ', given ' + needs}>"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"
