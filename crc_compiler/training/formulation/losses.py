"""A spec's loss, as a function of a row's error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, distinct
from crc_compiler.derivation.derivations import SCALE, derive
from crc_compiler.derivation.loss_ends import FAR, rising_sides
from crc_compiler.solvers.functions.scalar import Piecewise
from crc_compiler.solvers.objective.datafit import IntervalLoss
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols, variable
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.canonical.lowering import lower
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation import scalar_search
from crc_compiler.symbolic.expressions.algebra import degree, rewrite
from crc_compiler.symbolic.expressions.recognise import recognise
from crc_compiler.training.formulation.formulas import Compiled, Symbolic, by_definition, with_rows
from crc_compiler.training.formulation.scalars import PieceLayout, layout_of
from crc_compiler.training.formulation.task import Task

UNIT = Var("unit'", positive=True)
_FLAT = 1e-13  # a slope that is rounding error, relative to the target


@lru_cache(maxsize=128)
def _in_error(loss: Convex, of_residual: bool) -> Symbolic:
    """The loss in the error e, with its cone form in e / unit."""
    e = variable("e")
    term = recognise(loss.term.xreplace({loss.x: e if of_residual else -e}))
    loss.assume.give(UNIT, np.ones((1, 1)))
    scaled = rewrite(recognise(term.xreplace({e: UNIT * e})), _in_units) if of_residual else term
    before = dict(loss.assume.conditions)
    form = (
        lower(scaled, loss.assume)
        or lower(scaled, loss.assume, tangents=True)
        or Convex(scaled, e, loss.assume).as_one_curve
    )
    # A condition that is about the unit holds at unit 1, and so at any other.
    for condition in loss.assume.conditions.keys() - before.keys():
        del loss.assume.conditions[condition]
        loss.assume.compare(*(side.xreplace({UNIT: sp.S.One}) for side in (condition.left, condition.right)))
    return Symbolic(term, (e,), form, by_definition(term, e))


def _in_units(node: Term) -> Term:
    """Take the unit out of a maximum, so that the solver's unknown for it is about 1."""
    if isinstance(node, atoms.Extreme) and degree(node.args[0], frozenset([UNIT])) != 0:
        return UNIT * node.func(*(sp.expand_mul(part / UNIT) for part in node.args))
    return node


@dataclass(frozen=True)
class _ForBlocks:
    """The loss for any block of rows, which may have parameters of their own."""

    shared: Compiled
    layout: PieceLayout | None
    by_row: bool

    def formula(self, block: Block) -> Compiled:
        evaluator = with_rows(self.shared.evaluator, block.values) if self.by_row else self.shared.evaluator
        return replace(self.shared, evaluator=evaluator, cuts={})

    def pieces(self, block: Block) -> Piecewise:
        assert self.layout
        if self.by_row and len(block):
            return self.layout.in_numbers(self.formula(block).evaluator, self.shared.unit)
        return self._shared_pieces

    @cached_property
    def _shared_pieces(self) -> Piecewise:
        assert self.layout
        return self.layout.in_numbers(self.shared.evaluator, self.shared.unit)


def loss_of(task: Task, unit: float, centre: float, robust: bool) -> IntervalLoss:
    """The task's loss, for errors that lie about a unit from the centre."""
    losses = derive(task.spec).scaled_losses if SCALE.name in task.per else derive(task.spec).losses
    in_error = partial(_in_error, of_residual=task.spec.loss_argument == "residual")
    bound = losses.at(task.values, in_error)
    symbolic = in_error(bound.derived)
    evaluator = ConicEvaluator({**bound.evaluator().parameters, UNIT: np.full((1, 1), unit)})
    formula = Compiled(symbolic, evaluator, unit=unit)
    sides = rising_sides(formula.value, unit) or (1,)
    with np.errstate(all="ignore"):
        floor = _floor(formula, unit, task.values.get("row.y") if task.spec.link else None)
        flat = np.diff(formula.value(-sides[0] * unit * np.array([[10.0, 20.0]]))) >= 0
    layout = layout_of(symbolic.term, symbolic.arguments[0], evaluator)
    by_row = any(symbol.name in task.per for symbol in symbols(symbolic.term))
    blocks = _ForBlocks(formula.rows(np.arange(1)), layout, by_row)
    return IntervalLoss(
        formula=blocks.formula,
        pieces=blocks.pieces if layout and not layout.has_boundary else None,
        sides=sides if robust else (1,),
        floor=floor,
        attained=len(sides) == 2 or bool(flat.all()),
        height=_height(formula, unit, centre),
    )


def _floor(formula: Compiled, unit: float, means: Array | None) -> float:
    """The least loss of any row. A deviance is least at its row's own mean, which spares a search."""
    used = symbols(formula.symbolic.term)
    by_row = [value for s, value in formula.evaluator.parameters.items() if s in used and value.shape[0] > 1]
    floors, rows = [np.inf], np.arange(len(by_row[0]) if by_row else 1)
    if means is not None and len(means) == len(rows):
        values, slopes = formula.gradient(-np.log(means))
        is_least = (np.abs(slopes) <= _FLAT * (1 + means))[:, 0] & (means[:, 0] > 0)
        floors, rows = [values[is_least].min(initial=np.inf)], rows[~is_least]
    if len(rows):
        formula = formula.rows(rows[distinct([value[rows] for value in by_row])[0]]) if by_row else formula
        floors.append(formula.value(scalar_search.minimise(formula.gradient, False).best).min())
        floors.append(formula.value(np.outer([-1, 1], [FAR[0] * unit, FAR[1]]).reshape(1, -1)).min())
    return float(min(floors))


def _height(formula: Compiled, unit: float, centre: float) -> float:
    """What the first typical error that costs anything adds to the loss."""
    for multiple in (1, 10, 1000):
        left, middle, right = formula.value(centre + multiple * unit * np.array([[-1.0, 0.0, 1.0]])).T
        with np.errstate(invalid="ignore"):
            rise = float(np.mean(np.maximum(left, right) - middle)) / multiple
        if 0 < rise < np.inf:
            return rise
    return unit
