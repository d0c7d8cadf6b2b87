"""Many rows, in a few passes: sequential quadratic programming with a working set of rows.

At the optimum few rows sit on a kink of the loss, and the rest matter only through their slopes. So each pass

- keeps the rows nearest a kink as they are, once they fit a budget;
- rounds the kinks of all others, and adds them up into one quadratic function of (x, v);
- and gathers what the certificate needs of the point before.

Another solver then solves that *reduced problem*, with the exact g and r. The rounding narrows as the steps
shorten; once every rounded row is kept, the reduced problem agrees with the whole one near the optimum.
A pass is a sum over blocks and keeps no state, so it runs on Dask as it does in memory.

If a *crowd* of rows sits on a kink, as when the best model is a constant, it cannot be kept. A sample then
gives the model, and Newton steps at a narrow rounding give the crowd's multipliers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers import linear
from crc_compiler.solvers.certificate import Certificate, nearby
from crc_compiler.solvers.conic import Direct
from crc_compiler.solvers.dual import Dual, Lines
from crc_compiler.solvers.function import Jacobian
from crc_compiler.solvers.hessian import Columns, bent_rows
from crc_compiler.solvers.lagrangian import RowLagrangian, RowState
from crc_compiler.solvers.loss import Bends
from crc_compiler.solvers.newton import Newton
from crc_compiler.solvers.problem import Objective, Point, Problem, Quadratic
from crc_compiler.solvers.rows import Block, added, join
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Solver, Start

MOST_FEATURES = 2000  # the quadratic function holds their square
_PASSES = 40
_TYPICAL_PASSES = 4
_MOST_KEPT_CELLS = 20_000_000
_ROUGH = 1e-3  # the accuracy of the solution on a sample
_CROWD, _CROWD_WIDTH = 0.15, 1e-4  # the share of rows on a kink that makes one, and its rounding
_PROXIMAL = 1e-7  # of the problem's height; it keeps the reduced problem bounded
_LEAST_WIDTH = 1e-9


@dataclass(frozen=True)
class Position:
    """Where a pass is made: the unknowns, the hoisted values and the width of the rounding."""

    x: Array
    hoisted: list[Array]
    width: float

    def state(self, objective: Objective, block: Block) -> RowState:
        part, arguments = RowLagrangian(objective, block), objective.basis.model(self.x)
        with np.errstate(all="ignore"):
            return RowState(part, block.scores(self.x), arguments, self.hoisted, {}, self.width)


@dataclass(frozen=True)
class Survey:
    """What a pass finds. `merit` is the rows' part with walls softened, and `slack` its doubt."""

    losses: float
    merit: float
    slack: float
    lines: Lines
    near: list[Block]
    rest: Quadratic

    def __add__(self, other: Survey) -> Survey:
        return Survey(*map(added, vars(self).values(), vars(other).values()))


def quadratic(state: RowState, at: Position, counted: Array) -> Quadratic:
    """The counted rows, to second order in the unknowns and the hoisted values."""
    objective, terms, block = state.part.objective, state.part.terms, state.block
    columns, weights = (
        Columns.of(objective.basis, block, np.ones(len(at.x), dtype=bool)),
        slice(0, len(at.x) - 1),
    )
    bends = state.loss.bends()
    chosen = counted[bends.rows]
    bends = Bends(bends.rows[chosen], {side: c[chosen] for side, c in bends.coefficients.items()})
    A = [bent_rows(state, bends, columns, [None] * len(terms.hoisted) + [own.jacobian for own in state.own])]
    for mixes, v in zip(terms.hoisted, at.hoisted, strict=True):
        identity = Jacobian(np.ones(len(v)))
        A.append(
            sum(
                side * bends.coefficients[side][:, None] * mix.times(identity, bends.rows)
                for side, mix in mixes.items()
            )
        )  # type: ignore[arg-type]
    hessian = linear.gram(np.hstack(A) if at.hoisted else A[0])
    slopes, gradient = state.weights(counted), block.pull(state.in_score * counted)
    own = [*slopes[len(at.hoisted) :], *[counted * 1.0] * len(state.walls)]
    for expansion, slope in zip([*state.own, *state.walls], own, strict=True):
        gradient += columns.chained(expansion.jacobian.pull(slope), weights)
        hessian[: len(at.x), : len(at.x)] += columns.matrix(expansion.curvature(slope), weights)
    value = (block.weight * counted) @ state.loss.maximum.exact[:, 0]
    gradient = np.concatenate([gradient, *slopes[: len(at.hoisted)]])
    return Quadratic(np.concatenate([at.x, *at.hoisted]), float(value), gradient, hessian)


def _survey(
    objective: Objective, at: Position, point: Point | None, radius: float, kept: Array, block: Block
) -> Survey:
    state = at.state(objective, block)
    near = state.margin * at.width < radius if radius else np.zeros(len(block), dtype=bool)
    with np.errstate(all="ignore"):
        return Survey(
            losses=float(block.weight @ objective.losses(block, point, state.part.terms))
            if point
            else np.inf,
            merit=state.loss.exact + sum(float(wall.value.sum()) for wall in state.walls),
            slack=state.loss.slack
            + sum(
                float(w @ own.slack) for w, own in zip(state.weights()[::-1], state.own[::-1], strict=False)
            ),
            lines=state.dual(~np.isin(block.index, kept) if len(kept) else None).lines(),
            near=[block[np.flatnonzero(near)]],
            rest=quadratic(state, at, ~near),
        )


def _on_rest(objective: Objective, at: Position, kept: Array, work: Any, block: Block) -> Any:
    return work(at.state(objective, block).dual(~np.isin(block.index, kept)))


@dataclass(frozen=True)
class Screened(Solver):
    """Passes over rows in memory or on Dask, around a solver for the reduced problems."""

    direct: Direct
    name = "screened"

    def accepts(self, problem: Problem) -> bool:
        own = problem.functions[len(problem.objective.penalties) + len(problem.objective.hedge.hoisted) :]
        in_pieces = problem.objective.loss.pieces is not None and all(f.expands for f in own)
        return (
            problem.rows.explicit
            and in_pieces
            and (problem.features <= MOST_FEATURES or not problem.rows.distributed)
        )

    def inner(self, problem: Problem) -> IterativeSolver:
        """The solver of the reduced problems."""
        return (
            Newton() if self.direct.backend.upper() == "CLARABEL" and Newton.suits(problem) else self.direct
        )

    def budget(self, problem: Problem) -> int:
        """How many rows to keep at first."""
        size = problem.features + 1
        if self.inner(problem) is self.direct:
            return 6 * size + 100
        return max(80 * size, min(problem.rows.count // 16, 60_000), 1000)

    def keeps_all(self, problem: Problem) -> bool:
        rows = problem.rows
        return not rows.distributed and (
            rows.count <= 3 * self.budget(problem) or problem.features > MOST_FEATURES
        )

    def cost(self, problem: Problem) -> float:
        if problem.rows.distributed:
            return 0.0  # no other solver applies
        share = 1.01 if self.keeps_all(problem) else 3 * self.budget(problem) / problem.rows.count
        return share * self.inner(problem).cost(problem)

    def solve(self, problem: Problem, certificate: Certificate, start: Start | None) -> Start | None:
        inner = self.inner(problem)
        if self.keeps_all(problem):
            return inner.solve(problem, certificate, start)
        run = _Run(problem, inner, self.budget(problem), certificate.tol)
        run.begin(start)
        for _ in range(_PASSES):
            survey = run.survey(certificate)
            if certificate.finished or not run.step(survey):
                break
        return Start(run.at.x, 0.0)


class _Run:
    """The state of one solve."""

    def __init__(self, problem: Problem, inner: IterativeSolver, budget: int, tol: float):
        self.problem, self.objective, self.inner, self.budget, self.tol = (
            problem,
            problem.objective,
            inner,
            budget,
            tol,
        )
        self.iterate: Iterate | None = None  # the last reduced problem's solution, if the run is at it
        self.kept = np.zeros(0, dtype=int)
        self.accepted: tuple[Position, float] | None = None  # and its merit, with the slack added
        self.memory: dict[Any, Any] = {}
        self.exact_steps = 0

    def move_to(self, x: Array, width: float) -> None:
        """Go to a point that has no dual point."""
        self.model = self.objective.basis.model(x)
        point = self.objective.point(self.model)
        hoisted = [np.nan_to_num(v, posinf=0.0) for v in point.hoisted]
        self.at, self.iterate, self.kept = Position(x, hoisted, width), None, self.kept[:0]

    def begin(self, start: Start | None) -> None:
        """Start from the solution on a sample, unless a start is given."""
        problem = self.problem
        if start:
            self.move_to(start.x, start.distance)
            if not self.crowded(start.distance):
                return
        size = problem.rows.enough if isinstance(self.inner, Newton) else 2 * self.budget
        sample = problem.on(problem.rows.sample(size))
        found = self.inner.solution(sample, None, _ROUGH)
        if found is None:
            self.move_to(problem.zero.x, 1.0)
            return
        self.move_to(found.x, 2 * np.sqrt((problem.features + 1) / sample.rows.count))
        self.model, self.memory = found.model, found.memory
        if self.crowded(10 * _ROUGH):
            exact = self.inner.solution(sample, Start(found.x, _ROUGH, found.memory), self.tol / 100) or found
            width = self.at.width
            self.move_to(exact.x, _CROWD_WIDTH)
            if self.crowded(_CROWD_WIDTH / 10):
                self.rehearse(exact)
            else:
                self.move_to(exact.x, width)

    def rehearse(self, exact: Iterate) -> None:
        """Find the crowd's multipliers on the sample, where a pass costs little."""
        run = _Run(self.problem.sampled, self.inner, 0, self.tol)
        run.move_to(exact.x, _CROWD_WIDTH)
        for _ in range(6):
            before = run.at.x
            if not run.step(run.survey(None)) or run.distance(before) < 0.05 * _CROWD_WIDTH:
                break
            run.at = replace(run.at, width=_CROWD_WIDTH)
        self.at, self.iterate, self.memory = replace(run.at, width=_CROWD_WIDTH), run.iterate, run.memory
        self.model = exact.model

    def nearness(self) -> tuple[Array, Array]:
        """The sample's distances from a kink, in order, and the share of all rows within each."""
        sample = self.problem.sampled.rows.whole
        distances = self.at.state(self.objective, sample).margin * self.at.width
        order = np.argsort(distances)
        return distances[order], np.cumsum(sample.weight[order]) / sample.weight.sum()

    def crowded(self, width: float) -> bool:
        distances, shares = self.nearness()
        return bool(np.any((distances < width) & (shares > _CROWD)))

    def radius(self) -> float:
        """Within what distance of a kink to keep rows; 0 if the rounded rows would exceed the budget."""
        distances, shares = self.nearness()
        wanted = self.budget / self.problem.rows.count
        if wanted >= 1:
            return np.inf
        # The sample cannot resolve a tiny share, but near a kink the rows are spread evenly.
        rank = min(max(int(np.searchsorted(shares, wanted)), 100), len(shares) - 1)
        radius = distances[rank] * min(wanted / shares[rank], 1)
        return float(radius) if radius >= self.at.width else 0.0

    def distance(self, x: Array) -> float:
        """How far a typical row's score has moved since x, in typical errors."""
        moves = self.problem.sampled.rows.whole.scores(self.at.x - x)
        return float(np.quantile(np.abs(moves), 0.7)) / self.objective.unit

    def survey(self, certificate: Certificate | None) -> Survey:
        """One pass, whose model and dual point are offered."""
        point = next(nearby(self.objective, self.model, certificate.interior), None) if certificate else None
        work = partial(
            _survey, self.objective, self.at, point, self.radius() if self.budget else 0.0, self.kept
        )
        survey = self.problem.rows.total(work)
        if certificate:
            if point:
                certificate.record(point, point.penalty + survey.losses)
            certificate.rows_kept = len(self.kept)
            if self.iterate:
                certificate.offer_dual(self.dual(self.iterate.dual(), survey), self.exact_steps > 3)
                if (
                    certificate.lower > certificate.upper - 1e3 * self.tol * certificate.scale
                    and self.exact_steps > 1
                ):
                    certificate.polish()
        return survey

    def dual(self, reduced: Dual, survey: Survey) -> Dual:
        """The reduced problem's dual point, with the tangents of the other rows."""
        on_rest, rows = partial(_on_rest, self.objective, self.at, self.kept), self.problem.rows

        def total(work: Any) -> Any:
            return added(reduced.total(work), rows.total(partial(on_rest, work)))

        return replace(reduced, lines=added(reduced.lines, survey.lines), total=total)

    def step(self, survey: Survey) -> bool:
        """Solve the reduced problem, or go back if the last step did harm. Say whether to go on."""
        at, problem = self.at, self.problem
        penalty = self.objective.point(
            self.objective.basis.model(at.x) if self.iterate is None else self.iterate.model
        ).penalty
        merit = survey.merit + (penalty if penalty < np.inf else 0.0)
        if self.accepted and not merit - survey.slack <= self.accepted[1] + 1e-9 * abs(merit):
            return self.retreat()
        self.accepted = at, (merit + survey.slack if penalty < np.inf else np.inf)
        near, sizes = join(survey.near), self.objective.basis.sizes
        proximal = _PROXIMAL * problem.height / np.where(sizes > 0, sizes, np.inf) ** 2
        hessian = survey.rest.hessian + np.diag(np.pad(proximal, (0, len(survey.rest.at) - len(sizes))))
        reduced = problem.on(near, replace(survey.rest, hessian=hessian))
        accuracy = self.tol / 10 if len(near) else max(self.tol / 10, 1e-3 * min(at.width, 0.1) ** 2)
        found = self.inner.solution(reduced, Start(at.x, at.width, self.memory), accuracy)
        if found is None:
            return self.retreat()
        self.at, self.iterate, self.model = Position(found.x, found.hoisted, at.width), found, found.model
        self.kept, self.memory = near.index, found.memory
        moved = self.distance(at.x)
        self.at = replace(
            self.at, width=float(np.clip(moved / 4, max(at.width / 10, _LEAST_WIDTH), at.width))
        )
        self.exact_steps += bool(len(near)) or at.width <= _CROWD_WIDTH
        if self.exact_steps > 2:
            self.widen()
        return moved > 1e-14 or self.exact_steps < 5

    def retreat(self) -> bool:
        if self.accepted is None:
            return False
        before = self.accepted[0]
        moved = self.distance(before.x)
        share = min(0.3, 1 / max(moved, 1e-300))
        self.move_to(
            before.x + share * (self.at.x - before.x), float(np.clip(share * moved, before.width, 1))
        )
        self.widen()
        return True

    def widen(self) -> None:
        self.budget = min(2 * self.budget, _MOST_KEPT_CELLS // (self.problem.features + 1))
