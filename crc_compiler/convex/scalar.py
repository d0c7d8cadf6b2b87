"""The conjugate of a function of one number: kinks become linear stretches, and derivatives are inverted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.budget import within_budget
from crc_compiler.convex.equations import derivative, elementary, grid, roots, solutions
from crc_compiler.convex.pieces import Piece, Pieces
from crc_compiler.convex.steps import Log
from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import rewrite
from crc_compiler.terms.recognise import recognise
from crc_compiler.terms.symbols import Term, Var, symbols


def conjugate_pieces(f: Pieces, s: Var, log: Log, least_slope: Term = -sp.oo) -> Pieces:
    """f* for slopes from `least_slope` up."""
    x, assume = f.x, f.assume
    parts: list[Piece] = []
    reached = least_slope

    def corner(at: Term, value: Term, slope: Term) -> None:
        nonlocal reached
        if assume.compare(slope, reached) > 0:
            parts.append(Piece(reached, slope, at * s - value))
            log.add(
                "For {} the supremum is at {}, a kink or an end",
                _range(parts[-1], s),
                log.equation(x, at),
                gives=parts[-1].body,
            )
            reached = slope

    for piece in (part for whole in f.parts for part in _one_signed(f, whole)):
        if piece.low == piece.high:
            break
        first, last = f.slope(piece, 0), f.slope(piece, 1)
        if piece.low.is_infinite:
            reached = first
        else:
            corner(piece.low, f.value(piece, 0), first)
        if not f.is_linear(piece):
            if assume.compare(last, first) <= 0:
                raise Undecided
            best, body = _stationary(f, piece, s)
            parts.append(Piece(first, last, body))
            slope = log.equation(s, derivative(piece.body, x))
            log.add(
                "For {}, solving {} gives {}", _range(parts[-1], s), slope, log.equation(x, best), gives=body
            )
            reached = last
    end = f.parts[-1]
    if not end.high.is_infinite:
        corner(end.high, end.body if end.low == end.high else f.value(end, 1), sp.oo)
    elif not reached.is_infinite:
        log.add("The slope never exceeds {}, so beyond it the supremum is infinite.", reached)
    if not parts:  # f is affine
        parts.append(Piece(reached, reached, -end.body.xreplace({x: sp.S.Zero})))
    return Pieces(s, tuple(parts), assume)


def _one_signed(f: Pieces, piece: Piece) -> list[Piece]:
    """An odd power has a different inverse on each side of 0, so cut the piece there."""
    slope = derivative(piece.body, f.x)
    if not any(power.exp.is_odd and power.exp > 1 and f.x in symbols(power) for power in slope.atoms(sp.Pow)):
        return [piece]
    ends = [piece.low, *roots(slope, f.x, piece.low, piece.high, f.assume), piece.high]
    return [replace(piece, low=low, high=high) for low, high in pairwise(ends)]


def _range(piece: Piece, s: Var) -> Term:
    bounds = h.Both(h.AtMost(piece.low, s), h.AtMost(s, piece.high))
    return sp.Symbol(f"all {s.name}") if bounds == h.TRUE else bounds


def _stationary(f: Pieces, piece: Piece, s: Var) -> tuple[Term, Term]:
    """The x at which the piece has slope s, and s·x − f(x) there."""
    x, assume = f.x, f.assume
    slope = derivative(piece.body, x)
    points = grid(assume.number(piece.low), assume.number(piece.high), 41)
    points = (
        points[np.argsort(np.abs(np.log(np.abs(points) + 1e-9)))[:9]]
        if np.ptp(points) > 1e6
        else points[17:24]
    )
    slopes = assume.along(slope, x, points)
    points, slopes = points[np.isfinite(slopes)], slopes[np.isfinite(slopes)]
    if len(points) < 3:
        raise Undecided
    # Where the slopes have one sign, sympy can simplify roots and powers of them.
    ends = [assume.number(f.slope(piece, end)) for end in (0, 1)]
    sign = 1 if ends[0] >= 0 else -1 if ends[1] <= 0 else 0
    y = Var(s.name, serial=-2, positive=bool(sign))
    back = {y: (sign or 1) * s}
    every_point = grid(assume.number(piece.low), assume.number(piece.high), 61)
    every_slope, every_value = (assume.along(term, x, every_point) for term in (slope, piece.body))
    with np.errstate(all="ignore"):
        clear = np.min(
            [np.abs(every_slope - end) / (abs(end) + 1e-300) for end in ends if np.isfinite(end)] or [1],
            axis=0,
        )
        fair = (
            (clear > 1e-5)
            & (np.abs(every_slope) < 3e3 * max(1, np.median(np.abs(slopes))))
            & np.isfinite(every_value)
        )
    every_point, every_slope, every_value = every_point[fair], every_slope[fair], every_value[fair]
    room = 2e-9 * (np.abs(every_slope * every_point) + np.abs(every_value)) + 1e-11
    reached = [
        end
        for end, at in zip(ends, (piece.low, piece.high), strict=True)
        if np.isfinite(end) and not at.is_infinite
    ]
    anchors = np.array(reached + [0.0] * (ends[0] < 0 < ends[1]))

    for best in solutions(slope, x, (sign or 1) * y):
        if (
            np.isclose(assume.along(best.xreplace(back), s, slopes), points, rtol=1e-5, atol=1e-11).mean()
            > 0.7
        ):
            raw = (sign or 1) * y * best - elementary(piece.body).xreplace({x: best})
            at = {y: float(np.median(slopes)) * (sign or 1)}
            if x not in symbols(
                power := sp.powsimp(x * slope / piece.body) if piece.body.is_Mul or piece.body.is_Pow else x
            ):
                # For a power, s·x is that power times f(x).
                raw = sp.factor(power - 1) * sp.powdenest(piece.body.xreplace({x: best}), force=bool(sign))
            raw = raw.replace(sp.Abs, lambda x, at=at: x * _sign_at(x, at, assume))
            forms = [recognise(form) for form in _spellings(raw, y, at, assume)]
            forms = [form.xreplace(back) for form in forms]
            for form in sorted(
                forms, key=lambda form: (sum(1 for _ in sp.preorder_traversal(form)), str(form))
            ):
                # A right formula may still lose its digits, or be 0/0 at 0; then it is of no use.
                found = assume.along(form, s, every_slope)
                accurate = np.abs(found - (every_slope * every_point - every_value)) <= room
                if accurate.all() and np.isfinite(assume.along(form, s, anchors)).all():
                    return best.xreplace(back), form
    raise Undecided


def _spellings(raw: Term, y: Var, at: dict[Var, float], assume: Assumptions) -> Iterator[Term]:
    """Equal ways to write a result, of which the shortest is kept."""
    if raw.is_polynomial(y):
        factored = sp.factor(raw)
        one_power = not factored.as_independent(y, as_Add=False)[1].is_Mul
        yield factored if one_power else sp.collect(sp.expand(raw), y, sp.factor)
        return
    yield raw

    def merged_powers() -> list[Term]:
        merged = sp.powsimp(sp.expand_power_base(sp.powdenest(raw, force=True), force=True))
        return [
            merged,
            sp.factor_terms(rewrite(merged, lambda t: t.base ** sp.factor(t.exp) if t.is_Pow else t)),
        ]

    def rationalised() -> list[Term]:
        """With its one square root as the variable, a result is often rational."""
        split = rewrite(
            raw,
            lambda t: (
                _split_factors(t.base, at, assume, lambda b, k: b ** (k * t.exp), sp.Mul)
                if _is_root(t, y)
                else t
            ),
        )
        if not raw.has(sp.log) and any(symbols(p.exp) for p in raw.atoms(sp.Pow)):
            return []
        radicands = sorted(
            {root.base for root in split.atoms(sp.Pow) if _is_root(root, y)}, key=sp.default_sort_key
        )
        q, inner = sp.Dummy("q", positive=True), sp.expand(sp.Mul(*radicands))
        if not inner.is_polynomial(y) or inner in (1, y):
            return [_sum_of_logs(raw, at, assume)]
        first, others = radicands[0], sp.sqrt(sp.Mul(*radicands[1:]))
        moved = rewrite(
            split, lambda t: (q / others) ** (2 * t.exp) if _is_root(t, y) and t.base == first else t
        )
        moved = moved.xreplace({y: solutions(inner, y, q**2)[0]})
        plain = _sum_of_logs(moved, {q: np.sqrt(assume.number(inner.xreplace(at)))}, assume)
        return [form.xreplace({q: sp.sqrt(inner)}) for form in (plain, sp.expand(plain))]

    def without_fractions() -> list[Term]:
        if not raw.has(sp.log, sp.sinh):
            return []
        inverted = raw.replace(sp.asinh, lambda t: t.args[0] if isinstance(t, sp.sinh) else sp.asinh(t))
        inverted = inverted.xreplace({sp.sqrt(sp.sinh(y) ** 2 + 1): sp.cosh(y)})
        return [
            inverted,
            sp.Add(*map(sp.radsimp, sp.Add.make_args(inverted.rewrite(sp.sinh, sp.exp)))).expand(log=False),
        ]

    def without_exp_lambert() -> list[Term]:
        """exp(W(z)) is z / W(z), and the exponentials that cancel can then not overflow."""
        w, name = next(iter(raw.atoms(sp.LambertW))), sp.Dummy()

        def rule(node: Term) -> Term:
            k = node.args[0].coeff(name) if isinstance(node, sp.exp) else 0
            return sp.exp(node.args[0] - k * name) * (w.args[0] / name) ** k if k else node

        plain = sp.powsimp(sp.expand(rewrite(sp.expand(raw.xreplace({w: name})), rule)))
        return [sp.collect(plain, name).xreplace({name: w})]

    for attempt in (
        (without_exp_lambert,) if raw.has(sp.LambertW) else (merged_powers, rationalised, without_fractions)
    ):
        yield from within_budget(attempt, 150_000) or []


def _sign_at(term: Term, at: dict[Var, float], assume: Assumptions) -> int:
    return -1 if assume.number(sp.S(term.xreplace(at))) < 0 else 1


def _is_root(term: Term, y: Var) -> bool:
    return bool(term.is_Pow and term.exp.is_Rational and term.exp.q == 2 and term.has(y))


def _split_factors(term: Term, at: dict[Var, float], assume: Assumptions, each: Any, join: Any) -> Term:
    """A root or logarithm of a positive term, from those of its factors, each made positive."""
    powers = (factor.as_base_exp() for factor in sp.Mul.make_args(sp.factor(term)))
    return join(*(each(base * _sign_at(base, at, assume), k) for base, k in powers))


def _sum_of_logs(term: Term, at: dict[Var, float], assume: Assumptions) -> Term:
    """The term as a rational part plus multiples of logarithms of simple positive factors."""

    def split(node: Term) -> Term:
        varying = isinstance(node, sp.log) and node.has(*at)
        return (
            _split_factors(node.args[0], at, assume, lambda b, k: k * sp.log(b), sp.Add) if varying else node
        )

    term = rewrite(term, split)
    names = {log: sp.Dummy() for log in sorted(term.atoms(sp.log), key=sp.default_sort_key)}
    linear = term.xreplace(names)
    multiples = [sp.factor(linear.diff(name)) * log for log, name in names.items()]
    rest = linear.xreplace(dict.fromkeys(names.values(), sp.S.Zero))
    return sp.Add(*multiples) + min(sp.factor(rest), sp.expand(sp.factor(rest)), key=sp.count_ops)
