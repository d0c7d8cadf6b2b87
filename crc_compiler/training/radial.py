"""The commonest shape of problem, whose Newton steps need no cone solver."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy as sp

from crc_compiler import arrays, atoms
from crc_compiler.atoms.symbols import split_factor, variables
from crc_compiler.convex import structure
from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.pieces import Pieces
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import Grouped
from crc_compiler.training.problem import Problem
from crc_compiler.training.smoothing import Kinked, Tabulated

_as_profile = lru_cache(maxsize=128)(structure.as_profile)


def ridge_of(problem: Problem) -> Array | None:
    """The weights of a penalty Σ ridge·w² / 2; None for any other."""
    r = problem.penalty
    scale, rest = split_factor(r.term, variables(r.term))
    if (rest != atoms.Norm(r.w, 2) ** 2 and r.term != 0) or np.isinf(problem.spread).any():
        return None
    return 2 * r.evaluator.value(scale).item() * r.units**2


@dataclass(frozen=True)
class Quadratic:
    """The rows' part near w, as a function of (w, c, v), with a ridge penalty. `steps` scale the unknowns."""

    w: Array
    gradient: Array
    hessian: Array
    ridge: Array
    steps: Array

    def step(
        self, slopes: Array, bend: Array | float, held: tuple[Array, float] | None = None
    ) -> tuple[Array, float] | None:
        """The Newton step and the decrease that it promises, given v's slopes and weighted curvature in w.

        `held` is a direction in w, and the product that the step must have with it.
        """
        n = len(self.w)
        chain, curvature = np.eye(len(self.gradient), n + 1), np.diag(np.append(self.ridge, 0))
        chain[n + 1 :, :n] = slopes
        curvature[:n, :n] += bend
        scale = self.steps[: n + 1]
        slope = (self.gradient @ chain + np.append(self.ridge * self.w, 0)) * scale
        matrix = (chain.T @ self.hessian @ chain + curvature) * np.outer(scale, scale) + np.diag(scale == 0)
        normal = np.append(held[0] if held else 0 * self.w, 0) * scale
        try:
            step, response = np.linalg.solve(matrix, np.column_stack([-slope, normal])).T
        except np.linalg.LinAlgError:
            return None
        if held:
            step = step + response * (held[1] - normal @ step) / (normal @ response)
        promise = -float(slope @ step + step @ matrix @ step / 2)
        return (chain @ (step * scale), promise) if np.isfinite(step).all() else None

    def after(self, step: Array) -> Quadratic:
        return replace(self, w=self.w + step[: len(self.w)], gradient=self.gradient + self.hessian @ step)

    @property
    def outward_pull(self) -> float:
        """How fast the model falls as w is stretched."""
        return -float((self.gradient[: len(self.w)] + self.ridge * self.w) @ self.w)


@dataclass(frozen=True)
class Radial:
    """The penalty Σ ridge·w² / 2, and the hoisted regularizer profile(‖factor·w‖), if there is one."""

    ridge: Array
    factor: Array
    profile: Kinked | Tabulated | None

    @classmethod
    def of(cls, problem: Problem) -> Radial | None:
        hedge = problem.scorer.hedge
        if (ridge := ridge_of(problem)) is None:
            return None
        if not len(problem.zero.v):
            return cls(ridge, np.zeros((1, 1)), None)
        if not isinstance(hedge, Grouped) or len(hedge.directions) > 1:
            return None
        found = _as_profile(hedge.term, hedge.s, True)
        if found is None or not (isinstance(found.gauge, atoms.QuadNorm) or found.gauge.args[1] == 2):
            return None
        weights, core = split_factor(found.gauge.args[0], variables(found.gauge))
        if core != hedge.s:
            return None
        factor = hedge.groups.value(weights)
        if isinstance(found.gauge, atoms.QuadNorm):
            root = hedge.groups.matrix(atoms.Root(found.gauge.args[1]))
            factor = arrays.multiply(*arrays.aligned(root, factor))
        if not np.isfinite(factor).all() or found.profile.has(atoms.Opaque):  # too dear to tabulate
            return None
        with suppress(Undecided):
            if not found.profile.has(atoms.Binder):
                pieces = Pieces.of(found.profile, found.r, Assumptions(hedge.parameters), sp.S.Zero)
                return cls(ridge, factor, Kinked.of(pieces, hedge.groups))
        return cls(ridge, factor, Tabulated(found.profile, found.r, hedge.groups))

    def metric(self, x: Array) -> Array:
        """factorᵀ·factor applied to a vector, or to each row of a matrix."""
        image = arrays.apply(self.factor, np.atleast_2d(x))
        return arrays.apply(arrays.transpose(self.factor), image).reshape(x.shape)

    def step(self, model: Quadratic) -> tuple[Array, float] | None:
        """The model's Newton step; None if it takes a cone program to get past a kink of g."""
        w, n, profile = model.w, len(model.w), self.profile
        if profile is None:
            return model.step(np.zeros((0, n)), 0.0)
        pulled = self.metric(w)
        u = np.sqrt(w @ pulled)
        if isinstance(profile, Tabulated):
            profile.centre_on(u or 1.0)
        local = profile.near(np.array([u]), 0.0)
        if (u == 0 and local.slope > 0) or not np.isfinite(local.slope + local.bend).all():
            return None
        if u == 0:
            found = model.step(0 * w, max(model.gradient[-1], 0) * local.bend * self.metric(np.eye(n)))
        else:
            normal = pulled / u
            along, across = np.outer(normal, normal), (self.metric(np.eye(n)) - np.outer(normal, normal)) / u
            pull = max(model.gradient[-1], 0)
            found = model.step(local.slope * normal, pull * (local.bend * along + local.slope * across))
        if found is None:
            return None
        target = w + found[0][:n]
        near, far = sorted((u, self.size(target)))
        crossed = [
            kink for kink in profile.kinks if near <= kink[0] * (1 + 1e-9) and kink[0] <= far * (1 + 1e-9)
        ]
        if not crossed:
            return None if local.slope > 0 and target @ pulled <= 0 else found
        at, jump = min(crossed, key=lambda kink: abs(kink[0] - u))
        return self._onto_kink(model, normal, across, at, jump) if abs(at - u) < 0.3 * u else None

    def size(self, w: Array) -> float:
        return float(np.sqrt(w @ self.metric(w)))

    def _onto_kink(
        self, model: Quadratic, normal: Array, across: Array, at: float, jump: float
    ) -> tuple[Array, float] | None:
        """The best step that ends on a kink of the profile; None if the model would rather leave it."""
        assert isinstance(self.profile, Kinked)
        n, u = len(model.w), normal @ model.w
        values, slopes, _ = self.profile.pieces(np.array([u, at]))
        lift = np.append(np.zeros(n + 1), values[1] - values[0])
        lifted = model.after(lift)
        bend = max(lifted.outward_pull, 0) / u * across
        if (found := lifted.step(0 * normal, bend, (normal, at - u))) is None:
            return None
        step, end = found[0] + lift, lifted.after(found[0])
        least, most = (slopes[1], np.inf) if np.isinf(jump) else (slopes[1] - jump, slopes[1])
        if not (end.gradient[-1] > 0 and least <= end.outward_pull / at / end.gradient[-1] <= most):
            return None
        step[:n] = end.w * (at / self.size(end.w)) - model.w  # the kink's surface curves away from a step
        return step, found[1] - float((model.gradient + lifted.gradient) @ lift) / 2
