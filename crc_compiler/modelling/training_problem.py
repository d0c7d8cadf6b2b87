"""A task and its rows as a live cvxpy problem."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.data.rows import Block, distinct
from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import SCALE, derive
from crc_compiler.modelling.native import Use, spelled
from crc_compiler.modelling.objects import Objects, reserve_ids
from crc_compiler.modelling.quantity import Quantity
from crc_compiler.modelling.runtime.operations import joint_losses
from crc_compiler.modelling.translation import translate
from crc_compiler.modelling.worst_loss import RegularizerAt, TrainingTerms, no_cone_form, sides_of
from crc_compiler.symbolic.atoms.symbols import Var, symbols
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.training.formulation.aggregators import on_outcomes, outcomes_of, require_monotone
from crc_compiler.training.formulation.task import Task, is_even


def program(task: Task, block: Block) -> tuple[Any, Any, Any]:
    """The problem, w and b."""
    spec, own = task.spec, {name: filled(block.values[name]) for name in task.per}
    losses = (derive(spec).scaled_losses if SCALE.name in own else derive(spec).losses).at(task.values)
    penalties, (g, of_g) = derive(spec).penalties.at(task.values), task.regularizer(id)
    target = Objects(losses.evaluator(own), len(block), frozenset(own))

    def value(
        role: str, function: Convex, bound: Bound[Any], point: dict[Var, Quantity], rows: Array | None
    ) -> Any:
        """`rows` are those that it has a value for, unless it is one for all."""
        evaluator = bound.evaluator({} if rows is None else {name: own[name][rows] for name in own})
        if (found := spelled(function, evaluator, Use(frozenset(own), rows is not None))) is None:
            raise no_cone_form(role, function)
        part = replace(target, evaluator=evaluator, rows=1 if rows is None else len(rows))
        return translate(found, point, part, rows is not None).code

    def loss(x: Any) -> Any:
        function = losses.derived
        if not spec.regression and block.offset.any():
            x = x - block.offset
        return value("loss", function, losses, {function.x: Quantity(x, 0, True)}, np.arange(len(block)))

    def penalty(w: Any, b: Any) -> Any:
        if w.ndim == 2:
            return sum(penalty(w[k], b[k]) for k in range(b.size))
        if task.scaling:  # it is on the model of the standardised features
            w, b = cp.multiply(task.scaling[1], w), b + task.scaling[0] @ w
        point = {penalties.derived.x: Quantity(w, 1), spec.b: Quantity(b)}
        return value("penalty", penalties.derived, penalties, point, None)

    varying = [own[s.name] for s in sorted(symbols(g.term), key=str) if s.name in own]

    def of_rows(w: Any, rows: Array) -> Any:
        """g(w) on some rows."""
        if not varying:
            return value("regularizer", g, of_g, {g.x: Quantity(w, 1)}, None)
        first, group = distinct([values[rows] for values in varying])  # equal rows share their cones
        found = value("regularizer", g, of_g, {g.x: Quantity(w, 1)}, rows[first])
        return cp.Expression.cast_to_const(found)[group]

    def regularizer_at(w: Any, signs: Array | None) -> Any:
        if signs is None:
            return of_rows(w, np.arange(len(block)))
        first, group = distinct([signs, *varying])
        s = Quantity(signs[first, None] @ w[None], 1, True)
        return cp.Expression.cast_to_const(value("regularizer", g, of_g, {g.x: s}, first))[group]

    def risk(row_losses: Any) -> Any:
        cases, outcomes = derive(spec).risks_over, outcomes_of(spec, block)
        assert cases
        require_monotone(bound := cases.at(task.values), outcomes.chances)
        rho = on_outcomes(bound, outcomes.chances)
        evaluator = ConicEvaluator(rho.assume.values)
        if (found := spelled(rho, evaluator, Use(frozenset(), False))) is None:
            raise no_cone_form("risk", bound.derived.primal)
        above = target.variable("outcomes", outcomes.chances.shape)
        target.require(outcomes.means @ row_losses <= above)
        return translate(
            found, {rho.x: Quantity(above, 1)}, replace(target, evaluator=evaluator, rows=1), False
        ).code

    sides = sides_of(losses.derived, target.evaluator)
    robust = RegularizerAt(regularizer_at, is_even(g), bool(varying), sides) if g.term != 0 else None
    training = TrainingTerms(
        target, spec.loss_argument, spec.intercept, robust, loss, penalty, risk if spec.over else None
    )
    y = block.offset if spec.regression else block.sign
    if task.joint_classes:
        labels = np.searchsorted(task.joint_classes, block.label)
        losses_of = partial(
            joint_losses, str(spec.joint_loss), block.X, labels, g=of_rows, constraints=target.constraints
        )
        size = len(task.joint_classes), block.X.shape[1]
        problem, w, b = training.joint_program(size, losses_of, block.weight, task.values["C"].item())
    else:
        problem, w, b = training.program(block.X, y, block.weight, task.values["C"].item())
    reserve_ids(problem.objective.expr, problem.constraints)
    return problem, w, b
