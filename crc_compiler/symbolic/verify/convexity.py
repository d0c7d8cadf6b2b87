"""Whether a stated function is convex: by a cone form, by interval arithmetic, or else by sampling.

The composition rules take a function apart into cones and *curves*: functions of one number, applied to an
affine term or a norm. If every curve is proved convex (see `convexity_proof`), so is the function. A curve
that is not convex shows where to look for a counterexample.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.intervals import Interval, Undefined
from crc_compiler.symbolic.atoms.symbols import Term, Var, is_random, variable, variables
from crc_compiler.symbolic.calculus import convexity_proof, patterns
from crc_compiler.symbolic.calculus.assumptions import Assumptions, Undecided
from crc_compiler.symbolic.canonical.cone_form import Curve
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.canonical.lowering import Lowering
from crc_compiler.symbolic.evaluation import probing
from crc_compiler.symbolic.evaluation.enclosures import PRECISIONS, Enclosures, middle
from crc_compiler.symbolic.evaluation.frame import Frame, Point
from crc_compiler.symbolic.expressions.algebra import weigh
from crc_compiler.symbolic.expressions.domains import limits_of
from crc_compiler.symbolic.verify import checks


class Evidence(Enum):
    """What convexity rests on."""

    CONE_FORM = "a cone form"
    INTERVALS = "interval arithmetic"
    SAMPLES = "samples"


def require_convex(term: Term, x: Var, parameters: Point) -> Evidence:
    """For a function with no cone form. Raises Refusal with a counterexample."""
    assume = Assumptions(parameters)
    curves = curves_of(term, x, assume)
    verdicts = [convexity_proof.examine(curve.body, curve.x, parameters) for curve in curves or ()]
    if verdicts and all(verdict.is_proved for verdict in verdicts) and not assume.has_sampled_signs:
        return Evidence.INTERVALS
    for curve, verdict in zip(curves or (), verdicts, strict=True):
        if chord := verdict.counterexample:
            with suppress(atoms.NotNumeric):
                _refuse_along(chord, curve, term, x, ConicEvaluator(parameters).row(chord.row))
    checks.require_convex(term, x, ConicEvaluator(assume.probe.parameters))
    return Evidence.SAMPLES


def curves_of(term: Term, x: Var, assume: Assumptions) -> tuple[Curve, ...] | None:
    """The curves whose convexity would make the term convex; None if the rules cannot take it apart."""
    if variables(term) == {x} and not term.has(atoms.Binder):
        entry = variable("r")
        body = patterns.as_entry_function(term, x, entry) if x.dims else term.xreplace({x: entry})
        if body is not None:
            return (Curve(variable("t"), x, body, entry, x),)
    try:
        return Lowering(assume, tangents=True).form(term).curves
    except Undecided:
        return None


def _refuse_along(
    chord: convexity_proof.Chord, curve: Curve, term: Term, x: Var, evaluator: ConicEvaluator
) -> None:
    """Refuse the whole function, if it is not convex on a line along which the curve runs through a chord."""
    if variables(curve.stated) != {x}:
        return
    inner = curve.stated
    if is_random(x):  # with other probabilities, any outcomes meet an equation such as E[Q] = 1
        term -= sp.Add(*(limit for limit in limits_of(term) if isinstance(limit.comparison, atoms.Equal)))
        count = sp.Integer(probing.OUTCOME_COUNT)
        outcomes = variable(x.name, (count,))
        term, inner = (weigh(part, {x: outcomes}, 1 / count, count) for part in (term, inner))
        x = outcomes
    for steps, points in _lines(chord, inner, x, evaluator):
        heights = [_height(term, x, point, evaluator) for point in points]
        if convexity_proof.passes_under(steps, heights):
            values = [np.inf if height is None else middle(height) for height in heights]
            raise checks.not_convex(x.name, points, values)


def _lines(
    chord: convexity_proof.Chord, inner: Term, x: Var, evaluator: ConicEvaluator
) -> Iterator[tuple[tuple[float, ...], Array]]:
    """Steps along an axis, and their points, at which `inner` would take the chord's values."""
    width = probing.width_of(x, evaluator)
    axis = np.eye(1, width, min(chord.entry, width - 1))
    at_zero, at_one = evaluator.value(inner, {x: np.vstack([0 * axis, axis])}).take(
        chord.entry, 1, mode="clip"
    )
    if np.isfinite(at_one - at_zero) and at_one != at_zero:
        steps = (np.array(chord.points) - at_zero) / (at_one - at_zero)
        for others in dict.fromkeys((0.0, steps[1], 1.0)):  # the domain may not hold zeros
            yield tuple(steps), np.where(axis, steps[:, None], others)


def _height(term: Term, x: Var, point: Array, evaluator: ConicEvaluator) -> Interval | None:
    try:
        return Enclosures(evaluator, Frame({x: point[None]}), PRECISIONS[0])(term)
    except Undefined:
        return None
