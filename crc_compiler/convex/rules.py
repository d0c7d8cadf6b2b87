"""The rules of conjugation. Each takes a function of x, and gives its conjugate at y or declines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import sympy as sp

from crc_compiler.convex import structure
from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.checks import Refusal, require_convex
from crc_compiler.convex.implicit import Solving
from crc_compiler.convex.lowering import lower
from crc_compiler.convex.pieces import Pieces
from crc_compiler.convex.scalar import conjugate_pieces
from crc_compiler.convex.steps import Log
from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import distribute, inner_terms, is_affine, perspective_base, summands, through
from crc_compiler.terms.recognise import recognise
from crc_compiler.terms.symbols import Term, Var, is_random, shape, split_factor, symbols, variable, variables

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
            result = rule(goal, goal.log.nested())
        except Undecided:
            continue
        if result is not None:
            return recognise(result)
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
    if affine == 0 or (slope := structure.slope(affine, goal.x)) is None:
        return None
    rest = sp.Add(*(part for part in goal.parts if not is_affine(part)))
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


def _soft_maximum(goal: Goal, inner: Log) -> Term | None:
    f, y = goal.f, goal.y
    if not isinstance(f, h.LogSumExp | h.Largest) or f.args[0] != goal.x:
        return None
    result = h.Indicator(h.Every(h.AtMost(0, y))) + h.Indicator(h.Equal(h.total(y), 1))
    if isinstance(f, h.Largest):
        return goal.log.conclude(
            inner, "The largest entry is the support function of the simplex", gives=result
        )
    result += h.total(h.XLogX(y) - y * sp.log(f.args[1]))
    return goal.log.conclude(inner, "Log-sum-exp and entropy on the simplex are conjugates", gives=result)


def _composition(goal: Goal, inner: Log) -> Term | None:
    x, y = goal.x, goal.y
    for argument in inner_terms(goal.f, frozenset([x])) if shape(x) else []:
        z = variable(x.name if shape(argument) == shape(x) else "z", shape(argument))
        if argument == x or not is_affine(argument) or structure.is_selection(argument, x):
            continue
        if (outer := through(goal.f, argument, z, frozenset([x]))) is None:
            continue
        offset = argument.xreplace({x: sp.S.Zero})
        v = variable("z", shape(z))
        dual = goal.of(outer, inner, z, at=v) - h.total(v * offset)
        if (result := structure.image(dual, v, distribute(argument - offset), x, y)) is not None:
            sentence = (
                "The function sees {} only through {}, so its conjugate is an image under the adjoint map"
            )
            return goal.log.conclude(inner, sentence, x, argument, gives=result)
        inner.steps.clear()
    return None


def _dead_zone(goal: Goal, inner: Log) -> Term | None:
    """F(pos(x)) and F(pos(|x| − a)), for an F that grows with the size of each entry."""
    x, y = goal.x, goal.y
    for ramp in goal.f.atoms(h.Max):
        if len(ramp.args) != 2 or ramp.args[1] != 0 or not shape(ramp):
            continue
        z = variable(x.name, shape(x))
        outer, width = goal.f.xreplace({ramp: z}), h.Abs(x) - ramp.args[0]
        if x in symbols(outer) or not structure.ignores_signs(outer, z):
            continue
        if ramp.args[0] == x:
            extra = h.Indicator(h.Every(h.AtMost(0, y)))
        elif not variables(width) and goal.assume.compare(width) >= 0:
            extra = h.total(width * h.Abs(y))
        else:
            continue
        result = goal.of(outer, inner, z) + extra
        return goal.log.conclude(inner, "The dead zone in {} adds its support function", ramp, gives=result)
    return None


def _blocks(goal: Goal, inner: Log) -> Term | None:
    if not shape(goal.x) or (found := structure.as_blocks(goal.f, goal.x)) is None:
        return None
    blocks, unused = found
    result = sp.Add(*(goal.of(f, inner, z, at=part.xreplace({goal.x: goal.y})) for f, z, part in blocks))
    result += sp.Add(*(h.Indicator(h.Every(h.Equal(part.xreplace({goal.x: goal.y}), 0))) for part in unused))
    return goal.log.conclude(inner, "Blocks that share no entry are conjugated one by one", gives=result)


def _partial_minimum(goal: Goal, inner: Log) -> Term | None:
    if not isinstance(goal.f, h.Minimize):
        return None
    (body, t), x, y = goal.f.args, goal.x, goal.y
    if (base := perspective_base(body, t)) is not None:
        result = structure.sublevel_set(goal.of(base, inner))
        return goal.log.conclude(
            inner, "The least perspective of {} supports a sublevel set", base, gives=result
        )
    own = sp.Add(*(part for part in summands(body) if x not in symbols(part)))
    coupled = sp.Add(*(part for part in summands(body) if x in symbols(part)))
    z, free = variable(x.name, shape(x)), variable(t.name, shape(t))
    sides = (
        coupled.args[0].args[0].args
        if coupled.has(h.Equal) and coupled.has(h.Every) and isinstance(coupled, h.Indicator)
        else ()
    )
    for side in (side for side in sides if isinstance(side, h.Product) and side.args[1] == t and x in sides):
        result = goal.of(own, inner, t, at=h.Product(h.Transpose(side.args[0]), y))
        return goal.log.conclude(inner, "An image under {} becomes a composition", side.args[0], gives=result)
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
        own = own.xreplace({t: free}) + (h.Indicator(h.Every(h.AtMost(0, free))) if t.is_positive else 0)
        moved = -shift / scale * y
        result = goal.of(outer, inner, z) + goal.of(
            own, inner, free, at=moved if shape(t) else h.total(moved)
        )
        return goal.log.conclude(
            inner, "A minimum over {} is an infimal convolution, whose conjugate is a sum", t, gives=result
        )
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
        if not shape(x) or not goal.is_convex(rest) or not goal.is_convex(excess):
            continue
        if is_affine(excess) and (slope := structure.slope(excess, x)) is not None:
            t = variable("t", positive=not isinstance(limit.args[0], h.Equal))
            body = goal.of(rest, inner, at=y - t * slope) - t * excess.xreplace({x: sp.S.Zero})
            result = structure.least(body, t)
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
            result = h.Minimize(structure.scale_in(body, t), t)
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
    _constant, _biconjugate, _one_variable, _profile, _by_entry, _soft_maximum, _blocks, _tilt, _scale,
    _composition, _dead_zone, _partial_minimum, _soft_threshold, _multiplier, _sum, _maximum,
]  # fmt: skip
