"""The forms that the conjugate rules look for, and the small simplifications of their results."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy as sp

from crc_compiler.convex.assumptions import Assumptions
from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import distribute, is_affine, leaves, rewrite, summands
from crc_compiler.terms.recognise import as_power_of_norm, recognise
from crc_compiler.terms.symbols import (
    OUTCOMES,
    Literal,
    Term,
    Var,
    is_random,
    shape,
    split_factor,
    subterms,
    symbols,
    variable,
    variables,
)


@dataclass(frozen=True)
class Profile:
    """The function `profile` of r = `gauge`."""

    profile: Term
    r: Var
    gauge: Term


def as_profile(f: Term, x: Var, sums_too: bool = False) -> Profile | None:
    """f as a function of one norm. A plain sum of powers is left to the rule for sums, unless asked for."""
    if sums_too or not any(isinstance(split_factor(p, variables(p))[1], h.Sum) for p in summands(f)):
        f = rewrite(f, lambda t: (isinstance(t, h.Sum) and x in symbols(t) and as_power_of_norm(t)) or t)
    gauges = [t for t in subterms(f) if isinstance(t, h.Gauge) and variables(t) == {x}]
    r = variable("r")
    if gauges and x not in symbols(profile := f.xreplace({gauges[0]: r})) and not shape(profile):
        return Profile(profile, r, gauges[0])
    return None


def dual_gauge(gauge: Term, x: Var, y: Term, assume: Assumptions) -> Term | None:
    scale, argument = split_factor(gauge.args[0], frozenset([x]))
    if argument != x:
        return None
    if isinstance(gauge, h.Ellipsoidal):
        return (h.QuadNorm if isinstance(gauge, h.Mahalanobis) else h.Mahalanobis)(y / scale, gauge.args[1])
    p = gauge.args[1]
    return h.Norm(y / scale, 1 if p == sp.oo else sp.oo if assume.compare(p, 1) == 0 else p / (p - 1))


def as_entry_function(f: Term, x: Var, entry: Var) -> Term | None:
    """φ, if f is Σ φ(xᵢ)."""
    bodies = []
    for part in summands(f):
        factor, rest = split_factor(part, variables(part))
        base, power = rest.as_base_exp()
        if isinstance(rest, h.Sum):
            bodies.append(factor * rest.args[0])
        elif isinstance(base, h.Norm) and base.args[1] == power:
            bodies.append(factor * h.Abs(base.args[0]) ** power)
        elif isinstance(rest, h.Indicator) and isinstance(condition := rest.args[0], h.Every):
            bodies.append(h.Indicator(condition.args[0]))
        elif isinstance(rest, h.Indicator) and isinstance(condition, h.AtMost):
            scale, size = split_factor(condition.args[0], variables(condition))
            if not scale.is_positive or not (isinstance(size, h.Largest) or size.args[1:] == (sp.oo,)):
                return None
            inner = size.args[0] if isinstance(size, h.Largest) else h.Abs(size.args[0])
            bodies.append(h.Indicator(h.AtMost(scale * inner, condition.args[1])))
        else:
            return None
    body = sp.Add(*bodies)
    return body.xreplace({x: entry}) if leaves(body) == [x] else None


def summed(body: Term, length: Term) -> Term:
    """Σ body, part by part if every part is then a norm or linear."""
    parts = [recognise(h.Sum(part, length)) for part in summands(body)]
    plain = all(is_affine(part) or not any(variables(s) for s in part.atoms(h.Sum)) for part in parts)
    return sp.Add(*parts) if plain and length != OUTCOMES else h.Sum(body, length)


def as_sum_by_entry(condition: Term) -> Term:
    """A function that is at most 0 where the condition holds; a norm's ball is stated by its power."""
    size, radius = condition.args
    power = size.args[1] if isinstance(size, h.Norm) and size.args[1].is_finite and radius.is_positive else 1
    return size**power - radius**power


def slope(affine: Term, x: Var) -> Term | None:
    """a, if the term is ⟨a, x⟩ plus a constant."""
    found = sp.S.Zero
    for part in summands(affine):
        factor, rest = split_factor(part, frozenset([x]))
        if x in symbols(part):
            coefficient = distribute(rest.args[0] if isinstance(rest, h.Sum) else rest).coeff(x)
            if (
                coefficient == 0
                or x in symbols(coefficient)
                or rest.has(h.Product)
                or len(leaves(rest.args[0] if rest.args else x)) > 1
            ):
                return None
            found += factor * coefficient
    return found


def image(dual: Term, v: Var, linear: Term, x: Var, y: Var) -> Term | None:
    """The least `dual`(v) over v whose image under the adjoint of `linear`(x) is y."""
    scale, core = split_factor(linear, frozenset([x]))
    if core == x:
        return dual.xreplace({v: y / scale})
    if is_random(x) and (factor := linear.coeff(x)) != 0 and distribute(linear / factor) == x - h.total(x):
        t, centred = variable("t"), h.Indicator(h.Equal(h.total(y), 0))  # centring is its own adjoint
        if v not in symbols(dual.xreplace({h.Norm(v, 2): t})):  # the 2-norm is least about the mean
            return centred + dual.xreplace({v: y / factor})
        return centred + least(dual.xreplace({v: (y - t) / factor}), t)
    if not isinstance(core, h.Product) or core.args[1] != x:
        return None
    matrix = core.args[0]
    if (
        isinstance(matrix, Literal)
        and len(set(matrix.array.shape)) == 1
        and np.linalg.cond(matrix.array) < 1e6
    ):
        inverse = [[float(f"{entry:.15g}") for entry in row] for row in np.linalg.inv(matrix.array.T)]
        return dual.xreplace({v: h.Product(Literal(inverse), y) / scale})
    return h.Minimize(dual + h.Indicator(h.Every(h.Equal(h.Product(h.Transpose(matrix), scale * v), y))), v)


def least(body: Term, t: Var) -> Term:
    """The minimum over t, in closed form where the body is linear in t but for one exponential sum."""
    parts = summands(body)
    linear = sp.Add(*filter(is_affine, parts))
    price = distribute(linear).coeff(t)
    curved = [part for part in parts if not is_affine(part)]
    if len(curved) == 1 and price.is_positive and isinstance(curved[0], h.Indicator) and linear == price * t:
        bound = curved[0].args[0].args[0] if curved[0].has(h.Every) else None
        if isinstance(bound, h.AtMost) and t not in symbols(above := bound.args[0] - bound.args[1] + t):
            return price * (h.Max(h.Largest(above), 0) if t.is_positive else h.Largest(above))
    if len(curved) == 1 and not t.is_positive and price.is_positive:
        factor, rest = split_factor(curved[0], variables(curved[0]))
        if isinstance(rest, h.Sum):
            # A constant under the sum belongs with the linear part.
            constant = sp.Add(*(p for p in summands(rest.args[0]) if not variables(p)))
            weights, inner = split_factor(rest.args[0] - constant, variables(rest))
            rate = -distribute(inner.args[0]).coeff(t) if isinstance(inner, sp.exp) else sp.S.Zero
            if rate.is_positive and not shape(rate) and not variables(rate):
                soft = h.LogSumExp(
                    distribute(inner.args[0]).xreplace({t: sp.S.Zero}), weights if shape(weights) else 1
                )
                level = sp.expand_log(
                    sp.log(factor * (1 if shape(weights) else weights) * rate / price), force=True
                )
                shifted = linear.xreplace({t: sp.S.Zero}) + factor * h.Sum(constant, rest.args[1])
                return _absorb_shift(price / rate * soft) + sp.expand(price / rate * (1 + level) + shifted)
    return h.Minimize(body, t)


def _absorb_shift(term: Term) -> Term:
    """Take a constant out of the exponent of a log-sum-exp."""
    factor, soft = split_factor(term, variables(term))
    if not isinstance(soft, h.LogSumExp):
        return term
    shift = sp.Add(*(part for part in summands(soft.args[0]) if not shape(part) and not variables(part)))
    return factor * h.LogSumExp(soft.args[0] - shift, soft.args[1]) + factor * shift


def scale_in(body: Term, t: Var) -> Term:
    """Multiply t into the ramps and bounds of a perspective, so that no x / t is left where it need
    not be.
    """

    def rule(node: Term) -> Term:
        if isinstance(node, h.Comparison) and node.has(1 / t):
            return node.func(*(sp.expand_mul(side * t) for side in node.args))
        if node.is_Mul and t in node.args:
            factor, rest = split_factor(node / t, variables(node))
            if isinstance(rest, h.Sum):
                return factor * h.Sum(rule(t * rest.args[0]), rest.args[1], evaluate=False)
            if isinstance(rest, h.Max):
                return factor * h.Max(*(sp.expand_mul(part * t) for part in rest.args))
            if isinstance(rest, h.If):
                return factor * h.If(rest.args[0], *(sp.expand_mul(part * t) for part in rest.args[1:]))
        return node

    scaled = sp.Add(*(sp.expand_mul(part, deep=False) for part in sp.Add.make_args(body)))
    return scaled if scaled.has(h.Minimize) else rewrite(scaled, rule)


def sublevel_set(f: Term) -> Term:
    limits = sp.Add(*(part for part in summands(f) if isinstance(part, h.Indicator)))
    constant = sp.Add(*(part for part in summands(f) if not variables(part)))
    return limits + h.Indicator(h.AtMost(sp.Add(*summands(f)) - limits - constant, -constant))


def ignores_signs(f: Term, x: Var) -> bool:
    """Whether f plainly depends on the sizes of x's entries alone."""

    def hide(node: Term) -> Term:
        even = isinstance(node, h.Abs | h.Norm) or (node.is_Pow and node.exp.is_even)
        core = split_factor(node.args[0], frozenset([x]))[1] if even else None
        return sp.Dummy() if core is not None and (core == x or is_selection(core, x)) else node

    return not rewrite(f, hide).has(x)


def one_norm_weights(part: Term, x: Var) -> Term | None:
    factor, rest = split_factor(part, frozenset([x]))
    if isinstance(rest, h.Norm) and rest.args[1] == 1 and factor.is_positive:
        scale, core = split_factor(rest.args[0], frozenset([x]))
        return factor * h.Abs(scale) if core == x else None
    return None


def is_selection(term: Term, x: Var) -> bool:
    if isinstance(term, h.Stack):
        return len(set(term.args)) == len(term.args) and all(
            isinstance(p, h.Entry) and is_selection(p, x) for p in term.args
        )
    return isinstance(term, h.Entry | h.Slice) and term.args[0] == x and term.args[1].is_Integer


def as_blocks(f: Term, x: Var) -> tuple[list[tuple[Term, Var, Term]], list[Term]] | None:
    """f as a sum of functions of disjoint selections of x, and the stretches of x that it does not use."""
    groups: dict[Term, Term] = {}
    for part in summands(f):
        chosen = next((t for t in subterms(part) if is_selection(t, x)), None)
        if chosen is None or x in symbols(part.xreplace({chosen: variable("z", shape(chosen))})):
            return None
        groups[chosen] = groups.get(chosen, 0) + part
    runs = [run for chosen in groups for run in (chosen.args if isinstance(chosen, h.Stack) else [chosen])]
    unused, reached = [], sp.S.Zero
    for start, stop in sorted(
        ((r.args[1], r.args[2] if shape(r) else r.args[1] + 1) for r in runs), key=lambda r: r[0]
    ):
        if not reached.is_Integer or start < reached:
            return None
        unused += [h.Slice(x, reached, start)] if start > reached else []
        reached = stop
    unused += [h.Slice(x, reached, x.dims[0])] if reached != x.dims[0] else []
    blocks = [
        (z := variable("z", shape(chosen)), part.xreplace({chosen: z}), chosen)
        for chosen, part in groups.items()
    ]
    return [(body, z, chosen) for z, body, chosen in blocks], unused


def grouped(parts: list[Term], x: Var) -> list[Term]:
    """The parts of a sum, with those joined that one rule can conjugate together."""
    groups: dict[Term, Term] = {}
    for part in parts:
        profile = as_profile(part, x)
        key = x if as_entry_function(part, x, x) is not None else profile.gauge if profile else part
        groups[key] = groups.get(key, 0) + part
    return list(groups.values())
