"""One problem of a plan: solving it, and saying why a model is constant."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.errors import option
from crc_compiler.solvers.choice import Options, Result, solve
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.solver import Start
from crc_compiler.symbolic.evaluation.probing import sample
from crc_compiler.training.formulation.build import build
from crc_compiler.training.formulation.empty_columns import without_empty_columns
from crc_compiler.training.formulation.task import Task

_WARM_DISTANCE = 0.02  # typical errors, between the optima of similar problems
_PROBE = 1e-7  # of a typical weight
_NOTHING = 1e-11  # relative; what a part that is flat at w = 0 costs at a probe


@dataclass(frozen=True)
class Fit:
    """The model, as weights or as a kernel's coefficients, and its certificate.

    That of a joint problem has a row of w and an entry of b for each class.
    """

    w: Array
    b: Any
    objective: float
    gap: float
    solver: str
    passes: int
    contradicted: bool = False
    constant_because: str | None = None
    density: Array | None = None  # under a risk over rows, the saddle point's on each of these rows


def train(task: Task, rows: Rows, options: Options, start: tuple[Array, Any] | None = None) -> Fit:
    """Solve one problem, from a model (w, b) if one is given."""
    if smaller := without_empty_columns(task, rows):
        smaller_task, smaller_rows, columns = smaller
        fit = train(smaller_task, smaller_rows, options, start and (start[0][..., columns], start[1]))
        w = np.zeros((*fit.w.shape[:-1], rows.features))
        w[..., columns] = fit.w
        return replace(fit, w=w)
    rows = rows if task.spec.over else rows.canonical()
    if task.joint_classes and not task.spec.over:
        rows = rows.changed(_in_order_of_class)
    problem = build(task, rows)
    basis = problem.objective.basis
    warm = start and Start(basis.unknowns(basis.model_of(*start)) * (basis.sizes > 0), _WARM_DISTANCE)
    result = solve(problem, options, warm)
    certificate, best = result.certificate, result.certificate.best
    assert best
    return Fit(
        w=best.w,
        b=basis.intercept(best.model),
        objective=certificate.upper,
        gap=certificate.gap,
        solver=result.solver,
        passes=certificate.passes,
        contradicted=certificate.contradicted,
        constant_because=_why_constant(task, rows, result, options) if result.constant else None,
        density=_density(certificate.row_weights, rows.outline().weight) if task.spec.over else None,
    )


def _in_order_of_class(block: Block) -> Block:
    return block[np.argsort(block.label, kind="stable")]


def _density(slopes: Array | None, weights: Array) -> Array:
    """Without a dual point, the model met the objective's floor, which holds for any density."""
    return np.ones(len(weights)) if slopes is None else slopes / weights * (weights.sum() / slopes.sum())


def _kinked_at_zero(problem: Problem, scale: float) -> tuple[bool, bool]:
    """Whether g may, and whether the penalty does, rise at once from w = 0. Only a kink holds w there."""
    objective, zero = problem.objective, problem.zero
    directions = (
        sample(problem.features, 12, 0.1)[1:9] if problem.rows.explicit else np.eye(1, problem.features)
    )
    steps = _PROBE * np.pad(directions, ((0, 0), (0, 1))) * objective.basis.model_sizes
    probes = [objective.point(zero.model + step) for step in steps]
    robust = any((v > _NOTHING * objective.unit).any() for probe in probes for v in probe.hoisted)
    rising = any(probe.penalty - zero.penalty > _NOTHING * scale for probe in probes)
    unprobed = objective.is_robust and (objective.scores > 1 or bool(objective.regularizer.by_row))
    return robust or unprobed, rising and not all(r.is_smooth for r in objective.penalties)


def _why_constant(task: Task, rows: Rows, result: Result, options: Options) -> str:
    by_discount, by_penalty = _kinked_at_zero(result.certificate.problem, result.certificate.scale)
    anew = replace(options, method="auto", report=None)
    if (over := task.spec.over) and not solve(build(replace(task, averse=False), rows), anew).constant:
        return (
            f"the risk over {over} looks at so few of the worst losses that any weight raises it, as when a "
            "classifier's error rate exceeds cvar's tail; choose a milder risk"
        )
    if by_discount and time.monotonic() < options.deadline:
        plain = solve(build(replace(task, robust=False), rows), anew)
        if not plain.constant:
            return (
                "the discount is so strict that any weight costs more than it gains; "
                "assume less noise, or discount it more steeply"
            )
    if by_penalty:
        return (
            "the penalty is so strong that any weight costs more than it gains; "
            "raise C, or weaken the penalty"
        )
    if task.spec.regression:
        return (
            "no line fits the target better than a constant does; "
            f"try other features, {option('standardize', True)}, or a kernel"
        )
    return (
        "no line separates the classes better than the commonest label does; "
        f"try {option('class_weight', 'balanced')}, {option('standardize', True)}, or a kernel"
    )
