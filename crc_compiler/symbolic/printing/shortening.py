"""The shortest of the equal ways to write a term. The result is for printing only.

Each operation offers other spellings of itself, all by identities that keep its value and its domain.
Inner parts choose first, and a part keeps changing while that shortens it. sympy would undo some
choices, such as (a + b)/2, so those are held in a `Group`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import permutations

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import OUTCOMES, Term, shape, split_factor, symbols, variables
from crc_compiler.symbolic.expressions.rational import factored, factors_of
from crc_compiler.symbolic.printing.notation import TEXT

Respelling = Callable[[Term], Term]

_DEPTH = 2  # of spellings tried within spellings
_MOST_PARTS = 14  # of a sum that is rearranged
_MOST_UNKNOWNS = 10  # with repeats, in a rational function that is factored
_NAME = re.compile(r"\b[^\W\d]\w+\b(?![(\[])")
_LONGEST = 1500  # characters, past which nobody reads a formula


@lru_cache(maxsize=50_000)
def _length(term: Term) -> float:
    """About its characters, but names count little and fractions more. Ties go to brackets, and to 1 − p."""
    written = TEXT(term)
    names = sum(len(name) - min(len(name), 2) for name in _NAME.findall(written))
    fractions = written.count("/") + 2 * written.count("- 1/")
    return len(written) - names + fractions - 0.1 * (written.count("(") + written.count("(1 - "))


def respell(term: Term) -> Term:
    return _respelled(term) if _length(term) <= _LONGEST else term


@lru_cache(maxsize=20_000)
def _respelled(term: Term) -> Term:
    if not term.args:
        return term
    limits = [part for part in term.args if isinstance(part, atoms.Indicator)] if term.is_Add else []
    if limits:
        rest = sp.Add(*(part for part in term.args if part not in limits))
        return _respelled(rest) + sp.Add(*map(_respelled, limits))
    args = tuple(map(_respelled, term.args))
    return _improved(term if args == term.args else term.func(*args))


@lru_cache(maxsize=20_000)
def _improved(term: Term, depth: int = _DEPTH) -> Term:
    if not depth or (term.has(atoms.Indicator) and not isinstance(term, atoms.Sum)):
        return term
    better = partial(_improved, depth=depth - 1)
    others = [other for offer in _offers(term) for other in offer(term, better) if other != term]
    best = min(others, key=_length, default=term)
    return _improved(best, depth) if _length(best) < _length(term) else term


def _offers(term: Term) -> tuple[Callable[[Term, Respelling], Iterator[Term]], ...]:
    if term.is_Add and len(term.args) <= _MOST_PARTS:
        return _collected, _common_factors, _factored, _completed_square, _merged, _relative_entropies
    if term.is_Mul:
        return _merged_powers, _multiplied_in, _factored
    if isinstance(term, atoms.Sum):
        return (_split_sum,)
    if isinstance(term, atoms.Comparison):
        return (_rearranged,)
    return ()


def _loose(term: Term) -> Term:
    return term.args[0] if isinstance(term, atoms.Group) else term


def _held(term: Term) -> Term:
    return atoms.Group(term) if term.is_Add else term


def _scaled(factor: Term, inner: Term, better: Respelling) -> Term:
    """factor·(inner), with the inner part in its own best spelling and sign."""
    choices = (sign * factor * _held(better(sign * inner)) for sign in (1, -1))
    return min(choices, key=_length)


def _opened(term: Term) -> list[Term]:
    """The parts of a sum, with constant factors multiplied in."""
    parts = []
    for part in sp.Add.make_args(term):
        factor, rest = split_factor(part, variables(part))
        inner = _loose(rest)
        parts += [factor * piece for piece in _opened(inner)] if inner.is_Add else [part]
    return parts


def _collected(term: Term, better: Respelling) -> Iterator[Term]:
    """Like terms joined."""
    factors: dict[Term, Term] = defaultdict(lambda: sp.S.Zero)
    for part in _opened(term):
        factor, rest = split_factor(part, variables(part))
        factors[rest] += factor
    if variables(term):
        yield sp.Add(*(better(factor) * rest for rest, factor in factors.items()))


def _common_factors(term: Term, better: Respelling) -> Iterator[Term]:
    """A factor taken out of the parts that share it; a number's denominator, also out of all of them."""
    sharing: dict[Term, list[Term]] = defaultdict(list)
    for part in term.args:
        number, rest = part.as_coeff_Mul()
        offered = {f for f in sp.Mul.make_args(rest) if not variables(f) or f.is_Symbol} | {abs(number)}
        offered |= {abs(number) * split_factor(rest, variables(rest))[0]}
        for factor in offered - {sp.S.One}:
            sharing[factor].append(part)
    for factor, parts in sorted(sharing.items(), key=lambda item: TEXT(item[0])):
        if len(parts) > 1 and factor.is_finite is not False:
            rest = sp.Add(*(part for part in term.args if part not in parts))
            yield rest + _scaled(factor, sp.Add(*(part / factor for part in parts)), better)
    content, primitive = term.primitive()
    if content != 1 and content.is_Rational:
        yield _scaled(content, primitive, better)


def _factored(term: Term, better: Respelling) -> Iterator[Term]:
    unknowns = list(_unknowns(term))
    fraction = term.is_Add and any(part.as_numer_denom()[1] != 1 for part in term.args)
    if len(unknowns) > _MOST_UNKNOWNS or (len(set(unknowns)) == len(unknowns) and not fraction):
        return
    result = sp.S.One
    for factor in factors_of(term):
        base, power = factor.as_base_exp() if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        if base.is_Add and _length(base) < _length(term):
            base = better(base)
        sign = -1 if base.is_Add and _length(-base) < _length(base) else 1
        result *= (sign * _held(sign * base)) ** power
    yield result


def _unknowns(term: Term) -> Iterator[Term]:
    """What the term is a rational function of, as often as each occurs."""
    term = _loose(term)
    if term.is_Add or term.is_Mul or (term.is_Pow and term.exp.is_Integer):
        for part in term.args:
            yield from _unknowns(part)
    elif not term.is_Rational:
        yield term


def _completed_square(term: Term, better: Respelling) -> Iterator[Term]:
    for square in (p for part in term.args for p in sp.Mul.make_args(part) if p.is_Pow and p.exp == 2):
        x = square.base
        if not x.is_Symbol or not x.serial or not term.is_polynomial(x) or sp.degree(term, x) != 2:
            continue
        a, b, c = (sp.expand(term).coeff(x, k) for k in (2, 1, 0))
        if b != 0 and a != 0:
            shift = factored(b / (2 * a))
            yield better(a * better(x + shift) ** 2) + better(sp.expand(c - a * shift**2))


def _merged(term: Term, better: Respelling) -> Iterator[Term]:
    """Two logarithms, or two sums, as one."""
    calls = [(p / f, f) for p in term.args for f in sp.Mul.make_args(p) if isinstance(f, sp.log | atoms.Sum)]
    for (a, first), (b, second) in permutations(calls, 2):
        if type(first) is not type(second) or a * first == b * second:
            continue
        rest = term - a * first - b * second
        if isinstance(first, sp.log) and b / a in (1, -1) and not variables(second):
            yield rest + a * sp.log(better(first.args[0] * second.args[0] ** (b / a)))
        if isinstance(first, atoms.Sum) and first.args[1] == second.args[1] and not variables(b / a):
            yield rest + a * atoms.Sum(better(first.args[0] + b / a * second.args[0]), first.args[1])


def _relative_entropies(term: Term, better: Respelling) -> Iterator[Term]:
    for entropy in (f for part in term.args for f in sp.Mul.make_args(part) if isinstance(f, atoms.XLogX)):
        factor, x = term.coeff(entropy), _loose(entropy.args[0])
        for logarithm in (f for part in term.args for f in sp.Mul.make_args(part) if isinstance(f, sp.log)):
            weight = term.coeff(logarithm)
            if factor != 0 and sp.expand(_loose(weight) + factor * x) == 0:
                own = [part for part in term.args if {entropy, logarithm} & set(sp.Mul.make_args(part))]
                yield term - sp.Add(*own) + factor * atoms.RelEntr(x, logarithm.args[0])


def _merged_powers(term: Term, better: Respelling) -> Iterator[Term]:
    """Powers of one base, or with one exponent, as one."""
    powers = [f for f in term.args if isinstance(f, sp.exp) or (f.is_Pow and not f.exp.is_Integer)]
    for power in powers:
        base, k = power.as_base_exp()
        for other in (f for f in term.args if f is not power):
            second, m = other.as_base_exp()
            rest = sp.Mul(*(f for f in term.args if f is not power and f is not other))
            if _loose(second) == _loose(base):
                yield rest * base ** better(_loose(k) + _loose(m))
            elif other in powers and base != sp.E != second and not (variables(base) and variables(second)):
                for sign in (sign for sign in (1, -1) if sp.expand(_loose(k) - sign * _loose(m)) == 0):
                    yield rest * atoms.Group(better(_loose(base) * _loose(second) ** sign)) ** k
        if k == sp.S.Half and (number := abs(term.as_coeff_Mul()[0])) != 1 and number.is_Rational:
            yield term / power / number * sp.sqrt(atoms.Group(better(number**2 * _loose(base))))


def _multiplied_in(term: Term, better: Respelling) -> Iterator[Term]:
    """A sum among the factors, with the sign or one of the others moved into it."""
    for factor in term.args:
        base, power = factor.as_base_exp()
        if not _loose(base).is_Add or power not in (1, -1):
            continue
        rest = sp.Mul(*(f for f in term.args if f is not factor))
        yield -rest * _held(better(-_loose(base))) ** power
        for other in (f for f in sp.Mul.make_args(rest) if _loose(f.as_base_exp()[0]).is_Add):
            second, m = other.as_base_exp()
            if m in (1, -1):
                yield rest / other * _held(-_loose(base)) ** power * _held(-_loose(second)) ** m
        for moved in (f for f in dict.fromkeys([rest, *sp.Mul.make_args(rest)]) if not variables(f)):
            inner = better(sp.Add(*(part * moved**power for part in _loose(base).args)))
            yield inner if moved == rest and power == 1 else rest / moved * _held(inner) ** power


def _split_sum(term: atoms.Sum, better: Respelling) -> Iterator[Term]:
    """A sum with its constant part taken out, or part by part."""
    inner, length = _loose(term.args[0]), term.args[1]
    if not inner.is_Add or inner.has(atoms.Indicator):
        return
    fixed = sp.Add(*(part for part in inner.args if not shape(part)))
    if fixed != 0 and length == OUTCOMES:
        yield fixed + atoms.Sum(better(inner - fixed), length)
    if fixed == 0 or length == OUTCOMES:
        yield better(sp.Add(*(atoms.Sum(part, length) for part in inner.args)))


def _rearranged(term: atoms.Comparison, better: Respelling) -> Iterator[Term]:
    """A comparison with its parts moved across, and scaled by what is known to be positive."""
    parts = sp.Add.make_args(sp.Add(*_opened(_loose(term.args[0])), *_opened(-_loose(term.args[1]))))
    if term.has(sp.oo, -sp.oo) or len(parts) > _MOST_PARTS:
        return
    scales = {sp.S.One}
    for part in parts:
        size = part * sp.sign(part.as_coeff_Mul()[0])
        known = [f for f in sp.Mul.make_args(size) if f.is_positive and not variables(f) and not shape(f)]
        scales |= {sp.Mul(*known), *known}
    for scale in sorted(scales, key=TEXT):
        scaled = [part / scale for part in parts]
        splits: list[Callable[[Term], bool]] = [lambda p: not p.could_extract_minus_sign()]
        if variables(term):
            splits += [
                lambda p: bool(variables(p)),
                lambda p: not variables(p),
                max(scaled, key=_length).__eq__,
            ]
        for on_left in splits:
            left = sp.Add(*filter(on_left, scaled))
            right = -sp.Add(*(part for part in scaled if not on_left(part)))
            if symbols(left - right) and shape(left - right) == shape(term):
                yield term.func(better(left), better(right), evaluate=False)
