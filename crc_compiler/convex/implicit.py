"""Evaluating a function that is defined by an optimisation over a vector.

A finite value comes with a point and a bound, and an infinite one with a ray. The cone solver gives
them, or cutting planes where there is no cone form. Without that evidence, the value is an error.
"""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np

from crc_compiler import atoms
from crc_compiler.atoms.symbols import Term, Var, shape, symbols, variables
from crc_compiler.cones.assembly import assemble
from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.convex import cutting, probing
from crc_compiler.convex.assumptions import Assumptions
from crc_compiler.convex.lowering import lower
from crc_compiler.programs.program import Program
from crc_compiler.programs.solve import ConeSolver, Outcome, refine
from crc_compiler.terms.algebra import is_affine, prenex
from crc_compiler.terms.domains import excesses, without_limits
from crc_compiler.terms.evaluate import Array, Evaluator, Unbracketed
from crc_compiler.terms.frame import Frame, Gradients, Point, Traced

Solved = tuple[Array, Gradients]
_ACCURACY = 1e-6
_LEAST_RAY_SCALE = 1e-3  # an objective that is scaled up more makes the solver see rays that are not there
_RANDOM_STARTS = 40
_MOST_UNKNOWNS = 200  # for cutting planes, which take four tangents for each


class Solving(Evaluator):
    """An evaluator that can call the cone solver."""

    def solve(self, term: Term, frame: Frame) -> Traced:
        point = {x: frame.point[x] for x in variables(term)}
        arrays = [*point.values(), *(self.parameters[p] for p in symbols(term) & self.parameters.keys())]
        solved = [
            self.row(i)._solve_one(term, {x: value[i % len(value)][None] for x, value in point.items()})
            for i in range(max((array.shape[0] for array in arrays), default=1))
        ]

        def pull(weight: Array, totals: Gradients) -> None:
            for x in point.keys() & totals.keys():
                totals[x] = totals[x] + weight * np.vstack([slopes[x] for _, slopes in solved])

        return np.vstack([value for value, _ in solved]), pull if point else None

    def _solve_one(self, term: Term, point: Point) -> Solved:
        form = _form(term, self)
        solved = None if form is None else self._by_cones(form, point)
        if solved is None and (form is None or form.curves):
            solved = self._by_cutting_planes(term, point)
        if solved is None:
            where = "".join(
                f" at {x.name} = {np.round(value[0, :8], 9).tolist()}" for x, value in point.items()
            )
            raise Unbracketed(
                f"the optimisation over {term.bound.name} could not be bracketed{where}: it gave no point "
                "and bound that meet, and no ray; move the point off the edge of the domain, or rescale it"
            )
        return solved

    def _by_cones(self, form: ConeForm, point: Point) -> Solved | None:
        if not all(np.isfinite(v).all() for v in point.values()):
            return None
        program, unknown = Program(), {}
        for x, value in point.items():
            unknown[x] = program.variable(*value.shape)
            program.require(Kind.ZERO, unknown[x] - value)
        program.linear.append(value_of := assemble(program, form, unknown, self))
        size = max((np.abs(value).max() for value in point.values()), default=1.0)
        # A small point is first tried at its own scale, to as many digits as any other.
        attempts = [(1e-11, float(np.clip(size or 1.0, 1e-9, 1.0))), (1e-11, 1.0), (1e-8, max(size, 1.0))]
        for tolerance, scale in dict.fromkeys(attempts):
            solution = ConeSolver(tolerance=tolerance).solve_with_cuts(program, scale)
            # Tangents only relax the program, so they can prove it infeasible, but never unbounded.
            if (
                solution.has_ray
                and scale >= _LEAST_RAY_SCALE
                and (solution.outcome is Outcome.INFEASIBLE or not program.curves)
            ):
                return _flat(np.inf if solution.outcome is Outcome.INFEASIBLE else -np.inf, point)
            error = abs(solution.value - solution.bound) + solution.slack_worth
            if error <= _ACCURACY * (min(scale, 1) + abs(solution.value)) < np.inf and not refine(
                program, solution, _ACCURACY
            ):
                break
        else:
            return None
        assert solution.multipliers is not None
        ends = np.cumsum([value.size for value in point.values()])
        slopes = np.split(solution.multipliers[: ends[-1]] if point else np.zeros(0), ends[:-1])
        return value_of.at(solution.x), {x: slope[None] for x, slope in zip(point, slopes, strict=False)}

    def _by_cutting_planes(self, term: Term, point: Point) -> Solved | None:
        """For a body that is convex although the rules cannot show it."""
        if shape(term):
            return None
        sign, body = 1, term
        if isinstance(term, atoms.Conjugate):
            sign, body = -1, atoms.Minimize(term.args[0] - atoms.total(term.args[2] * term.bound), term.bound)
        body, unknowns = prenex(body)
        ends = np.cumsum([self.length(z.dims[0]) if z.dims else 1 for z in unknowns])
        if ends[-1] > _MOST_UNKNOWNS:
            return None
        limits = [*excesses(body), *(-z for z in unknowns if z.is_positive)]
        parts = [without_limits(body), *map(atoms.Largest, limits)]

        def frame(z: Array) -> dict[Var, Array]:
            return {**point, **dict(zip(unknowns, np.split(z, ends[:-1], axis=1), strict=True))}

        def oracle(part: Term, z: Array) -> tuple[Array, Array]:
            value, slopes = self.gradients(part, frame(z), unknowns)
            return np.broadcast_to(value, (len(z), 1)), np.broadcast_to(np.hstack(slopes), z.shape)

        def room(limit: Term, z: Array) -> Array:
            return -np.nan_to_num(self.value(limit, frame(z[None]))[0], nan=1e9, posinf=1e9)

        assume = Assumptions(self.parameters)
        constraints = [
            cutting.Constraint(
                oracle=partial(oracle, part),
                room=partial(room, limit),
                is_convex=lower(part, assume) is not None,
                is_linear=is_affine(limit) and -limit not in limits,
            )
            for part, limit in zip(parts[1:], limits, strict=True)
        ]
        starts = np.array([0, 1, -1, 1 / ends[-1], 0.1, -0.1])[:, None] * np.ones(ends[-1])
        starts = np.vstack([starts, probing.sample(ends[-1], _RANDOM_STARTS, 0.5)])
        with np.errstate(all="ignore"):
            found = cutting.minimise(partial(oracle, parts[0]), constraints, starts)
        if found is None:
            return None
        value, totals = _flat(sign * found.value, point)
        for source, z, weight in found.mixture:
            slopes = self.gradients(parts[source], frame(z[None]), list(point))[1]
            totals = {x: totals[x] + sign * weight * slope for x, slope in zip(point, slopes, strict=True)}
        return value, totals


def _flat(value: float, point: Point) -> Solved:
    return np.full((1, 1), value), {x: np.zeros_like(array) for x, array in point.items()}


@lru_cache(maxsize=64)
def _form(term: Term, evaluator: Evaluator) -> ConeForm | None:
    if shape(term):
        return None
    assume = Assumptions(evaluator.parameters)
    form = lower(term, assume)
    return form if form or isinstance(term, atoms.Conjugate) else lower(term, assume, tangents=True)
