"""A regularizer whose parameter is at an edge, such as 0 or ∞, in some rows or classes only.

The formula for ordinary values need not hold there, so the edge gets its own derivation g₀. Since every
regularizer is 0 at 0, one term serves all rows: with m = 1 at the edge and 0 elsewhere,

    g(s) = g₀(m·s) + g₁((1 − m)·s).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from crc_compiler.derivation.cases import Bound, Case
from crc_compiler.derivation.derivations import derive
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms import masks
from crc_compiler.symbolic.atoms.symbols import Term, Var, exact, symbols
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.evaluator import Evaluator

Derived = tuple[Convex, Bound[Any]]


def by_cases(at: Callable[[Values], Derived], spec: CheckedSpec, values: Values) -> Derived:
    """g and its values, from a derivation for each case that occurs."""
    varying = [
        s for s in spec.regularizer_inputs if not s.dims and np.any(values[s.name] != values[s.name][0])
    ]
    stated = [part for term in derive(spec).chains.terms for part in term.atoms(atoms.Comparison)]
    edges = [(p, edge) for p in varying for edge in (0.0, np.inf) if edge in values[p.name]]
    edges += _ties(varying, [part.args for part in stated], values)
    if not edges:
        g, bound = at(values)
        edges += _ties(varying, [(c.left, c.right) for c in bound.case.conditions], values)
        if not edges:
            return g, bound
    p, edge = edges[0]
    own = values[p.name]
    ordinary = float(own[own != edge][0])
    rest = np.where(own == edge, ordinary, own)
    rest = rest[:1] if np.all(rest == ordinary) else rest
    at_edge = by_cases(at, spec, values | {p.name: np.full((1, 1), edge)})[0]
    elsewhere, bound = by_cases(at, spec, values | {p.name: rest})
    if np.isfinite(edge) and _holds_at_edge(at_edge, elsewhere, p, exact(edge)):
        return elsewhere, replace(bound, values=values)
    return _joined(at_edge, elsewhere, p, exact(edge), exact(ordinary), values)


def _ties(varying: list[Var], sides: list[tuple[Term, ...]], values: Values) -> Iterator[tuple[Var, float]]:
    """The values of a parameter at which two terms in it, and in shared numbers, are equal."""
    for left, right in sides:
        named = {symbol: values.get(symbol.name) for symbol in symbols(left) | symbols(right)}
        own = [p for p in varying if any(symbol.name == p.name for symbol in named)]
        if len(own) == 1 and not any(
            symbol.serial or symbol.dims or v is None for symbol, v in named.items()
        ):
            evaluator = Evaluator(named)  # type: ignore[arg-type]
            is_tied = evaluator.value(left) == evaluator.value(right)
            yield from ((own[0], float(tie)) for tie in values[own[0].name][is_tied][:1])


def _joined(
    at_edge: Convex, elsewhere: Convex, p: Var, edge: Term, ordinary: Term, values: Values
) -> Derived:
    s = elsewhere.x

    def joined(first: Term, second: Term) -> Term:
        first = first.xreplace({at_edge.x: masks.At(p, edge) * s} | dict.fromkeys(_named(p, first), edge))
        others = {symbol: masks.Except(symbol, edge, ordinary) for symbol in _named(p, second)}
        return first + second.xreplace({s: masks.Off(p, edge) * s} | others)

    definitions = ((g.definitions or (g.term,))[0] for g in (at_edge, elsewhere))
    return _bound(joined(at_edge.term, elsewhere.term), s, (joined(*definitions),), values)


def _bound(term: Term, s: Var, equals: tuple[Term, ...], values: Values) -> Derived:
    used = symbols(term).union(*map(symbols, equals))
    case = Case({symbol: symbol for symbol in used if symbol.name in values and not symbol.serial}, values)
    g = Convex(term, s, case, equals=equals)
    return g, Bound(g, case, values)


def _named(p: Var, term: Term) -> list[Var]:
    """The symbols that stand for p, whatever sign a case gave them."""
    return [symbol for symbol in symbols(term) if symbol.name == p.name and not symbol.serial]


def _holds_at_edge(at_edge: Convex, elsewhere: Convex, p: Var, edge: Term) -> bool:
    """Whether the ordinary formula gives the edge's, as r·‖s‖ does at r = 0."""
    substituted = elsewhere.term.xreplace(dict.fromkeys(_named(p, elsewhere.term), edge))
    return bool(_named(p, elsewhere.term)) and substituted == at_edge.term.xreplace({at_edge.x: elsewhere.x})
