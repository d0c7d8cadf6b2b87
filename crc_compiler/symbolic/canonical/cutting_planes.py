"""Minimise a convex function of a vector that is known only by values and subgradients.

A local search proposes the minimiser, and Kelley's cutting planes prove it. Tangents of the objective f
and of the constraints c ≤ 0 at points xⱼ give the linear program

    minimise θ  subject to  θ ≥ f(xⱼ) + f′(xⱼ)·(x − xⱼ),  0 ≥ c(xⱼ) + c′(xⱼ)·(x − xⱼ),

whose value is a lower bound. While it lies below the best value found, the same program within a box
gives the next point.

A convex set may be stated by a function c that is not convex, as x·y ≥ 1 is. A tangent of such a c can cut
into the set, so it is taken only on the set's boundary, where it is a supporting hyperplane.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import optimize

from crc_compiler.arrays import Array
from crc_compiler.symbolic.canonical.bfgs import bfgs
from crc_compiler.symbolic.evaluation.probing import bisected

Oracle = Callable[[Array], tuple[Array, Array]]  # points to a column of values, and subgradients

_ACCURACY = 1e-8
_FEASIBLE = 1e-9
_ROUNDS = 120
_NEARBY = (3e-5, 1e-6)  # steps about the best point; tangents there leave a gap of their square
_ALONG_AXES = (0.3, 0.02)  # the same, in the metric of the curvature
_BISECTIONS = 45
_MINOR = 1e-3  # of a point on a ray: smaller entries may be no part of its direction
_FAR = 1e7  # past this size, a point may lie on a ray
_LINEAR_PROGRAM = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


@dataclass
class CertifiedMinimum:
    """The least value, and the mixture of tangents (source 0) and constraints (1, 2, …) that proves it."""

    value: float
    mixture: list[tuple[int, Array, float]] = field(default_factory=list)  # source, point, weight


@dataclass(frozen=True)
class ConstraintOracle:
    """`oracle` gives the largest entry of c, and `room` each entry of −c, for the local search."""

    oracle: Oracle
    room: Callable[[Array], Array]
    is_convex: bool
    is_linear: bool  # and an inequality


@dataclass
class Planes:
    objective: Oracle
    constraints: Sequence[ConstraintOracle]
    best: Array
    upper: float = np.inf
    anchor: Array | None = None  # the first feasible point
    cuts: list[tuple[int, Array, float, Array]] = field(default_factory=list)  # source, point, value, slope

    def values(self, points: Array) -> Array:
        """The objective, or ∞ outside the constraints."""
        return self._confined(points, self._answers(points))

    def value_and_slope(self, point: Array) -> tuple[float, Array]:
        answers = self._answers(point[None])
        return float(self._confined(point[None], answers)[0]), answers[0][1][0]

    def _answers(self, points: Array) -> list[tuple[Array, Array]]:
        return [self.objective(points), *(constraint.oracle(points) for constraint in self.constraints)]

    def _broken(self, points: Array, answers: list[tuple[Array, Array]]) -> Array:
        """Whether each constraint is broken at each point."""
        room = _FEASIBLE * (1 + np.abs(points).max(axis=1))
        # Just beyond a linear bound, the objective may be anything.
        rooms = [0.0 if constraint.is_linear else room for constraint in self.constraints]
        broken = [~(excess[:, 0] <= allowed) for (excess, _), allowed in zip(answers[1:], rooms, strict=True)]
        return np.reshape(broken, (-1, len(points)))

    def _confined(self, points: Array, answers: list[tuple[Array, Array]]) -> Array:
        return np.where(self._broken(points, answers).any(axis=0), np.inf, answers[0][0][:, 0])

    def touch(self, points: Array) -> None:
        answers = self._answers(points)
        values, broken = self._confined(points, answers), self._broken(points, answers)
        if values.min() < self.upper:
            self.upper, self.best = float(values.min()), points[values.argmin()]
            self.anchor = self.best if self.anchor is None else self.anchor
        # The objective need be convex only on the domain, and a constraint only within the linear ones.
        within: Any = ~broken[[constraint.is_linear for constraint in self.constraints]].any(axis=0)
        near = np.isfinite(values) | (np.abs(points - self.best).max(axis=1) <= 2 * _NEARBY[0] * self.size)
        self._add(0, points, *answers[0], near & within)
        for source, constraint in enumerate(self.constraints, 1):
            if constraint.is_convex:
                self._add(source, points, *answers[source], within | constraint.is_linear)
        if len(beyond := points[broken[[not c.is_convex for c in self.constraints]].any(axis=0)]):
            self._support(beyond)

    def _add(self, source: int, points: Array, heights: Array, slopes: Array, valid: Array) -> None:
        usable = valid & np.isfinite(heights[:, 0] + slopes.sum(axis=1))
        self.cuts += [(source, points[i], heights[i, 0], slopes[i]) for i in np.flatnonzero(usable)]

    def _support(self, outer: Array) -> None:
        """Add the supporting hyperplanes where the segments from the anchor to these points leave the set."""
        if self.anchor is None:
            return

        def is_inside(points: Array) -> Array:
            return ~np.any(self._broken(points, self._answers(points)), axis=0).reshape(-1, 1)

        _, outer = bisected(is_inside, np.broadcast_to(self.anchor, outer.shape), outer, _BISECTIONS)
        answers = self._answers(outer)
        broken = self._broken(outer, answers)
        for source, is_broken in enumerate(broken, 1):  # in a corner, a gradient need not support the set
            self._add(source, outer, *answers[source], is_broken & (broken.sum(axis=0) == 1))

    @property
    def size(self) -> float:
        return 1 + float(np.abs(self.best).max())

    @property
    def tolerance(self) -> float:
        return _ACCURACY * (1 + abs(self.upper))

    def surround(self, axes: Array, steps: Sequence[float]) -> None:
        self.touch(np.vstack([self.best + sign * step * axes for step in steps for sign in (1, -1)]))

    def relaxation(self, radius: float | None, axes: Array | None = None, unit: float = 1.0) -> Any:
        """The linear program, in the step from the best point along `axes`, and the rise over its value."""
        sources, points, heights, slopes = (np.array(part) for part in zip(*self.cuts, strict=True))
        level = self.upper if np.isfinite(self.upper) else 0.0
        at_best = heights + ((self.best - points) * slopes).sum(axis=1) - level * (sources == 0)
        rows = np.column_stack([(slopes if axes is None else slopes @ axes.T) / unit, -1.0 * (sources == 0)])
        cost = np.append(np.zeros(len(self.best)), float((sources == 0).any()))
        bounds = [(radius and -radius, radius)] * len(self.best) + [(None, None)]
        return optimize.linprog(cost, rows, -at_best / unit, bounds=bounds, options=_LINEAR_PROGRAM)

    def proved(self, whole: Any, unit: float = 1.0) -> CertifiedMinimum | None:
        """The minimum, if the relaxation leaves no room below it."""
        if whole.status != 0 or not abs(whole.fun) * unit <= self.tolerance < np.inf:
            return None
        weights = -whole.ineqlin.marginals
        return CertifiedMinimum(
            self.upper, [(*self.cuts[i][:2], weights[i]) for i in np.flatnonzero(weights)]
        )

    def falls_without_limit(self, start: Array) -> bool:
        """Whether the best point lies far out on a ray along which the fall never slows down."""
        if self.upper == -np.inf or self.size <= _FAR:
            return self.upper == -np.inf
        for ray in (self.best - start, self.best, self.best * (np.abs(self.best) > _MINOR * self.size)):
            values = self.values(start + 10.0 ** np.arange(6)[:, None] * ray)
            falls = -np.diff(values)
            if np.isfinite(values).all() and falls[0] > 0 and (falls[1:] >= 0.999 * falls[:-1]).all():
                return True
        return False


def _descend(objective: Oracle, room: list[Callable[[Array], Array]], start: Array) -> Array:
    def at(x: Array) -> tuple[float, Array]:
        value, slope = objective(x[None])
        return float(np.nan_to_num(value[0, 0], posinf=1e100)), np.nan_to_num(slope[0], posinf=0, neginf=0)

    rules = [{"type": "ineq", "fun": function} for function in room]
    options = {"ftol": 1e-16, "maxiter": 200}
    found = optimize.minimize(at, start, jac=True, method="SLSQP", constraints=rules, options=options).x
    return found if np.isfinite(found).all() else start


def minimise(
    objective: Oracle, constraints: Sequence[ConstraintOracle], starts: Array
) -> CertifiedMinimum | None:
    """The bracketed minimum, or None."""
    planes = Planes(objective, constraints, starts[0])
    planes.touch(starts)
    return _smooth_minimum(replace(planes, cuts=[])) or _kelley(planes)


def _smooth_minimum(planes: Planes) -> CertifiedMinimum | None:
    """One inside the domain, as a barrier has. It is proved in the metric of its curvature, at any scale."""
    if not np.isfinite(planes.upper):
        return None
    start = planes.best
    point, inverse_hessian = bfgs(planes.value_and_slope, start, _FAR**2)
    planes.touch(point[None])
    if planes.falls_without_limit(start):
        return CertifiedMinimum(-np.inf)
    if planes.size > _FAR**2 or not np.isfinite(inverse_hessian).all():
        return None
    scale = np.sqrt(np.abs(inverse_hessian.diagonal()))
    spreads, directions = np.linalg.eigh(inverse_hessian / np.outer(scale, scale))
    axes = (directions * np.sqrt(np.abs(spreads) * planes.tolerance)).T * scale  # each rises by half of that
    planes.surround(axes, _ALONG_AXES)
    if not planes.cuts:
        return None
    return planes.proved(planes.relaxation(None, axes, planes.tolerance), planes.tolerance)


def _kelley(planes: Planes) -> CertifiedMinimum | None:
    start, radius = planes.best, 1.0
    planes.touch(_descend(planes.objective, [c.room for c in planes.constraints], start)[None])
    planes.surround(planes.size * np.eye(len(start)), _NEARBY)
    if not planes.cuts:
        return None
    for _ in range(_ROUNDS):
        if planes.falls_without_limit(start):
            return CertifiedMinimum(-np.inf)
        whole = planes.relaxation(None)
        if whole.status == 2 and planes.upper == np.inf:  # the cuts leave no point
            return CertifiedMinimum(np.inf)
        if found := planes.proved(whole):
            return found
        boxed, before = planes.relaxation(radius), planes.upper
        if boxed.status == 0:
            planes.touch(planes.best + np.array([[1], [0.5], [0.1]]) * boxed.x[:-1])
        stuck = boxed.status != 0 or -boxed.fun <= _ACCURACY * (1 + abs(before))
        radius *= 4 if stuck or before - planes.upper > -0.5 * boxed.fun else 0.7
    return None
