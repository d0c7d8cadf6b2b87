"""One training problem in numbers: its objective, and the cone program for any subset of its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.atoms.symbols import Term, Var
from crc_compiler.cones.assembly import assemble
from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.convex.implicit import Solving
from crc_compiler.programs.affine import Affine
from crc_compiler.programs.program import Program
from crc_compiler.programs.solve import Solver
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import Hedge
from crc_compiler.training.rows import Block, Rows
from crc_compiler.training.smoothing import Kinked


@dataclass(frozen=True)
class Loss:
    """The loss as a function of a row's error e."""

    term: Term
    e: Var
    parameters: dict[Var, Array]
    form: ConeForm  # in e / unit
    sides: tuple[int, ...]  # the ends of the interval that can be the worse one
    floor: float  # the infimum
    attained: bool
    ramps: (
        tuple[Kinked, ...] | None
    )  # for each side, the rising part less the floor; None if pieces are unknown

    @property
    def curved(self) -> bool:
        return any(ramp.curved for ramp in self.ramps or ())

    def evaluator(self, values: dict[str, Array]) -> Solving:
        return Solving({symbol: values.get(symbol.name, value) for symbol, value in self.parameters.items()})


@dataclass(frozen=True)
class Penalty:
    term: Term
    w: Var
    b: Var
    evaluator: Solving
    form: ConeForm
    units: Array  # it applies to w·units
    origin: Array  # and to the score at this row, less the centre


@dataclass(frozen=True)
class Point:
    """A model whose score is (x − centre)·w + c, with its hoisted regularizers v and its penalty."""

    w: Array
    c: float
    v: Array
    penalty: float

    @property
    def allowed(self) -> bool:
        return bool(np.isfinite(self.penalty) and np.isfinite(self.v).all())

    @property
    def vector(self) -> Array:
        return np.concatenate([self.w, [self.c], self.v])


@dataclass(frozen=True)
class Scorer:
    """What a pass needs, light enough to send to a worker."""

    loss: Loss
    hedge: Hedge
    centre: Array

    def errors(self, block: Block, point: Point) -> Array:
        scores = block.X @ point.w if point.w.any() else 0.0
        return block.offset - block.sign * (scores + (point.c - self.centre @ point.w))

    def losses(self, block: Block, point: Point) -> Array:
        """Each row's worst loss on its interval, from the formulas as the user wrote them."""
        e, loss = self.errors(block, point), self.loss
        ends = [e + side * self.hedge.at(block, side, point.w, point.v)[0] for side in loss.sides]
        values = [loss.evaluator(block.values).value(loss.term, {loss.e: end[:, None]})[:, 0] for end in ends]
        return np.where(
            np.isfinite(sum(ends)), np.nan_to_num(np.max(values, axis=0), nan=np.inf, posinf=np.inf), np.inf
        )


@dataclass(frozen=True)
class Unknowns:
    """A program's first unknowns: the step from `origin`, in units that make each about 1."""

    origin: Array
    steps: Array
    all: Affine
    features: int

    @property
    def w(self) -> Affine:
        return self.all[:, : self.features]

    def at(self, x: Array) -> Array:
        return self.origin + self.steps * x[: len(self.origin)]


@dataclass
class Problem:
    """Minimise the penalty plus Σ weight·loss; the weights include C."""

    rows: Rows
    scorer: Scorer
    penalty: Penalty
    spread: Array  # of each feature; ∞ where its weight must be 0
    unit: float  # of the score
    level: float | None  # a typical target, or None without an intercept
    shift: Array  # what was subtracted from the rows before they were stored
    total_weight: float
    cuts: dict[Any, Any] = field(default_factory=dict)
    passes: int = 0

    @property
    def features(self) -> int:
        return len(self.spread)

    @property
    def floor(self) -> float:
        """The least that all losses can add up to."""
        return self.scorer.loss.floor * self.total_weight

    @property
    def by_tangents(self) -> bool:
        """Whether g or the penalty is known, as a function of all of w, by its tangents alone."""
        forms = (getattr(self.scorer.hedge, "form", None), self.penalty.form)
        return any(curve.x.dims for form in forms if form for curve in form.curves)

    def intercept(self, point: Point) -> float:
        return 0.0 if self.level is None else float(point.c - (self.scorer.centre + self.shift) @ point.w)

    def vector(self, w: Array, b: float) -> Array:
        """(w, c) for the model whose score is x·w + b."""
        return np.append(w, b + (self.scorer.centre + self.shift) @ w)

    def sizes(self, w: Array) -> Array:
        """How much each weight moves a typical score."""
        return np.abs(w) * np.where(np.isinf(self.spread), 0, self.spread)

    def point(self, w: Array, c: float) -> Point:
        r = self.penalty
        at = {r.w: (w * r.units)[None], r.b: np.full((1, 1), c + r.origin @ w)}
        value = float(r.evaluator.value(r.term, at).item())
        return Point(w, float(c), self.scorer.hedge.hoisted(w), np.inf if np.isnan(value) else value)

    def size(self, w: Array) -> float:
        """How much all weights together move a typical score."""
        return float(np.linalg.norm(self.sizes(w)))

    def is_flat(self, point: Point) -> bool:
        """Whether a model is a constant, but for a solver's last digits."""
        return self.size(point.w) <= 1e-3 * self.unit

    def flattened(self, point: Point) -> Point | None:
        return self.point(0 * point.w, point.c) if self.is_flat(point) else None

    @cached_property
    def zero(self) -> Point:
        return self.point(np.zeros(self.features), self.level or 0.0)

    @cached_property
    def steps(self) -> Array:
        """A typical size for each of (w, c, v); 0 for what is fixed."""
        return self.unit * np.concatenate(
            [1 / self.spread, [self.level is not None], np.ones(len(self.zero.v))]
        )

    def objective(self, point: Point) -> float:
        if not point.allowed:
            return np.inf
        self.passes += 1
        scorer = self.scorer
        return point.penalty + float(
            self.rows.total(lambda block: block.weight @ scorer.losses(block, point))
        )

    def nearby(self, vector: Array) -> Iterator[Point]:
        """Points ever further from a solver's answer, which may lie just outside a domain."""
        w, c = vector[: self.features], vector[self.features]
        size = self.sizes(w)
        snapped = [
            np.where(size > tiny * max(size.max(), 1e-3 * self.unit), w, 0.0) for tiny in (1e-9, 1e-7, 1e-5)
        ]
        for share in (0, 1e-11, 1e-9, 1e-8, 1e-7, 1e-6, 1e-4, 1e-2):
            for start in (w, *(s for i, s in enumerate(snapped) if not np.array_equal(s, [w, *snapped][i]))):
                if (point := self.point(start * (1 - share), c)).allowed:
                    yield point
                elif share and (inner := self._interior) is not None:
                    moved = (1 - share) * np.append(start, c) + share * inner
                    if (point := self.point(moved[:-1], moved[-1])).allowed:
                        yield point
        if (point := self.point(0 * w, c)).allowed:
            yield point

    def settle(self, vector: Array) -> tuple[Point | None, float]:
        """The nearest model with a finite objective, and that objective."""
        scored = ((point, self.objective(point)) for point in self.nearby(vector))
        return next(((point, value) for point, value in scored if value < np.inf), (None, np.inf))

    @cached_property
    def _interior(self) -> Array | None:
        """With nothing to minimise, an interior-point solver returns the middle of the domain."""
        program, unknowns = self.program(self.zero)
        program.linear, program.squares = [], []
        solution = Solver().solve(program)
        return unknowns.at(solution.x)[: self.features + 1] if solution.value < np.inf else None

    def program(self, origin: Point, scaled: bool = True) -> tuple[Program, Unknowns]:
        """The penalty and the hoisted regularizers, with no rows yet."""
        program, n, r = Program(), self.features, self.penalty
        start = np.nan_to_num(origin.vector, posinf=0.0)
        steps = self.steps if scaled else (self.steps > 0) * 1.0
        unknowns = Unknowns(start, steps, program.variable(1, len(start)) * steps + start, n)
        w = unknowns.w
        program.require(
            Kind.ZERO,
            Affine.from_matrix(
                sparse.eye(len(start), format="csr")[steps == 0], np.zeros(((steps == 0).sum(), 1))
            ),
        )
        b = unknowns.all[:, n : n + 1] + (w * r.origin).sum()
        size = float(np.median(steps[:n] * r.units)) or 1.0
        program.linear.append(
            assemble(program, r.form, {r.w: w * r.units, r.b: b}, r.evaluator, self.cuts, size)
        )
        self.scorer.hedge.bind(program, w, unknowns.all[:, n + 1 :], self.cuts)
        return program, unknowns

    def add_rows(self, program: Program, unknowns: Unknowns, block: Block) -> None:
        """Add these rows' losses exactly."""
        if not len(block):
            return
        n, loss, hedge, centre = self.features, self.scorer.loss, self.scorer.hedge, self.scorer.centre
        w, c, v = unknowns.w, unknowns.all[:, n : n + 1], unknowns.all[:, n + 1 :]
        X = sparse.csr_array(block.X - centre if centre.any() else block.X)
        e = (w.transform(X).reshape(-1, 1) + c) * -block.sign[:, None] + block.offset[:, None]
        moved = [hedge.exactly(program, block, side, w, v) for side in loss.sides[: 1 if hedge.even else 2]]
        self.add_losses(program, e, moved, block.weight, block.values)

    def add_losses(
        self, program: Program, e: Affine, moved: list[Affine], weights: Array, own: dict[str, Array]
    ) -> None:
        """Add the losses of errors e, whose ends are `moved` by each side's g, or by one g for both."""
        loss, e = self.scorer.loss, e * (1 / self.unit)
        if len(loss.sides) > 1 or len(loss.form.cones) > 2 or loss.form.curves:  # so a dense row appears once
            program.require(Kind.ZERO, (named := program.variable(len(weights))) - e)
            e = named
        ends = [e + g * (side / self.unit) for side, g in zip(loss.sides, cycle(moved))]
        values = [assemble(program, loss.form, {loss.e: end}, loss.evaluator(own)) for end in ends]
        if len(values) > 1:
            worst = program.variable(len(weights)) * float(values[0].row_sizes().max())
            program.require(Kind.NONNEGATIVE, worst - values[0])
            program.require(Kind.NONNEGATIVE, worst - values[1])
            values = [worst]
        program.linear.append(values[0] * weights[:, None])

    def on(self, block: Block) -> Problem:
        """The same problem on other rows."""
        return replace(self, rows=Rows(block), passes=0)

    @cached_property
    def sampled(self) -> Problem:
        """The problem on a sample of its rows; itself, if they are few and at hand."""
        rows = self.rows
        return self.on(rows.sample(rows.enough)) if rows.distributed or rows.count > 2 * rows.enough else self
