"""A model, its values and its rows, made into a training problem."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import sympy as sp
from scipy import sparse

from crc_compiler import atoms
from crc_compiler.atoms.symbols import Term, Var, shape, symbols, variable
from crc_compiler.cones.form import ConeForm
from crc_compiler.convex.assumptions import Undecided
from crc_compiler.convex.function import Convex
from crc_compiler.convex.implicit import Solving
from crc_compiler.convex.lowering import lower
from crc_compiler.convex.pieces import Pieces
from crc_compiler.errors import CRCWarning, SolveError
from crc_compiler.frontend.cases import Bound
from crc_compiler.frontend.model import Model
from crc_compiler.frontend.parameters import Values
from crc_compiler.terms import search
from crc_compiler.terms.algebra import degree, rewrite
from crc_compiler.terms.evaluate import Array
from crc_compiler.terms.printing import text
from crc_compiler.terms.recognise import recognise
from crc_compiler.training import hedge as hedges
from crc_compiler.training.problem import Loss, Penalty, Problem, Scorer
from crc_compiler.training.rows import Block, Rows, distinct, moments
from crc_compiler.training.smoothing import Kinked

UNIT = Var("unit'", positive=True)
_MOST_OUTCOMES = 300  # of noise samples in a cone form; past it, cuts are quicker and safer


@dataclass(frozen=True)
class Task:
    """Everything but the rows. `values` holds each class's value, or sample rows of a per-row one."""

    model: Model
    values: Values
    per: dict[str, str]
    scaling: tuple[Array, Array] | None = None  # the mean and deviation that `standardize` removes
    lifted: bool | None = None  # for a discount carried into feature space: whether features were scaled

    def regularizer(self) -> tuple[Convex, Bound[object]]:
        model = self.model
        if self.lifted is None:
            bound = model.derive(model.chains, self.values, lambda chain: chain.regularizer.lowered)
            return bound.derived.regularizer, bound
        bound = model.derive(
            model.lifts[self.lifted], self.values, lambda lift: lift.discount.conjugate.lowered
        )
        return bound.derived.discount.conjugate, bound


def build(task: Task, rows: Rows, plain: bool = False, as_written: bool = False) -> Problem:
    """`plain` leaves the discount out. `as_written` neither centres the rows nor turns to cuts for speed."""
    model, n = task.model, rows.features
    sample = rows.sample(5000 if n < 400 or sparse.issparse(rows.sample(1).X) else 500)
    _, mean, variance = moments(Rows(sample))
    centre = mean * (model.intercept and not sparse.issparse(sample.X) and not as_written)
    spread = np.sqrt(variance + (mean - centre) ** 2)
    shift = centre * (np.abs(centre) > 1e3 * spread) * (spread > 0)
    if shift.any():  # a large offset would cost digits in every pass
        rows, centre = rows.changed(lambda block: replace(block, X=block.X - shift)), centre - shift
    spread = np.where(spread > 0, spread, np.median(spread[spread > 0]) if spread.any() else 1.0)
    level = float(np.median(sample.offset)) if model.intercept else None
    deviations = np.abs(sample.offset - (level or 0))
    unit = float(np.median(deviations) or deviations.mean() or 1.0)

    regularizer, bound = task.regularizer()
    hedged = not plain and regularizer.term != 0
    loss = _loss(task, unit, hedged)
    hedge = hedges.Hedge()
    if hedged:
        rows, parameters, exact = _without_infinities(
            regularizer, dict(bound.evaluator().parameters), task.per, rows
        )
        spread[exact] = np.inf
        form = regularizer.lowered[1] if as_written else _form(regularizer, parameters)
        rows, hedge = _hedge(task, regularizer, form, parameters, rows, loss.sides, unit)
    C = float(task.values["C"].item())
    rows = rows if C == 1 else rows.changed(lambda block: replace(block, weight=C * block.weight))
    origin, units = task.scaling or (np.zeros(n), np.ones(n))
    penalty = _penalty(task, units, origin - centre - shift)
    total = C * float(sample.weight.sum())
    return Problem(rows, Scorer(loss, hedge, centre), penalty, spread, unit, level, shift, total)


@lru_cache(maxsize=128)
def loss_structure(loss: Convex, regression: bool) -> tuple[Term, Var, ConeForm, Pieces | None]:
    """The loss in the error e, its cone form in e / unit, and its pieces."""
    e = variable("e")
    term = recognise(loss.term.xreplace({loss.x: e if regression else -e}))
    loss.assume.give(UNIT, np.ones((1, 1)))
    scaled = rewrite(recognise(term.xreplace({e: UNIT * e})), _in_units) if regression else term
    before = dict(loss.assume.conditions)
    form = (
        lower(scaled, loss.assume)
        or lower(scaled, loss.assume, tangents=True)
        or Convex(scaled, e, loss.assume).as_one_curve
    )
    # A condition that is about the unit holds at unit 1, and so at any other.
    for condition in loss.assume.conditions.keys() - before.keys():
        del loss.assume.conditions[condition]
        sides = (side.xreplace({UNIT: sp.S.One}) for side in (condition.left, condition.right))
        loss.assume.compare(*sides)
    with suppress(Undecided):
        pieces = Pieces.of(term, e, loss.assume)
        if pieces.parts[0].low.is_infinite and pieces.parts[-1].high.is_infinite:
            return term, e, form, pieces
    return term, e, form, None


def _in_units(node: Term) -> Term:
    """Take the unit out of a maximum, so that the solver's unknown for it is about 1."""
    if isinstance(node, atoms.Extreme) and degree(node.args[0], frozenset([UNIT])) != 0:
        return UNIT * node.func(*(sp.expand_mul(part / UNIT) for part in node.args))
    return node


def _loss(task: Task, unit: float, hedged: bool) -> Loss:
    structure = partial(loss_structure, regression=task.model.regression)
    bound = task.model.derive(task.model.losses, task.values, structure)
    term, e, form, pieces = structure(bound.derived)
    evaluator = Solving({**bound.evaluator().parameters, UNIT: np.full((1, 1), unit)})
    ends = evaluator.value(term, {e: np.array([[-1e150, -1e9 * unit, 1e9 * unit, 1e150]])})
    rises = [
        bool((~(ends[:, far] <= ends[:, near] + 1e-9) | np.isinf(ends[:, far])).any())
        for far, near in ((3, 2), (0, 1))
    ]
    sides = tuple(side for side, rising in zip((1, -1), rises, strict=True) if rising) or (1,)
    with np.errstate(all="ignore"):
        lowest = search.minimise(lambda t: evaluator.gradient(term, {e: t}, e), False).best
    floor = float(min(evaluator.value(term, {e: lowest}).min(), np.nanmin(ends)))
    far = -sides[0] * unit * np.array([[10.0, 20.0]])
    attained = len(sides) == 2 or bool((np.diff(evaluator.value(term, {e: far})) >= 0).all())
    ramps = None
    if pieces is not None and not any(symbol.name in task.per for symbol in symbols(term)):
        whole = replace(Kinked.of(pieces, evaluator), floor=floor)
        ramps = tuple(whole if side > 0 else whole.mirror() for side in (sides if hedged else (1,)))
        if len(ramps) == 2:
            ramps = tuple(
                ramp.rising_from(side * lowest.item()) for ramp, side in zip(ramps, sides, strict=True)
            )
    return Loss(term, e, dict(evaluator.parameters), form, sides if hedged else (1,), floor, attained, ramps)


@lru_cache(maxsize=128)
def _penalty_form(penalty: Convex) -> ConeForm:
    form = lower(penalty.term, penalty.assume, squares=True) or lower(
        penalty.term, penalty.assume, True, True
    )
    if form is None and len(symbols(penalty.term) & {s for s in symbols(penalty.term) if s.serial}) > 1:
        raise SolveError(
            f"the penalty {text(penalty.term)} has no cone form; write its parts in w and in b separately"
        )
    return form or penalty.as_one_curve


def _penalty(task: Task, units: Array, origin: Array) -> Penalty:
    bound = task.model.derive(task.model.penalties, task.values, _penalty_form)
    r = bound.derived
    return Penalty(
        r.term, r.x, task.model.b, bound.evaluator(), _penalty_form(r), units, origin * task.model.intercept
    )


def _without_infinities(
    g: Convex, parameters: dict[Var, Array], per: dict[str, str], rows: Rows
) -> tuple[Rows, dict[Var, Array], Array]:
    """An infinite error bar forces a weight to 0. Once it is 0, the error bar makes no difference."""
    forced = np.zeros(rows.features, dtype=bool)
    for symbol in sorted(symbols(g.term) & parameters.keys(), key=str):
        name, value = symbol.name, parameters[symbol]
        if not symbol.dims or value.shape[1:] != forced.shape or not (infinite := np.isinf(value)).any():
            continue
        columns, where = np.flatnonzero(infinite.any(axis=0)), infinite.argmax(axis=0)
        own = Solving({s: v[where[columns]] if len(v) > 1 else v for s, v in parameters.items()})
        nudges = 1e-100 * (np.arange(rows.features) == columns[:, None])
        blocked = [np.isinf(own.value(g.term, {g.x: sign * nudges})[:, 0]) for sign in (1, -1)]
        columns = columns[blocked[0] & blocked[1]]
        if not len(columns):
            continue
        forced[columns] = True
        place = ""
        if per.get(name) == "row":
            found = rows.map(partial(_first_infinite, name, columns[0]))
            place = f" in row {np.concatenate(found).min()}"
        if name in per:
            rows = rows.changed(partial(_with_cleared, name, columns))
        parameters = parameters | {symbol: _cleared(value, columns)}
        message = (
            f"'{name}' is infinite{place} for feature {', '.join(map(str, columns))} (counting from 0), "
            "which forces that weight to 0 for the whole model; drop the row, or give it a finite error bar"
        )
        warnings.warn(message, CRCWarning, stacklevel=2)
    return rows, parameters, forced


def _first_infinite(name: str, column: int, block: Block) -> Array:
    return np.sort(block.index[np.isinf(block.values[name][:, column])])[:1]


def _with_cleared(name: str, columns: Array, block: Block) -> Block:
    return replace(block, values=block.values | {name: _cleared(block.values[name], columns)})


def _cleared(value: Array, columns: Array) -> Array:
    return np.where(np.isinf(value) & np.isin(np.arange(value.shape[1]), columns), 0.0, value)


def is_even(g: Convex) -> bool:
    return any(f.is_even for f in (g, g.source) if f)


def _form(g: Convex, parameters: dict[Var, Array]) -> ConeForm:
    evaluator = Solving({symbol: value[:1] for symbol, value in parameters.items()})
    lengths = [evaluator.length(shape(draws)[0]) for draws in g.term.atoms(atoms.Centred)]
    return g.as_one_curve if max(lengths, default=0) > _MOST_OUTCOMES else g.lowered[1]


def _hedge(
    task: Task,
    g: Convex,
    form: ConeForm,
    parameters: dict[Var, Array],
    rows: Rows,
    sides: tuple[int, ...],
    unit: float,
) -> tuple[Rows, hedges.Hedge]:
    own = {symbol.name: task.per[symbol.name] for symbol in symbols(g.term) if symbol.name in task.per}
    even = is_even(g)
    kinds: dict[str, Array] | None = {s.name: v for s, v in parameters.items() if s.name in own}
    if "row" in own.values():
        kinds = None
        few = rows.sample(8 * hedges.MOST_GROUPS)
        if (
            not rows.distributed
            and len(distinct([few.values[name] for name in own])[0]) <= hedges.MOST_GROUPS // 2
        ):
            first, kind = distinct([rows.whole.values[name] for name in own])
            if len(first) <= hedges.MOST_GROUPS // 2:
                kinds = {name: rows.whole.values[name][first] for name in own}
                rows = Rows(replace(rows.whole, kind=kind))
    light = {symbol: value[:1] if symbol.name in task.per else value for symbol, value in parameters.items()}
    if kinds is None:
        found = hedges.factors(g.term, g.x, set(own)) or []
        forms = [(c, part, lower(part, g.assume)) for c, part in found]
        if forms and all(lowered for *_, lowered in forms):
            return rows, hedges.Factored(g.term, g.x, light, even, unit, forms)  # type: ignore[arg-type]
        return rows, hedges.ByRow(g.term, g.x, light, even, unit, form)

    count = max(map(len, kinds.values()), default=1)

    def occurring(block: Block) -> Array:
        seen = np.zeros((count, 2), dtype=bool)
        for side in sides:
            seen[block.kind if count > 1 else 0, (side * block.sign < 0) * (not even) * 1] = True
        return seen

    used = np.ones((1, 2), dtype=bool) & [True, False] if even and count == 1 else rows.total(occurring)
    kind, negative = np.nonzero(used)
    grouped = light | {symbol: kinds[symbol.name][kind] for symbol in light if symbol.name in kinds}
    slots = np.cumsum(used).reshape(used.shape) - 1
    return rows, hedges.Grouped(g.term, g.x, grouped, even, unit, form, slots, 1.0 - 2 * negative[:, None])
