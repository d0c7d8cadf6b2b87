"""The forms that the conjugate rules look for."""

from __future__ import annotations

from dataclasses import dataclass

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import (
    OUTCOMES,
    Term,
    Var,
    shape,
    split_factor,
    subterms,
    symbols,
    variable,
    variables,
)
from crc_compiler.symbolic.calculus.assumptions import Assumptions
from crc_compiler.symbolic.expressions.algebra import is_affine, leaves, rewrite, summands
from crc_compiler.symbolic.expressions.complexity import complexity, ordered
from crc_compiler.symbolic.expressions.domains import limits_of, without_limits
from crc_compiler.symbolic.expressions.recognise import as_power_of_norm, recognise

_MOST_SCALES = 8  # of x, that are tried


@dataclass(frozen=True)
class Profile:
    """The function `profile` of r = `gauge`."""

    profile: Term
    r: Var
    gauge: Term


def as_profile(f: Term, x: Var, sums_too: bool = False) -> Profile | None:
    """f as a function of one norm. A plain sum of powers is left to the rule for sums, unless asked for."""
    if sums_too or not any(isinstance(split_factor(p, variables(p))[1], atoms.Sum) for p in summands(f)):
        f = rewrite(f, lambda t: (isinstance(t, atoms.Sum) and x in symbols(t) and as_power_of_norm(t)) or t)
    gauges = [t for t in subterms(f) if isinstance(t, atoms.Gauge) and variables(t) == {x}]
    r = variable("r")
    if gauges and x not in symbols(profile := f.xreplace({gauges[0]: r})) and not shape(profile):
        return Profile(profile, r, gauges[0])
    return None


@dataclass(frozen=True)
class Rescaled:
    """The function outer·core(inner·x), for two positive numbers."""

    outer: Term
    core: Term
    inner: Term


def as_rescaled(f: Term, x: Var) -> Rescaled | None:
    """f with the scales of its value and of x taken out, if it has any."""
    cores = {sp.S.One: f}
    for product in ordered(t for t in subterms(f) if t.is_Mul and x in symbols(t)):
        factors = ordered(sp.Mul.make_args(_positive_factor(product)))
        for scale in (sp.Mul(*factors), *factors):
            if scale not in cores and len(cores) <= _MOST_SCALES:
                cores[scale] = recognise(f.xreplace({x: x / scale}))
    inner = min(cores, key=lambda scale: complexity(cores[scale]))
    finite = without_limits(cores[inner])
    outer = _positive_factor(finite) if variables(finite) else sp.S.One
    if outer == inner == 1:
        return None
    return Rescaled(outer, finite / outer + (cores[inner] - finite), inner)


def _positive_factor(term: Term) -> Term:
    factors = sp.Mul.make_args(term)
    return sp.Mul(*(f for f in factors if f.is_positive and not variables(f) and not shape(f)))


def dual_gauge(gauge: Term, x: Var, y: Term, assume: Assumptions) -> Term | None:
    scale, argument = split_factor(gauge.args[0], frozenset([x]))
    if argument != x:
        return None
    if isinstance(gauge, atoms.Ellipsoidal):
        return (atoms.QuadNorm if isinstance(gauge, atoms.Mahalanobis) else atoms.Mahalanobis)(
            y / scale, gauge.args[1]
        )
    p = gauge.args[1]
    if p == sp.oo:
        return atoms.Norm(y / scale, 1)
    if (side := assume.compare(p, 1)) < 0:
        return None
    return atoms.Norm(y / scale, sp.factor(p / (p - 1)) if side else sp.oo)


def as_entry_function(f: Term, x: Var, entry: Var) -> Term | None:
    """φ, if f is Σ φ(xᵢ)."""
    bodies = []
    for part in summands(f):
        factor, rest = split_factor(part, variables(part))
        base, power = rest.as_base_exp()
        if isinstance(rest, atoms.Sum):
            bodies.append(factor * rest.args[0])
        elif isinstance(base, atoms.Norm) and base.args[1] == power:
            bodies.append(factor * atoms.Abs(base.args[0]) ** power)
        elif isinstance(rest, atoms.Indicator) and isinstance(condition := rest.args[0], atoms.Every):
            bodies.append(atoms.Indicator(condition.args[0]))
        elif isinstance(rest, atoms.Indicator) and isinstance(condition, atoms.AtMost):
            scale, size = split_factor(condition.args[0], variables(condition))
            if not scale.is_positive or not (isinstance(size, atoms.Largest) or size.args[1:] == (sp.oo,)):
                return None
            inner = size.args[0] if isinstance(size, atoms.Largest) else atoms.Abs(size.args[0])
            bodies.append(atoms.Indicator(atoms.AtMost(scale * inner, condition.args[1])))
        else:
            return None
    body = sp.Add(*bodies)
    return body.xreplace({x: entry}) if leaves(body) == [x] else None


def summed(body: Term, length: Term) -> Term:
    """Σ body, part by part if every part is then a norm or linear."""
    parts = [recognise(atoms.Sum(part, length)) for part in summands(body)]
    plain = all(is_affine(part) or not any(variables(s) for s in part.atoms(atoms.Sum)) for part in parts)
    return sp.Add(*parts) if plain and length != OUTCOMES else atoms.Sum(body, length)


def as_sum_by_entry(condition: Term) -> Term:
    """A function that is at most 0 where the condition holds; a norm's ball is stated by its power."""
    size, radius = condition.args
    power = (
        size.args[1] if isinstance(size, atoms.Norm) and size.args[1].is_finite and radius.is_positive else 1
    )
    return size**power - radius**power


def sublevel_set(f: Term) -> Term:
    limits = sp.Add(*limits_of(f))
    constant = sp.Add(*(part for part in summands(f) if not variables(part)))
    return limits + atoms.Indicator(atoms.AtMost(sp.Add(*summands(f)) - limits - constant, -constant))


def ignores_signs(f: Term, x: Var) -> bool:
    """Whether f plainly depends on the sizes of x's entries alone."""

    def hide(node: Term) -> Term:
        even = isinstance(node, atoms.Abs | atoms.Norm) or (node.is_Pow and node.exp.is_even)
        core = split_factor(node.args[0], frozenset([x]))[1] if even else None
        return sp.Dummy() if core is not None and (core == x or is_selection(core, x)) else node

    return not rewrite(f, hide).has(x)


def one_norm_weights(part: Term, x: Var) -> Term | None:
    factor, rest = split_factor(part, frozenset([x]))
    if isinstance(rest, atoms.Norm) and rest.args[1] == 1 and factor.is_positive:
        scale, core = split_factor(rest.args[0], frozenset([x]))
        return factor * atoms.Abs(scale) if core == x else None
    return None


def is_selection(term: Term, x: Var) -> bool:
    if isinstance(term, atoms.Stack):
        return len(set(term.args)) == len(term.args) and all(
            isinstance(p, atoms.Entry) and is_selection(p, x) for p in term.args
        )
    return isinstance(term, atoms.Entry | atoms.Slice) and term.args[0] == x and term.args[1].is_Integer


def as_blocks(f: Term, x: Var) -> tuple[list[tuple[Term, Var, Term]], list[Term]] | None:
    """f as a sum of functions of disjoint selections of x, and the stretches of x that it does not use."""
    groups: dict[Term, Term] = {}
    for part in summands(f):
        chosen = next((t for t in subterms(part) if is_selection(t, x)), None)
        if chosen is None or x in symbols(part.xreplace({chosen: variable("z", shape(chosen))})):
            return None
        groups[chosen] = groups.get(chosen, 0) + part
    runs = [
        run for chosen in groups for run in (chosen.args if isinstance(chosen, atoms.Stack) else [chosen])
    ]
    unused, reached = [], sp.S.Zero
    for start, stop in sorted(
        ((r.args[1], r.args[2] if shape(r) else r.args[1] + 1) for r in runs), key=lambda r: r[0]
    ):
        if not reached.is_Integer or start < reached:
            return None
        unused += [atoms.Slice(x, reached, start)] if start > reached else []
        reached = stop
    unused += [atoms.Slice(x, reached, x.dims[0])] if reached != x.dims[0] else []
    blocks = [
        (z := variable("z", shape(chosen)), part.xreplace({chosen: z}), chosen)
        for chosen, part in groups.items()
    ]
    return [(body, z, chosen) for z, body, chosen in blocks], unused


def grouped(parts: list[Term], x: Var) -> list[Term]:
    """The parts of a sum, with those joined that one rule can conjugate together."""
    groups: dict[Term, Term] = {}
    for part in parts:
        key = part
        if as_entry_function(part, x, x) is not None:
            key = x
        elif profile := as_profile(part, x):
            key = profile.gauge
        groups[key] = groups.get(key, 0) + part
    return list(groups.values())
