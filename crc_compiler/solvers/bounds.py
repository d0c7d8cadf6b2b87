"""Lower bounds by Fenchel duality.

A dual point gives an affine function under the objective (see `dual`). It is a bound once its slope is 0,
and there are two ways to remove what slope is left. Both use that a line stays under a function when it is
mixed with that function's floor.

**Absorbing.** One part h, most often the penalty, is put back in place of its line:

    optimum ≥ value − h*(−slope).

Before that, the rows that pull the harder way are scaled down until the intercept's slope is 0, and all
rows until −slope lies in the domain of h*.

**Projecting**, for when no part can absorb it, as with no penalty. Row i's line, of slope Jᵢ, is scaled by
1 − εᵢ, where ε is the least solution of Jᵀε = slope. What is left is measured in orthogonalised columns, as the
‖ε‖ that would remove it, and paid for. Along a direction that moves the score of no row with a multiplier,
nothing can remove it; there alone the optimum is assumed to lie within `REACH`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time
from crc_compiler.solvers.dual import Dual, Line, Lines, Part, RowDual, parts_of
from crc_compiler.solvers.problem import Objective

REACH = 1e3  # times an unknown's own size plus a typical one
RANK_TOLERANCE = 1e-13  # a smaller singular value of the normalised columns counts as 0
_PROJECTIONS = 6


def _balanced(lines: Lines, objective: Objective) -> Line:
    up, down, walls = lines
    if not objective.basis.sizes[-1] or objective.basis.origin is not None:
        return up + down + walls
    pulls = -up.in_unknowns[-1], down.in_unknowns[-1]
    up, down = (
        line.scaled(min(pulls) / pull if pull else 1.0) for line, pull in zip((up, down), pulls, strict=True)
    )
    total = up + down + walls
    total.in_unknowns[-1] = 0.0  # it is so but for rounding
    return total


def _in_model(rows: Line, objective: Objective) -> tuple[float, Array]:
    """The rows' line as a function of the model."""
    slope = objective.basis.slope_in_model(rows.in_unknowns)
    slope[:-1] += rows.in_weights
    return rows.value - slope[-1] * objective.basis.level, slope


def estimate(dual: Dual, objective: Objective) -> float:
    """The affine function at the dual point's own x. No bound from this point can be much higher."""
    up, down, walls = dual.lines
    rows, model = up + down + walls, objective.basis.model(dual.x)
    parts = sum(part.value + part.slope @ model for part in parts_of(dual, objective, rows))
    return (
        rows.value + rows.in_unknowns @ dual.x + np.sum(rows.in_weights * model[:-1]) + parts - dual.allowance
    )


def by_absorbing(dual: Dual, objective: Objective, enough: float) -> float:
    """The best bound from putting back one part; the search ends at a bound of `enough`."""
    rows = _balanced(dual.lines, objective)
    parts = parts_of(dual, objective, rows)
    value, slope = _in_model(rows, objective)
    fixed = objective.basis.fixed
    intercept = len(slope) - 1
    if not fixed[-1] and objective.basis.origin is not None:  # a penalty on b must take b's slope
        on_b = [part for part in parts if part.function.columns.start == intercept]
        if not on_b or (cost := on_b[0].function.conjugate_value(-slope[None, -1:])) is None:
            return -np.inf
        value, parts = value - cost.item(), [part for part in parts if part is not on_b[0]]
        rows = Line(rows.value, rows.floor + on_b[0].function.floor)
    best = -np.inf
    for part in parts:
        if part.function.columns == slice(0, intercept) and best < enough:
            others = [other for other in parts if other is not part]
            left = slope + sum(other.slope for other in others)
            floor = rows.floor + sum(other.function.floor for other in others if other.additive)
            rest = Line(
                value + sum(other.value for other in others), floor, np.where(fixed, -part.slope, left)[:-1]
            )
            best = max(best, _absorbed(part, rest) - dual.allowance)
    return best


def _absorbed(part: Part, rest: Line) -> float:
    """The least of the part plus the line `rest`."""
    function, y = part.function, -rest.in_unknowns[None]
    if not (function.by_entry or len(part.weights) == 1) or not part.weights.all():
        return -np.inf
    # A hoisted part's weights would be scaled with the rows, which gains nothing.
    share = function.admissible_share(y) if part.additive and rest.floor > -np.inf else 1.0
    cost = function.conjugate_value(share * y / part.weights)
    if cost is None:
        return -np.inf
    bound = (rest.value if share == 1 else rest.scaled(share).value) - part.weights @ cost
    return -np.inf if np.isnan(bound) else float(bound)


@dataclass(frozen=True)
class Triangle:
    """R with RᵀR = AᵀA. Those of two blocks add up to that of both (a tall and skinny QR)."""

    R: Array

    @classmethod
    def of(cls, A: Array) -> Triangle:
        return cls(np.linalg.qr(A, mode="r") if len(A) > A.shape[1] else A)

    def __add__(self, other: Triangle) -> Triangle:
        return Triangle.of(np.vstack([self.R, other.R]))


@dataclass(frozen=True)
class Largest:
    """A number whose sum over blocks is its maximum."""

    value: float

    def __add__(self, other: Largest) -> Largest:
        return Largest(max(self.value, other.value))


def _row_lines(dual: Dual, objective: Objective, own: RowDual) -> tuple[Array, Array, Array, Array]:
    """The rows with a multiplier, their slopes through the score alone and in all, and their values at x."""
    basis, block, in_hedge = objective.basis, own.block, own.loss.in_hedge
    rows = np.flatnonzero(np.any([slope != 0 for slope in in_hedge.values()], axis=0))
    scores = own.in_score[rows, None] * np.column_stack([block.dense(rows), np.ones(len(rows))])
    values = (own.loss.intercept + own.loss.in_error * block.offset - own.floors)[rows] + scores @ dual.x
    if not objective.hedge:
        return rows, scores, scores, values
    in_model = np.zeros(scores.shape)
    for mixes, minorant in zip(own.terms.mixes, [*dual.hoisted, *own.own], strict=True):
        for side, mix in mixes.items():
            in_model[:, :-1] += in_hedge[side][rows, None] * mix.times(minorant.jacobian, rows)
            values = values + (in_hedge[side] * mix.apply(minorant.intercept))[rows]
    return rows, scores, scores + basis.slope_in_unknowns(in_model), values + in_model @ basis.model(dual.x)


def _projected(dual: Dual, objective: Objective, steps: list[Array], cap: float, own: RowDual) -> tuple:
    """A block's sums after the projections so far, and the factors that the next one needs."""
    rows, scores, slopes, values = _row_lines(dual, objective, own)
    shares = np.ones(len(rows))
    for step in steps:
        shares = np.clip(shares * (1 - shares * (slopes @ step)), 0, 1 + cap)
    every = np.ones(len(own.block))
    every[rows] = shares
    of_scores = Triangle.of(shares[:, None] * scores)
    of_slopes = of_scores if slopes is scores else Triangle.of(shares[:, None] * slopes)
    return (
        own.scaled(every).lines(),
        of_scores,
        of_slopes,
        Largest(shares.max(initial=1)),
        shares @ np.abs(values),
    )


def by_projecting(dual: Dual, objective: Objective, accuracy: float) -> float:
    """The bound after scaling each row's line. It may cost the relative `accuracy`."""
    basis, steps, best = objective.basis, [], -np.inf
    free, model = basis.sizes > 0, basis.model(dual.x)
    reach = REACH * (np.abs(dual.x) + basis.sizes)
    light = Dual(dual.x, dual.lines, len, dual.hoisted, [])  # for the workers
    for _ in range(_PROJECTIONS):
        check_time()
        work = partial(_projected, light, objective, list(steps), accuracy / 4)
        (up, down, walls), of_scores, of_slopes, largest, mass = dual.total(work)
        rows = up + down + walls
        parts = parts_of(dual, objective, rows)
        in_model = np.append(rows.in_weights + np.zeros(len(model) - 1), 0) + sum(
            part.slope for part in parts
        )
        slope = rows.in_unknowns + basis.slope_in_unknowns(in_model)
        value = rows.value + sum(part.value for part in parts) + in_model[-1] * basis.level
        if not np.isfinite(value + slope.sum() + of_slopes.R.sum()):
            break
        step, distance, beyond = _least_squares(of_scores.R[:, free], of_slopes.R[:, free], slope[free])
        # The scaled lines lie under the losses only once all are divided by the largest factor.
        shrinkage = 1 - 1 / (largest.value * (1 + distance))
        floor, unfloored = rows.floor, 0.0
        for part in (part for part in parts if part.additive):
            floor += part.function.floor if part.function.floor > -np.inf else part.value + part.slope @ model
            if part.function.floor == -np.inf:
                unfloored += np.abs(basis.slope_in_unknowns(part.slope)) @ reach
        price = distance * mass + shrinkage * (abs(value + slope @ dual.x - floor) + unfloored)
        bound = value + slope @ dual.x - price - np.abs(beyond) @ reach[free] - dual.allowance
        best = max(best, bound) if distance < 1 else best
        if distance * mass <= accuracy * abs(value) / 10:
            break
        steps.append(np.zeros(len(free)))
        steps[-1][free] = step
    return float(best)


def _least_squares(of_scores: Array, of_slopes: Array, slope: Array) -> tuple[Array, float, Array]:
    """q such that ε = Jq removes the slope along all directions that move a score; ‖ε‖; and what is left."""
    lengths = np.linalg.norm(of_scores, axis=0)
    moved = lengths > 0
    if not moved.any():
        return 0 * slope, 0.0, slope
    _, singular, right = np.linalg.svd(of_scores[:, moved] / lengths[moved], full_matrices=False)
    directions = np.zeros((len(slope), np.count_nonzero(singular > RANK_TOLERANCE * singular[0])))
    directions[moved] = right[: directions.shape[1]].T / lengths[moved, None]
    left, singular, right = np.linalg.svd(of_slopes @ directions, full_matrices=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        coordinates = np.nan_to_num(
            right @ (slope @ directions) / singular, nan=0.0, posinf=1e100, neginf=-1e100
        )
        step = directions @ (right.T @ np.nan_to_num(coordinates / singular, nan=0.0, posinf=0.0, neginf=0.0))
    beyond = slope - of_slopes.T @ (left @ coordinates) if directions.shape[1] < len(slope) else 0 * slope
    return step, float(np.linalg.norm(coordinates)), beyond
