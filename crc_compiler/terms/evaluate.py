"""Values and subgradients of terms with numpy, for many rows at once. No source code is generated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
import sympy as sp
from scipy import sparse

from crc_compiler import arrays, atoms
from crc_compiler.arrays import Array, multiply
from crc_compiler.atoms import NotNumeric
from crc_compiler.atoms.symbols import Literal, Term, Var, shape, subterms, symbols, variables
from crc_compiler.errors import SolveError
from crc_compiler.terms import search
from crc_compiler.terms.domains import violation

Point = Mapping[Var, Array]
Gradients = dict[Var, Array]
Pull = Callable[[Array, Gradients], None]  # adds a weighted subgradient to the totals
Traced = tuple[Array, Pull | None]

_MANY_KINKS = 200
_STAY_SPARSE = (
    "error bars stay sparse if they are 0 where the table is, as 0.1 * abs(row.x), and the discount is a box "
    "or a function of their ellipsoid"
)
_FLAT = (atoms.Comparison, atoms.Both, atoms.Every, atoms.Indicator)  # they pass no gradient on


class Unbracketed(SolveError):
    """An optimisation inside a term ended with no point and bound that meet, and with no ray."""


@dataclass
class Frame:
    """The variables' values, and what has been computed from them."""

    point: Point
    known: dict[Term, Traced] = field(default_factory=dict)


class Evaluator:
    """Evaluates terms at fixed parameters; `slack` is the rounding that a condition forgives."""

    def __init__(self, parameters: Point, slack: float = 1e-15):
        self.parameters, self.slack = parameters, slack
        self._constants = Frame({})
        self._matrices: dict[Term, Array] = {}
        self._turns: dict[Term, float] = {}

    def at(self, parameters: Point) -> Self:
        """An evaluator for other rows' values, which keeps what was computed without any of those."""
        found = type(self)(parameters, self.slack)
        changed = {symbol for symbol, value in parameters.items() if value is not self.parameters.get(symbol)}
        found._constants.known = {t: v for t, v in self._constants.known.items() if not symbols(t) & changed}
        found._turns = self._turns  # only a hint
        return found

    def value(self, term: Term, point: Point | None = None) -> Array:
        with np.errstate(all="ignore"):
            return self.trace(term, Frame(point or {}))[0]

    def thin(self, term: Term) -> Any:
        """A constant's value. It is sparse if made by entry from sparse vectors, and 0 where they are."""
        used = {s: self.parameters[s] for s in symbols(term) & self.parameters.keys()}
        stored = [s for s, value in used.items() if sparse.issparse(value)]
        by_entry = all(part in used or not hasattr(part, "dims") for part in subterms(term))
        if not stored or not by_entry or term.xreplace(dict.fromkeys(stored, sp.S.Zero)) != 0:
            return self.value(term)
        pattern = sparse.coo_array(sum(abs(used[s]) for s in stored))
        cells = {
            s: (value if s in stored else np.broadcast_to(value, pattern.shape))[pattern.coords][None]
            for s, value in used.items()
        }
        return sparse.csr_array((Evaluator(cells).value(term)[0], pattern.coords), pattern.shape)

    def gradient(self, term: Term, point: Point, x: Var) -> tuple[Array, Array]:
        """The value, which is ∞ where the term is undefined, and a subgradient in `x`."""
        value, (slope,) = self.gradients(term, point, [x])
        return value, slope

    def gradients(self, term: Term, point: Point, wanted: Sequence[Var]) -> tuple[Array, list[Array]]:
        """Like `gradient`, in several variables at once."""
        with np.errstate(all="ignore"):
            value, *slopes = self._slope(term, Frame(point), *wanted)
        return np.where(np.isnan(value), np.inf, value), slopes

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
        if isinstance(term, atoms.Diag):
            return self.value(term.args[0])
        if isinstance(term, atoms.Root | atoms.Transpose):
            return (arrays.root if isinstance(term, atoms.Root) else arrays.transpose)(
                self.matrix(term.args[0])
            )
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
        """An optimisation that no search in one variable settles, which needs a solver."""
        raise NotNumeric(term)

    def _slope(self, term: Term, frame: Frame, *wanted: Var) -> Any:
        """The value, and then a subgradient in each variable."""
        value, pull = self.trace(term, frame)
        totals: Gradients = {x: np.zeros((len(value), frame.point[x].shape[1])) for x in wanted}
        if pull:
            pull(np.ones_like(value), totals)
        return value, *totals.values()

    def _compute(self, term: Term, frame: Frame) -> Traced:
        if isinstance(term, Var):
            return self._symbol(term, frame)
        if not term.args:
            if not (term.is_extended_real or term in (sp.nan, sp.zoo)):
                raise NotNumeric(term)
            return np.full((1, 1), np.inf if term is sp.zoo else float(term)), None
        if isinstance(term, atoms.Binder):
            return (searchable(term) and self._search(term, frame)) or self.solve(term, frame)
        if isinstance(term, atoms.Compact):
            return self.matrix(term.args[0]), None
        if (stable := _stable_or_none(term)) is not None:
            return self.trace(stable, frame)
        atom = atoms.atom_of(term)
        traced = [self.trace(operand, frame) for operand in atom.operands(term)]
        x = [value for value, _ in traced]
        if not hasattr(term, "dims"):
            x = arrays.aligned(*x)
        y = atom.value(*x, self.slack) if isinstance(term, atoms.Comparison) else atom.value(*x)
        if term.is_Add and _is_constrained(term):  # outside, the other parts may be undefined or −∞
            y = np.where(np.isnan(y), np.inf, y)

        def pull(weight: Array, totals: Gradients) -> None:
            for i, (operand, inner) in enumerate(traced):
                if inner:
                    inner(arrays.shrink_to(atom.adjoint(weight, i, y, *x), operand), totals)

        return y, pull if variables(term) and not isinstance(term, _FLAT) else None

    def _symbol(self, x: Var, frame: Frame) -> Traced:
        if isinstance(x, Literal):
            return x.array[None], None
        if not x.serial:
            value = arrays.filled(self.parameters[x], _STAY_SPARSE)
            return arrays.dense(value) if len(x.dims) == value.ndim == 2 else value, None

        def pull(weight: Array, totals: Gradients) -> None:
            if x in totals:
                totals[x] = totals[x] + weight

        return frame.point[x], pull

    def _search(self, term: atoms.Binder, frame: Frame) -> Traced | None:
        """The optimum over one number, for each row and entry; None if any of them is not bracketed."""
        t, is_minimum = term.bound, isinstance(term, atoms.Minimize)
        sign, body = (1, term.args[0]) if is_minimum else (-1, term.args[0] - term.args[2] * t)
        entries = self._entries(term, frame)
        outer = {sub: self.trace(sub, frame) for sub in _parts_without(body, t)}
        fixed: dict[Term, Traced] = {sub: (value, None) for sub, (value, _) in outer.items()}
        excess = violation(body)

        def at(values: Array, known: dict[Term, Traced] = outer) -> Frame:
            return Frame({**frame.point, t: values + entries}, dict(known))

        def probe(values: Array) -> tuple[Array, Array]:
            return self._slope(body, at(values, fixed), t)

        def cut(values: Array) -> tuple[Array, Array]:
            return self._slope(excess, at(values, fixed), t)

        hint = None if shape(term) else self._hint(term, body, frame, probe)
        found = search.minimise(probe, bool(t.is_positive), hint, None if excess is None else cut)
        if found.unsure.any() or (is_minimum and variables(term) and found.blind.any()):
            return None

        def pull(weight: Array, totals: Gradients) -> None:
            # At a kink or a constraint, only the mixture whose slope in t is 0 gives a subgradient.
            mixture = [
                (body, found.low, found.share),
                (body, found.high, 1 - found.share),
                (excess, found.cut, found.multiplier),
            ]
            for part, point, share in mixture if is_minimum else [(body, found.best, np.ones((1, 1)))]:
                if share.any() and (inner := self.trace(part, at(point))[1]):
                    inner(sign * weight * share, totals)

        value = self.trace(body, at(found.best))[0]
        value = np.where(found.unbounded, -np.inf, np.where(found.empty, np.inf, value))
        return sign * value, pull if variables(term) else None

    def _entries(self, term: atoms.Binder, frame: Frame) -> Array:
        """A row of zeros, one for each search that a row needs."""
        if not shape(term):
            return np.zeros((1, 1))
        owners = [frame.point[owner] for owner in variables(term) if shape(owner) == shape(term)]
        if isinstance(term, atoms.Conjugate) and shape(term.args[2]):
            owners.append(self.trace(term.args[2], frame)[0])
        return np.zeros((1, owners[-1].shape[1] if owners else self.length(shape(term)[0])))

    def _hint(self, term: atoms.Binder, body: Term, frame: Frame, probe: search.Probe) -> search.Hint | None:
        for outcomes in _outcomes_above(body, term.bound):
            kinks = self.trace(outcomes, frame)[0]
            if kinks.shape[1] > _MANY_KINKS and np.isfinite(kinks).all():
                if term not in self._turns:
                    self._turns[term] = search.turning_share(probe, kinks)
                return search.at_kink(kinks, self._turns[term])
        return None


@lru_cache(maxsize=20_000)
def _stable_or_none(term: Term) -> Term:
    stable = atoms.atom_of(term).stable(term)
    return None if stable is term else stable


@lru_cache(maxsize=20_000)
def _is_constrained(term: Term) -> bool:
    return bool(term.has(atoms.Indicator))


@lru_cache(maxsize=256)
def _outcomes_above(body: Term, t: Var) -> list[Term]:
    """The vectors z in parts pos(z − t), as in cvar: the minimum is likely to be at one of their entries."""
    if body.has(atoms.Binder):  # a part may depend on an inner search
        return []
    parts = (z + t for ramp in body.atoms(atoms.Max) if sp.S.Zero in ramp.args for z in ramp.args)
    return sorted((z for z in parts if t not in symbols(z) and len(shape(z)) == 1), key=str)


@lru_cache(maxsize=4096)
def searchable(term: Term) -> bool:
    """Whether an optimisation is over numbers alone, and nested shallowly enough for a search."""
    inner = [sub for sub in term.args[0].atoms(atoms.Binder) if term.bound in symbols(sub)]
    equations = [sub for sub in term.args[0].atoms(atoms.Equal) if term.bound in symbols(sub)]
    by_number = not shape(term.bound)
    deep = any(shape(sub.bound) or sub.args[0].has(atoms.Binder) for sub in inner)
    return by_number and not equations and (not deep or term.has(atoms.Opaque))


def _parts_without(term: Term, t: Var) -> list[Term]:
    """The largest subterms that a search over t need not compute again."""
    if t not in symbols(term):
        return [term] if variables(term) else []
    if isinstance(term, atoms.Binder):
        return []
    return [part for operand in term.args for part in _parts_without(operand, t)]
