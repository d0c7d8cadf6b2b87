"""Seeded points at which the numerical checks look: anywhere, inside a domain, and beside its edge."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, is_random, variable
from crc_compiler.symbolic.evaluation.evaluator import Evaluator, searchable
from crc_compiler.symbolic.expressions.algebra import weigh
from crc_compiler.symbolic.expressions.domains import excesses, limits_of

OUTCOME_COUNT = 5
_MOST_NUMBERS = 400_000  # in one sample
_ENOUGH_INSIDE = 0.05  # a share of a sample; with fewer, points are moved into the domain
_PROJECTED = 24
_PROJECTIONS = 60
_OVERSHOOT = 1.5  # of a step onto an inequality, so that the steps end after a few
_BISECTIONS = 14
_EDGE_PAIRS = 16
_BESIDE = 1e-3  # the distance from an edge, relative to the point's size


def is_explicit(term: Term) -> bool:
    """Whether numpy alone evaluates the term."""
    return all(map(searchable, term.atoms(atoms.Binder)))


def is_costly(term: Term) -> bool:
    """Whether a value takes a solver, or a search within a search."""
    return not is_explicit(term) or any(
        binder.args[0].has(atoms.Binder) for binder in term.atoms(atoms.Binder)
    )


def width_of(x: Var, evaluator: Evaluator) -> int:
    return evaluator.length(x.dims[0]) if x.dims else 1


def equally_likely(term: Term, x: Var) -> tuple[Term, Var]:
    """A function of a random variable as one of a few outcomes; any other as it is."""
    if not is_random(x):
        return term, x
    count = sp.Integer(OUTCOME_COUNT)
    plain = variable(x.name, (count,))
    return weigh(term, {x: plain}, 1 / count, count), plain


def share_of(x: Var) -> float:
    """Each entry's weight in a pairing with x, once `equally_likely` has given it outcomes."""
    return 1 / OUTCOME_COUNT if is_random(x) else 1.0


def sample(width: int, count: int = 240, reach: float = 5) -> Array:
    """Points in every direction and of sizes up to 10^±reach; some have zeros, and some one sign."""
    random = np.random.default_rng(0)
    count = min(count, max(_MOST_NUMBERS // max(width, 1), 12))
    points = random.normal(size=(count, width))
    points[::3] *= random.random(points[::3].shape) < 0.6
    points[1::4] = np.abs(points[1::4])
    points[2::8] = -np.abs(points[2::8])
    points *= 10 ** random.triangular(-reach, 0, reach, size=(count, 1))
    points[0] = 0
    return points


def values_at(term: Term, x: Var, points: Array, evaluator: Evaluator) -> Array:
    """One value for each point, with ∞ for what is undefined."""
    values = np.broadcast_to(evaluator.value(term, {x: points})[:, 0], len(points))
    return np.where(np.isnan(values), np.inf, values)


def projected(term: Term, x: Var, points: Array, evaluator: Evaluator) -> Array:
    """The points moved toward the term's domain, by Polyak's steps on one constraint after another."""
    limits = [excess for excess in excesses(term) if not excess.has(atoms.Binder)]
    distances = [(atoms.Norm(atoms.Max(excess, 0), 2), -excess in limits) for excess in limits]
    for _ in range(_PROJECTIONS if distances else 0):
        before = points
        for distance, is_equation in distances:
            value, slope = evaluator.gradient(distance, {x: points}, x)
            with np.errstate(all="ignore"):
                step = value * slope / (slope**2).sum(axis=1, keepdims=True)
            points = points - np.where(np.isfinite(step), step, 0) * (1 if is_equation else _OVERSHOOT)
        if np.abs(points - before).max() <= 1e-12:
            break
    return points


def with_domain_points(term: Term, x: Var, points: Array, evaluator: Evaluator) -> Array:
    """The points, and more inside the domain if that is too thin or too far for them to have hit."""
    if np.isfinite(values_at(term, x, points, evaluator)).sum() >= max(_ENOUGH_INSIDE * len(points), 3):
        return points
    edge = projected(term, x, sample(points.shape[1], _PROJECTED, 1), evaluator)
    # Projections may end on the edge, where a function may be infinite, and mixtures of them lie within.
    random = np.random.default_rng(2)
    mixed = random.dirichlet(np.full(len(edge), 0.3), min(len(points), _PROJECTED)) @ edge
    return np.vstack([points, edge, mixed, mixed * (1 + 1e-2 * random.normal(size=(len(mixed), 1)))])


def beside_the_edge(term: Term, x: Var, points: Array, evaluator: Evaluator) -> Array:
    """Points just inside and just outside the domain, on segments between the given ones."""
    points = points[np.argsort(np.abs(np.log(np.abs(points).max(axis=1) + 1e-9)))]
    finite = np.isfinite(values_at(term, x, points, evaluator))
    count = min(finite.sum(), (~finite).sum(), _EDGE_PAIRS)
    start, end = points[finite][:count], points[~finite][:count]
    inner, outer = _around_boundary(term, x, start, end, evaluator, _BISECTIONS if count else 0)
    return np.vstack([inner + _BESIDE * (start - inner), outer + _BESIDE * (end - outer)])


def on_a_thin_edge(term: Term, x: Var, inside: Array, evaluator: Evaluator) -> Array:
    """Points on the edge of a domain that linear equations make thin, seen from points inside it."""
    equations = [limit for limit in limits_of(term) if isinstance(limit.comparison, atoms.Equal)]
    width = inside.shape[1]
    plain = projected(sp.Add(*equations), x, np.vstack([np.zeros(width), np.ones(width)]), evaluator)
    inside = np.vstack([inside, plain])
    inside = inside[np.isfinite(values_at(term, x, inside, evaluator))]
    if not equations or not len(inside):
        return inside
    outer = projected(sp.Add(*equations), x, sample(width, _PROJECTED, 1), evaluator)
    return _around_boundary(term, x, np.resize(inside, outer.shape), outer, evaluator, 2 * _BISECTIONS)[0]


def _around_boundary(
    term: Term, x: Var, inner: Array, outer: Array, evaluator: Evaluator, steps: int
) -> tuple[Array, Array]:
    return bisected(lambda z: np.isfinite(values_at(term, x, z, evaluator))[:, None], inner, outer, steps)


def bisected(
    is_inside: Callable[[Array], Array], inner: Array, outer: Array, steps: int
) -> tuple[Array, Array]:
    """Points on both sides of a convex set's boundary, by bisection from points inside and outside it."""
    for _ in range(steps):
        middle = (inner + outer) / 2
        within = is_inside(middle)
        inner, outer = np.where(within, middle, inner), np.where(within, outer, middle)
    return inner, outer
