"""The same cone program, with each cone turned so that its entries are of like size.

In t ≥ x² at x = 1e6, the cone holds t = 1e12 beside a 1, and a solver stalls or sees an infeasible program.
Every cone has automorphisms that even this out:

    second-order   (t + x₁, t − x₁) ↦ ((t + x₁)/λ, λ·(t − x₁))
    exponential    (a, b, c) ↦ (a − μ·b, b, c·exp(−μ))
    power          (a, b, c) ↦ (a/λ, λ·b, c·λ^(1 − 2α))

On the central path the dual variables are the inverses of the entries, so they give λ and μ, also in a ray.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine, side_by_side
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.program import ConeBlock, ConeProgram, Kind

_MOST_IMBALANCE = 1e8  # that one round removes; a larger ratio of dual variables may be noise
_ESSENTIAL = 1e-3  # of the largest entry of a ray


def balanced(program: ConeProgram, solution: Solution) -> ConeProgram:
    """Equations and linear inequalities, and so their dual variables, stay as they are."""
    found = program.copy()
    if np.isfinite(solution.value):
        found.sizes = np.maximum(np.abs(solution.x), 1)
    for i, block, z in _cones(program, solution):
        found.blocks[i] = replace(block, entries=_turned(block, _imbalance(block.kind, z)))
    return found


def rests_on_curved_cones(program: ConeProgram, solution: Solution) -> bool:
    """Whether a solution's ray may show only that the feasible points are large."""
    assert solution.multipliers is not None
    least = _ESSENTIAL * np.abs(solution.multipliers).max()
    return any(np.abs(z).max() > least for _, _, z in _cones(program, solution))


def _cones(program: ConeProgram, solution: Solution) -> Iterator[tuple[int, ConeBlock, Array]]:
    """The blocks that are not linear, with their positions and dual variables."""
    assert solution.multipliers is not None
    start = 0
    for i, block in enumerate(program.blocks):
        size = block.entries.constant.size
        if block.kind not in (Kind.ZERO, Kind.NONNEGATIVE) and block.entries.shape[1] > 1:
            yield i, block, solution.multipliers[start : start + size].reshape(block.entries.shape)
        start += size


def _imbalance(kind: Kind, z: Array) -> Array:
    """λ² or exp(μ), for each cone."""
    if kind is Kind.NORM:
        parts = z[:, 0] - z[:, 1], z[:, 0] + z[:, 1]
    else:
        parts = (-z[:, 0], z[:, 2]) if kind is Kind.EXPONENTIAL else (z[:, 1], z[:, 0])
    numerator, denominator = np.maximum(parts, np.finfo(float).tiny)
    with np.errstate(over="ignore"):
        return np.clip(numerator / denominator, 1 / _MOST_IMBALANCE, _MOST_IMBALANCE)


def _turned(block: ConeBlock, imbalance: Array) -> Affine:
    entries, ratio = block.entries, imbalance[:, None]
    a, b, rest = entries[:, :1], entries[:, 1:2], entries[:, 2:]
    stretch = np.sqrt(ratio)
    if block.kind is Kind.EXPONENTIAL:
        parts = [a - b * np.log(ratio), b, rest * (1 / ratio)]
    elif block.kind is Kind.NORM:  # the sum and the difference come first, so that they cancel exactly
        legs = entries[:, :2].transform(np.array([[[0.5, 0.5], [0.5, -0.5]]]))
        first, second = legs[:, :1] * (1 / stretch), legs[:, 1:] * stretch
        parts = [first + second, first - second, rest]
    else:
        assert block.alpha is not None
        parts = [a * (1 / stretch), b * stretch, rest * stretch ** (1 - 2 * block.alpha[:, None])]
    return side_by_side(parts)
