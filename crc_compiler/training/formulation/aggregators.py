"""A spec's sum of the losses, or its risk over rows, groups or classes."""

from __future__ import annotations

from functools import cache, lru_cache, partial

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.dataset import RISK_GROUP
from crc_compiler.data.rows import Block
from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import DataError
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.solvers.objective.aggregator import Aggregator, WeightedSum
from crc_compiler.solvers.objective.certainty_equivalent import CertaintyEquivalent
from crc_compiler.solvers.objective.risk import Outcomes, RiskOverRows
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.risk import measures
from crc_compiler.symbolic.risk.by_outcome import by_outcome
from crc_compiler.training.formulation.formulas import Compiled, Symbolic
from crc_compiler.training.formulation.scalars import layout_of
from crc_compiler.training.formulation.task import Task


def aggregator_of(task: Task, block: Block, height: float) -> Aggregator:
    """The block holds all rows, or for a sum a sample with their total weight. `height` is a typical loss."""
    C = float(task.values["C"].item())
    if task.spec.over is None or not task.averse:
        return WeightedSum(C, float(block.weight.sum()))
    return risk_of(task.spec, task.values, outcomes_of(task.spec, block), height, C)


def outcomes_of(spec: CheckedSpec, block: Block) -> Outcomes:
    groups = {"rows": None, "groups": block.values.get(RISK_GROUP), "classes": block.label}
    return Outcomes.of(block.weight, groups[spec.over or "rows"])


def risk_of(
    spec: CheckedSpec, values: Values, outcomes: Outcomes, height: float, C: float = 1.0
) -> RiskOverRows:
    """Raises DataError unless the risk is monotone under these probabilities."""
    cases = derive(spec).risks_over
    assert cases
    bound, equivalent = cases.at(values, _scalar_conjugate), None
    if found := _scalar_conjugate(bound.derived):
        (conjugate, is_ball), evaluator = found, bound.evaluator()
        if layout := layout_of(conjugate.term, conjugate.x, evaluator):
            pieces = layout.in_numbers(evaluator, 1.0 if is_ball else height)
            equivalent = CertaintyEquivalent(pieces, is_ball, height)
    require_monotone(bound, outcomes.chances)
    return RiskOverRows(
        C, outcomes, cache(partial(_formula, bound, outcomes.chances, height)), equivalent, height
    )


def _scalar_conjugate(measure: measures.Measure) -> tuple[Convex, bool] | None:
    return _conjugate_by_outcome(measure.dual)


@lru_cache(maxsize=128)
def _conjugate_by_outcome(alpha: Convex) -> tuple[Convex, bool] | None:
    """φ*, and whether the divergence is a ball."""
    found = None if measures.is_signed(alpha) else by_outcome(alpha)
    return found and (found.phi.conjugate, found.is_ball)


def require_monotone(bound: Bound[measures.Measure], chances: Array) -> None:
    if not measures.is_monotone_at(bound.derived, bound.evaluator().parameters, float(chances.min())):
        raise DataError(
            "the risk is not monotone where an outcome is as rare as here: it can rise when a loss falls, so "
            "the fit would not be convex; weaken it, or use a monotone risk such as cvar"
        )


def on_outcomes(bound: Bound[measures.Measure], chances: Array) -> Convex:
    """ρ, as a function of a vector of outcomes."""
    return measures.on_outcomes(bound.derived.primal, bound.evaluator().parameters, chances[None])


def _formula(bound: Bound[measures.Measure], chances: Array, height: float) -> Compiled:
    rho = on_outcomes(bound, np.asarray(chances))
    return Compiled(Symbolic(rho.term, (rho.x,), rho.lowered[1]), ConicEvaluator(rho.assume.values), height)
