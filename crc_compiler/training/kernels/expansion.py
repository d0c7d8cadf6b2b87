"""A kernel model's w as Σ α·φ(xᵢ), over the rows that bear on it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.resources import seconds_left, until
from crc_compiler.solvers.certificate.duality_gap import Certificate
from crc_compiler.solvers.choice import NoSolver, Options
from crc_compiler.training.formulation.build import build
from crc_compiler.training.plan import Plan
from crc_compiler.training.subproblem import Fit, train

_NUDGE = 1e-3  # typical errors
_MOST_FACTORED_AGAIN = 4000  # rows, for a second try after an open gap


def train_in_span(
    plan: Plan, positive: int | None, options: Options, start: tuple[Array, float] | None
) -> Fit:
    """A kernel model, whose `w` is α. Where its own solver falls short, K's factor gives a linear problem."""
    try:
        found = [train(plan.task, plan.rows_for(positive), options, start)]
        if found[0].gap <= options.tol or found[0].contradicted or plan.rows.count > _MOST_FACTORED_AGAIN:
            return found[0]
    except NoSolver:
        found = []
    with until(options.deadline):
        if found and seconds_left() < 0:
            return found[0]
        explicit = plan.explicit
    alpha, fit = expand(
        explicit, positive, train(explicit.task, explicit.rows_for(positive), options), options.tol
    )
    return min([replace(fit, w=alpha), *found], key=lambda fit: (fit.gap, fit.objective))


def expand(plan: Plan, positive: int | None, fit: Fit, tol: float) -> tuple[Array, Fit]:
    """α for every row, and the fit as scored again for the model that α gives."""
    problem, block = build(plan.task, plan.rows_for(positive)), plan.rows.whole
    objective, alpha = problem.objective, np.zeros(len(block))
    # A row bears on w if it has a loss, or is about to.
    nudged = (objective.basis.model_of(fit.w, fit.b + k * _NUDGE * objective.unit) for k in (-1, 1))
    losses = np.max(
        [objective.losses(problem.rows.whole, objective.point(model)) for model in nudged], axis=0
    )
    bearing = np.flatnonzero(losses > objective.loss.floor)
    if plan.factor is None:  # a linear kernel predicts from w itself
        vectors = block.X[bearing]
        used = np.flatnonzero(abs(vectors).sum(axis=0))
        vectors = filled(vectors[:, used], "leave out the line `kernel linear`, which gives the same model")
        alpha[bearing] = np.linalg.lstsq(vectors.T, fit.w[used])[0]
        return alpha, fit
    for rows in [bearing, None] if 0 < len(bearing) < len(plan.factor.pivots) else [None]:
        chosen, values = plan.factor.expansion(fit.w, rows)
        w = values @ block.X[chosen]
        scorer = Certificate(problem, tol)
        scorer.best, scorer.upper = None, np.inf
        scorer.offer_model(objective.basis.model_of(w, fit.b))
        gap = fit.gap + (scorer.upper - fit.objective) / max(abs(fit.objective), 1e-300)
        if gap <= max(tol, fit.gap):
            break
    assert scorer.best is not None
    alpha[chosen] = values * (np.linalg.norm(scorer.best.w) / (np.linalg.norm(w) or 1))
    return alpha, replace(fit, objective=scorer.upper, gap=max(gap, 0.0))
