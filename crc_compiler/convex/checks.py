"""Numerical checks: of a derived conjugate, of convexity, and of a discount's conditions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy as sp

from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import rewrite, weigh
from crc_compiler.terms.evaluate import Evaluator, searchable
from crc_compiler.terms.symbols import Term, Var, is_random, variable, variables

_OUTCOMES = sp.Integer(5)


class Refusal(Exception):
    """A function is not what its statement requires. The message shows where."""


def show(point: np.ndarray) -> str:
    entries = [f"{value + 0.0:.9g}" for value in point[:8]] + ["…"] * (len(point) > 8)
    return entries[0] if len(entries) == 1 else f"[{', '.join(entries)}]"


def is_explicit(term: Term) -> bool:
    """Whether numpy alone evaluates the term."""
    return all(map(searchable, term.atoms(h.Binder)))


def sample(width: int, count: int = 240, reach: float = 5) -> np.ndarray:
    """Seeded points in every direction and of every size; some have zeros, and some one sign."""
    random = np.random.default_rng(0)
    count = int(np.clip(400_000 // max(width, 1), 12, count))
    points = random.normal(size=(count, width))
    points[::3] *= random.random(points[::3].shape) < 0.6
    points[1::4] = np.abs(points[1::4])
    points *= 10 ** random.triangular(-reach, 0, reach, size=(count, 1))
    points[0] = 0
    return points


def _equally_likely(term: Term, x: Var) -> tuple[Term, Var]:
    if not is_random(x):
        return term, x
    plain = variable(x.name, (_OUTCOMES,))
    return weigh(term, {x: plain}, 1 / _OUTCOMES, _OUTCOMES), plain


def _width(x: Var, evaluator: Evaluator) -> int:
    return evaluator.length(x.dims[0]) if x.dims else 1


def are_conjugate(f: Term, x: Var, g: Term, y: Var, evaluator: Evaluator) -> bool:
    """Test the definition: g(y) ≥ ⟨y, x⟩ − f(x), with equality at a subgradient, and the same with
    roles swapped.
    """
    share = 1 / float(_OUTCOMES) if is_random(x) else 1.0
    pair = [_equally_likely(f, x), _equally_likely(g, y)]
    evaluator = type(evaluator)(evaluator.parameters, slack=1e-6 if (f + g).has(h.Binder) else 1e-10)
    explicit = is_explicit(f) and is_explicit(g)
    count = 240 if explicit and not (f + g).has(h.Binder) else 24 if explicit else 4
    for (one, u), (other, v) in (pair, pair[::-1]):
        points = sample(_width(u, evaluator), count, 5 if count > 24 else 1)[-count:]
        values, slopes = evaluator.gradient(one, {u: points}, u)
        values = np.broadcast_to(values, (len(points), 1))[:, 0]
        with np.errstate(all="ignore"):
            fair = (np.abs(values) < 1e12) & (np.abs(slopes).max(axis=1) < 1e7)
        if not fair.any():
            continue
        points, values, slopes = (
            points[fair],
            values[fair],
            np.broadcast_to(slopes, points.shape)[fair] / share,
        )
        pairings = share * points @ slopes.T
        size = np.abs(values) + np.abs(np.diag(pairings)) + (1e-3 if explicit else 1)
        best = np.full(len(points), np.inf)
        for shrink in (1, 1 - 1e-12, 1 - 1e-7):  # a subgradient may lie a rounding outside the domain
            duals = np.nan_to_num(
                evaluator.value(other, {v: slopes * shrink})[:, 0], nan=np.inf, posinf=np.inf
            )
            best = np.where(np.isinf(best), duals, best)
            if np.isfinite(best).all():
                break
        # Far out, a slope rounds to its limit, where the conjugate may rightly be infinite.
        tested = np.isfinite(best) | (np.abs(points).max(axis=1) < 10)
        tolerance = (1e-6 if explicit else 1e-4) * size
        if (np.abs(values + best - np.diag(pairings)) > tolerance)[tested].any():
            return False
        if (
            values[:, None] + best - pairings < -tolerance[:, None] - tolerance - 1e-6 * np.abs(pairings)
        ).any():
            return False
    return True


@dataclass
class _Surface:
    """A term as a function of all its variables, laid side by side."""

    term: Term
    parts: list[Var]
    evaluator: Evaluator

    def __post_init__(self) -> None:
        self.ends = np.cumsum([_width(x, self.evaluator) for x in self.parts])

    def __call__(self, points: np.ndarray, term: Term = None) -> np.ndarray:
        arrays = np.split(points, self.ends[:-1], axis=1)
        point = {
            x: np.where(a > 0, a, np.nan) if x.is_positive else a
            for x, a in zip(self.parts, arrays, strict=True)
        }
        values = self.evaluator.value(self.term if term is None else term, point)
        values = np.broadcast_to(values, (len(points), values.shape[1]))
        return values if term is not None else np.where(np.isnan(values[:, 0]), np.inf, values[:, 0])


def require_convex(term: Term, x: Var, evaluator: Evaluator) -> None:
    """Search for two points whose midpoint lies above their chord, and refuse with them."""
    term, x = _equally_likely(term, x)
    # A minimum is convex when its body is convex in all variables; a conjugate, when its body is.
    for conjugate in term.atoms(h.Conjugate):
        require_convex(conjugate.args[0], conjugate.bound, evaluator)
    if not is_explicit(joint := rewrite(term, lambda t: t.args[0] if isinstance(t, h.Minimize) else t)):
        return
    f = _Surface(joint, [x, *sorted(variables(joint) - {x}, key=lambda v: v.serial)], evaluator)
    slow = joint.has(h.Binder, h.Opaque)
    points = sample(int(f.ends[-1]), 24 if slow else 3000, 7)
    random = np.random.default_rng(1)
    steps = random.normal(size=points.shape) * (random.random(points.shape) < 0.7)
    steps *= (np.linalg.norm(points, axis=1, keepdims=True) + 1e-3) * 10 ** random.uniform(
        -2, 0.3, (len(points), 1)
    )
    centres, reaches = [points, points], [steps, points * random.uniform(0.01, 1, (len(points), 1))]
    centres.append((points + np.roll(points, 1, axis=0)) / 2)
    reaches.append(points - centres[-1])
    if not slow:
        for centre, direction in _seams(f, points[: max(len(points) // 15, 1)]):
            partner = np.roll(centre, 1, axis=0)  # a chord between two points of a domain's edge
            centres += [(centre + partner) / 2] + [centre] * 7
            reaches.append((centre - partner) / 2 * (1 - 1e-9))
            reaches += [direction * 10.0**-k for k in range(1, 8)]
    centre, reach = np.vstack(centres), np.vstack(reaches)
    left, middle, right = f(centre - reach), f(centre), f(centre + reach)
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.abs(left) + np.abs(right)
        excess = np.where(size < 1e250, middle - (left + right) / 2 - 1e-9 * size - 1e-11, -1)
    failing = np.flatnonzero(excess > 0)
    if (failing := failing[excess[failing] > 30 * _rounding(f, centre[failing], reach[failing])]).size:
        i = failing[np.argmin(np.abs(np.log(np.linalg.norm(reach[failing], axis=1))))]
        names = ", ".join(part.name for part in f.parts)
        raise Refusal(
            f"is not convex: it is {left[i]:.9g} at {names} = {show(centre[i] - reach[i])} "
            f"and {right[i]:.9g} at "
            f"{show(centre[i] + reach[i])}, "
            f"but {middle[i]:.9g} at their midpoint {show(centre[i])}, above their mean"
        )


def _rounding(f: _Surface, centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The noise in f near these chords: cancellation can make a convex formula look rough."""
    if not len(centre):
        return np.zeros(0)
    noise = np.zeros(len(centre))
    for points in (centre - reach, centre, centre + reach):
        with np.errstate(invalid="ignore"):
            wobble = np.abs(np.diff([f(points * (1 + k * 1.1e-7)) for k in range(-5, 6)], 2, axis=0))
        noise += np.median(np.nan_to_num(wobble, posinf=0), axis=0)
    return noise


def _side(f: _Surface, switch: Term, points: np.ndarray) -> np.ndarray:
    return f(points, switch).max(axis=1) > 0


def _seams(f: _Surface, points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Points where a branch changes, with directions that cross it. A small kink or jump shows only there."""
    found = []
    switches = [n.args[0] - n.args[1] for n in f.term.atoms(h.Comparison, h.Extreme)]
    for switch in sorted(switches + [n.args[0] for n in f.term.atoms(h.Abs)], key=sp.default_sort_key)[:20]:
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
    width = _width(x, evaluator)
    at_zero = evaluator.value(term, {x: np.zeros((1, width))})
    explicit = is_explicit(term)
    noise = 1e-12 if explicit and not term.has(h.Binder) else 1e-7
    if not (np.abs(at_zero) <= noise).all():
        row = int(np.argmax(~(np.abs(at_zero) <= noise)))
        where = f" for row {row}" if len(at_zero) > 1 else ""
        raise Refusal(f"must be 0 at {x.name} = 0, but is {at_zero[row, 0]:.9g} there{where}")
    if term.is_extended_nonnegative or len(at_zero) > 1:
        return
    # A convex function that dips anywhere dips near 0, most steeply against a subgradient.
    downhill = -evaluator.gradient(term, {x: np.zeros((1, width))}, x)[1]
    downhill = np.nan_to_num(downhill, posinf=1e300, neginf=-1e300)
    downhill /= np.abs(downhill).max() or 1
    count = 240 if explicit and not term.has(h.Binder) else 4
    points = np.vstack(
        [downhill * 10.0 ** np.arange(0, -9, -1 if explicit else -3)[:, None], sample(width, count)[-count:]]
    )
    values = np.broadcast_to(evaluator.value(term, {x: points})[:, 0], len(points))
    if (negative := np.flatnonzero(values < -noise * (1 + np.abs(points).max(axis=1)))).size:
        i = negative[0]
        raise Refusal(f"must never be negative, but is {values[i]:.9g} at {x.name} = {show(points[i])}")
