"""The commonest shape of problem, whose Newton steps need no cone solver."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy as sp

from crc_compiler.convex import structure
from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.pieces import Pieces
from crc_compiler.terms import arrays
from crc_compiler.terms import heads as h
from crc_compiler.terms.evaluate import Array
from crc_compiler.terms.symbols import split_factor, variables
from crc_compiler.training.hedge import Grouped
from crc_compiler.training.problem import Problem
from crc_compiler.training.smoothing import Kinked, Tabulated

_as_profile = lru_cache(maxsize=128)(structure.as_profile)


def ridge_of(problem: Problem) -> Array | None:
    """The weights of a penalty Σ ridge·w² / 2; None for any other."""
    r = problem.penalty
    scale, rest = split_factor(r.term, variables(r.term))
    if (rest != h.Norm(r.w, 2) ** 2 and r.term != 0) or np.isinf(problem.spread).any():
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

    def step(self, slopes: Array, bend: Array | float) -> tuple[Array, float] | None:
        """The Newton step and the decrease that it promises, given v's slopes and weighted curvature in w."""
        n = len(self.w)
        chain, curvature = np.eye(len(self.gradient), n + 1), np.diag(np.append(self.ridge, 0))
        chain[n + 1 :, :n] = slopes
        curvature[:n, :n] += bend
        scale = self.steps[: n + 1]
        slope = (self.gradient @ chain + np.append(self.ridge * self.w, 0)) * scale
        matrix = (chain.T @ self.hessian @ chain + curvature) * np.outer(scale, scale) + np.diag(scale == 0)
        try:
            step = np.linalg.solve(matrix, -slope)
        except np.linalg.LinAlgError:
            return None
        return (chain @ (step * scale), -float(slope @ step) / 2) if np.isfinite(step).all() else None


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
        if found is None or not (isinstance(found.gauge, h.QuadNorm) or found.gauge.args[1] == 2):
            return None
        weights, core = split_factor(found.gauge.args[0], variables(found.gauge))
        if core != hedge.s:
            return None
        factor = hedge.groups.value(weights)
        if isinstance(found.gauge, h.QuadNorm):
            root = hedge.groups.matrix(h.Root(found.gauge.args[1]))
            factor = arrays.multiply(*arrays.aligned(root, factor))
        if not np.isfinite(factor).all() or found.profile.has(h.Opaque):  # too dear to tabulate
            return None
        with suppress(Undecided):
            if not found.profile.has(h.Binder):
                pieces = Pieces.of(found.profile, found.r, Assumptions(hedge.parameters), sp.S.Zero)
                return cls(ridge, factor, Kinked.of(pieces, hedge.groups))
        return cls(ridge, factor, Tabulated(found.profile, found.r, hedge.groups))

    def metric(self, x: Array) -> Array:
        """factorᵀ·factor applied to a vector, or to each row of a matrix."""
        image = arrays.apply(self.factor, np.atleast_2d(x))
        return arrays.apply(arrays.transpose(self.factor), image).reshape(x.shape)

    def step(self, model: Quadratic) -> tuple[Array, float] | None:
        """The model's Newton step; None if a kink of g is in its way."""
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
        normal, turn = (pulled / u, local.slope / u) if u else (pulled, 0)
        bend = turn * self.metric(np.eye(n)) + (local.bend - turn) * np.outer(normal, normal)
        if (found := model.step(local.slope * normal, max(model.gradient[-1], 0) * bend)) is None:
            return None
        target = w + found[0][:n]
        near, far = sorted((u, np.sqrt(target @ self.metric(target))))
        crosses = any(near <= at * (1 + 1e-9) and at <= far for at, _ in profile.kinks)
        return None if crosses or (local.slope > 0 and target @ pulled <= 0) else found
