"""Values and subgradients of terms with numpy, for many rows at once. No source code is generated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from crc_compiler.terms import arrays, search
from crc_compiler.terms import heads as h
from crc_compiler.terms.arrays import multiply
from crc_compiler.terms.symbols import Literal, Term, Var, shape, symbols, variables

Array = np.ndarray
Point = Mapping[Var, Array]
Gradients = dict[Var, Array]
Pull = Callable[[Array, Gradients], None]  # adds a weighted subgradient to the totals
Traced = tuple[Array, Pull | None]

_STEEP = 1e9  # inside a search, a constraint is this steep a wall, so its multiplier is found too
_MANY_KINKS = 200

# Each function of one number, and its derivative from the argument and the value.
_UNARY: dict[Any, tuple[Callable[..., Array], Callable[..., Array]]] = {
    sp.exp: (np.exp, lambda x, y: y),
    sp.log: (np.log, lambda x, y: 1 / x),
    sp.cosh: (np.cosh, lambda x, y: np.sinh(x)),
    sp.sinh: (np.sinh, lambda x, y: np.cosh(x)),
    sp.tanh: (np.tanh, lambda x, y: 1 - y**2),
    sp.asinh: (np.arcsinh, lambda x, y: 1 / np.hypot(1, x)),
    sp.acosh: (np.arccosh, lambda x, y: 1 / np.sqrt(x**2 - 1)),
    sp.atanh: (np.arctanh, lambda x, y: 1 / (1 - x**2)),
    sp.Abs: (np.abs, lambda x, y: np.sign(x)),
    h.Abs: (np.abs, lambda x, y: np.sign(x)),
    h.XLogX: (lambda x: special.xlogy(x, x), lambda x, y: np.log(x) + 1),
    h.LogSinhc: (arrays.log_sinhc, lambda x, y: arrays.langevin(x)),
    h.Log1p: (np.log1p, lambda x, y: 1 / (1 + x)),
    h.WrightOmega: (special.wrightomega, lambda x, y: y / (1 + y)),
    h.NormalDensity: (lambda x: np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi), lambda x, y: -x * y),
    h.NormalQuantile: (special.ndtri, lambda x, y: np.sqrt(2 * np.pi) * np.exp(y**2 / 2)),
}
# Functions of parameters alone.
_FIXED: dict[Any, Callable[..., Array]] = {
    h.StudentQuantile: lambda p, nu: special.stdtrit(nu, p),
    h.StudentDensity: arrays.student_density,
    h.Transpose: arrays.transpose,
    h.Diag: lambda x: arrays.dense(x) if x.ndim == 2 else np.einsum("rii->ri", x),
    h.Quantile: arrays.quantile,
    h.Both: lambda *parts: reduce(np.logical_and, parts),
    h.Every: lambda holds: holds.all(axis=1, keepdims=True),
}


class NotNumeric(Exception):
    """A term holds an operation that has no real numerical meaning here."""


@dataclass
class Frame:
    """The variables' values, and what has been computed from them."""

    point: Point
    walls: bool = False
    known: dict[Term, Traced] = field(default_factory=dict)


class Evaluator:
    """Evaluates terms at fixed parameters; `slack` is the rounding that a condition forgives."""

    def __init__(self, parameters: Point, slack: float = 1e-15):
        self.parameters, self.slack = parameters, slack
        self._constants = Frame({})
        self._matrices: dict[Term, Array] = {}
        self._turns: dict[Term, float] = {}

    def value(self, term: Term, point: Point | None = None) -> Array:
        with np.errstate(all="ignore"):
            return self.trace(term, Frame(point or {}))[0]

    def gradient(self, term: Term, point: Point, x: Var) -> tuple[Array, Array]:
        """The value, which is ∞ where the term is undefined, and a subgradient in `x`."""
        with np.errstate(all="ignore"):
            value, slope = self._slope(term, Frame(point), x)
        return np.where(np.isnan(value), np.inf, value), slope

    def length(self, dim: Term) -> int:
        return max(0, round(self.value(dim)[0, 0]))

    def matrix(self, term: Term) -> Array:
        """A constant matrix, as its diagonal if it has nothing else."""
        if term not in self._matrices:
            with np.errstate(all="ignore"):
                self._matrices[term] = self._compact(term)
        return self._matrices[term]

    def _compact(self, term: Term) -> Array:
        if term in self.parameters:
            return self.parameters[term]
        if isinstance(term, h.Diag):
            return self.value(term.args[0])
        if isinstance(term, h.Root | h.Transpose):
            return (arrays.root if isinstance(term, h.Root) else arrays.transpose)(self.matrix(term.args[0]))
        if term.is_Mul and len(matrices := [f for f in term.args if shape(f)]) == 1:
            return multiply(*arrays.aligned(self.matrix(matrices[0]), self.value(term / matrices[0])))
        return self.value(term)

    def trace(self, term: Term, frame: Frame) -> Traced:
        if not variables(term):
            frame = self._constants
        if term not in frame.known:
            frame.known[term] = self._compute(term, frame)
        return frame.known[term]

    def solve(self, term: Term, frame: Frame) -> Traced:
        """An optimisation over a vector, which needs a cone solver."""
        raise NotNumeric(term)

    def _slope(self, term: Term, frame: Frame, x: Var) -> tuple[Array, Array]:
        value, pull = self.trace(term, frame)
        totals: Gradients = {x: np.zeros((len(value), frame.point[x].shape[1]))}
        if pull:
            pull(np.ones_like(value), totals)
        return value, totals[x]

    def _compute(self, term: Term, frame: Frame) -> Traced:
        if isinstance(term, Var):
            return self._symbol(term, frame)
        if not term.args:
            if not (term.is_extended_real or term in (sp.nan, sp.zoo)):
                raise NotNumeric(term)
            return np.full((1, 1), np.inf if term is sp.zoo else float(term)), None
        if isinstance(term, h.Binder):
            return self._search(term, frame) if searchable(term) else self.solve(term, frame)
        if isinstance(term, h.Opaque):
            return self.trace(term.args[0], frame)
        if isinstance(term, sp.LambertW) and len(term.args) == 1 and term.args[0].is_positive:
            return self.trace(h.WrightOmega(sp.expand_log(sp.log(term.args[0]))), frame)
        if isinstance(term, sp.log) and term.args[0].is_Add and sp.S.One in term.args[0].args:
            return self.trace(h.Log1p(term.args[0] - 1), frame)
        if isinstance(term, h.Indicator):
            return self._indicator(term.args[0], frame)
        if isinstance(term, h.Root | h.LargestEigenvalue):
            return self._of_matrix(term), None
        operands = term.args[:1] if isinstance(term, h.Ellipsoidal) else term.args
        if isinstance(term, h.Product) and len(shape(term)) == 1:
            operands = term.args[1:]
        traced = [self.trace(operand, frame) for operand in operands]
        value, adjoint = self._operate(term, [value for value, _ in traced])

        def pull(weight: Array, totals: Gradients) -> None:
            for i, (operand, inner) in enumerate(traced):
                if inner:
                    inner(arrays.shrink_to(adjoint(weight, i), operand), totals)

        return value, pull if adjoint and variables(term) else None

    def _symbol(self, x: Var, frame: Frame) -> Traced:
        if isinstance(x, Literal):
            return x.array[None], None
        if not x.serial:
            value = self.parameters[x]
            return arrays.dense(value) if len(x.dims) == value.ndim == 2 else value, None

        def pull(weight: Array, totals: Gradients) -> None:
            if x in totals:
                totals[x] = totals[x] + weight

        return frame.point[x], pull

    def _of_matrix(self, term: Term) -> Array:
        if isinstance(term, h.Root):
            factor = self.matrix(term)
            return factor if factor.ndim == 3 else arrays.dense(factor)
        matrix = self.matrix(term.args[0])
        return (matrix if matrix.ndim == 2 else np.linalg.eigvalsh(matrix)).max(axis=1, keepdims=True)

    def _operate(self, term: Term, x: list[Array]) -> tuple[Array, Any]:
        """The value, and the map from a weight on it to the weight on operand i."""
        kind = type(term)
        if kind in _UNARY:
            function, derivative = _UNARY[kind]
            y = function(x[0])
            return y, lambda g, i: _chain(g, derivative(x[0], y))
        if kind in _FIXED:
            return _FIXED[kind](*x), None
        if isinstance(term, h.Generated):
            return term.generate(*x), None
        if kind is h.Centred:
            return arrays.centred(x[0], np.broadcast_to(x[1], (len(x[1]), x[0].shape[1]))), None
        if isinstance(term, h.Comparison):
            return self._compare(term, *arrays.aligned(*x)), None
        return (self._reshape if hasattr(term, "dims") else self._by_entry)(term, x)

    def _compare(self, term: h.Comparison, a: Array, b: Array) -> Array:
        if isinstance(term, h.Below):
            return a < b
        # Rounding alone can break an equation, so equations are always forgiven some.
        slack = max(self.slack, 1e-9) if isinstance(term, h.Equal) else self.slack
        room = slack * (np.minimum(np.abs(a), np.abs(b)) + (slack > 1e-12))
        return (a == b) | ((np.abs(a - b) if isinstance(term, h.Equal) else a - b) <= room)

    def _by_entry(self, term: Term, x: list[Array]) -> tuple[Array, Any]:
        x = arrays.aligned(*x)
        if term.is_Add:
            y = reduce(np.add, x)
            if term.has(h.Indicator):  # outside a constraint, the other parts may be undefined or −∞
                y = np.where(np.isnan(y), np.inf, y)
            return y, lambda g, i: g
        if term.is_Mul:
            return reduce(multiply, x), lambda g, i: reduce(_chain, x[:i] + x[i + 1 :], g)
        if term.is_Pow:
            k = x[1].item() if x[1].size == 1 else x[1]
            y = (x[0] + 0.0) ** k
            return y, lambda g, i: _chain(g, y * np.log(x[0]) if i else k * x[0] ** (k - 1))
        if isinstance(term, h.Extreme):
            y = reduce(np.maximum if term.direction > 0 else np.minimum, x)
            return y, lambda g, i: g * reduce(np.logical_and, [o != y for o in x[i + 1 :]], x[i] == y)
        if isinstance(term, h.If):
            return np.where(*x), lambda g, i: g * (x[0] == (i == 1))
        if isinstance(term, h.LogAddExp):
            y = reduce(np.logaddexp, x)
            return y, lambda g, i: g * np.exp(x[i] - y)
        if isinstance(term, sp.LambertW):
            w = special.lambertw(x[0], int(x[1].item()) if len(x) > 1 else 0, tol=1e-15)
            y = np.where(np.abs(w.imag) < 1e-7, w.real, np.nan)
            return y, lambda g, i: _chain(g, 1 / (x[0] + np.exp(y)))
        raise NotNumeric(term)

    def _reshape(self, term: Term, x: list[Array]) -> tuple[Array, Any]:
        v = x[0]
        if isinstance(term, h.Sum):
            return v.sum(axis=1, keepdims=True), lambda g, i: np.broadcast_to(g, (len(g), v.shape[1]))
        if isinstance(term, h.Norm):
            y = arrays.norm(v, x[1])
            return y, lambda g, i: _chain(g, arrays.norm_gradient(v, x[1], y))
        if isinstance(term, h.Ellipsoidal):
            y, weighted = self._ellipsoidal(term, v)
            return y, lambda g, i: _chain(g, weighted / np.where(y > 0, y, 1))
        if isinstance(term, h.Largest):
            return v.max(axis=1)[:, None], lambda g, i: g * (np.arange(v.shape[1]) == v.argmax(1)[:, None])
        if isinstance(term, h.LogSumExp):
            shifted = v + np.log(x[1])
            peak = shifted.max(axis=1, keepdims=True)
            mass = np.exp(shifted - peak)
            whole = mass.sum(axis=1, keepdims=True)
            return peak + np.log(whole), lambda g, i: g / whole * mass
        if isinstance(term, h.Product):
            if len(x) == 2:
                return x[0] @ x[1], None
            matrix = self.matrix(term.args[0])
            return arrays.apply(matrix, v), lambda g, i: arrays.apply(arrays.transpose(matrix), g)
        if isinstance(term, h.Stack):
            stacked = np.stack(np.broadcast_arrays(*x), axis=1)
            return stacked if len(shape(term)) == 2 else stacked[:, :, 0], lambda g, i: g[:, i : i + 1]
        start = int(x[1].item())
        stop = start + 1 if isinstance(term, h.Entry) else max(start, int(x[2].item()))
        if isinstance(term, h.Embed):
            padded = _pad(v, start, stop, int(x[3].item()))
            return padded, lambda g, i: g[:, start:stop]
        part = v[:, start] if isinstance(term, h.Entry) and v.ndim == 3 else v[:, start:stop]
        return part, lambda g, i: _pad(g, start, stop, v.shape[1])

    def _ellipsoidal(self, term: h.Ellipsoidal, v: Array) -> tuple[Array, Array]:
        """The norm, and the matrix of its square applied to v."""
        matrix, two = self.matrix(term.args[1]), np.full((1, 1), 2)
        if isinstance(term, h.QuadNorm):
            image = arrays.apply(factor := self.matrix(h.Root(term.args[1])), v)
            return arrays.norm(image, two), arrays.apply(arrays.transpose(factor), image)
        if matrix.ndim == 2:
            return arrays.norm(multiply(v, matrix**-0.5), two), multiply(v, 1 / matrix)
        scale, values, vectors = arrays.spectrum(matrix)
        along = arrays.apply(arrays.transpose(vectors), v / scale)
        along = np.where((values <= 0) & (np.abs(along) <= 1e-9 * arrays.norm(along, two)), 0, along)
        weighted = arrays.apply(vectors, np.where(values > 0, along / values, 0)) / scale
        return arrays.norm(multiply(along, np.maximum(values, 0) ** -0.5), two), weighted

    def _indicator(self, condition: Term, frame: Frame) -> Traced:
        inner = condition.args[0] if isinstance(condition, h.Every) else condition
        if frame.walls and isinstance(inner, h.AtMost):
            excess = h.Max(inner.args[0] - inner.args[1], 0)
            return self.trace(_STEEP * (h.Largest(excess) if inner is not condition else excess), frame)
        return np.where(self.trace(condition, frame)[0], 0.0, np.inf), None

    def _search(self, term: h.Binder, frame: Frame) -> Traced:
        t = term.bound
        sign, body = (
            (1, term.args[0]) if isinstance(term, h.Minimize) else (-1, term.args[0] - term.args[2] * t)
        )
        entries: Array = np.zeros((1, self.length(shape(term)[0]) if shape(term) else 1))
        for owner in variables(term) if shape(term) else ():
            entries = entries if shape(owner) != shape(term) else frame.point[owner][:1] * 0
        if isinstance(term, h.Conjugate):
            entries = np.zeros(
                np.broadcast_shapes(entries.shape, self.trace(term.args[2], frame)[0][:1].shape)
            )
        outer = {sub: self.trace(sub, frame) for sub in _parts_without(body, t)}

        fixed: dict[Term, Traced] = {sub: (value, None) for sub, (value, _) in outer.items()}

        def at(values: Array, walls: bool = True, known: dict[Term, Traced] = outer) -> Frame:
            return Frame({**frame.point, t: values + entries}, walls, dict(known))

        def probe(values: Array) -> tuple[Array, Array]:
            return self._slope(body, at(values, True, fixed), t)

        hint = None
        for kinks in () if shape(term) else (self.trace(z, frame)[0] for z in _outcomes_above(body, t)):
            if kinks.shape[1] > _MANY_KINKS and np.isfinite(kinks).all():
                if term not in self._turns:
                    self._turns[term] = search.turning_share(probe, kinks)
                hint = search.at_kink(kinks, self._turns[term])
        found = search.minimise(probe, bool(t.is_positive), hint)
        value = self.trace(body, at(found.best, frame.walls))[0]
        if not frame.walls and np.isinf(value).any():  # the best point may lie a rounding beyond a wall
            ends = [self.trace(body, at(end, False))[0] for end in (found.low, found.high)]
            value = reduce(np.fmin, ends, value)

        def pull(weight: Array, totals: Gradients) -> None:
            # At a kink of a minimum, only the mixture whose slope in t is 0 gives a subgradient.
            ends = [(found.low, found.share), (found.high, 1 - found.share)]
            for end, share in ends if sign > 0 else [(found.best, np.ones((1, 1)))]:
                if share.any() and (inner := self.trace(body, at(end))[1]):
                    inner(sign * weight * share, totals)

        value = np.where(found.unbounded, -np.inf, np.where(np.isnan(value), np.inf, value))
        return sign * value, pull if variables(term) else None


@lru_cache(maxsize=256)
def _outcomes_above(body: Term, t: Var) -> list[Term]:
    """The vectors z in parts pos(z − t), as in cvar: the minimum is likely to be at one of their entries."""
    if body.has(h.Binder):  # a part may depend on an inner search
        return []
    parts = (z + t for ramp in body.atoms(h.Max) if sp.S.Zero in ramp.args for z in ramp.args)
    return sorted((z for z in parts if t not in symbols(z) and len(shape(z)) == 1), key=str)


def searchable(term: Term) -> bool:
    """Whether an optimisation is over numbers alone, and nested shallowly enough for a search."""
    inner = [sub for sub in term.args[0].atoms(h.Binder) if term.bound in symbols(sub)]
    equations = [sub for sub in term.args[0].atoms(h.Equal) if term.bound in symbols(sub)]
    by_number = not shape(term.bound) or (isinstance(term, h.Minimize) and bool(shape(term)))
    deep = any(shape(sub.bound) or sub.args[0].has(h.Binder) for sub in inner)
    return by_number and not equations and (not deep or term.has(h.Opaque))


def _parts_without(term: Term, t: Var) -> list[Term]:
    """The largest subterms that a search over t need not compute again."""
    if t not in symbols(term) and not term.has(h.Indicator, h.Binder):
        return [term] if variables(term) else []
    if isinstance(term, h.Binder):
        return []
    return [part for operand in term.args for part in _parts_without(operand, t)]


def _chain(weight: Array, slope: Array) -> Array:
    """A branch that is not taken has weight 0, and may be undefined."""
    product = weight * slope
    return np.where((weight == 0) | (slope == 0), 0.0, product) if np.isnan(product.sum()) else product


def _pad(x: Array, start: int, stop: int, length: int) -> Array:
    padded = np.zeros((len(x), length))
    padded[:, start:stop] = x
    return padded
