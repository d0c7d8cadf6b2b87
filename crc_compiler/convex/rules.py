"""The rules of conjugation. Each takes a function of x, and gives its conjugate at y or declines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import sympy as sp

from crc_compiler import atoms as h
from crc_compiler.atoms.symbols import Term, Var, is_random, shape, split_factor, symbols, variable, variables
from crc_compiler.cones.form import adjoint
from crc_compiler.convex import maps, structure
from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.checks import Refusal, require_convex
from crc_compiler.convex.implicit import Solving
from crc_compiler.convex.lowering import lower
from crc_compiler.convex.minima import eliminated, least
from crc_compiler.convex.pieces import Pieces
from crc_compiler.convex.scalar import conjugate_pieces
from crc_compiler.convex.steps import Log
from crc_compiler.terms.algebra import (
    degree,
    distribute,
    inner_terms,
    is_affine,
    leaves,
    prenex,
    summands,
    through,
)
from crc_compiler.terms.domains import Facts, excess_of, excesses, limits_of, without_limits
from crc_compiler.terms.recognise import recognise
from crc_compiler.terms.simplify import simplify

_DEEPEST = 14  # of rules within rules


@dataclass(frozen=True)
class Goal:
    """The conjugate of `f`, a function of x, at the variable y."""

    f: Term
    x: Var
    y: Var
    assume: Assumptions
    log: Log

    @property
    def parts(self) -> list[Term]:
        return summands(self.f)

    def is_convex(self, part: Term) -> bool:
        """A part of a convex sum need not be convex itself."""
        try:
            if lower(part, self.assume) is None:
                require_convex(part, self.x, Solving(self.assume.probe.parameters))
        except Refusal:
            return False
        return True

    def of(self, f: Term, log: Log, x: Var | None = None, at: Term = None) -> Term:
        """The conjugate of another function, perhaps of another variable, perhaps at another point."""
        x = self.x if x is None else x
        y = self.y if shape(x) == shape(self.y) else variable("v", shape(x))
        result = conjugate(replace(self, f=f, x=x, y=y, log=log))
        return result if at is None else result.xreplace({y: at})


def conjugate(goal: Goal) -> Term:
    for rule in RULES if goal.log.depth < _DEEPEST else ():
        try:
            with goal.assume.on_trial():
                if (result := rule(goal, goal.log.nested())) is None:
                    raise Undecided
        except Undecided:
            continue
        return simplify(recognise(result), goal.assume.facts)
    return by_definition(goal)


def by_definition(goal: Goal) -> Term:
    z = variable("z" if shape(goal.x) else "t", shape(goal.x))
    result = h.Conjugate(goal.f.xreplace({goal.x: z}), z, goal.y)
    goal.log.add(
        "No rule gives a formula for the conjugate of {}, so it is computed from its definition",
        goal.f,
        gives=result,
    )
    return result


def _biconjugate(goal: Goal, inner: Log) -> Term | None:
    f = goal.f
    if isinstance(f, h.Conjugate) and f.args[2] == goal.x and len(shape(f.bound)) == len(shape(goal.x)):
        result = f.args[0].xreplace({f.bound: goal.y})
        return goal.log.conclude(inner, "A closed convex function is its conjugate's conjugate", gives=result)
    return None


def _constant(goal: Goal, inner: Log) -> Term | None:
    if goal.x not in symbols(goal.f):
        result = h.Indicator(h.Every(h.Equal(goal.y, 0))) - goal.f
        return goal.log.conclude(inner, "A constant has no slope but 0", gives=result)
    return None


def _one_variable(goal: Goal, inner: Log) -> Term | None:
    if shape(goal.x) or goal.f.has(h.Binder):
        return None
    result = conjugate_pieces(Pieces.of(goal.f, goal.x, goal.assume), goal.y, inner).formula(goal.y)
    return goal.log.conclude(inner, "The conjugate of {} follows piece by piece", goal.f, gives=result)


def _profile(goal: Goal, inner: Log) -> Term | None:
    found = structure.as_profile(goal.f, goal.x)
    if found is None or not (dual := structure.dual_gauge(found.gauge, goal.x, goal.y, goal.assume)):
        return None
    u = variable("u")
    inner.add("The dual norm of {} is {}.", inner.equation(found.r, found.gauge), inner.equation(u, dual))
    try:
        steps = replace(inner, steps=[])
        pieces = Pieces.of(found.profile, found.r, goal.assume, low=sp.S.Zero)
        result = conjugate_pieces(pieces, u, steps, sp.S.Zero).formula(dual, of_size=True)
        inner.steps += steps.steps
    except Undecided:
        inner.add("The profile's conjugate has no formula; a search in one variable computes it.")
        result = h.Conjugate(found.profile + h.Indicator(h.AtMost(0, found.r)), found.r, dual)
    sentence = "The profile {} of a norm becomes its conjugate profile of the dual norm"
    return goal.log.conclude(inner, sentence, found.profile, gives=result)


def _by_entry(goal: Goal, inner: Log) -> Term | None:
    entry, slope = variable(goal.x.name), variable(goal.y.name)
    if not shape(goal.x) or (body := structure.as_entry_function(goal.f, goal.x, entry)) is None:
        return None
    result = conjugate(replace(goal, f=body, x=entry, y=slope, log=inner))
    result = structure.summed(result.xreplace({slope: goal.y}), goal.x.dims[0])
    what = "An expectation" if is_random(goal.x) else "A sum by entry"
    return goal.log.conclude(inner, what + " is conjugated under the sign, here of {}", body, gives=result)


def _tilt(goal: Goal, inner: Log) -> Term | None:
    affine = sp.Add(*filter(is_affine, goal.parts))
    if (slope := maps.slope(affine, goal.x)) is None:  # single entries are left to the rule for blocks
        affine, slope = affine.xreplace({goal.x: sp.S.Zero}), 0
    if affine == 0:
        return None
    rest = sp.Add(*goal.parts) - affine
    result = goal.of(rest, inner, at=goal.y - slope) - affine.xreplace({goal.x: sp.S.Zero})
    return goal.log.conclude(inner, "Adding {} shifts the conjugate", affine, gives=result)


def _scale(goal: Goal, inner: Log) -> Term | None:
    factor, rest = split_factor(goal.f, variables(goal.f))
    if factor == 1 or shape(factor) or goal.assume.compare(factor) <= 0:
        return None
    result = h.times(factor, goal.of(rest, inner, at=goal.y / factor))
    return goal.log.conclude(
        inner, "The factor {} scales the conjugate and its argument", factor, gives=result
    )


def _listed(goal: Goal, inner: Log) -> Term | None:
    """An atom of x that knows its own conjugate."""
    sign, atom = goal.f.as_coeff_Mul()
    if abs(sign) != 1 or atom.args[:1] != (goal.x,):
        return None
    if (result := h.atom_of(atom).dual(goal.y, *atom.args[1:])) is None:
        return None
    return goal.log.conclude(inner, "The conjugate of {} is known", goal.f, gives=result)


def _own_domain(goal: Goal, inner: Log) -> Term | None:
    """Leave out a constraint that only repeats the domain of the rest, or makes it open."""
    rest = without_limits(sp.Add(*goal.parts))
    implied = Facts(tuple(-excess for excess in excesses(rest)))
    for limit in limits_of(goal.f):
        if isinstance(limit.comparison, h.AtMost | h.Below) and implied.nonnegative(-excess_of(limit.comparison)):
            return goal.of(sp.Add(*goal.parts) - limit, goal.log)
    return None


def _composition(goal: Goal, inner: Log) -> Term | None:
    x, y = goal.x, goal.y
    two_sided = [c for c in goal.f.atoms(h.Comparison) if all(map(variables, c.args)) and is_affine(excess_of(c))]
    goal = replace(goal, f=goal.f.xreplace({c: c.func(excess_of(c), 0) for c in two_sided}))
    for argument in inner_terms(goal.f, frozenset([x])) if shape(x) else []:
        z = variable(x.name if shape(argument) == shape(x) else "z", shape(argument))
        if argument == x or not is_affine(argument) or structure.is_selection(argument, x):
            continue
        offset = argument.xreplace({x: sp.S.Zero})
        outer = through(goal.f, argument, z, frozenset([x]))
        if outer is None and (sign := (argument - offset) / x) in (1, -1):  # a shift may be spelled both ways
            shifted = recognise(goal.f.xreplace({x: sign * (z - offset)}))
            outer = shifted if not shifted.has(*symbols(offset)) and symbols(offset) else None
        if outer is None:
            continue
        v = variable("z" if shape(z) else "t", shape(z))
        dual = goal.of(outer, inner, z, at=v) - h.total(v * offset)
        if (result := maps.image(dual, v, distribute(argument - offset), x, y, goal.assume)) is not None:
            sentence = (
                "The function sees {} only through {}, so its conjugate is an image under the adjoint map"
            )
            return goal.log.conclude(inner, sentence, x, argument, gives=result)
        inner.steps.clear()
    return None


def _dead_zone(goal: Goal, inner: Log) -> Term | None:
    """F(pos(|x| − a)), for an F that grows with the size of each entry."""
    x, y = goal.x, goal.y
    for ramp in sorted(goal.f.atoms(h.Max), key=sp.default_sort_key):
        if ramp.ramp is None or not shape(ramp):
            continue
        z = variable(x.name, shape(x))
        outer, width = goal.f.xreplace({ramp: z}), h.Abs(x) - ramp.ramp
        if x in symbols(outer) or not structure.ignores_signs(outer, z):
            continue
        if not variables(width) and goal.assume.compare(width) >= 0:
            result = goal.of(outer, inner, z) + h.total(width * h.Abs(y))
            return goal.log.conclude(inner, "The dead zone in {} adds its support function", ramp, gives=result)
    return None


def _sizes(goal: Goal, inner: Log) -> Term | None:
    """F(φ(x)), where φ ≥ 0 acts by entry and F grows with each entry: F* is taken at the polar of φ."""
    x = goal.x
    for size in inner_terms(goal.f, frozenset([x])) if shape(x) else ():
        if not shape(size) or leaves(size) != [x] or not Facts().nonnegative(size):
            continue
        z = variable("z", shape(x))
        if x in symbols(outer := goal.f.xreplace({size: z})):
            continue
        if isinstance(outer, h.SumLargest | h.Largest) and outer.args[0] == z:
            # On what is not negative, the weights of the largest entries need not add up in full.
            dual = outer.dual(z, *outer.args[1:]).replace(h.Equal, h.AtMost).replace(h.Min, lambda k, _: k)
        elif structure.ignores_signs(outer, z) and degree(size, frozenset([x])) == 1:
            dual = goal.of(outer, inner, z, at=z)
        else:
            continue
        result = _through_polar(dual, z, size, goal, inner)
        return goal.log.conclude(inner, "The function grows with each entry of {}", size, gives=result)
    return None


def _through_polar(dual: Term, z: Var, size: Term, goal: Goal, log: Log) -> Term:
    """The least `dual`(z) + Σ z·φ*(y / z), for φ = `size`."""
    x, y = goal.x, goal.y
    if degree(size, frozenset([x])) != 1:
        entry = variable(x.name)
        curve = goal.of(size.xreplace({x: entry}), log, entry, at=y / z)
        if curve.has(h.Indicator, h.Binder):
            raise Undecided
        return h.Minimize(dual + h.total(z * curve), z)
    slopes = {sign: size.xreplace({x: sp.S(sign)}) for sign in (1, -1)}
    if any(slope != 0 and goal.assume.compare(slope) <= 0 for slope in slopes.values()):
        raise Undecided
    flat = sp.Add(*(h.Indicator(h.Every(h.AtMost(sign * y, 0))) for sign, a in slopes.items() if a == 0))
    polar = h.Max(*(sign * y / a for sign, a in slopes.items() if a != 0))
    return dual.xreplace({z: h.Abs(y) / slopes[1] if slopes[1] == slopes[-1] else polar}) + flat


def _orthant(goal: Goal, inner: Log) -> Term | None:
    """F(x) on x ≥ 0, for an F that depends on the sizes of the entries alone."""
    x, y = goal.x, goal.y
    for sign in (1, -1) if shape(x) else ():
        limit = h.Indicator(h.Every(h.AtMost(0, x) if sign > 0 else h.AtMost(x, 0)))
        if limit in goal.parts and structure.ignores_signs(rest := sp.Add(*goal.parts) - limit, x):
            result = goal.of(rest, inner, at=h.Max(sign * y, 0))
            return goal.log.conclude(inner, "Under {}, slopes of the other sign gain nothing", limit, gives=result)
    return None


def _homogeneous(goal: Goal, inner: Log) -> Term | None:
    """A function that scales with x is the perspective of its slice at xᵢ = 1, for an entry xᵢ ≥ 0."""
    if not shape(goal.x) or degree(goal.f, frozenset([goal.x])) not in (1, sp.oo):
        return None
    facts = Facts(tuple(-excess for excess in excesses(goal.f)))
    for entry in sorted(goal.f.atoms(h.Entry), key=sp.default_sort_key, reverse=True):
        if entry.args[0] != goal.x or not facts.nonnegative(entry):
            continue
        base = recognise(goal.f.xreplace({entry: sp.S.One})) + h.Indicator(h.Equal(entry, 1))
        if structure.as_blocks(base, goal.x) or not degree(base, frozenset([goal.x])):
            if any(s == goal.x for part in base.atoms(h.Reduction) for s in part.args[:1]):
                continue
            result = structure.sublevel_set(goal.of(base, inner))
            sentence = "The function scales with {}, so it supports a sublevel set of its conjugate at {}"
            return goal.log.conclude(inner, sentence, goal.x, inner.equation(entry, 1), gives=result)
    return None


def _blocks(goal: Goal, inner: Log) -> Term | None:
    if not shape(goal.x) or (found := structure.as_blocks(goal.f, goal.x)) is None:
        return None
    blocks, unused = found
    result = sp.Add(*(goal.of(f, inner, z, at=part.xreplace({goal.x: goal.y})) for f, z, part in blocks))
    result += sp.Add(*(h.Indicator(h.Every(h.Equal(part.xreplace({goal.x: goal.y}), 0))) for part in unused))
    return goal.log.conclude(inner, "Blocks that share no entry are conjugated one by one", gives=result)


def _over_all(term: Term, t: Var, free: Var) -> Term:
    """A function of t as one of the unrestricted variable `free`."""
    return term.xreplace({t: free}) + (h.Indicator(h.Every(h.AtMost(0, free))) if t.is_positive else 0)


def _least_perspective(goal: Goal, inner: Log) -> Term | None:
    """The least t·F(x / t) + G(t) over t ≥ 0, which may act by entry, has the conjugate G*(F*(y))."""
    x, (body, unknowns) = goal.x, prenex(goal.f)
    if len(unknowns) > 1 and isinstance(goal.f, h.Minimize):
        body, unknowns = goal.f.args[0], [goal.f.bound]
    if len(unknowns) != 1 or not Facts.of(body).nonnegative(t := unknowns[0]):
        return None
    own = sp.Add(*(part for part in summands(body) if x not in symbols(part)))
    coupled = sp.Add(*(part for part in summands(body) if x in symbols(part)))
    if degree(coupled, frozenset([x, t])) not in (1, sp.oo):
        return None
    base, free = recognise(coupled.xreplace({t: sp.S.One})), variable(t.name, shape(t))
    if shape(t):
        mixing = coupled.atoms(h.Product, h.Entry, h.Slice) | {s for s in coupled.atoms(h.Reduction) if x not in symbols(s)}
        if any(t in symbols(part) for part in mixing):
            return None
        if (curve := structure.as_entry_function(base, x, entry := variable(x.name))) is None:
            return None
        dual = goal.of(curve, inner, entry, at=goal.y)
    else:
        dual = goal.of(base, inner)
    price = recognise(_over_all(own, t, free))
    limits = sp.Add(*(h.Indicator(h.Every(limit.args[0])) for limit in limits_of(dual)))
    result = goal.of(price, inner, free, at=without_limits(sp.Add(*summands(dual)))) + limits
    return goal.log.conclude(inner, "The least perspective of {} composes two conjugates", base, gives=result)


def _partial_minimum(goal: Goal, inner: Log) -> Term | None:
    if not isinstance(goal.f, h.Minimize):
        return None
    (body, t), x, y = goal.f.args, goal.x, goal.y
    own = sp.Add(*(part for part in summands(body) if x not in symbols(part)))
    coupled = sp.Add(*(part for part in summands(body) if x in symbols(part)))
    z, free = variable(x.name, shape(x)), variable(t.name, shape(t))
    own = _over_all(own, t, free)
    if isinstance(coupled, h.Indicator) and isinstance(equation := coupled.comparison, h.Equal):
        gap = distribute(excess_of(equation))
        image = x - distribute(gap / gap.coeff(x)) if gap.coeff(x) != 0 else x
        if x not in symbols(image) and is_affine(image) and not (pulled := adjoint(image, y, t)).has(h.Embed):
            result = goal.of(own, inner, free, at=pulled) + h.total(y * image.xreplace({t: sp.S.Zero}))
            return goal.log.conclude(inner, "An image under {} becomes a composition", image, gives=result)
    for argument in inner_terms(coupled + z, frozenset([x, t])):
        scale, shift = (distribute(argument).coeff(v) for v in (x, t))
        if not is_affine(argument) or scale == 0 or variables(distribute(argument - scale * x - shift * t)):
            continue
        if (
            outer := through(
                coupled, argument, distribute(argument - scale * x - shift * t) + scale * z, frozenset([x, t])
            )
        ) is None:
            continue
        moved = -shift / scale * y
        result = goal.of(outer, inner, z) + goal.of(
            own, inner, free, at=moved if shape(t) else h.total(moved)
        )
        return goal.log.conclude(
            inner, "A minimum over {} is an infimal convolution, whose conjugate is a sum", t, gives=result
        )
    return None


def _restated(goal: Goal, inner: Log) -> Term | None:
    """The same function, written so that another rule may apply."""
    f, x = goal.f, goal.x
    same = None
    if isinstance(f, h.Minimize) and not shape(f.bound):
        free = sp.Add(*(part for part in summands(f.args[0]) if f.bound not in symbols(part)))
        if variables(free):
            same = free + h.Minimize(sp.Add(*summands(f.args[0])) - free, f.bound)
        else:
            same = eliminated(*f.args, goal.assume)
    elif isinstance(f, h.Max | h.LogAddExp) and shape(x) and all(map(is_affine, f.args)):
        same = h.Largest(h.Stack(*f.args)) if isinstance(f, h.Max) else h.LogSumExp(h.Stack(*f.args), 1)
    elif (half := f.coeff(h.Largest(x))) != 0 and sp.expand(f - half * (h.Largest(x) + h.Largest(-x))) == 0:
        t = variable("t")
        same = 2 * half * h.Minimize(h.Norm(x - t, sp.oo), t)
    if same is None:
        return None
    return goal.log.conclude(inner, "The function equals {}", same, gives=goal.of(same, inner))


def _rising_function(goal: Goal, inner: Log) -> Term | None:
    """H(G(x)), for a rising H of one number, has the conjugate min over k ≥ 0 of H*(k) + k·G*(y / k)."""
    x, r, k = goal.x, variable("r"), variable("k", positive=True)
    for argument in inner_terms(goal.f, frozenset([x])) if shape(x) else ():
        if shape(argument) or is_affine(argument) or not isinstance(argument, h.Reduction):
            continue
        outer = goal.f.xreplace({argument: r})
        if x in symbols(outer) or shape(outer) or isinstance(outer, h.Indicator) or not goal.is_convex(argument):
            continue
        low = sp.S.Zero if argument.is_extended_nonnegative else -sp.oo
        pieces = Pieces.of(outer, r, goal.assume, low)
        if pieces.parts[0].low != low or goal.assume.compare(pieces.slope(pieces.parts[0], 0)) < 0:
            continue
        price = conjugate_pieces(pieces, variable("k"), inner, sp.S.Zero).formula(k, of_size=True)
        result = least(price + h.times(k, goal.of(argument, inner, at=goal.y / k)), k, goal.assume)
        sentence = "A rising function of {} is priced by a multiplier {}"
        return goal.log.conclude(inner, sentence, argument, k, gives=result)
    return None


def _along_a_direction(goal: Goal, inner: Log) -> Term | None:
    """H(a·x) + G(x) has the conjugate min over t of H*(t) + G*(y − t·a)."""
    x, r, t = goal.x, variable("r"), variable("t")
    for part in (part for part in goal.parts if shape(x) and not is_affine(part)):
        sums = (s for s in inner_terms(part, frozenset([x])) if isinstance(s, h.Sum) and is_affine(s))
        if (whole := next(sums, None)) is None or (slope := maps.slope(whole, x)) is None:
            continue
        along = [p for p in goal.parts if x not in symbols(p.xreplace({whole: r}))]
        rest = sp.Add(*(p for p in goal.parts if p not in along))
        if not along or all(isinstance(p, h.Indicator) and is_affine(excess_of(p.comparison)) for p in along):
            continue
        if not goal.is_convex(rest):
            continue
        outer = sp.Add(*along).xreplace({whole: r + whole.xreplace({x: sp.S.Zero})})
        body = goal.of(outer, inner, r, at=t) + goal.of(rest, inner, at=goal.y - t * slope)
        sentence = "The part that depends on {} alone is priced by a multiplier {}"
        return goal.log.conclude(inner, sentence, whole, t, gives=least(body, t, goal.assume))
    return None


def _soft_threshold(goal: Goal, inner: Log) -> Term | None:
    weights = {part: structure.one_norm_weights(part, goal.x) for part in goal.parts}
    width = sp.Add(*(w for w in weights.values() if w is not None))
    rest = sp.Add(*(part for part, w in weights.items() if w is None))
    if width == 0 or rest == 0 or not structure.ignores_signs(rest, goal.x):
        return None
    dual = goal.of(rest, inner, at=h.Max(h.Abs(goal.y) - width, 0))
    if dual.has(h.Minimize):
        return None
    return goal.log.conclude(inner, "A 1-norm with weight {} becomes a soft threshold", width, gives=dual)


def _multiplier(goal: Goal, inner: Log) -> Term | None:
    """Price one scalar constraint."""
    x, y = goal.x, goal.y
    limits = [p for p in goal.parts if isinstance(p, h.Indicator) and isinstance(p.args[0], h.Comparison)]
    for limit in sorted(
        limits, key=lambda p: (p.has(h.Equal), structure.as_entry_function(p, x, y) is not None)
    ):
        excess, rest = (
            limit.args[0].args[0] - limit.args[0].args[1],
            sp.Add(*(p for p in goal.parts if p != limit)),
        )
        domain = sp.Add(*(p for p in limits_of(rest) if isinstance(p.args[0], h.Every)))
        if not shape(x) or not goal.is_convex(rest) or not goal.is_convex(excess + domain):
            continue
        if is_affine(excess) and (slope := maps.slope(excess, x)) is not None:
            t = variable("t", positive=not isinstance(limit.args[0], h.Equal))
            body = goal.of(rest, inner, at=y - t * slope) - t * excess.xreplace({x: sp.S.Zero})
            result = least(body, t, goal.assume)
        elif isinstance(limit.args[0], h.AtMost):
            excess, t = structure.as_sum_by_entry(limit.args[0]), variable("k", positive=True)
            if all(isinstance(part, h.Indicator) for part in summands(rest)) or rest == 0:
                body = h.times(t, goal.of(excess + rest, inner, at=y / t))
            else:
                with goal.assume.any_positive("k") as price:
                    body = goal.of(price * excess + rest, inner).xreplace({price: t})
            if any(shape(binder.bound) for binder in body.atoms(h.Binder)):
                inner.steps.clear()
                continue
            result = least(body, t, goal.assume)
        else:
            continue
        return goal.log.conclude(
            inner, "The constraint {} is priced by a multiplier {}", limit.args[0], t, gives=result
        )
    return None


def _sum(goal: Goal, inner: Log) -> Term | None:
    if len(goal.parts) < 2 or not shape(goal.x):
        return None
    first, *others = structure.grouped(goal.parts, goal.x)
    if not others or not all(map(goal.is_convex, (first, *others))):
        return None
    z = variable("z", shape(goal.x))
    body = goal.of(first, inner, at=z) + goal.of(sp.Add(*others), inner, at=goal.y - z)
    if body.has(h.Conjugate):
        return None
    return goal.log.conclude(
        inner,
        "The conjugate of a sum is the infimal convolution of the conjugates",
        gives=h.Minimize(body, z),
    )


def _maximum(goal: Goal, inner: Log) -> Term | None:
    if not isinstance(goal.f, h.Max):
        return None
    for part in filter(goal.is_convex, goal.f.args):
        goal.of(part, inner)
    z = variable("z", shape(goal.x))
    result = h.Conjugate(goal.f.xreplace({goal.x: z}), z, goal.y)
    return goal.log.conclude(
        inner, "The conjugate of a maximum is the convex hull of its parts' conjugates", gives=result
    )


RULES: list[Callable[[Goal, Log], Term | None]] = [
    _constant, _biconjugate, _one_variable, _profile, _by_entry, _listed, _blocks, _tilt, _composition,
    _scale, _dead_zone, _sizes, _least_perspective, _partial_minimum, _restated, _soft_threshold,
    _orthant, _homogeneous, _rising_function, _along_a_direction, _multiplier, _own_domain, _sum, _maximum,
]  # fmt: skip
