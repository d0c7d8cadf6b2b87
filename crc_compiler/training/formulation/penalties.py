"""A spec's penalty, as a sum of functions of the weights and the intercept."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import SolveError
from crc_compiler.solvers.functions.function import Function
from crc_compiler.solvers.objective.unknowns import joined
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols
from crc_compiler.symbolic.canonical.cone_form import ConeForm
from crc_compiler.symbolic.canonical.lowering import lower
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.probing import is_explicit
from crc_compiler.symbolic.expressions.algebra import summands
from crc_compiler.symbolic.printing import text
from crc_compiler.training.formulation.formulas import Symbolic
from crc_compiler.training.formulation.structure import Recipe, form_of, separately
from crc_compiler.training.formulation.task import Task

_TRIED_WEIGHTS = 3
_DECADES = 100
_ROOM = 3.0  # the search goes by decades


@lru_cache(maxsize=128)
def _parts(r: Convex, b: Var) -> list[Symbolic]:
    """The parts in w, and then any in b; or a single one in both."""

    def exactly(term: Term) -> ConeForm | None:
        return lower(term, r.assume, squares=True)

    def somehow(term: Term) -> ConeForm | None:
        return exactly(term) or lower(term, r.assume, tangents=True, squares=True)

    in_b = sp.Add(*(part for part in summands(r.term) if b in symbols(part)))
    in_w = sp.Add(*(part for part in summands(r.term) if b not in symbols(part))) if in_b != 0 else r.term
    if in_b == 0:
        whole = somehow(in_w) or r.as_one_curve
        return separately(in_w, r.x, exactly) or [Symbolic(in_w, (r.x,), whole, _conjugate_formula(r))]
    if r.x not in symbols(in_b) and (of_w := somehow(in_w)) and (of_b := somehow(in_b)):
        return [
            *(separately(in_w, r.x, exactly) or [Symbolic(in_w, (r.x,), of_w)]),
            Symbolic(in_b, (b,), of_b),
        ]
    if (form := somehow(r.term)) is None:
        raise SolveError(
            f"the penalty {text(r.term)} has no cone form; write its parts in w and in b separately"
        )
    return [Symbolic(r.term, (r.x, b), form)]


def _conjugate_formula(r: Convex) -> tuple[Term, Var] | None:
    """It gives the sharpest lower bound. A penalty with a `Form` gets its conjugate from that."""
    if form_of(r.term, r.x) is not None or r.conjugate.term.has(atoms.Binder):
        return None
    return r.conjugate.term, r.conjugate.x


def largest_weights(task: Task, sizes: Array, height: float) -> Array:
    """About how large each weight can be before the penalty alone exceeds the objective's `height`.

    It is tried on the weights whose `sizes` are largest, and is ∞ unless it holds for all of those.
    """
    spec = task.spec
    bound = derive(spec).penalties.at(task.values)
    r, evaluator = bound.derived, bound.evaluator()
    units = task.scaling[1] if task.scaling else np.ones(len(sizes))
    picks = np.argsort(-sizes * units)[:_TRIED_WEIGHTS]
    axes = np.zeros((len(picks), len(sizes)))
    axes[np.arange(len(picks)), picks] = 1

    def penalty(w: Array) -> Array:
        return evaluator.value(r.term, {r.x: w, spec.b: np.zeros((1, 1))})

    first = largest = float(np.max(sizes * units))
    if not is_explicit(r.term) or not np.isfinite(at_zero := penalty(0 * axes[:1])).all():
        return np.full(len(sizes), np.inf)
    for _ in range(_DECADES):
        if (penalty(largest * np.vstack([axes, -axes])) <= at_zero + height).any():
            return largest * (np.inf if largest == first else _ROOM) / units
        largest /= 10
    return np.full(len(sizes), np.inf)


def penalties_of(task: Task, sizes: Array, height: float) -> tuple[Function, ...]:
    """The task's penalty. `sizes` are those of the model's entries, and `height` that of the objective."""
    spec, n = task.spec, len(sizes) - 1
    bound = derive(spec).penalties.at(task.values, partial(_parts, b=spec.b))
    units = joined(task.scaling[1] if task.scaling else np.ones(n), 1.0)
    evaluator, found = bound.evaluator(), []
    for part in _parts(bound.derived, spec.b):
        columns = slice(n if part.arguments[0] == spec.b else 0, n + (spec.b in part.arguments))
        recipe = Recipe.of(
            part, evaluator, columns=columns, sizes=sizes[columns], height=height,
            cone_size=float(np.median((sizes * units)[columns])),
        )  # fmt: skip
        function = recipe.function(evaluator, units[None, columns])
        if not part.term.is_extended_nonnegative:
            highest = function.conjugate_value(np.zeros((1, len(function.sizes))))
            function = replace(function, floor=-np.inf if highest is None else -highest.item())
        found.append(function)
    return tuple(found)
