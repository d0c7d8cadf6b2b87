"""A kernel model's w as Σ α·φ(xᵢ), over the rows that bear on it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.estimators.plan import Plan
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.routes import Fit
from crc_compiler.training.setup import build


def expand(plan: Plan, positive: int | None, fit: Fit, tol: float) -> tuple[Array, Fit]:
    """α for every row, and the fit as scored again for the model that α gives."""
    problem, block = build(plan.task, plan.rows_for(positive)), plan.rows.whole
    scorer, c = problem.scorer, problem.vector(fit.w, fit.b)[-1]
    # A row bears on w if it has a loss, or is about to.
    nudged = (problem.point(fit.w, c + k * 1e-3 * problem.unit) for k in (-1, 1))
    losses = np.max([scorer.losses(problem.rows.whole, point) for point in nudged], axis=0)
    bearing, alpha = np.flatnonzero(losses > scorer.loss.floor), np.zeros(len(block))
    if plan.factor is None:  # a linear kernel predicts from w itself
        alpha[bearing] = np.linalg.lstsq(block.dense(bearing).T, fit.w)[0]
        return alpha, fit
    for rows in [bearing, None] if 0 < len(bearing) < len(plan.factor.pivots) else [None]:
        chosen, values = plan.factor.expansion(fit.w, rows)
        w = values @ block.X[chosen]
        found, objective = problem.settle(problem.vector(w, fit.b))
        gap = fit.gap + (objective - fit.objective) / max(abs(fit.objective), 1e-300)
        if gap <= max(tol, fit.gap):
            break
    assert found is not None
    alpha[chosen] = values * (np.linalg.norm(found.w) / (np.linalg.norm(w) or 1))
    return alpha, replace(fit, objective=objective, gap=max(gap, 0.0))
