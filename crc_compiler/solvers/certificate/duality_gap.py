"""The one place where points become bounds.

A solver only *offers*. A model gives an upper bound: its objective, recomputed on all rows. A dual point
gives a lower bound by Fenchel duality (see `rescaling` and `projection`). No solver's status or tolerance
enters either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import seconds_left
from crc_compiler.solvers.certificate.dual_point import Dual, estimate
from crc_compiler.solvers.certificate.projection import by_projection
from crc_compiler.solvers.certificate.rescaling import by_rescaling
from crc_compiler.solvers.objective.problem import Objective, Point, Problem
from crc_compiler.solvers.objective.unknowns import WEIGHTS, joined, without_weights

NEGLIGIBLE = 1e-12  # of the objective at w = 0: an objective below it is 0 but for rounding error
FLAT = 1e-3  # typical errors: weights that move a score less may be a solver's last digits
_ROUNDING = 1e-7  # relative; by more than this, a lower bound must not exceed an objective
_AS_GOOD = 1e-8  # relative
_ROUGH_GAP = 1e-4
_SHRINKAGES = (0, 1e-14, 1e-11, 1e-9, 1e-8, 1e-7, 1e-6, 1e-4, 1e-2, 0.1, 0.5)
_STRETCHES = (1e-14, 1e-12, 1e-10, 1e-8, 3e-7)
_TINY_WEIGHTS = (1e-9, 1e-7, 1e-5)  # relative to the largest


@dataclass(frozen=True)
class Progress:
    """Where a fit stands."""

    passes: int
    rows_kept: int
    gap: float


def nearby(objective: Objective, model: Array, interior: Array | None = None) -> Iterator[Point]:
    """Allowed points ever further from a solver's answer, which may lie just outside a domain.

    They lie toward w = 0, or else toward a model that is `interior` to the domains.
    """
    if not np.isfinite(model).all():
        return
    flat = objective.basis.model(without_weights(objective.basis.unknowns(model)))
    for share in _SHRINKAGES:
        for start in _sparsified(objective, model):
            for target in [flat] if interior is None or not share else [flat, interior]:
                if (point := objective.point(start - share * (start - target))).allowed:
                    yield point
    if (point := objective.point(flat)).allowed:
        yield point


def _sparsified(objective: Objective, model: Array) -> Iterator[Array]:
    """The model, and then with more and more of its tiny weights set to 0."""
    yield model
    moves = np.abs(model / objective.basis.model_sizes)[WEIGHTS]
    for tiny in _TINY_WEIGHTS:
        dropped = joined(moves <= tiny * max(moves.max(), FLAT), False)
        if model[dropped].any():
            model = np.where(dropped, 0.0, model)
            yield model


class Certificate:
    """The best model so far, the best lower bound, and the gap between them.

    Parameters
    ----------
    problem : Problem
    tol : float
        The gap at which a solver may stop.
    report : callable, optional
        Called with the `Progress` after each dual point.
    """

    def __init__(self, problem: Problem, tol: float, report: Callable[[Progress], None] | None = None):
        self.problem, self.tol, self.report = problem, tol, report
        self.best: Point | None = None
        self.upper, self.lower = np.inf, problem.floor
        self.row_weights: Array | None = None  # those of the dual point with the best bound
        self.passes = self.rows_kept = 0
        self.interior: Array | None = None  # a model inside every domain, if one is known
        at_zero = problem.sampled.value(problem.zero)
        self.allows_zero = bool(at_zero < np.inf)
        self.at_zero = abs(at_zero) if np.isfinite(at_zero) and at_zero else problem.height
        if problem.sampled is problem:
            self.record(problem.zero, at_zero)

    @property
    def scale(self) -> float:
        """What the gap is relative to: the objective, unless that is negligible."""
        if self.upper == np.inf:
            return self.at_zero
        return (
            abs(self.upper)
            if abs(self.upper) > NEGLIGIBLE * self.at_zero
            else 1e6 * NEGLIGIBLE * self.at_zero
        )

    @property
    def contradicted(self) -> bool:
        """Whether a lower bound exceeds an objective, which only a fault can cause."""
        return bool(self.lower > self.upper + _ROUNDING * self.scale + 1e-14 * self.at_zero)

    @property
    def gap(self) -> float:
        if self.upper == np.inf or self.contradicted:
            return np.inf
        return max(self.upper - self.lower, 0.0) / self.scale

    @property
    def finished(self) -> bool:
        return self.gap <= self.tol or self.contradicted or seconds_left() < 0

    def record(self, point: Point, value: float) -> None:
        """Take a point with the objective that a pass over all rows found for it."""
        self.passes += 1
        if value < self.upper:
            self.best, self.upper = point, value

    def offer_model(self, model: Array) -> None:
        """Offer the nearest model that has a finite objective."""
        for point in nearby(self.problem.objective, model, self.interior):
            value = self.problem.value(point)
            self.record(point, value)
            if value < np.inf:
                return

    def offer_dual(self, dual: Dual, thorough: bool = False) -> None:
        """Offer a dual point.

        Projection is costly. It is done if it could close the gap where dual rescaling is futile, or if it
        could raise the bound and the solver, having no better point to come, asks to be `thorough`.
        """
        objective, room = self.problem.objective, self.tol * self.scale
        with np.errstate(all="ignore"):
            before, rescaled = self.lower, by_rescaling(dual, objective, self.upper - room)
            self._raise(rescaled)
            futile = rescaled == -np.inf or abs(rescaled - self.problem.floor) <= room
            if self.gap > self.tol and (thorough or futile) and self.problem.can_project:
                wanted = self.lower + room / 4 if thorough else self.upper - room
                if estimate(dual, objective) > wanted:
                    self._raise(by_projection(dual, objective, self.tol / 2))
        if self.lower > before or self.lower == self.problem.floor:
            self.row_weights = dual.row_weights
        if self.report:
            self.report(Progress(self.passes, self.rows_kept, self.gap))

    def _raise(self, lower: float) -> None:
        if lower > self.lower:
            self.lower = lower

    def polish(self) -> None:
        """Offer neighbours of the best model that a solver's last digits may have missed.

        Under a large C, a margin that is missed by a rounding error costs much; a slight stretch meets it.
        """
        if self.best is None or not self.tol < self.gap < np.inf:
            return
        model = self.best.model
        candidates = [
            *list(_sparsified(self.problem.objective, model))[1:],
            *(model * (1 + stretch) for stretch in _STRETCHES),
        ]
        for candidate in candidates:
            if not self.finished and (point := self.problem.objective.point(candidate)).allowed:
                self.record(point, self.problem.value(point))

    def prefer_zeros(self) -> None:
        """Where the penalty holds weights at 0, take the best model without a solver's last digits there."""
        if self.best is None or self.problem.objective.penalties[0].dead_zone is None:
            return
        for model in list(_sparsified(self.problem.objective, self.best.model))[:0:-1]:
            if self._take_if_as_good(model):
                return

    def prefer_constant(self) -> bool:
        """If w = 0 is as good as the best model, take it: last digits must not decide the predictions."""
        best = self.best
        if best is None or self.gap > max(self.tol, _ROUGH_GAP) or self.problem.score_size(best.x) > FLAT:
            return False
        flat = self.problem.objective.basis.model(without_weights(best.x))
        return not best.w.any() or self._take_if_as_good(flat)

    def prefer_centred(self) -> None:
        """Only the differences of a joint model's classes count, so let them add up to 0 if they may."""
        if self.best is None or self.best.model.ndim == 1:
            return
        model = self.best.model
        mean = model.mean(axis=0)
        has_zeros = self.problem.objective.penalties[0].dead_zone is not None
        if has_zeros or not self._take_if_as_good(model - mean):
            self._take_if_as_good(model - without_weights(mean))

    def _take_if_as_good(self, model: Array) -> bool:
        point = self.problem.objective.point(model)
        value = self.problem.value(point)
        within_gap = self.lower + max(self.tol, self.gap) * self.scale
        if not value <= min(within_gap, self.upper + _AS_GOOD * self.scale):
            return False
        self.best, self.upper = point, value
        return True
