"""The same cone program, with each cone's entries of like size, so that a solver does not stall."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.cones import ConeBlock
from crc_compiler.conic.program import ConeProgram

_ESSENTIAL = 1e-3  # of the largest entry of a ray


def balanced(program: ConeProgram, solution: Solution) -> ConeProgram:
    """Equations and linear inequalities, and so their dual variables, stay as they are."""
    found = program.copy()
    if np.isfinite(solution.value):
        found.sizes = np.maximum(np.abs(solution.x), 1)
    for i, block, z in _cones(program, solution):
        found.blocks[i] = replace(block, entries=block.kind.cone.balanced(block, z))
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
        if not block.kind.cone.is_linear and block.entries.shape[1] > 1:
            yield i, block, solution.multipliers[start : start + size].reshape(block.entries.shape)
        start += size
