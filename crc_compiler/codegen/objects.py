"""The target that makes live cvxpy objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cvxpy
import numpy

from crc_compiler.arrays import Array, dense
from crc_compiler.atoms.symbols import Term, Var, shape, symbols
from crc_compiler.codegen.helpers import formulas
from crc_compiler.codegen.quantity import Quantity
from crc_compiler.errors import DataError
from crc_compiler.terms.evaluate import Evaluator
from crc_compiler.terms.printing import text


@dataclass(frozen=True)
class Parameters:
    """The values that are cvxpy's parameters, or follow from them."""

    names: frozenset[str] = frozenset()
    given: Mapping[str, Any] = field(default_factory=dict)  # the caller's own expressions
    now: Callable[[], Evaluator | None] = lambda: None  # at their present values, if all have one


@dataclass
class Objects:
    """`by_row` names the values of the evaluator that have one entry for each of `rows`."""

    evaluator: Evaluator
    rows: int = 1
    by_row: frozenset[str] = frozenset()
    parameters: Parameters = Parameters()
    constraints: list[Any] = field(default_factory=list)
    _names: Counter[str] = field(default_factory=Counter)

    cp: Any = cvxpy
    np: Any = numpy
    helpers: Any = formulas

    def _is_by_row(self, term: Term) -> bool:
        return any(symbol.name in self.by_row for symbol in symbols(term))

    def _laid_out(self, term: Term, value: Array, rank: int) -> Any:
        if numpy.isnan(value).any():
            raise DataError(f"{text(term)} is undefined at these parameter values; give others")
        if rank == 1 == len(shape(term)):
            value = numpy.broadcast_to(value, (len(value), self.length(shape(term)[0])))
        if self._is_by_row(term):
            value = numpy.broadcast_to(value, (self.rows, *value.shape[1:]))
            return (value if rank else value[:, 0]) * 1.0
        return value[0] * 1.0 if rank else float(value.item())

    def constant(self, term: Term, signed: bool = False) -> Quantity:
        rank = len(shape(term))
        value = self._laid_out(term, self.evaluator.value(term), rank)
        if self.has_parameters(term):
            value = self._parameter(
                term, value, signed, lambda now: self._laid_out(term, now.value(term), rank)
            )
        return Quantity(value, rank, self._is_by_row(term))

    def matrix(self, term: Term) -> Quantity:
        rank = self.evaluator.matrix(term).ndim - 1

        def value(evaluator: Evaluator) -> Any:
            found = evaluator.matrix(term)
            return self._laid_out(term, dense(found) if found.ndim - 1 < rank else found, rank)

        code = value(self.evaluator)
        if self.has_parameters(term):
            if rank == 2 and self._is_by_row(term):
                raise DataError(
                    f"{text(term)} is a matrix for each row, so it takes numbers and no cp.Parameter"
                )
            code = self._parameter(term, code, False, value)
        return Quantity(code, rank, self._is_by_row(term))

    def _parameter(self, term: Term, example: Any, signed: bool, value: Callable[[Evaluator], Any]) -> Any:
        """The caller's own parameter if it will do. Any function of parameters is a new one, as DPP needs."""
        sign = 0 if not signed else 1 if numpy.all(example >= 0) else -1
        own = self.parameters.given.get(term.name) if isinstance(term, Var) else None
        fits = isinstance(own, cvxpy.Parameter) and own.shape == numpy.shape(example)
        if own is not None and fits and (not sign or (own.is_nonneg() if sign > 0 else own.is_nonpos())):
            return own

        def now() -> Any:
            if (evaluator := self.parameters.now()) is None:
                return None
            found = value(evaluator)
            if not numpy.isfinite(found).all() or numpy.any(sign * found < 0):
                fault = "infinite" if numpy.isinf(found).any() else "of another sign than it was derived for"
                raise DataError(
                    f"{text(term)} is {fault} at the parameters' present values; for these, call to_cvxpy "
                    "again with numbers"
                )
            return found

        attributes = {"nonneg" if sign > 0 else "nonpos": True} if sign else {}
        return cvxpy.CallbackParam(now, numpy.shape(example), name=text(term), **attributes)

    def length(self, dim: Term) -> int:
        return self.evaluator.length(dim)

    def may_be_infinite(self, term: Term) -> bool:
        value = self.evaluator.matrix(term) if len(shape(term)) == 2 else self.evaluator.value(term)
        if (infinite := bool(numpy.isinf(value).any())) and self.has_parameters(term):
            raise DataError(f"{text(term)} is infinite here, so it takes numbers and no cp.Parameter")
        return infinite

    def has_parameters(self, term: Term) -> bool:
        return any(symbol.name in self.parameters.names for symbol in symbols(term))

    def without_parameters(self, x: Any) -> Any:
        if not x.parameters():
            return x
        # cvxpy must still know the sign, for whatever takes this as its argument.
        bound = self.variable("u", x.shape, nonneg=x.is_nonneg())
        self.require(bound == x if x.is_affine() else x <= bound if x.is_convex() else bound <= x)
        return bound

    def variable(self, name: str, size: tuple[Any, ...], **attributes: bool) -> Any:
        self._names[name] += 1
        number = str(self._names[name]) * (self._names[name] > 1)
        return cvxpy.Variable(size, name=name + number, **attributes)

    def named(self, name: str, code: Any) -> Any:
        return code

    def require(self, constraint: Any) -> None:
        self.constraints.append(constraint)
