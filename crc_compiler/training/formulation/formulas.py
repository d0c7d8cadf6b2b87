"""Terms behind the interface that solvers know as `Formula`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.program import ConeProgram
from crc_compiler.resources import check_time
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, subterms, variable
from crc_compiler.symbolic.canonical.assembly import assemble
from crc_compiler.symbolic.canonical.cone_form import ConeForm
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.evaluation.evaluator import Unbracketed

_CELLS_AT_ONCE = 1 << 19  # of the rows' outcomes
_COEFFICIENTS_AN_ENTRY = 4


@dataclass(frozen=True)
class Symbolic:
    """A convex term, its cone form, and its conjugate where a search or less evaluates that.

    A second argument takes the last entry of x.
    """

    term: Term
    arguments: tuple[Var, ...]
    form: ConeForm
    conjugate: tuple[Term, Var] | None = None


def by_definition(term: Term, x: Var) -> tuple[Term, Var]:
    """The conjugate of a function of one number, which a search brackets."""
    y = variable("y")
    return atoms.conjugate_at(y, term, x), y


def with_rows(evaluator: ConicEvaluator, values: dict[str, Array]) -> ConicEvaluator:
    """The evaluator, with a block's own values in place of the sample rows."""
    return ConicEvaluator(
        {symbol: values.get(symbol.name, value) for symbol, value in evaluator.parameters.items()}
    )


@dataclass(frozen=True)
class Compiled:
    """A `Symbolic` with its parameters' values.

    The cone form's argument is x / `unit`, and its own unknowns are about `size`.
    """

    symbolic: Symbolic
    evaluator: ConicEvaluator
    size: float = 1.0
    unit: float = 1.0
    cuts: dict[Any, Any] = field(default_factory=dict)  # kept from one program to the next

    @property
    def needs_cuts(self) -> bool:
        return bool(self.symbolic.form.curves)

    @cached_property
    def width(self) -> int:
        """The length of the longest vector that it computes for a row."""
        dims = {dims[0] for part in subterms(self.symbolic.term) if len(dims := shape(part)) == 1}
        return max(map(self.evaluator.length, dims), default=1)

    @property
    def cells(self) -> int:
        return _COEFFICIENTS_AN_ENTRY * self.width

    def _point(self, x: Any) -> dict[Var, Any]:
        first, *last = self.symbolic.arguments
        return {first: x[WEIGHTS], last[0]: x[INTERCEPT][:, None]} if last else {first: x}

    def value(self, x: Array) -> Array:
        if self._parts(x):
            if not x.any() and not self.rows(np.arange(1)).value(x[:1]).any():  # a regularizer is 0 at 0
                return np.zeros((self._count(x), 1))
            return np.concatenate([part.value(own) for part, own in self._each_part(x)])
        try:
            value = self.evaluator.value(self.symbolic.term, self._point(x))
        except Unbracketed:  # ∞ is a true upper bound, and keeps this point from being taken as a model
            value = np.full((1, 1), np.inf)
        return np.where(np.isnan(value), np.inf, value) + np.zeros((len(x), 1))

    def gradient(self, x: Array) -> tuple[Array, Array]:
        if self._parts(x):
            found = [part.gradient(own) for part, own in self._each_part(x)]
            return np.concatenate([value for value, _ in found]), np.concatenate(
                [slope for _, slope in found]
            )
        try:
            value, slopes = self.evaluator.gradients(
                self.symbolic.term, self._point(x), self.symbolic.arguments
            )
        except Unbracketed:
            return np.full((self._count(x), 1), np.inf), np.zeros(x.shape)
        return value + np.zeros((len(x), 1)), np.hstack(slopes)

    def _count(self, x: Array) -> int:
        return max(value.shape[0] for value in (x, *self.evaluator.parameters.values()))

    def _parts(self, x: Array) -> list[Array]:
        """Rows with many outcomes each are taken a few at a time; any others, all at once."""
        count, size = self._count(x), max(_CELLS_AT_ONCE // self.width, 1)
        if count <= size or self.width <= x.shape[1]:
            return []
        return np.array_split(np.arange(count), -(-count // size))

    def _each_part(self, x: Array) -> Any:
        for rows in self._parts(x):
            check_time()
            yield self.rows(rows), x[rows] if len(x) > 1 else x

    def conjugate_value(self, y: Array) -> Array | None:
        if self.symbolic.conjugate is None:
            return None
        term, slope = self.symbolic.conjugate
        try:
            value = self.evaluator.value(term, {slope: y})
        except (Unbracketed, atoms.NotNumeric):
            return np.full((len(y), 1), np.inf)
        return np.where(np.isnan(value), np.inf, value)

    def epigraph(self, program: ConeProgram, x: Affine) -> Affine:
        point = self._point(x * (1 / self.unit))
        return assemble(program, self.symbolic.form, point, self.evaluator, self.cuts, self.size)

    def rows(self, picks: Array) -> Compiled:
        if all(value.shape[0] == 1 for value in self.evaluator.parameters.values()):
            return self
        own = {s: v[picks] if v.shape[0] > 1 else v for s, v in self.evaluator.parameters.items()}
        return replace(self, evaluator=self.evaluator.at(own), cuts={})
