"""A spec's regularizer, as the terms that move each row's interval.

| the rows' values                | terms                                                    |
|---------------------------------|----------------------------------------------------------|
| shared, or of a few kinds       | hoisted, once for each kind and direction that occurs    |
| only factors c in g = Σ c·h(s)  | h is hoisted, as for a box of error bars                 |
| bounds on single entries        | one box, the intersection of all rows' bounds            |
| any others                      | one for each row                                         |
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows, distinct
from crc_compiler.errors import CRCWarning
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.objective.regularizer import ByRow, Hoisted, Mix, Regularizer, Shared, Weighted
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, symbols
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.canonical.lowering import lower
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.probing import is_explicit
from crc_compiler.training.formulation.formulas import Symbolic, with_rows
from crc_compiler.training.formulation.structure import Recipe, factors, separately
from crc_compiler.training.formulation.task import Task, is_even
from crc_compiler.training.formulation.weight_bounds import bounds_apart

_MOST_KINDS = 32
_MOST_OUTCOMES = 300  # of noise samples in a cone form; past it, cuts are quicker and safer
_FORWARD = np.ones((1, 1))
_KIND = "kind'"  # among a block's values: which of a few distinct sets of them each row has


@lru_cache(maxsize=128)
def _parts(g: Convex) -> list[Symbolic]:
    """g as a sum of non-negative parts, with as much structure as can be found."""
    parts = separately(g.term, g.x, lambda part: lower(part, g.assume))
    if parts and all(part.term.is_extended_nonnegative for part in parts):
        return parts
    conjugate = (g.source.term, g.source.x) if g.source and is_explicit(g.source.term) else None
    return [Symbolic(g.term, (g.x,), g.lowered[1], conjugate)]


@lru_cache(maxsize=128)
def _factored(g: Convex, by_row: frozenset[str]) -> list[tuple[Term, Symbolic]] | None:
    found = [(c, part, lower(part, g.assume)) for c, part in factors(g.term, g.x, by_row) or []]
    if not found or not all(form and part.is_extended_nonnegative for _, part, form in found):
        return None
    return [(c, Symbolic(part, (g.x,), form)) for c, part, form in found]  # type: ignore[arg-type]


def _derived_forms(by_row: frozenset[str], g: Convex) -> None:
    """Derive all that a fit may use of g, so that the conditions for it are checked."""
    _parts(g)
    if by_row:
        _factored(g, by_row)
        if (apart := bounds_apart(g)) and apart.finite.term != 0:
            _derived_forms(by_row, apart.finite)


@dataclass(frozen=True)
class RegularizerBuilder:
    """g with its values, in which those that go by row or class are only examples."""

    g: Convex
    evaluator: ConicEvaluator
    per: dict[str, str]  # of g's own parameters
    fixed: Array  # the weights that an infinite error bar forces to 0

    @classmethod
    def of(cls, task: Task, rows: Rows, features: int) -> tuple[Rows, RegularizerBuilder | None]:
        """None if there is no discount. The rows come back without infinite error bars."""
        by_row = frozenset(name for name, how in task.per.items() if how == "row")
        g, bound = task.regularizer(partial(_derived_forms, by_row))
        if g.term == 0 or not task.robust:
            return rows, None
        parameters, fixed = dict(bound.evaluator().parameters), np.zeros(features, dtype=bool)
        for symbol in sorted(symbols(g.term) & parameters.keys(), key=str):
            if len(columns := _forced_to_zero(g, symbol, parameters, features)):
                rows = _without_infinities(symbol.name, task.per.get(symbol.name), columns, rows)
                parameters[symbol], fixed[columns] = _cleared(parameters[symbol], columns), True
        per = {symbol.name: task.per[symbol.name] for symbol in symbols(g.term) if symbol.name in task.per}
        return rows, cls(g, ConicEvaluator(parameters), per, fixed)

    def build(
        self,
        rows: Rows,
        sides: tuple[int, ...],
        sizes: Array,
        unit: float,
        exact: bool,
        label: int | None = None,
    ) -> tuple[Rows, Regularizer]:
        """The terms, and the rows with their kinds.

        `exact` keeps g's cones, however many they are. With a `label`, the terms serve that class alone.
        """
        recipe = partial(
            Recipe.of, example=self.evaluator, columns=slice(0, len(sizes)), sizes=sizes, cone_size=unit
        )
        recipes = [
            recipe(part, height=unit) for part in (_parts(self.g) if exact else self._by_cuts_if_large())
        ]
        rows, kinds = self._kinds(rows)
        served = rows if label is None else rows.changed(partial(_of_class, label))
        if kinds is not None:
            return rows, Regularizer(self._grouped(recipes, served, kinds, sides))
        light = ConicEvaluator({symbol: value[:1] for symbol, value in self.evaluator.parameters.items()})
        if (apart := bounds_apart(self.g)) and (box := apart.box(served, self.evaluator, sides, sizes, unit)):
            if apart.finite.term == 0:
                return rows, Regularizer((box,))
            rows, rest = replace(self, g=apart.finite).build(rows, sides, sizes, unit, exact, label)
            return rows, replace(rest, hoisted=(*rest.hoisted, box))
        if found := _factored(self.g, frozenset(self.per)):
            terms = []
            for coefficient, part in found:
                typical = float(np.mean(self.evaluator.value(coefficient))) or 1.0
                own, count = recipe(part, height=unit / typical), len(sizes) if shape(part.term) else 1
                for direction in (1,) if is_even(self.g) else (1, -1):
                    mix = partial(
                        _coefficients, coefficient, light, count, None if is_even(self.g) else direction
                    )
                    terms.append(Hoisted(own.function(light, direction * _FORWARD), count, mix))
            return rows, Regularizer(tuple(terms))
        return rows, Regularizer(
            by_row=tuple(ByRow(partial(_on_block, r, light), is_even(self.g)) for r in recipes)
        )

    def _by_cuts_if_large(self) -> list[Symbolic]:
        outcomes = [self.evaluator.length(shape(draws)[0]) for draws in self.g.term.atoms(atoms.Centred)]
        if max(outcomes, default=0) <= _MOST_OUTCOMES:
            return _parts(self.g)
        return [Symbolic(self.g.term, (self.g.x,), self.g.as_one_curve)]

    def _kinds(self, rows: Rows) -> tuple[Rows, dict[str, Array] | None]:
        """The values of each kind of row, if the kinds are few."""
        if "row" not in self.per.values():
            return rows, {
                s.name: value for s, value in self.evaluator.parameters.items() if s.name in self.per
            }
        if rows.distributed:
            return rows, None
        for some in (rows.sample(16 * _MOST_KINDS), rows.whole):  # the sample may spare sorting all rows
            values = [some.values[name] for name in self.per]
            if any(map(sparse.issparse, values)):
                return rows, None
            firsts, kind = distinct(values)
            if len(firsts) > _MOST_KINDS:
                return rows, None
        kinds = {name: rows.whole.values[name][firsts] for name in self.per}
        return rows.changed(lambda block: replace(block, values=block.values | {_KIND: kind})), kinds

    def _grouped(
        self, recipes: list[Recipe], rows: Rows, kinds: dict[str, Array], sides: tuple[int, ...]
    ) -> tuple[Hoisted, ...]:
        """g is never imposed for a kind and direction that no row has."""
        count, even = max(map(len, kinds.values()), default=1), is_even(self.g)
        used = np.array([[True, False]])
        if count > 1 or not even:
            used = rows.total(partial(_occurring, count, even, sides))
        kind, backward = np.nonzero(used)
        shared = ConicEvaluator({symbol: value[:1] for symbol, value in self.evaluator.parameters.items()})
        evaluator = with_rows(shared, {name: values[kind] for name, values in kinds.items()})
        mix = partial(_slots, np.cumsum(used).reshape(used.shape) - 1, even)
        directions = 1.0 - 2 * backward[:, None]
        return tuple(Hoisted(r.function(evaluator, directions, len(kind)), len(kind), mix) for r in recipes)


def _of_class(label: int, block: Block) -> Block:
    return block[block.label == label]


def _cells(block: Block, side: int, count: int, even: bool) -> tuple[Array, Array]:
    """Each row's kind, and whether it takes g at −w on this side."""
    kinds = block.values.get(_KIND, block.label) if count > 1 else np.zeros(len(block), dtype=int)
    backward = np.zeros(len(block), dtype=bool) if even else side * block.sign < 0
    return kinds, backward.astype(int)


def _occurring(count: int, even: bool, sides: tuple[int, ...], block: Block) -> Array:
    seen = np.zeros((count, 2), dtype=bool)
    for side in sides:
        seen[_cells(block, side, count, even)] = True
    return seen


def _slots(slots: Array, even: bool, block: Block, side: int) -> Mix:
    if not slots.max():
        return Shared()
    return Weighted(np.eye(slots.max() + 1)[slots[_cells(block, side, len(slots), even)]])


def _coefficients(
    term: Term, light: ConicEvaluator, count: int, direction: int | None, block: Block, side: int
) -> Mix:
    found = with_rows(light, block.values).thin(term)
    if not sparse.issparse(found) and found.shape != (len(block), count):
        found = found + np.zeros((len(block), count))
    if direction is not None:
        found = found * (side * block.sign == direction)[:, None]
    return Weighted(sparse.csr_array(found) if sparse.issparse(found) else found)


def _on_block(recipe: Recipe, light: ConicEvaluator, block: Block, directions: Array) -> Function:
    return recipe.function(with_rows(light, block.values), directions, len(block))


def _forced_to_zero(g: Convex, symbol: Var, parameters: dict[Var, Array], features: int) -> Array:
    """The weights at which an infinite entry of this parameter makes g infinite unless they are 0."""
    value = parameters[symbol]
    if not symbol.dims or value.shape[1:] != (features,) or not (infinite := np.isinf(value)).any():
        return np.zeros(0, dtype=int)
    columns, where = np.flatnonzero(infinite.any(axis=0)), infinite.argmax(axis=0)
    own = ConicEvaluator({s: v[where[columns]] if len(v) > 1 else v for s, v in parameters.items()})
    nudges = 1e-100 * (np.arange(features) == columns[:, None])
    blocked = [np.isinf(own.value(g.term, {g.x: sign * nudges})[:, 0]) for sign in (1, -1)]
    return columns[blocked[0] & blocked[1]]


def _without_infinities(name: str, per: str | None, columns: Array, rows: Rows) -> Rows:
    """Once its weight is 0, an infinite error bar makes no difference."""
    place = ""
    if per == "row":
        place = f" in row {np.concatenate(rows.map(partial(_first_infinite, name, columns[0]))).min()}"
    message = (
        f"'{name}' is infinite{place} for feature {', '.join(map(str, columns))} (counting from 0), "
        "which forces that weight to 0 for the whole model; drop the row, or give it a finite error bar"
    )
    warnings.warn(message, CRCWarning, stacklevel=2)
    return rows.changed(partial(_with_cleared, name, columns)) if per else rows


def _first_infinite(name: str, column: int, block: Block) -> Array:
    return np.sort(block.index[np.isinf(block.values[name][:, column])])[:1]


def _with_cleared(name: str, columns: Array, block: Block) -> Block:
    return replace(block, values=block.values | {name: _cleared(block.values[name], columns)})


def _cleared(value: Array, columns: Array) -> Array:
    return np.where(np.isinf(value) & np.isin(np.arange(value.shape[1]), columns), 0.0, value)
