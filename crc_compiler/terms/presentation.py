"""A term rearranged as a person would write it. The result is for printing only."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

import sympy as sp

from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import rewrite, summands
from crc_compiler.terms.symbols import (
    OUTCOMES,
    Shape,
    Term,
    Var,
    is_random,
    shape,
    split_factor,
    symbols,
    variables,
)


class Call(h.Head):
    """Call(name, …): a function of the language. One with no name only groups."""

    @property
    def dims(self) -> Shape:
        return shape(self.args[1]) if self.args[0].name in ("", "pos", "huber", "centred") else ()


class Branch(h.Head):
    """`then if condition else otherwise`, with no rewriting."""


class Between(h.Head):
    """Between(lower comparison, upper comparison), written as a chain."""


class Defines(h.Head):
    """`left = right`, in a sentence."""


def call(name: str, *arguments: Term) -> Term:
    return Call(sp.Symbol(name), *arguments)


def present(term: Term) -> tuple[Term, list[tuple[Term, Term]]]:
    """The term in the language's own functions, and the `where` bindings that it uses."""
    term = _rename_bound(term.replace(h.Opaque, lambda _, label: label))
    bindings: list[tuple[Term, Term]] = []
    counts = Counter(sp.preorder_traversal(term))
    for gauge in [g for g in counts if isinstance(g, h.Gauge) and variables(g) and counts[g] > 1]:
        if variables(gauge) <= variables(term) and term.has(gauge) and len(bindings) < 3:
            taken = [s.name for s in term.atoms(sp.Symbol) | gauge.atoms(sp.Symbol)]
            name = Var(free_name("uvq", taken), serial=-1)
            term = term.xreplace({gauge: name})
            bindings.append((name, rewrite(gauge, _fold)))
    return rewrite(rewrite(term, _abbreviate), _fold), bindings


def free_name(wanted: Iterable[str], taken: Iterable[str]) -> str:
    wanted, used = list(wanted), set(taken)
    numbered = (f"{wanted[0]}{i}" for i in itertools.count(1))
    return next(name for name in itertools.chain(wanted, numbered) if name not in used)


def _rename_bound(term: Term) -> Term:
    taken = {symbol.name for symbol in symbols(term)}
    names = {}
    for local in dict.fromkeys(s.bound for s in sp.preorder_traversal(term) if isinstance(s, h.Binder)):
        taken.add(name := free_name([local.name], taken))
        names[local] = Var(name, local.dims, local.serial, bool(local.is_positive))
    return term.xreplace(names)


def _abbreviate(term: Term) -> Term:
    """Rewrites that must see the original operations."""
    if isinstance(term, h.If) and isinstance(term.args[0], h.AtMost):
        (size, corner), (inside, outside) = term.args[0].args, term.args[1:]
        scale = 2 * inside / size**2
        linear = scale * corner * (size - corner / 2)
        if size.is_extended_nonnegative and not variables(scale) and sp.expand(outside - linear) == 0:
            return scale * h.Opaque(
                term / scale, call("huber", size.args[0] if isinstance(size, h.Abs) else size, corner)
            )
    if isinstance(term, h.LogAddExp) and len(term.args) == 2 and sum(term.args) == 0:
        return h.Opaque(term, sp.log(sp.cosh(term.args[0]))) + sp.log(2)
    if term.is_Pow and isinstance(term.base, h.QuadNorm) and term.exp == 2:
        return h.Opaque(term, call("quad", *term.base.args))
    if term.is_Pow and isinstance(term.base, h.Norm) and term.exp == term.base.args[1] == 2:
        return h.Opaque(term, call("E", term.base.args[0] ** 2)) if is_random(term.base.args[0]) else term
    if isinstance(term, h.Minimize) and shape(term.bound):
        return _infconv(term) or term
    return term


def _infconv(term: h.Minimize) -> Term | None:
    z, outer = term.bound, [v for v in variables(term) if v.serial > 0]
    if len(outer) != 1 or shape(outer[0]) != shape(z) or outer[0].name not in ("d", "s", "w", "X", "Q"):
        return None
    parts = summands(term.args[0])
    left = sp.Add(*(part for part in parts if outer[0] not in symbols(part)))
    right = sp.Add(*(part for part in parts if outer[0] in symbols(part))).xreplace({outer[0]: outer[0] + z})
    if z in symbols(right):
        return None
    return h.Opaque(term, call("infconv", left.xreplace({z: outer[0]}), right))


def _fold(term: Term) -> Term:
    args = term.args
    random = bool(args) and is_random(args[0])
    if term.is_Add and (limits := [p for p in args if isinstance(p, h.Indicator)]):
        rest = sp.Add(*(part for part in args if part not in limits))
        condition = _chained([limit.args[0] for limit in limits])
        if shape(condition) or (rest != 0 and not shape(rest)):
            return Branch(condition, rest, sp.oo)
        return rest + call("indicator", condition)
    if isinstance(term, h.Opaque):
        return Call(sp.Symbol(""), args[1]) if not isinstance(args[1], Call) else args[1]
    if isinstance(term, h.Max) and len(args) == 2 and args[1] == 0:
        return call("pos", args[0])
    if isinstance(term, h.Norm):
        if random and args[1] != sp.oo:
            return call("E", h.Abs(args[0]) ** args[1]) ** (1 / args[1])
        return call("worst", h.Abs(args[0])) if random else call("norm", *args[: 1 if args[1] == 2 else 2])
    if isinstance(term, h.Centred) and not shape(args[1]):
        return call("centred", args[0])
    if isinstance(term, h.LogSumExp):
        return sp.log(call("E" if random else "sum", args[1] * sp.exp(args[0])))
    if isinstance(term, h.Sum) and args[1] != OUTCOMES:
        factor, rest = split_factor(args[0], variables(args[0]))
        return call("dot", factor, rest) if isinstance(rest, Var) and shape(factor) else term
    if isinstance(term, h.Conjugate):
        pairing = call("E", args[1] * args[2]) if is_random(args[1]) else call("dot", args[2], args[1])
        return -h.Minimize(
            Call(sp.Symbol(""), args[0]) - (pairing if shape(args[1]) else args[2] * args[1]), args[1]
        )
    return term


def _chained(conditions: list[Term]) -> Term:
    """Join the conditions with `and`, a lower and an upper bound on one thing as a chain."""
    whole = [c for c in conditions if isinstance(c, h.Every)]
    parts = sorted((c.args[0] if c in whole else c for c in conditions), key=lambda c: isinstance(c, h.Equal))
    for low, high in itertools.permutations([c for c in parts if isinstance(c, h.AtMost | h.Below)], 2):
        if low in parts and high in parts and low.args[1] == high.args[0] and variables(low.args[1]):
            parts[parts.index(low)] = Between(low, high)
            parts.remove(high)
    joined = h.Both(*parts)
    return h.Every(joined, evaluate=False) if whole else joined
