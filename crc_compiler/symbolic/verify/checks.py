"""Numerical checks of convexity, and of a discount's conditions."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy as sp

from crc_compiler.errors import Cell
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, is_random, shape, variable, variables
from crc_compiler.symbolic.evaluation.error_bound import rounding_error
from crc_compiler.symbolic.evaluation.evaluator import Evaluator, Unbracketed
from crc_compiler.symbolic.evaluation.frame import Frame, Point
from crc_compiler.symbolic.evaluation.probing import (
    equally_likely,
    is_costly,
    is_explicit,
    on_a_thin_edge,
    sample,
    values_at,
    width_of,
    with_domain_points,
)
from crc_compiler.symbolic.expressions.algebra import is_affine
from crc_compiler.symbolic.expressions.complexity import ordered

_MOST_ENTRIES_TO_TRY = 1000


class Refusal(Exception):
    """A function is not what its statement requires. The message shows where."""

    def __init__(self, message: str, cell: Cell | None = None):
        super().__init__(message)
        self.cell = cell


def show(point: np.ndarray) -> str:
    entries = [f"{value + 0.0:.9g}" for value in point[:8]]
    if len(point) > 8:
        entries.append("…")
    return entries[0] if len(entries) == 1 else f"[{', '.join(entries)}]"


@dataclass
class _Surface:
    """A term as a function of all its variables, laid side by side."""

    term: Term
    parts: list[Var]
    evaluator: Evaluator

    def __post_init__(self) -> None:
        widths = [width_of(x, self.evaluator) for x in self.parts]
        self.ends = np.cumsum(widths)
        self.positive = np.repeat([bool(x.is_positive) for x in self.parts], widths)

    def domain_points(self, points: np.ndarray) -> np.ndarray:
        """More points, if the domain is too thin for these to have hit it."""
        whole = variable("x", (sp.Integer(self.ends[-1]),))
        pieces = {
            x: atoms.Slice(whole, start, stop) if x.dims else atoms.Entry(whole, start)
            for x, start, stop in zip(self.parts, [0, *self.ends], self.ends, strict=False)
        }
        term = self.term + sp.Add(
            *(atoms.Indicator(atoms.Every(atoms.AtMost(0, pieces[x]))) for x in self.parts if x.is_positive)
        )
        term = term.xreplace(pieces)
        more = with_domain_points(term, whole, points, self.evaluator)[len(points) :]
        return np.vstack([more, on_a_thin_edge(term, whole, more, self.evaluator)]) if len(more) else more

    def _point(self, points: np.ndarray) -> Point:
        arrays = np.split(points, self.ends[:-1], axis=1)
        return {
            x: np.where(a > 0, a, 1) if x.is_positive else a for x, a in zip(self.parts, arrays, strict=True)
        }

    def rounding_error(self, points: np.ndarray) -> np.ndarray:
        return rounding_error(self.evaluator, self.term, Frame(self._point(points)))[:, 0]

    def __call__(self, points: np.ndarray, term: Term = None) -> np.ndarray:
        values = self.evaluator.value(self.term if term is None else term, self._point(points))
        values = np.broadcast_to(values, (len(points), values.shape[1]))
        if term is not None:
            return values
        return np.where(
            np.isnan(values[:, 0]) | (points[:, self.positive] <= 0).any(axis=1), np.inf, values[:, 0]
        )


def require_convex(term: Term, x: Var, evaluator: Evaluator) -> None:
    """Search for two points whose midpoint lies above their chord, and refuse with them."""
    term, x = equally_likely(term, x)
    # A minimum is convex when its body is convex in all variables. Any other optimisation is computed,
    # which needs its body to be convex in its own variable.
    joint = _without_minima(term)
    for binder in joint.atoms(atoms.Binder):
        body = binder.args[0] if not binder.by_entry else atoms.total(binder.args[0])
        _require_no_bulge(_without_minima(body), binder.bound, evaluator, alone=True)
    if not (isinstance(joint, atoms.Conjugate) and is_affine(joint.args[2])):
        _require_no_bulge(joint, x, evaluator)


def _without_minima(term: Term) -> Term:
    """The term with the body of each minimum that it adds, in place of that minimum."""
    if isinstance(term, atoms.Minimize):
        t = term.bound
        own = variable(t.name, shape(term), bool(t.is_positive)) if term.by_entry else t
        return _without_minima(term.args[0].xreplace({t: own}))
    if (
        not term.has(atoms.Minimize)
        or isinstance(term, atoms.Conjugate)
        or (term.is_Mul and term.could_extract_minus_sign())
    ):
        return term
    return term.func(*map(_without_minima, term.args))


def _require_no_bulge(joint: Term, x: Var, evaluator: Evaluator, alone: bool = False) -> None:
    """`alone` moves only x along the chords, and not the term's other variables."""
    evaluator = type(evaluator)(evaluator.parameters, slack=1e-12)  # projections may end just outside
    f = _Surface(joint, [x, *sorted(variables(joint) - {x}, key=lambda v: v.serial)], evaluator)
    slow = joint.has(atoms.Binder, atoms.Opaque)
    points = sample(int(f.ends[-1]), 24 if slow else 3000, 1 if joint.has(atoms.Binder) else 7)
    points = np.where(f.positive, np.abs(points), points)
    random = np.random.default_rng(1)
    steps = random.normal(size=points.shape) * (random.random(points.shape) < 0.7)
    steps *= (np.linalg.norm(points, axis=1, keepdims=True) + 1e-3) * 10 ** random.uniform(
        -2, 0.3, (len(points), 1)
    )
    centres, reaches = [points, points], [steps, points * random.uniform(0.01, 1, (len(points), 1))]
    centres.append((points + np.roll(points, 1, axis=0)) / 2)
    reaches.append(points - centres[-1])
    if not slow and len(inside := f.domain_points(points)):
        for shift in range(1, 6):
            partner = np.roll(inside, shift, axis=0)
            centres.append((inside + partner) / 2)
            reaches.append((inside - partner) / 2)
    if not slow:
        for centre, direction in _seams(f, points[: max(len(points) // 15, 1)]):
            partner = np.roll(centre, 1, axis=0)  # a chord between two points of a domain's edge
            centres += [(centre + partner) / 2] + [centre] * 7
            reaches.append((centre - partner) / 2 * (1 - 1e-9))
            reaches += [direction * 10.0**-k for k in range(1, 8)]
    centre, reach = np.vstack(centres), np.vstack(reaches)
    if alone:
        reach[:, f.ends[0] :] = 0
    left, middle, right = f(centre - reach), f(centre), f(centre + reach)
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.abs(left) + np.abs(right)
        excess = np.where(size < 1e250, middle - (left + right) / 2 - 1e-9 * size - 1e-11, -1)
    if not np.isfinite(size).any():
        raise Refusal(
            "could not be checked for convexity: it is infinite or undefined at every point that was tried; "
            "check its conditions, or write it from functions that are plainly convex"
        )
    failing = np.flatnonzero(excess > 0)
    ordinary = np.isfinite(left) & (np.abs(centre - reach).max(axis=1) < 10)
    if failing.size and ordinary.any():
        # A chord along the domain's edge may round to outside it, or pass where the function is steepest.
        inner = (centre - reach)[ordinary].mean(axis=0)
        nudged = f(centre[failing] + 1e-11 * (inner - centre[failing]))
        failing = failing[nudged > (left[failing] + right[failing]) / 2 + 1e-9 * size[failing] + 1e-10]
    if failing.size:  # cancellation can make a convex formula look rough
        noise = sum(f.rounding_error(centre[failing] + side * reach[failing]) for side in (-1, 0, 1))
        failing = failing[excess[failing] > noise]
    if failing.size:
        i = failing[np.argmin(np.abs(np.log(np.linalg.norm(reach[failing], axis=1))))]
        points = centre[i] + np.outer([-1, 0, 1], reach[i])
        raise not_convex(", ".join(part.name for part in f.parts), points, [left[i], middle[i], right[i]])


def not_convex(name: str, points: np.ndarray, values: list[float]) -> Refusal:
    """The refusal that shows three points on a line, and the values there."""
    digits = next((n for n in range(9, 17) if len({f"{value:.{n}g}" for value in values}) == 3), 9)
    left, middle, right = (f"{value:.{digits}g}" for value in values)
    return Refusal(
        f"is not convex: it is {left} at {name} = {show(points[0])} and {right} at {show(points[2])}, "
        f"but {middle} at their midpoint {show(points[1])}, above their mean"
    )


def _side(f: _Surface, switch: Term, points: np.ndarray) -> np.ndarray:
    return np.count_nonzero(f(points, switch) > 0, axis=1) > 0


def _seams(f: _Surface, points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Points where a branch changes, with directions that cross it. A small kink or jump shows only there."""
    found = []
    switches = [n.args[0] - n.args[1] for n in f.term.atoms(atoms.Comparison, atoms.Extreme)]
    switches += [n.args[0] for n in f.term.atoms(atoms.Abs)]
    for switch in ordered(switches)[:20]:
        side = partial(_side, f, switch)
        a, b = points, np.roll(points, 1, axis=0)
        crossing = side(a) != side(b)
        a, b = a[crossing], b[crossing]
        if not len(a):
            continue
        direction, start = (b - a) / np.linalg.norm(b - a, axis=1, keepdims=True), side(a)
        for _ in range(60):
            same = (side((a + b) / 2) == start)[:, None]
            a, b = np.where(same, (a + b) / 2, a), np.where(same, b, (a + b) / 2)
        scaled = direction * (np.linalg.norm(a, axis=1, keepdims=True) + 1e-9)
        found += [(a, scaled), (b, scaled)]
    return found


def require_least_at_zero(term: Term, x: Var, evaluator: Evaluator) -> None:
    """Refuse unless the least value is 0, at 0."""
    width = width_of(x, evaluator)
    at_zero = evaluator.value(term, {x: np.zeros((1, width))})
    explicit = is_explicit(term)
    noise = 1e-12 if explicit and not term.has(atoms.Binder) else 1e-7
    is_zero = np.abs(at_zero) <= noise + rounding_error(evaluator, term, Frame({x: np.zeros((1, width))}))
    if not is_zero.all():
        row = int(np.argmax(~is_zero))
        problem = f"must be 0 at {x.name} = 0, but is {at_zero[row, 0]:.9g} there"
        if len(at_zero) == 1:
            raise Refusal(problem)
        cell = _cell_to_blame(term, x, evaluator, row)
        advice = f"; check the sign and size of '{cell.name}'" if cell.name else ""
        raise Refusal(f"{problem}{cell}{advice}", cell)
    if term.is_extended_nonnegative or len(at_zero) > 1:
        return
    # A convex function that dips anywhere dips near 0, most steeply against a subgradient.
    downhill = -evaluator.gradient(term, {x: np.zeros((1, width))}, x)[1]
    downhill = np.nan_to_num(downhill, posinf=1e300, neginf=-1e300)
    downhill /= np.abs(downhill).max() or 1
    count = 240 if explicit and not term.has(atoms.Binder) else 4
    points = np.vstack(
        [downhill * 10.0 ** np.arange(0, -9, -1 if explicit else -3)[:, None], sample(width, count)[-count:]]
    )
    values = np.broadcast_to(evaluator.value(term, {x: points})[:, 0], len(points))
    negative = np.flatnonzero(values < -noise * (1 + np.abs(points).max(axis=1)))
    if negative.size:
        errors = rounding_error(evaluator, term, Frame({x: points[negative]}))[:, 0]
        negative = negative[values[negative] < -errors]
    if negative.size:
        i = negative[0]
        raise Refusal(f"must never be negative, but is {values[i]:.9g} at {x.name} = {show(points[i])}")


def _cell_to_blame(term: Term, x: Var, evaluator: Evaluator, row: int) -> Cell:
    """The row, and the first of its values that would mend the term at 0 by being 0 itself."""
    own = {s: v[[row]] if v.shape[0] > 1 else v for s, v in evaluator.parameters.items()}
    origin = {x: np.zeros((1, width_of(x, evaluator)))}
    for symbol, value in evaluator.parameters.items():
        if value.shape[0] > 1 and value.ndim == 2 and value.shape[1] <= _MOST_ENTRIES_TO_TRY:
            trials = np.where(np.eye(value.shape[1]), 0.0, own[symbol])
            mending = np.flatnonzero(type(evaluator)(own | {symbol: trials}).value(term, origin) == 0)
            if len(mending):
                return Cell((" for row ", ""), row, int(mending[0]), symbol.name)
    return Cell((" for row ", ""), row)


def seems_improper(term: Term, x: Var, evaluator: Evaluator) -> bool:
    """Whether a function is −∞, or finite at no point that could be found, so that it has no conjugate."""
    if is_random(x) or is_costly(term):
        return False
    points = sample(width_of(x, evaluator), 24, 1)
    with np.errstate(all="ignore"), suppress(Unbracketed, atoms.NotNumeric):
        values = values_at(term, x, points, evaluator)
        if not np.isfinite(values).any():
            values = values_at(term, x, with_domain_points(term, x, points, evaluator), evaluator)
        return bool((values == -np.inf).any() or not np.isfinite(values).any())
    return False
