"""Evaluating a function that is defined by an optimisation over a vector."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import sympy as sp
from scipy import optimize

from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.cones.program import Program
from crc_compiler.cones.solve import Outcome, Solver
from crc_compiler.convex.assumptions import Assumptions
from crc_compiler.convex.lowering import lower
from crc_compiler.errors import SolveError
from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import summands
from crc_compiler.terms.evaluate import Array, Evaluator, Frame, Gradients, Point, Traced
from crc_compiler.terms.printing import text
from crc_compiler.terms.symbols import Term, symbols, variables


class Solving(Evaluator):
    """An evaluator that can call the cone solver."""

    def row(self, i: int) -> Solving:
        own = {name: value[i : i + 1] if len(value) > 1 else value for name, value in self.parameters.items()}
        return (
            self if all(len(value) == 1 for value in self.parameters.values()) else Solving(own, self.slack)
        )

    def solve(self, term: Term, frame: Frame) -> Traced:
        point = {x: frame.point[x] for x in variables(term)}
        arrays = [*point.values(), *(self.parameters[p] for p in symbols(term) & self.parameters.keys())]
        solved = [
            self.row(i)._solve_one(term, {x: value[i % len(value)][None] for x, value in point.items()})
            for i in range(max(map(len, arrays), default=1))
        ]

        def pull(weight: Array, totals: Gradients) -> None:
            for x in point.keys() & totals.keys():
                totals[x] = totals[x] + weight * np.vstack([slopes[x] for _, slopes in solved])

        return np.vstack([value for value, _ in solved]), pull if point else None

    def _solve_one(self, term: Term, point: Point) -> tuple[Array, Gradients]:
        nowhere = np.full((1, 1), np.inf), {x: np.zeros_like(value) for x, value in point.items()}
        form = _form(term, self)
        if form is None and not isinstance(term, h.Conjugate):
            raise SolveError(f"{text(term)} cannot be computed; write it with a scalar 'for' or 'infconv'")
        if form is None:
            return self._ascend(term, point)
        program, unknown = Program(), {}
        for x, value in point.items():
            unknown[x] = program.variable(*value.shape)
            program.require(Kind.ZERO, unknown[x] - value)
        program.linear.append(value_of := program.add(form, unknown, self))
        size = max((np.abs(value).max() for value in point.values()), default=1.0)
        solution = Solver(tolerance=1e-11).solve_with_cuts(program, float(np.clip(size, 1e-3, 1.0)))
        if solution.outcome in (Outcome.INFEASIBLE, Outcome.UNBOUNDED):
            return nowhere[0] * (1 if solution.outcome is Outcome.INFEASIBLE else -1), nowhere[1]
        if solution.multipliers is None or solution.value - solution.bound > 1e-6 * (1 + abs(solution.value)):
            return nowhere  # on the very edge of the domain, the solver can tell no more
        ends = np.cumsum([value.size for value in point.values()])
        slopes = np.split(solution.multipliers[: ends[-1]] if point else np.zeros(0), ends[:-1])
        return value_of.at(solution.x), {x: slope[None] for x, slope in zip(point, slopes, strict=False)}

    def _ascend(self, term: h.Conjugate, point: Point) -> tuple[Array, Gradients]:
        """The supremum itself, for a body that is convex although the rules cannot show it."""
        body, x, argument = term.args
        frame = Frame(point)
        s, pull = self.trace(argument, frame)
        limits = [part for part in summands(body) if isinstance(part, h.Indicator)]
        smooth = sp.Add(*(part for part in summands(body) if part not in limits))

        def objective(z: Array) -> tuple[float, Array]:
            value, slope = self.gradient(smooth, {x: z[None]}, x)
            return float(value[0, 0] - s[0] @ z), slope[0] - s[0]

        def room(z: Array, limit: Term) -> Array:
            condition = limit.args[0].args[0] if isinstance(limit.args[0], h.Every) else limit.args[0]
            return self.value(condition.args[1] - condition.args[0], {x: z[None]})[0]

        rules = [{"type": "eq" if c.has(h.Equal) else "ineq", "fun": room, "args": (c,)} for c in limits]
        best = np.zeros(s.shape[1])
        for method in ["SLSQP"] * 2 if rules else ["BFGS", "SLSQP", "BFGS"]:
            options = {"ftol": 1e-15, "maxiter": 500} if method == "SLSQP" else {"gtol": 1e-11}
            found = optimize.minimize(
                objective, best, jac=True, method=method, constraints=rules, options=options
            )
            best = found.x if np.isfinite(found.x).all() and found.fun <= objective(best)[0] + 1e-9 else best
        totals: Gradients = {v: np.zeros_like(value) for v, value in point.items()}
        if pull:
            pull(best[None], totals)
        return np.full(
            (1, 1), np.inf if np.abs(best).max() > 1e8 * (1 + np.abs(s).max()) else -objective(best)[0]
        ), totals


@lru_cache(maxsize=64)
def _form(term: Term, evaluator: Evaluator) -> ConeForm | None:
    assume = Assumptions(evaluator.parameters)
    return lower(term, assume) or (
        None if isinstance(term, h.Conjugate) else lower(term, assume, tangents=True)
    )
