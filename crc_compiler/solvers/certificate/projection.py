"""A lower bound for when no part's conjugate can take the slope that a dual point leaves, as with no penalty.

The dual variables are then projected on the feasible set. Row i's minorant has the slope Jᵢ, and its convex
combination with the floor is a minorant too. So it is scaled by 1 − εᵢ, where ε is the least-norm solution of
Jᵀε = slope, and then all are divided by the largest of those factors. The remaining infeasibility is measured
in orthogonalised columns, as the ‖ε‖ that would remove it, and subtracted.

Along a direction that moves the score of no row with a multiplier, no scaling can remove the slope. There
alone, the optimum is assumed to lie within `REACH`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import added
from crc_compiler.resources import check_time
from crc_compiler.solvers.certificate.dual_point import (
    AffineMinorant,
    Dual,
    Part,
    RowDual,
    RowMinorants,
    parts_of,
)
from crc_compiler.solvers.certificate.joint_dual import JointRowDual
from crc_compiler.solvers.functions.function import Minorant
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.problem import Objective
from crc_compiler.solvers.objective.unknowns import WEIGHTS

REACH = 1e3  # times an unknown's own size plus a typical one
RANK_TOLERANCE = 1e-13  # a smaller singular value of the normalised columns counts as 0
_PROJECTIONS = 6


def _triangle(A: Array) -> Array:
    """R with RᵀR = AᵀA."""
    return np.asarray(np.linalg.qr(A, mode="r")) if len(A) > A.shape[1] else A


@dataclass(frozen=True)
class Scaled:
    """The rows' minorants after scaling. Two blocks' add up, the triangles as in a tall and skinny QR."""

    minorants: RowMinorants
    of_scores: Array  # R of the slopes through the score alone
    of_slopes: Array  # R of J
    largest: float  # of the factors
    mass: float  # Σ |minorant − floor| at x

    def __add__(self, other: Scaled) -> Scaled:
        return Scaled(
            added(self.minorants, other.minorants),
            _triangle(np.vstack([self.of_scores, other.of_scores])),
            _triangle(np.vstack([self.of_slopes, other.of_slopes])),
            max(self.largest, other.largest),
            self.mass + other.mass,
        )


@dataclass(frozen=True)
class Scaling:
    """The projections so far, each as the q with ε = Jq. No factor may exceed 1 + `excess`."""

    basis: Basis
    x: Array
    hoisted: list[Minorant]
    excess: float
    steps: tuple[Array, ...] = ()

    def __call__(self, dual: RowDual | JointRowDual) -> Scaled:
        rows, scores, slopes, values = dual.by_row(self.basis, self.x, self.hoisted)
        factors = np.ones(len(rows))
        for step in self.steps:
            factors = np.clip(factors * (1 - factors * (slopes @ step)), 0, 1 + self.excess)
        every = np.ones(len(dual.block))
        every[rows] = factors
        of_scores = _triangle(factors[:, None] * scores)
        of_slopes = of_scores if slopes is scores else _triangle(factors[:, None] * slopes)
        return Scaled(
            dual.scaled(every).minorants(),
            of_scores,
            of_slopes,
            factors.max(initial=1),
            factors @ np.abs(values),
        )


class Projection(NamedTuple):
    step: Array  # q
    distance: float  # ‖ε‖
    beyond: Array  # the slope that no ε removes


def _projection(scaled: Scaled, slope: Array, free: Array) -> Projection:
    """The least ε that removes the slope along all directions that move a score."""
    lengths = np.linalg.norm(scaled.of_scores, axis=0) * free
    moved = lengths > 0
    if not moved.any():
        return Projection(0 * slope, 0.0, slope * free)
    _, singular, right = np.linalg.svd(scaled.of_scores[:, moved] / lengths[moved], full_matrices=False)
    rank = np.count_nonzero(singular > RANK_TOLERANCE * singular[0])
    directions = np.zeros((len(slope), rank))
    directions[moved] = right[:rank].T / lengths[moved, None]
    left, singular, right = np.linalg.svd(scaled.of_slopes @ directions, full_matrices=False)
    singular = np.maximum(singular, 1e-50)
    coordinates = right @ (slope @ directions) / singular
    beyond = (slope - scaled.of_slopes.T @ (left @ coordinates)) * free * (rank < free.sum())
    return Projection(
        directions @ (right.T @ (coordinates / singular)), float(np.linalg.norm(coordinates)), beyond
    )


def _slope(rows: AffineMinorant, parts: list[Part], basis: Basis) -> Array:
    """Of all minorants together, in the unknowns."""
    in_model = np.sum([part.slope for part in parts], axis=0)
    in_model[WEIGHTS] += rows.in_weights
    return rows.in_unknowns + basis.slope_in_unknowns(in_model)


def _retilted(parts: list[Part], slope: Array, basis: Basis, model: Array, price: float) -> list[Part]:
    """The parts, where the penalty has taken over the slope in each weight for which that costs little."""
    penalty, columns = parts[0], parts[0].function.columns
    wanted = penalty.slope - basis.slope_in_model(slope)
    tilted, value = penalty.slope.copy(), 0.0
    for own, aim, w in zip(*(np.atleast_2d(a)[:, columns] for a in (tilted, wanted, model)), strict=True):
        if (
            found := penalty.function.tilted_minorant(own, aim, w, price / len(np.atleast_2d(model)))
        ) is None:
            return parts
        value, own[:] = value + found[0], found[1]
    return [replace(penalty, value=value, slope=tilted), *parts[1:]]


def by_projection(dual: Dual, objective: Objective, accuracy: float) -> float:
    """The bound after scaling each row's minorant, which may cost this relative accuracy."""
    basis, best = objective.basis, -np.inf
    free, model = np.tile(basis.sizes > 0, objective.scores), basis.model(dual.x)
    reach = REACH * (np.abs(dual.x) + basis.sizes)
    scaling = Scaling(basis, dual.x, dual.hoisted, accuracy / 4)
    for _ in range(_PROJECTIONS):
        check_time()
        scaled: Scaled = dual.total(scaling)
        rows = sum(scaled.minorants[1:], scaled.minorants[0])
        parts = parts_of(dual, objective, rows)
        budget = accuracy * abs(rows.at(dual.x, model) + sum(part.at(model) for part in parts)) / 10
        parts = _retilted(parts, _slope(rows, parts, basis), basis, model, budget)
        slope, value = (
            _slope(rows, parts, basis),
            rows.at(dual.x, model) + sum(part.at(model) for part in parts),
        )
        if not np.isfinite(value + slope.sum() + scaled.of_slopes.sum()):
            break
        step, distance, beyond = _projection(scaled, slope.ravel(), free)
        # The scaled functions are minorants only once everything is divided by the largest factor.
        shrinkage = 1 - 1 / (scaled.largest * (1 + distance))
        floor = rows.floor + sum(_floor(part, model, basis, reach) for part in parts if part.additive)
        price = distance * scaled.mass + shrinkage * abs(value - floor)
        if distance < 1:
            best = max(best, value - price - np.vdot(np.abs(beyond), reach) - dual.allowance)
        if distance * scaled.mass <= budget:
            break
        scaling = replace(scaling, steps=(*scaling.steps, step))
    return float(best)


def _floor(part: Part, model: Array, basis: Basis, reach: Array) -> float:
    """A penalty's floor; if it has none, the least that its minorant comes to within reach."""
    if part.floor > -np.inf:
        return part.floor
    return part.at(model) - np.vdot(np.abs(basis.slope_in_unknowns(part.slope)), reach)
