"""A cone program's blocks as cvxpy constraints, for solvers other than Clarabel."""

from __future__ import annotations

from typing import Any

import cvxpy as cp
import numpy as np

from crc_compiler.conic.affine import Affine
from crc_compiler.conic.program import ConeBlock, Kind


def expression(affine: Affine, x: Any) -> Any:
    """The entries, row after row, as a vector."""
    return affine.matrix(x.size) @ x + affine.constant.ravel()


def constraint(block: ConeBlock, x: Any) -> Any:
    count, width = block.entries.shape
    if block.kind is Kind.NORM:
        rest = cp.reshape(expression(block.entries[:, 1:], x), (count, width - 1), order="C")
        return cp.SOC(expression(block.entries[:, :1], x), rest, axis=1)
    parts = [expression(block.entries[:, i : i + 1], x) for i in range(width)]
    match block.kind:
        case Kind.ZERO:
            return parts[0] == 0
        case Kind.NONNEGATIVE:
            return parts[0] >= 0
        case Kind.EXPONENTIAL:
            return cp.ExpCone(*parts)
    return cp.PowCone3D(*parts, block.alpha)


def multipliers(block: ConeBlock, solved: Any) -> np.ndarray:
    """A solved constraint's dual point, in the order of the block's entries."""
    parts = solved.dual_value if isinstance(solved.dual_value, list) else [solved.dual_value]
    joined = np.hstack([np.reshape(part, (block.entries.shape[0], -1)) for part in parts]).ravel()
    return -joined if block.kind is Kind.ZERO else joined
