"""A problem as a cone program, and the dual point that its multipliers propose.

The cone solver only proposes. Each function's argument is tied to unknowns of its own by an equation, whose
multipliers are that function's slopes: a for the loss, and δ for g or r. The minorants with those
slopes get their constants from the compiler's conjugates. A conjugate with no formula, or one whose domain is
too thin to hold a rounded slope, is read off its dual cone form, and the program's residual is subtracted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.program import ConeProgram, Constraint, Kind
from crc_compiler.data.rows import Block
from crc_compiler.solvers.certificate.dual_point import Dual, RowDual
from crc_compiler.solvers.functions.function import Formula, Function, Jacobian, Minorant
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.objective.smoothed_loss import LossMinorant

_FAR = 1e9  # typical errors, at which the loss's slope has reached its limit
_NO_WEIGHT, _TINY = 1e-100, 1e-300
_SHRINKAGES = (0, 1e-13, 1e-11, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-4, 1e-2, 0.3)


def tie_to(program: ConeProgram, argument: Affine, size: Array | float) -> tuple[Affine, Constraint]:
    """Unknowns of about this size that equal the argument, and the equation."""
    own = program.variable(*argument.shape) * size + argument.constant
    return own, program.constrain(Kind.ZERO, own - argument)


@dataclass(frozen=True)
class Placed:
    """A function in the program: its argument, the equation that ties that, and its values."""

    function: Function
    argument: Affine
    tie: Constraint | None
    value: Affine
    squares: list[Affine]

    @classmethod
    def of(cls, program: ConeProgram, function: Function, argument: Affine, tied: bool) -> Placed:
        tie = None
        if tied:
            argument, tie = tie_to(program, argument.broadcast((function.rows, 1)), function.sizes)
        before = len(program.squares)
        value = function.epigraph(program, argument)
        if function.formula.needs_cuts and function.floor > -np.inf:  # the first tangents do not bound it
            program.require(Kind.NONNEGATIVE, value - function.floor)
        return cls(function, argument, tie, value, program.squares[before:])


class ConeModel:
    """A problem as a cone program. Its first unknowns are the step from `origin` in (x, v), over `steps`.

    Only a `tied` program has a dual point.
    """

    def __init__(self, problem: Problem, origin: Array, steps: Array, tied: bool = False):
        self.problem, self.origin, self.steps, self.tied = problem, origin, steps, tied
        objective, self.size = problem.objective, problem.features + 1
        self.program = program = ConeProgram()
        scaled = program.variable(1, len(origin))
        program.require(Kind.ZERO, scaled[:, steps == 0])
        self.unknowns = scaled * steps + origin
        self.x, self.v = objective.split(self.unknowns)
        self.model = self.x.transform(objective.basis.matrix()) + objective.basis.model(np.zeros(self.size))
        self.penalties = [self._place(r) for r in objective.penalties]
        program.linear += [placed.value for placed in self.penalties]
        self.hoisted = [self._place(term.function) for term in objective.regularizer.hoisted]
        for v, placed in zip(self.v, self.hoisted, strict=True):
            program.require(Kind.NONNEGATIVE, v - placed.value.reshape(1, -1))
        if background := problem.background:
            value, gradient = background.tangent(origin)
            program.linear.append(((self.unknowns - origin) * gradient).sum() + value)
            program.hessian = background.hessian * np.outer(steps, steps)

    @classmethod
    def around(cls, problem: Problem, x: Array, hoisted: list[Array], tied: bool = False) -> ConeModel:
        """With each unknown scaled to a typical size."""
        origin = np.nan_to_num(np.concatenate([x, *hoisted]), posinf=0.0)
        objective = problem.objective
        return cls(
            problem,
            origin,
            np.append(objective.basis.sizes, np.full(len(origin) - len(x), objective.unit)),
            tied,
        )

    def _place(self, function: Function) -> Placed:
        return Placed.of(self.program, function, self.model[:, function.columns], self.tied)

    def add_rows(self, block: Block) -> None:
        """Add these rows' losses exactly. They are the last of the program's linear parts."""
        program, objective, self.block = self.program, self.problem.objective, block
        self.terms, formula = objective.terms(block), objective.datafit.formula(block)
        self.own = [self._place(function) for function, _ in self.terms.own]
        matrix = sparse.hstack([sparse.csr_array(block.X), np.ones((len(block), 1))], format="csr")
        scores = self.x.transform(matrix).reshape(-1, 1)
        if len(objective.datafit.sides) > 1 or not self.tied:  # so that a dense row appears once
            scores = tie_to(program, scores, objective.unit)[0]
        pairs = list(zip(self.terms.mixes, [*self.v, *(own.value for own in self.own)], strict=True))
        moves = {
            side: sum(mixes[side].affine(values) for mixes, values in pairs if side in mixes)
            for side in objective.datafit.sides
        }
        self.ends, losses = {}, []
        for side, end in objective.datafit.ends(block, scores, moves).items():
            if self.tied:
                end, self.ends[side] = tie_to(program, end, objective.unit)
            losses.append(formula.epigraph(program, end))
        self.shares = []
        if len(losses) > 1:
            worst = program.variable(len(block)) * objective.datafit.height
            self.shares = [program.constrain(Kind.NONNEGATIVE, worst - loss) for loss in losses]
            losses = [worst]
        self.reweighting = objective.aggregator.epigraph(program, block, losses[0])

    def at(self, solution: Array) -> Array:
        """(x, v) at a solution."""
        return self.origin + self.steps * solution[: len(self.origin)]

    def unknowns_at(self, solution: Array) -> tuple[Array, list[Array]]:
        """x, and each hoisted term's v."""
        return self.problem.objective.split(self.at(solution))

    def dual(self, solution: Solution) -> Dual:
        """The dual point that a solution's multipliers propose."""
        z, objective, block = solution.multipliers, self.problem.objective, self.problem.rows.whole
        assert z is not None
        row_weights, cost = self.reweighting(solution) if len(block) else (np.zeros(0), 0.0)
        if len(block):
            loss, terms, own = self._loss_minorant(z, row_weights), self.terms, self.own
        else:
            loss = LossMinorant(np.zeros(0), dict.fromkeys(objective.datafit.sides, np.zeros(0)))
            terms, own = objective.terms(block), []
        by_form: list[bool] = []

        def minorants_of(functions: list[Placed], weights: list[Array]) -> list[Minorant]:
            found = [minorant_of(*pair, solution) for pair in zip(functions, weights, strict=True)]
            by_form.extend(flag for _, flag in found)
            return [minorant for minorant, _ in found]

        weights, count = terms.weights(loss.in_regularizer), len(self.hoisted)
        if background := self.problem.background:  # the rows that were left out weigh on them too
            slopes = objective.split(background.tangent(self.at(solution.x))[1])[1]
            weights[:count] = map(np.add, weights[:count], slopes)
        hoisted, by_row = minorants_of(self.hoisted, weights[:count]), minorants_of(own, weights[count:])
        penalties = minorants_of(self.penalties, [np.ones(1)] * len(self.penalties))
        rows = RowDual(
            objective.datafit, block, terms, objective.datafit.floor * row_weights, loss, by_row, []
        )
        return Dual(
            x=self.unknowns_at(solution.x)[0],
            minorants=rows.minorants(),
            total=lambda work: work(rows),
            hoisted=hoisted,
            additive=list(zip(objective.penalties, penalties, strict=True)),
            allowance=cost + (abs(solution.value - solution.bound) if any(by_form) else 0.0),
            row_weights=row_weights,
        )

    def _loss_minorant(self, z: Array, whole: Array) -> LossMinorant:
        """Each end's minorant a·t − θ·c·L*(a / θc), where the shares θ of a row's ends add up to 1."""
        block, objective = self.block, self.problem.objective
        loss, formula = objective.datafit, objective.datafit.formula(block)
        conjugate = loss.pieces(block).conjugate if loss.pieces else formula.conjugate_value
        least, most = (_limiting_slope(formula, sign * _FAR * objective.unit) for sign in (-1, 1))
        shares = np.maximum([share.multipliers(z)[:, 0] for share in self.shares] or [whole], _TINY)
        weights = whole * shares / shares.sum(axis=0)
        intercept, slopes = np.zeros(len(block)), {side: np.zeros(len(block)) for side in self.ends}
        for (side, tie), weight in zip(self.ends.items(), weights, strict=True):
            slope = np.clip(tie.multipliers(z)[:, 0] / np.maximum(weight, _TINY), least, most)
            if objective.regularizer and len(self.ends) == 1:  # the loss rises toward this end alone
                slope = side * np.maximum(side * slope, 0)
            costs = conjugate(slope[:, None])
            assert costs is not None
            finite = np.isfinite(costs[:, 0])
            intercept += weight * np.where(finite, -costs[:, 0], loss.floor)
            slope = weight * np.where(finite, slope, 0)
            # Where the ends meet, a minorant belongs to the one toward which it rises.
            for end in slopes:
                slopes[end] += slope if len(slopes) == 1 else slope * (end * slope > 0)
        return LossMinorant(intercept, slopes)


def _limiting_slope(loss: Formula, far: float) -> Array:
    """Each row's slope at a remote error; infinite if the loss is not finite there."""
    value, slope = loss.gradient(np.full((1, 1), far))
    return np.where(np.isfinite(value) & np.isfinite(slope), slope, far * np.inf)[:, 0]


def minorant_of(placed: Placed, weights: Array, solution: Solution) -> tuple[Minorant, bool]:
    """A function's minorants, and whether they were read off its dual cone form."""
    function = placed.function
    assert placed.tie and solution.multipliers is not None
    multipliers = placed.tie.multipliers(solution.multipliers)
    divisors = _by_value(function, np.where(weights > _NO_WEIGHT, weights, np.inf))
    slopes = function.admitted(multipliers / divisors)
    shares, costs = _admissible(function, slopes, len(weights))
    known = costs < np.inf
    if function.has_prox or known[weights > _NO_WEIGHT].all():
        jacobian = Jacobian.of(slopes * _by_value(function, shares * known), function.by_entry)
        return Minorant(np.where(known, -costs, function.floor), jacobian), False
    argument = placed.argument.at(solution.x)
    rises = (slopes * argument)[0] if function.by_entry else (slopes * argument).sum(axis=1)
    squares = sum((square.at(solution.x) ** 2).sum() for square in placed.squares)
    # Under a large factor, the solver's tolerance may leave the cones' value well above the function's.
    value = np.minimum(placed.value.at(solution.x).ravel() + squares, function.value(argument[0]))
    return Minorant(value - rises, Jacobian.of(slopes, function.by_entry)), True


def _by_value(function: Function, numbers: Array) -> Array:
    """One number for each value, ready to broadcast against the slopes."""
    return numbers[None] if function.by_entry else numbers[:, None]


def _admissible(function: Function, slopes: Array, count: int) -> tuple[Array, Array]:
    """Shares of the slopes at which the conjugate is finite, and its values there; ∞ if none is known.

    A rounded slope may lie just outside the conjugate's domain, so it is shrunk toward 0.
    """
    shares, costs = np.zeros(count), np.full(count, np.inf)
    for share in 1 - np.array(_SHRINKAGES):
        found = function.conjugate_value(share * slopes)
        if found is None:
            break
        shares, costs = np.where(costs < np.inf, (shares, costs), (np.full(count, share), found))
        if (costs < np.inf).all():
            break
    return shares, costs
