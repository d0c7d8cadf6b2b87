"""Minimise a convex function of a vector that is known only by values and subgradients.

A local search proposes the minimiser, and Kelley's cutting planes prove it. Tangents of the objective f
and of the constraints c ≤ 0 at points xⱼ give the linear program

    minimise θ  subject to  θ ≥ f(xⱼ) + f′(xⱼ)·(x − xⱼ),  0 ≥ c(xⱼ) + c′(xⱼ)·(x − xⱼ),

whose value is a lower bound. While it lies below the best value found, the same program within a box
gives the next point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from scipy import optimize

from crc_compiler.arrays import Array

Oracle = Callable[[Array], tuple[Array, Array]]  # points to a column of values, and subgradients

_ACCURACY = 1e-8
_FEASIBLE = 1e-9
_ROUNDS = 120
_NEARBY = (3e-5, 1e-6)  # steps about the best point; tangents there leave a gap of their square
_FAR = 1e7  # past this size, a point may lie on a ray
_LINEAR_PROGRAM = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


@dataclass
class Minimum:
    """The least value, and the mixture of tangents (source 0) and constraints (1, 2, …) that proves it."""

    value: float
    mixture: list[tuple[int, Array, float]] = field(default_factory=list)  # source, point, weight


@dataclass
class Planes:
    objective: Oracle
    constraints: Sequence[Oracle]
    flat: list[bool]  # which constraints are linear inequalities
    best: Array
    upper: float = np.inf
    cuts: list[tuple[int, Array, float, Array]] = field(default_factory=list)  # source, point, value, slope

    def values(self, points: Array) -> Array:
        """The objective, or ∞ outside the constraints."""
        return self._confined(points, self._answers(points))

    def _answers(self, points: Array) -> list[tuple[Array, Array]]:
        return [oracle(points) for oracle in (self.objective, *self.constraints)]

    def _confined(self, points: Array, answers: list[tuple[Array, Array]]) -> Array:
        values, *excesses = (heights[:, 0] for heights, _ in answers)
        room = _FEASIBLE * (1 + np.abs(points).max(axis=1))
        for excess, is_flat in zip(excesses, self.flat, strict=True):
            # Just beyond a linear bound, the objective may be anything.
            values = np.where(excess <= room * (not is_flat), values, np.inf)
        return values

    def touch(self, points: Array) -> None:
        answers = self._answers(points)
        values = self._confined(points, answers)
        if values.min() < self.upper:
            self.upper, self.best = float(values.min()), points[values.argmin()]
        # The objective need be convex only on the domain, and a constraint only within the linear ones.
        within = np.ones(len(points), dtype=bool)
        for excess, _ in compress(answers[1:], self.flat):
            within &= excess[:, 0] <= 0
        near = np.isfinite(values) | (np.abs(points - self.best).max(axis=1) <= 2 * _NEARBY[0] * self.size)
        for source, (heights, slopes) in enumerate(answers):
            usable = np.isfinite(heights[:, 0] + slopes.sum(axis=1)) & (
                (near & within) if source == 0 else (within | self.flat[source - 1])
            )
            self.cuts += [(source, points[i], heights[i, 0], slopes[i]) for i in np.flatnonzero(usable)]

    @property
    def size(self) -> float:
        return 1 + float(np.abs(self.best).max())

    def surround(self) -> None:
        axes = np.vstack([np.eye(len(self.best)), -np.eye(len(self.best))])
        self.touch(np.vstack([self.best + step * self.size * axes for step in _NEARBY]))

    def relaxation(self, radius: float | None) -> Any:
        """The linear program, in the step from the best point and the rise over the best value."""
        sources, points, heights, slopes = (np.array(part) for part in zip(*self.cuts, strict=True))
        level = self.upper if np.isfinite(self.upper) else 0.0
        at_best = heights + ((self.best - points) * slopes).sum(axis=1) - level * (sources == 0)
        rows = np.column_stack([slopes, -1.0 * (sources == 0)])
        cost = np.append(np.zeros(len(self.best)), float((sources == 0).any()))
        bounds = [(radius and -radius, radius)] * len(self.best) + [(None, None)]
        return optimize.linprog(cost, rows, -at_best, bounds=bounds, options=_LINEAR_PROGRAM)

    def falls_without_limit(self, start: Array) -> bool:
        """Whether the fall along the ray through the best point fails to slow down, decade by decade."""
        values = self.values(start + 10.0 ** np.arange(6)[:, None] * (self.best - start))
        falls = -np.diff(values)
        return bool(np.isfinite(values).all() and falls[0] > 0 and (falls[1:] >= 0.999 * falls[:-1]).all())


def _descend(objective: Oracle, room: list[Callable[[Array], Array]], start: Array) -> Array:
    def at(x: Array) -> tuple[float, Array]:
        value, slope = objective(x[None])
        return float(np.nan_to_num(value[0, 0], posinf=1e100)), np.nan_to_num(slope[0], posinf=0, neginf=0)

    rules = [{"type": "ineq", "fun": function} for function in room]
    options = {"ftol": 1e-16, "maxiter": 200}
    found = optimize.minimize(at, start, jac=True, method="SLSQP", constraints=rules, options=options).x
    return found if np.isfinite(found).all() else start


def minimise(
    objective: Oracle,
    constraints: Sequence[Oracle],
    flat: list[bool],
    room: list[Callable[[Array], Array]],
    starts: Array,
) -> Minimum | None:
    """The bracketed minimum, or None. `room` is the negated constraints by entry, for the local search."""
    planes = Planes(objective, constraints, flat, starts[0])
    planes.touch(starts)
    start, radius = planes.best, 1.0
    planes.touch(_descend(objective, room, start)[None])
    planes.surround()
    for _ in range(_ROUNDS if planes.cuts else 0):
        if planes.upper == -np.inf or (planes.size > _FAR and planes.falls_without_limit(start)):
            return Minimum(-np.inf)
        whole = planes.relaxation(None)
        if whole.status == 2 and planes.upper == np.inf:  # the cuts leave no point
            return Minimum(np.inf)
        if whole.status == 0 and abs(whole.fun) <= _ACCURACY * (1 + abs(planes.upper)) < np.inf:
            weights = -whole.ineqlin.marginals
            return Minimum(planes.upper, [(*planes.cuts[i][:2], weights[i]) for i in np.flatnonzero(weights)])
        boxed, before = planes.relaxation(radius), planes.upper
        if boxed.status == 0:
            planes.touch(planes.best + np.array([[1], [0.5], [0.1]]) * boxed.x[:-1])
        stuck = boxed.status != 0 or -boxed.fun <= _ACCURACY * (1 + abs(before))
        radius *= 4 if stuck or before - planes.upper > -0.5 * boxed.fun else 0.7
    return None
