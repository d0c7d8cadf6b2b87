"""Convexity of a function of one number, proved or refuted by interval arithmetic.

The line is cut wherever a branch changes or a domain ends (see `signs`). The function is convex if its finite
pieces adjoin, f″ ≥ 0 on each, and at each joint the value is continuous and the slope does not fall. Where
one of these fails, a chord that passes under the graph is sought. With neither, the question stays open.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise, product, starmap

import numpy as np
import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.intervals import Interval, Undefined
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, split_factor, symbols, variable, variables
from crc_compiler.symbolic.calculus.assumptions import Undecided
from crc_compiler.symbolic.calculus.equations import derivative, elementary
from crc_compiler.symbolic.calculus.pieces import branch_of, switch_of
from crc_compiler.symbolic.calculus.signs import FAR, Axis, Run, split_point
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.evaluation.frame import Point
from crc_compiler.symbolic.expressions.algebra import rewrite, summands
from crc_compiler.symbolic.expressions.rational import factored

ROUNDING = 1e-12  # relative: a smaller fault may be the rounding of a parameter
_MOST_PIECES = 64
_MOST_CASES = 6  # sets of parameter values, by row and entry, that are each examined
_REACHES = (1.001, *10.0 ** -np.arange(10))  # of chords, relative to a suspect place's
_CHORD_BITS = 512
_FIRST_LOOKS = np.outer([1, 0.3, 3, 0.03, 30, 1e-3, 1e3], [1, -1]).ravel()
_X = variable("x")  # one variable for all functions lets equal ones share their derivatives and verdicts


@dataclass(frozen=True)
class Chord:
    """Three points, of which the middle one lies above the chord between the others."""

    points: tuple[float, float, float]
    row: int = 0
    entry: int = 0


@dataclass(frozen=True)
class Verdict:
    is_proved: bool
    counterexample: Chord | None = None


@dataclass(frozen=True)
class _Piece:
    low: float
    high: float
    body: Term


@dataclass(frozen=True)
class _Suspect:
    centre: float
    reach: float


def examine(body: Term, x: Var, parameters: Point) -> Verdict:
    """Whether a function of the number x is convex, in every row and entry of its parameters.

    Of many sets of values only the extreme ones are examined, which can refute it but not prove it.
    """
    if variables(body) != {x} or body.has(atoms.Binder, atoms.Opaque):
        return Verdict(False)
    body = body.xreplace({x: _X})
    used = sorted(symbols(body) & parameters.keys(), key=str)
    by_entry = not any(hasattr(part, "dims") and part.args for part in sp.preorder_traversal(body))
    cases, is_complete = _cases([parameters[s] for s in used] if by_entry else [])
    for row, entry in cases:
        if by_entry:
            numbers = [np.broadcast_to(parameters[s], _extent(parameters, used))[row, entry] for s in used]
            verdict = _examine_numbers(body, tuple(zip(used, map(float, numbers), strict=True)))
        else:
            verdict = _examine(body, Axis(_X, Evaluator(parameters).row(0)))
            is_complete = not shape(body) and all(len(parameters[s]) == 1 for s in used)
        if verdict.counterexample:
            return Verdict(False, Chord(verdict.counterexample.points, row, entry))
        is_complete = is_complete and verdict.is_proved
    return Verdict(is_complete)


def _extent(parameters: Point, used: list[Var]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(parameters[s].shape for s in used))


def _cases(values: list[np.ndarray]) -> tuple[list[tuple[int, int]], bool]:
    """The rows and entries to examine, and whether they show every set of values."""
    if not values:
        return [(0, 0)], True
    table = np.stack(np.broadcast_arrays(*values), axis=-1)
    flat = table.reshape(-1, len(values))
    picks = np.unique(flat, axis=0, return_index=True)[1]
    is_complete = len(picks) <= _MOST_CASES
    if not is_complete:
        picks = np.union1d(flat.argmin(axis=0), flat.argmax(axis=0))
    return [divmod(int(pick), table.shape[1]) for pick in picks], is_complete


@lru_cache(maxsize=1024)
def _examine_numbers(body: Term, numbers: tuple[tuple[Var, float], ...]) -> Verdict:
    return _examine(body, Axis(_X, Evaluator({s: np.full((1, 1), number) for s, number in numbers})))


def _examine(body: Term, axis: Axis) -> Verdict:
    is_proved, precise = True, Axis(_X, axis.evaluator, _CHORD_BITS)
    try:
        pieces: list[_Piece] = []
        _cut(_Piece(-FAR, FAR, body), axis, pieces)
        for suspect in _suspects(pieces, axis):
            is_proved = False
            if chord := next((chord for chord in _chords(suspect) if _refutes(chord, body, precise)), None):
                return Verdict(False, chord)
    except (Undecided, atoms.NotNumeric):
        return Verdict(False)
    return Verdict(is_proved and bool(pieces))


def _suspects(pieces: list[_Piece], axis: Axis) -> Iterator[_Suspect]:
    """The places where convexity fails or is undecided; first those that cost little to find."""
    for left, right in pairwise(pieces):
        if not _joins(left, right, axis):
            yield _between(left, right)
    for piece in pieces:
        for point in _FIRST_LOOKS[(piece.low < _FIRST_LOOKS) & (piece.high > _FIRST_LOOKS)].tolist():
            with suppress(Undefined):
                if axis.enclose(curvatures(piece.body, _X)[0], point).b < 0:
                    yield _Suspect(point, min(point - piece.low, piece.high - point, abs(point)) / 2)
                    break
    for piece in pieces:
        for run in axis.runs(curvatures(piece.body, _X), piece.low, piece.high):
            if run.sign == -1 or (run.sign is None and not run.is_point):
                yield from _within(run)


def _cut(piece: _Piece, axis: Axis, found: list[_Piece], done: tuple[Term, ...] = ()) -> None:
    """Add the smooth pieces on which the function is finite, in order."""
    if len(found) > _MOST_PIECES:
        raise Undecided
    nodes = (node for node in sp.postorder_traversal(piece.body) if node not in done)
    node = next((node for node in nodes if switch_of(node, _X) is not None), None)
    inside = split_point(piece.low, piece.high)
    if node is None:
        found += [piece] if axis.is_defined(piece.body, inside) else []
        return
    if isinstance(node, atoms.Equal):
        raise Undecided
    if not axis.is_defined(switch := switch_of(node, _X), inside):
        return
    for run in axis.runs([switch], piece.low, piece.high):
        if run.sign is not None:
            body = piece.body.xreplace({node: branch_of(node, run.sign)})
            _cut(_Piece(run.low, run.high, body), axis, found, (*done, node))
        elif not run.is_point:
            raise Undecided


@lru_cache(maxsize=1024)
def curvatures(body: Term, x: Var) -> tuple[Term, ...]:
    """f″ factored as a whole, factored by parts, and as it comes. Intervals overestimate each elsewhere."""
    parts = [derivative(derivative(elementary(part), x), x) for part in summands(body)]
    forms = (_factored(sp.Add(*parts), x), sp.Add(*(_factored(part, x) for part in parts)), sp.Add(*parts))
    return tuple(dict.fromkeys(forms))


def _factored(term: Term, x: Var) -> Term:
    """Factored, with all powers of one base as multiples of one root, so that they can cancel."""
    term = term.rewrite(sp.cosh, sp.sinh, sp.tanh, sp.exp)
    roots: dict[Term, Term] = {}
    powers = {}
    for power in term.atoms(sp.Pow):
        if x in symbols(power.base) and not power.exp.is_Integer:
            whole = sp.floor(power.exp.as_coeff_Add()[0])
            root = roots.setdefault(power.base ** (power.exp - whole), sp.Dummy())
            powers[power] = power.base**whole * root
    whole = factored(term.xreplace(powers)).xreplace({name: root for root, name in roots.items()})
    return rewrite(whole, partial(_collected, x))


def _collected(x: Var, node: Term) -> Term:
    return sp.Add(*starmap(sp.Mul, like_parts(node, x).items())) if node.is_Add else node


def like_parts(term: Term, x: Var) -> dict[Term, Term]:
    """A sum as the coefficient of each function of x. Intervals overestimate less when each stands once."""
    coefficients: dict[Term, Term] = {}
    for part in sp.Add.make_args(term):
        coefficient, function = split_factor(part, frozenset([x]))
        coefficients[function] = coefficients.get(function, 0) + coefficient
    return coefficients


def _joins(left: _Piece, right: _Piece, axis: Axis) -> bool:
    if not Run(left.high, right.low, None).is_point:
        return False

    def at_joint(term: Term) -> Interval:
        found = axis.enclose(term, left.high, right.low)
        if not found.delta < found.ctx.inf:
            raise Undefined
        return found * found.ctx.mpf([1 - ROUNDING, 1 + ROUNDING])

    try:
        before, after = (at_joint(derivative(elementary(piece.body), _X)) for piece in (left, right))
        return 0 in at_joint(left.body) - at_joint(right.body) and before.a <= after.b
    except Undefined:
        return False


def _within(run: Run) -> list[_Suspect]:
    """Places in a run: one as near to ordinary sizes as it has, and its middle."""
    ordinary = float(np.clip(0, run.low, run.high))
    room = max(abs(ordinary), 1.0)
    centres = (
        (max(run.low, ordinary - room) + min(run.high, ordinary + room)) / 2,
        split_point(run.low, run.high),
    )
    return [_Suspect(centre, min(centre - run.low, run.high - centre)) for centre in centres]


def _between(left: _Piece, right: _Piece) -> _Suspect:
    centre = (left.high + right.low) / 2
    if not Run(left.high, right.low, None).is_point:  # a hole in the domain
        return _Suspect(centre, right.low - centre)
    return _Suspect(centre, min(centre - left.low, right.high - centre, max(abs(centre), 1.0)))


def _chords(suspect: _Suspect) -> Iterator[Chord]:
    """Ever shorter ones, also to either side of the centre, which may be a jump."""
    for share, shift in product(_REACHES, (0, 0.5, -0.5)):
        reach = share * suspect.reach
        centre = suspect.centre + shift * reach
        if centre - reach < centre < centre + reach:
            yield Chord((centre - reach, centre, centre + reach))


def _refutes(chord: Chord, body: Term, axis: Axis) -> bool:
    heights = []
    for point in chord.points:
        try:
            heights.append(axis.enclose(body, point))
        except Undefined:
            heights.append(None)
    return passes_under(chord.points, heights)


def passes_under(points: tuple[float, ...], heights: list[Interval | None]) -> bool:
    """Whether the chord between the outer points lies clearly under the middle one. None is ∞."""
    left, middle, right = heights
    if left is None or right is None or middle is None:
        return left is not None and right is not None
    first, centre, last = map(left.ctx.mpf, points)
    on_chord = left + (right - left) * (centre - first) / (last - first)
    return bool((middle - on_chord).a > (ROUNDING * (abs(left) + abs(right))).b)
