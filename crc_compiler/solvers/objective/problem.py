"""One training problem in numbers.

    minimise  Σ penalties(w, b)  +  aggregator( datafit(scores, g) ),

where the scores are X·w + b, and g holds the values of the regularizer's terms at ±w.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import BLOCK_ROWS, Block, Rows
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.objective.aggregator import Aggregator
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.datafit import Datafit
from crc_compiler.solvers.objective.regularizer import Regularizer, Terms
from crc_compiler.solvers.objective.unknowns import WEIGHTS, scores_of

_MOST_FACTORED, _MOST_CELLS = 3000, 30_000_000


@dataclass(frozen=True)
class Point:
    """A model (w, b′), with its unknowns, its hoisted values and its penalty."""

    model: Array
    x: Array
    hoisted: list[Array]
    penalty: float

    @property
    def w(self) -> Array:
        return self.model[WEIGHTS]

    @property
    def allowed(self) -> bool:
        return bool(np.isfinite(self.penalty) and all(np.isfinite(v).all() for v in self.hoisted))


@dataclass(frozen=True)
class Objective:
    """Everything but the rows, so that it is light enough to send to a worker."""

    datafit: Datafit
    aggregator: Aggregator
    regularizer: Regularizer
    penalties: tuple[Function, ...]
    basis: Basis
    unit: float  # a typical error

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the unknowns."""
        return self.basis.sizes.shape

    @property
    def scores(self) -> int:
        """How many a row has."""
        return int(np.prod(self.shape[:-1]))

    @property
    def is_robust(self) -> bool:
        return bool(self.regularizer)

    @property
    def modulus(self) -> Array:
        """Of the penalty's strong convexity in each unknown, as far as it is known."""
        found = np.zeros(len(self.basis.sizes))
        for penalty in self.penalties if self.basis.keeps_weights else ():
            found[penalty.columns] += penalty.modulus
        return found

    def point(self, model: Array) -> Point:
        arguments = self.basis.arguments(model)
        hoisted = [term.function.value(arguments[WEIGHTS]) for term in self.regularizer.hoisted]
        penalty = sum(
            float(r.value(w[r.columns]).sum()) for r in self.penalties for w in np.atleast_2d(arguments)
        )
        return Point(model, self.basis.unknowns(model), hoisted, penalty)

    def terms(self, block: Block) -> Terms:
        return self.regularizer.on(block, self.datafit.sides)

    def ends(self, block: Block, scores: Array, terms: Terms, values: list[Array]) -> dict[int, Array]:
        """The ends of each row's interval, from the values of the regularizer's terms."""
        moves = {side: np.reshape(terms.moves(values, side), (-1, 1)) for side in self.datafit.sides}
        return self.datafit.ends(block, scores, moves)

    def losses(self, block: Block, point: Point, terms: Terms | None = None, scores: Any = None) -> Array:
        """Each row's worst loss, from the formulas as the user wrote them."""
        terms = terms or self.terms(block)
        scores = scores_of(block, point.x) if scores is None else scores
        values = [*point.hoisted, *(function.value(point.w) for function, _ in terms.own)]
        with np.errstate(invalid="ignore"):
            return self.datafit.value(block, self.ends(block, scores, terms, values))

    def split(self, both: Any) -> tuple[Any, list[Any]]:
        """A vector that holds the unknowns x and then the hoisted values v, as x and each term's v."""
        size = len(self.basis.sizes)
        return both[..., :size], self.regularizer.separate(both[..., size:])


@dataclass(frozen=True)
class Quadratic:
    """Rows that were left out, as a quadratic function of the unknowns and the hoisted values."""

    at: Array
    value: float
    gradient: Array
    hessian: Array

    def __add__(self, other: Quadratic) -> Quadratic:
        sums = self.value + other.value, self.gradient + other.gradient, self.hessian + other.hessian
        return Quadratic(self.at, *sums)

    def tangent(self, at: Array) -> tuple[float, Array]:
        """The value and the gradient."""
        step = at - self.at
        gradient = self.gradient + self.hessian @ step
        return self.value + float((self.gradient + gradient) @ step) / 2, gradient


@dataclass(frozen=True)
class Problem:
    """An objective on rows. `background` stands for rows that were left out."""

    objective: Objective
    rows: Rows
    background: Quadratic | None = None

    @property
    def features(self) -> int:
        return len(self.objective.basis.sizes) - 1

    @property
    def floor(self) -> float:
        """No objective is below it."""
        objective = self.objective
        of_penalties = objective.scores * sum(r.floor for r in objective.penalties)
        return objective.datafit.floor * objective.aggregator.mass + of_penalties

    @property
    def height(self) -> float:
        """What typical errors cost on all rows."""
        return self.objective.datafit.height * self.objective.aggregator.mass

    @cached_property
    def zero(self) -> Point:
        """The constant model at a typical target."""
        basis = self.objective.basis
        return self.objective.point(basis.model(np.zeros(self.objective.shape)))

    @property
    def shared_functions(self) -> list[Function]:
        """The penalties and the regularizer's hoisted terms."""
        return [*self.objective.penalties, *(term.function for term in self.objective.regularizer.hoisted)]

    @cached_property
    def own_functions(self) -> list[Function]:
        """The regularizer's terms that go by row, on a few rows."""
        if not self.objective.regularizer.by_row or not self.rows.count:
            return []
        return [function for function, _ in self.objective.terms(self.rows.sample(2)).own]

    @property
    def expands(self) -> bool:
        """Whether every part has an augmented Lagrangian."""
        functions = [*self.shared_functions, *self.own_functions]
        has_pieces = self.objective.datafit.pieces is not None
        return has_pieces and self.objective.aggregator.expands and all(f.expands for f in functions)

    @property
    def can_project(self) -> bool:
        """Whether the rows' slopes can be factored, as a bound by projection needs."""
        unknowns = self.features * self.objective.scores
        cells = min(self.rows.count, BLOCK_ROWS) * unknowns
        return (
            self.rows.explicit and min(unknowns, self.rows.count) <= _MOST_FACTORED and cells <= _MOST_CELLS
        )

    def value(self, point: Point) -> float:
        """The objective: one pass."""
        if not point.allowed:
            return np.inf
        objective = self.objective
        return point.penalty + objective.aggregator.value(self.rows, partial(objective.losses, point=point))

    def on(self, block: Block, background: Quadratic | None = None) -> Problem:
        """The same objective on other rows."""
        return replace(self, rows=Rows(block), background=background)

    @cached_property
    def sampled(self) -> Problem:
        """The problem on a sample of its rows; itself, if they are few and at hand."""
        rows = self.rows
        are_many = rows.distributed or rows.count > 2 * rows.enough
        return self.on(rows.sample(rows.enough)) if are_many and self.objective.aggregator.is_sum else self

    def score_size(self, x: Array) -> float:
        """About how far these weights move a typical score, in typical errors."""
        sizes = self.objective.basis.sizes[WEIGHTS]
        return float(np.linalg.norm(x[WEIGHTS][..., sizes > 0] / sizes[sizes > 0]))
