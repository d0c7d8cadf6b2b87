"""φ(‖Fw‖) for a rising φ: a function of one 2-norm. Its conjugate is φ*(‖F⁻ᵀy‖).

The norm u = ‖Fw‖ has a kink at 0, its *apex*. Within ε of it, u is replaced by (u² + ε²)/2ε, whose gradient
still lies in the dual ball. With N = FᵀFw / max(u, ε), outside the apex

    ∇ = φ′·N,    ∇² = φ′/u·FᵀF + (φ″ − φ′/u)·NNᵀ.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.function import (
    INSIDE,
    Curvature,
    Curvatures,
    Expansion,
    Function,
    Jacobian,
    Minorant,
)
from crc_compiler.solvers.functions.scalar import Piecewise
from crc_compiler.solvers.functions.tabulated import Tabulated

_APEX = 0.1  # ε, in units of μ²; the apex has no multiplier, so it must shrink faster than the rest
_LEAST_APEX = 1e-12
_IN_RANGE = 1e-13  # the relative distance from the range of Fᵀ that is only rounding error


@dataclass(frozen=True)
class DiagonalMetric:
    """‖Fw‖² = squares·w², for each row of `squares`, which may be sparse."""

    squares: Any

    @property
    def count(self) -> int:
        return self.squares.shape[0]

    @property
    def used(self) -> Any:
        """The entries that each norm depends on."""
        return self.squares > 0

    def norms(self, w: Array) -> Array:
        return np.sqrt(self.squares @ w.T**2).ravel()

    def gradients(self, w: Array, left: Array) -> Jacobian:
        """The rows left·FᵀFw."""
        return Jacobian(left, self.squares, w)

    def total(self, weights: Array) -> Curvature:
        """Σ weights·FᵀF."""
        return Curvature(Jacobian(weights, self.squares).adjoint(np.ones(1)))

    def dual_norms(self, y: Array) -> Array:
        squares = self.squares.toarray() if sparse.issparse(self.squares) else self.squares
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.sqrt(np.where(y == 0, 0.0, y**2 / squares).sum(axis=1))


@dataclass(frozen=True)
class FullMetric:
    """‖Fw‖, for each F in a stack."""

    factors: Array

    @property
    def count(self) -> int:
        return len(self.factors)

    @property
    def used(self) -> Any:
        return self.factors.any(axis=1)

    def norms(self, w: Array) -> Array:
        return np.linalg.norm(self.factors @ w.T, axis=1).ravel()

    def gradients(self, w: Array, left: Array) -> Jacobian:
        return Jacobian(left, ((self.factors @ w[..., None]).swapaxes(1, 2) @ self.factors)[:, 0])

    def total(self, weights: Array) -> Curvature:
        if len(self.factors) == 1:
            return Curvature(dense=weights.sum() * self._gram)
        rows = (self.factors * np.sqrt(weights)[:, None, None]).reshape(-1, self.factors.shape[2])
        return Curvature(dense=rows.T @ rows)

    def dual_norms(self, y: Array) -> Array:
        z = y[:, None, :] @ self._inverse
        missed = np.abs((z @ self.factors)[:, 0] - y)
        in_range = (missed <= _IN_RANGE * (np.abs(z) @ np.abs(self.factors))[:, 0]).all(axis=1)
        return np.where(in_range, np.linalg.norm(z[:, 0], axis=1), np.inf)

    @cached_property
    def _gram(self) -> Array:
        return self.factors[0].T @ self.factors[0]

    @cached_property
    def _inverse(self) -> Array:
        lengths = np.linalg.norm(self.factors, axis=1, keepdims=True)
        lengths = np.where(lengths > 0, lengths, 1.0)
        return np.linalg.pinv(self.factors / lengths) / lengths.swapaxes(1, 2)


@dataclass(frozen=True, kw_only=True)
class Radial(Function):
    """φ(‖Fw‖). `profile` is φ as the compiler wrote it, and `radius` a typical ‖Fw‖."""

    metric: DiagonalMetric | FullMetric
    scalar: Piecewise | Tabulated
    profile: Callable[[Array], Array]
    radius: float
    has_prox = True

    def value(self, w: Array) -> Array:
        return self.profile(self.metric.norms(w)[:, None]).ravel()

    def expand(self, w: Array, multipliers: Any, mu: float) -> Expansion:
        return _RadialExpansion(self, w, multipliers, mu)

    @property
    def batches(self) -> bool:
        return self.rows == self.metric.count == 1 and isinstance(self.scalar, Piecewise)

    def smooths_well(self, by_row: bool) -> bool:
        return not (by_row and self.scalar.is_steep)

    @cached_property
    def stiffness(self) -> Any:
        of_kinks = self.scalar.largest_jump / self.radius * bool(self.scalar.kinks)
        return self.height / self.radius**2 + of_kinks

    def split(self) -> tuple[Function, Function | None]:
        finite, boundaries = self.scalar.split()
        return replace(self, scalar=finite), replace(
            self, scalar=boundaries, floor=0.0
        ) if boundaries else None

    def conjugate_value(self, y: Array) -> Array:
        if isinstance(self.scalar, Tabulated) and (exact := super().conjugate_value(y)) is not None:
            return exact
        norms = self.metric.dual_norms(y)
        inside = np.isfinite(norms)
        return np.where(inside, self.scalar.conjugate(np.where(inside, norms, 0.0)[:, None]).ravel(), np.inf)

    def admitted(self, y: Array) -> Array:
        return y * self.metric.used

    def admissible_share(self, y: Array) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.fmin(INSIDE * np.min(self.scalar.slopes[1] / self.metric.dual_norms(y)), 1))


class _RadialExpansion(Expansion):
    def __init__(self, function: Radial, w: Array, multipliers: Any, mu: float):
        self.function, self.w, self.mu = function, w, mu
        self.norms = function.metric.norms(w)
        if len(self.norms) < function.rows:  # the rows differ in their profiles alone
            self.norms = np.repeat(self.norms, function.rows)
        self.apex = function.radius * max(_APEX * min(mu, 1) ** 2, _LEAST_APEX)
        self.divisor = np.maximum(self.norms, self.apex)
        self.smoothed = (self.norms**2 / self.divisor + self.divisor) / 2
        stiffness = function.stiffness / mu
        self.scalar = function.scalar.smooth(
            self.smoothed[:, None], multipliers, stiffness, mu * function.radius
        )
        self.value, self.slope = self.scalar.value[:, 0], np.maximum(self.scalar.slope[:, 0], 0)
        self.jacobian = function.metric.gradients(w, self.slope / self.divisor)

    @property
    def minorant(self) -> Minorant:
        intercepts = np.broadcast_to(self.scalar.intercept, self.scalar.value.shape)
        return Minorant(intercepts[:, 0], self.jacobian)

    @property
    def slack(self) -> Array:
        return self.scalar.slack[:, 0] + self.slope * (self.smoothed - self.norms**2 / self.divisor)

    @property
    def multipliers(self) -> Any:
        return self.scalar.multipliers

    def _second_derivatives(self, weights: Array) -> tuple[Array, Array, Jacobian]:
        """The factors of FᵀF and of NNᵀ, and N."""
        across = weights * self.slope / self.divisor
        along = weights * self.scalar.curvature[:, 0] * (self.norms > 0) - across * (self.norms > self.apex)
        return across, along, replace(self.jacobian, left=1 / self.divisor + 0 * along)

    def curvature(self, weights: Array) -> Curvature:
        across, along, normals = self._second_derivatives(weights)
        found = self.function.metric.total(across)
        return replace(found, outer=[(normals, along)]) if along.any() else found

    def curvatures(self, weights: Array) -> Curvatures:
        across, along, normals = self._second_derivatives(weights)
        metric = self.function.metric.total(np.ones(1))
        entries = across[:, None] * (metric.diagonal + np.zeros(self.w.shape[1]))
        return Curvatures(entries, metric.dense, across[:, None], normals.rows(slice(None)), along[:, None])

    @property
    def margin(self) -> Array:
        from_apex = np.linalg.norm(self.w / self.function.sizes) / self.mu
        return np.minimum(self.scalar.margin[:, 0], from_apex)

    def snap(self, w: Array) -> Array:
        if np.all(self.norms <= self.apex) and np.all(self.slope > 0) and self._spans():
            return 0 * w
        boundaries = np.ravel(self.function.scalar.high)
        if np.isinf(boundaries).all():
            return w
        with np.errstate(divide="ignore", invalid="ignore"):
            return w * np.fmin(np.fmin.reduce(INSIDE * boundaries / self.function.metric.norms(w)), 1)

    def _spans(self) -> bool:
        """Whether every weight counts in some norm."""
        used = self.function.metric.used
        return bool(np.all(used.sum(axis=0)))
