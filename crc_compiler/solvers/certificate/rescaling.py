"""Dual rescaling: a lower bound from the conjugate of one part of the objective, most often the penalty.

A dual point gives an affine minorant, value + slope·w, of the rest of the objective (see `dual_point`). With
the part h put back,

    optimum ≥ value − h*(−slope).

The convex combination of a minorant and the floor is a minorant too. So some dual variables are scaled
down until their signed sum is zero, as a free intercept needs, and then all until h*(−slope) is finite.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.solvers.certificate.dual_point import AffineMinorant, Dual, Part, parts_of
from crc_compiler.solvers.objective.problem import Objective
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS


def by_rescaling(dual: Dual, objective: Objective, enough: float) -> float:
    """The best such bound; the search through the parts ends at a bound of `enough`."""
    basis = objective.basis
    rows = dual.balanced() if basis.has_intercept and basis.origin is None else dual.rows
    parts = parts_of(dual, objective, rows)
    slope = basis.slope_in_model(rows.in_unknowns + np.zeros(objective.shape))
    common = AffineMinorant(
        rows.value - slope[INTERCEPT].sum() * basis.level - dual.allowance,
        rows.floor,
        in_weights=slope[WEIGHTS] + rows.in_weights,
    )
    intercept = slope.shape[-1] - 1
    if basis.has_intercept and basis.origin is not None:  # a penalty on b must take b's slope
        on_b = next((part for part in parts if part.function.columns.start == intercept), None)
        cost = on_b.function.conjugate_value(-slope[INTERCEPT].reshape(-1, 1)) if on_b else None
        if on_b is None or cost is None:
            return -np.inf
        common += AffineMinorant(-cost.sum(), on_b.floor)
        parts = [part for part in parts if part is not on_b]
    best = -np.inf
    for part in parts:
        if part.function.columns == slice(0, intercept) and best < enough:
            rest = sum((other.minorant for other in parts if other is not part), common)
            # Any slope will do for a weight that is held at 0.
            rest = replace(
                rest, in_weights=np.where(basis.fixed[WEIGHTS], -part.slope[WEIGHTS], rest.in_weights)
            )
            best = max(best, _with_conjugate(part, rest))
    return best


def _with_conjugate(part: Part, rest: AffineMinorant) -> float:
    """The least of the part plus the affine function `rest`."""
    function, y = part.function, -np.atleast_2d(rest.in_weights)
    if not (function.by_entry or len(part.weights) == 1) or not part.weights.all():
        return -np.inf
    # A hoisted part's weights would be scaled with the rows, which gains nothing.
    share = function.admissible_share(y) if part.additive and rest.floor > -np.inf else 1.0
    cost = function.conjugate_value(share * y / part.weights)
    if cost is None:
        return -np.inf
    bound = (rest.value if share == 1 else rest.scaled(share).value) - (part.weights * cost).sum()
    return -np.inf if np.isnan(bound) else float(bound)
