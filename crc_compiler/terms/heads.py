"""The operations that sympy lacks, or would rewrite in ways that are wrong or slow for arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.terms.symbols import OUTCOMES, Literal, Shape, Term, shape, symbols, variables

TRUE, FALSE = sp.S.One, sp.S.Zero


class Head(sp.Function):
    """Acts by entry, unless it states its `dims`. `eval` holds the rewrites that are always right."""

    is_extended_real = True

    @classmethod
    def _should_evalf(cls, arg: Term) -> int:
        return -1

    def _eval_evalf(self, prec: int) -> None:
        return None

    def _sympystr(self, printer: Any) -> str:
        return f"{type(self).__name__}({', '.join(map(printer.doprint, self.args))})"

    @property
    def free_symbols(self) -> set[Any]:
        return set(symbols(self))


class Reduction(Head):
    """From an array to a number."""

    dims: Shape = ()


# Conditions


class Comparison(Head):
    holds: tuple[int, ...]  # the signs of `left − right` that satisfy it

    @classmethod
    def eval(cls, left: Term, right: Term) -> Term:
        if sp.oo in (left, right) and any(
            not (s.serial or s.is_positive) for s in symbols(left) | symbols(right)
        ):
            return None  # a parameter may yet be given as inf
        gap = sp.S.Zero if left == right else left - right
        known = {-1: gap.is_extended_negative, 0: gap.is_zero, 1: gap.is_extended_positive}
        possible = {sign for sign, fact in known.items() if fact is not False}
        if possible <= set(cls.holds):
            return TRUE
        return None if possible & set(cls.holds) else FALSE


class AtMost(Comparison):
    holds = (-1, 0)


class Below(Comparison):
    holds = (-1,)


class Equal(Comparison):
    holds = (0,)


class Both(Head):
    @classmethod
    def eval(cls, *parts: Term) -> Term:
        flat = tuple(dict.fromkeys(c for part in parts for c in conjuncts(part)))
        if FALSE in flat or len(flat) < 2:
            return FALSE if FALSE in flat else flat[0] if flat else TRUE
        return None if flat == parts else cls(*flat)


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if isinstance(condition, Both) else () if condition == TRUE else (condition,)


class Every(Reduction):
    @classmethod
    def eval(cls, condition: Term) -> Term:
        if isinstance(condition, Both):
            return Both(*map(cls, condition.args))
        return None if shape(condition) else condition


class Indicator(Head):
    """0 where the condition holds, else ∞."""

    @classmethod
    def eval(cls, condition: Term) -> Term:
        if isinstance(condition, Both):
            return sp.Add(*map(cls, condition.args))
        return {TRUE: sp.S.Zero, FALSE: sp.oo}.get(condition)


class If(Head):
    @classmethod
    def eval(cls, condition: Term, then: Term, otherwise: Term) -> Term:
        if condition in (TRUE, FALSE):
            return then if condition == TRUE else otherwise
        if otherwise == sp.oo:
            return then + Indicator(condition)
        if then == sp.oo and isinstance(condition, AtMost | Below):
            opposite = Below if isinstance(condition, AtMost) else AtMost
            return otherwise + Indicator(opposite(*condition.args[::-1]))
        return None


def is_constraint(term: Term) -> bool:
    """Whether the term is only ever 0 or ∞."""
    if isinstance(term, Minimize):
        return all(map(is_constraint, sp.Add.make_args(term.args[0])))
    return isinstance(term, Indicator)


def times(factor: Term, term: Term) -> Term:
    """A product in which a constraint stays a constraint, as it does in the limit of a small factor."""
    if not term.has(Indicator) or factor.is_negative or factor.has(Indicator):
        return factor * term
    if variables(factor) and not factor.is_positive:
        return factor * term
    return sp.Add(*(t if is_constraint(t) else factor * t for t in sp.Add.make_args(term)))


# By entry


def _pull_scale(term: Term) -> tuple[Term, Term]:
    """`term` as a known positive factor, times a rest whose sign is normalised."""
    factors = sp.Mul.make_args(-term if term.could_extract_minus_sign() else term)
    scale = [f for f in factors if f.is_positive]
    return sp.Mul(*scale), sp.Mul(*(f for f in factors if f not in scale))


class Abs(Head):
    is_nonnegative = True

    @classmethod
    def eval(cls, x: Term) -> Term:
        if x.is_extended_nonnegative or x.is_extended_nonpositive:
            return x if x.is_extended_nonnegative else -x
        scale, rest = _pull_scale(x)
        return None if rest == x else scale * cls(rest)

    def _eval_power(self, exponent: Term) -> Term:
        return self.args[0] ** exponent if exponent.is_even else None


class Extreme(Head):
    direction: int

    @classmethod
    def eval(cls, *parts: Term) -> Term:
        kept: list[Term] = []
        for part in (p for whole in parts for p in (whole.args if isinstance(whole, cls) else [whole])):
            if not any(k == part or (cls.direction * (k - part)).is_extended_nonnegative for k in kept):
                kept = [k for k in kept if not (cls.direction * (part - k)).is_extended_nonnegative]
                kept.append(part)
        kept.sort(key=lambda part: not variables(part))
        return kept[0] if len(kept) == 1 else None if tuple(kept) == parts else cls(*kept)

    def _eval_is_extended_nonnegative(self) -> bool | None:
        enough = any if self.direction > 0 else all
        return enough(part.is_extended_nonnegative for part in self.args) or None


class Max(Extreme):
    direction = 1


class Min(Extreme):
    direction = -1


class XLogX(Head):
    @classmethod
    def eval(cls, x: Term) -> Term:
        return sp.S.Zero if x.is_zero else x * sp.log(x) if x.is_number else None

    def fdiff(self, argindex: int = 1) -> Term:
        return sp.log(self.args[0]) + 1


class LogAddExp(Head):
    """log(exp(a) + exp(b) + …), which does not overflow."""

    def _eval_derivative(self, x: Term) -> Term:
        # Written so that x appears once where it can, and may be isolated.
        first, *others = self.args
        shares = (1 / sp.Add(*(sp.exp(other - part) for other in self.args)) for part in others)
        return first.diff(x) + sp.Add(*((p - first).diff(x) * s for p, s in zip(others, shares, strict=True)))


class Special(Head):
    """A function from scipy, without a cone form. `evaluate` lists them by name."""


class LogSinhc(Special):
    """log(sinh(x) / x)."""


class Log1p(Special):
    """log(1 + x), which keeps its digits near 0."""


class WrightOmega(Special):
    """lambertw(exp(x)), which does not overflow."""


class NormalQuantile(Special): ...


class NormalDensity(Special): ...


class StudentQuantile(Special): ...


class StudentDensity(Special): ...


# Linear maps


class Sum(Reduction):
    """Sum(x, length). Over `OUTCOMES` it is the expectation."""

    @classmethod
    def eval(cls, x: Term, length: Term) -> Term:
        parts = sp.Add.make_args(x)
        if limits := [part for part in parts if isinstance(part, Indicator)]:
            rest = sp.Add(*(part for part in parts if part not in limits))
            return cls(rest, length) + sp.Add(*(Indicator(Every(part.args[0])) for part in limits))
        if not shape(x):
            return x if length == OUTCOMES else x * length
        if isinstance(x, Minimize):
            return Minimize(cls(x.args[0], length), x.bound)
        scale = sp.Mul(*(f for f in sp.Mul.make_args(x) if not shape(f)))
        return None if scale == 1 else times(scale, cls(x / scale, length))

    def _eval_is_extended_nonnegative(self) -> bool | None:
        return self.args[0].is_extended_nonnegative or None


def total(x: Term) -> Term:
    return Sum(x, shape(x)[0]) if shape(x) else x


class Entry(Head):
    """Entry(x, position), along the first axis."""

    is_real = True

    @classmethod
    def eval(cls, x: Term, position: Term) -> Term:
        if isinstance(x, Stack) and position.is_Integer:
            return x.args[position]
        if isinstance(x, Literal) and position.is_Integer:
            value = x.array[int(position)]
            return Literal(value) if value.ndim else sp.Rational(repr(float(value)))
        return None if shape(x) else x

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])[1:]


class Slice(Head):
    """Slice(x, start, stop), along the first axis."""

    is_real = True

    @classmethod
    def eval(cls, x: Term, start: Term, stop: Term) -> Term:
        return x if not shape(x) or (start == 0 and stop == shape(x)[0]) else None

    @property
    def dims(self) -> Shape:
        return (self.args[2] - self.args[1], *shape(self.args[0])[1:])


class Embed(Head):
    """Embed(x, start, stop, length): zeros, with x from start to stop. The adjoint of a slice."""

    @property
    def dims(self) -> Shape:
        return (self.args[3],)


class Stack(Head):
    is_real = True

    @classmethod
    def eval(cls, *parts: Term) -> Term:
        if all(isinstance(p, Literal) or (p.is_number and p.is_comparable) for p in parts):
            return Literal([p.array if isinstance(p, Literal) else float(p) for p in parts])
        if isinstance(parts[0], Entry):
            owner, start = parts[0].args
            if all(part == Entry(owner, start + i) for i, part in enumerate(parts)):
                return Slice(owner, start, start + len(parts))
        return None

    @property
    def dims(self) -> Shape:
        return (sp.Integer(len(self.args)), *max(map(shape, self.args), key=len))


class Product(Head):
    """A matrix times a vector or a matrix."""

    is_real = True

    @classmethod
    def eval(cls, matrix: Term, x: Term) -> Term:
        if isinstance(matrix, Diag) and len(shape(x)) == 1:
            return matrix.args[0] * x
        return x if x == 0 else None

    @property
    def dims(self) -> Shape:
        return (shape(self.args[0])[0], *shape(self.args[1])[1:])


class Transpose(Head):
    @classmethod
    def eval(cls, matrix: Term) -> Term:
        if isinstance(matrix, Literal):
            return Literal(matrix.array.T)
        return matrix.args[0] if isinstance(matrix, cls) else matrix if len(shape(matrix)) < 2 else None

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])[::-1]


class Diag(Head):
    """A vector's diagonal matrix, or a matrix's diagonal."""

    @property
    def dims(self) -> Shape:
        inner = shape(self.args[0])
        return inner * 2 if len(inner) == 1 else inner[:1]


class Root(Head):
    """A square R with RᵀR equal to a covariance."""


class Centred(Head):
    """Centred(D, p): draws less their mean. A draw of probability 0 becomes the mean, which is harmless."""


# Norms and other functions of a whole vector


class Gauge(Reduction):
    """A norm or seminorm of its first argument."""

    is_nonnegative = True


class Norm(Gauge):
    @classmethod
    def eval(cls, x: Term, p: Term) -> Term:
        if not shape(x):
            return Abs(x)
        if isinstance(x, Abs):
            return cls(x.args[0], p)
        factors = sp.Mul.make_args(x)
        scale = sp.Mul(*(f for f in factors if not shape(f) and not variables(f)))
        return None if scale == 1 else Abs(scale) * cls(x / scale, p)


class Ellipsoidal(Gauge):
    """A diagonal covariance is the 2-norm of a scaled vector."""

    power: Term

    @classmethod
    def eval(cls, x: Term, covariance: Term) -> Term:
        if isinstance(covariance, Diag):
            covariance = covariance.args[0]
        if x == 0:
            return x
        if len(shape(covariance)) < 2:
            return Norm(x * (sp.oo if covariance == 0 and cls.power < 0 else covariance**cls.power), 2)
        return cls(-x, covariance) if x.could_extract_minus_sign() else None


class QuadNorm(Ellipsoidal):
    power = sp.S.Half


class Mahalanobis(Ellipsoidal):
    power = -sp.S.Half


class LargestEigenvalue(Reduction):
    is_positive = True


class Largest(Reduction):
    @classmethod
    def eval(cls, x: Term) -> Term:
        return Norm(x.args[0], sp.oo) if isinstance(x, Abs) else None if shape(x) else x


class LogSumExp(Reduction):
    """LogSumExp(x, weights) = log Σ weights·exp(x)."""

    @classmethod
    def eval(cls, x: Term, weights: Term) -> Term:
        return None if shape(x) or shape(weights) else x


class Quantile(Reduction):
    """Quantile(X, p, probabilities)."""


# Functions defined by an optimisation


class Binder(Head):
    """Its second argument is a variable that is local to its first."""

    @property
    def bound(self) -> Term:
        return self.args[1]


class Minimize(Binder):
    """Minimize(body, variable); by entry if the body is a vector. A positive variable stays positive."""

    @classmethod
    def eval(cls, body: Term, bound: Term) -> Term:
        return None if bound in symbols(body) else body

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])


class Conjugate(Binder):
    """Conjugate(body, x, s) = sup ⟨s, x⟩ − body; by entry if x is a scalar."""

    @property
    def dims(self) -> Shape:
        return () if shape(self.bound) else max(shape(self.args[0]), shape(self.args[2]), key=len)


class Opaque(Head):
    """Opaque(term, label): computed as `term`, but shown as `label` and never taken apart."""

    @property
    def dims(self) -> Shape:
        return shape(self.args[0])


class Generated(Head):
    """An array that a law makes from its arguments: quadrature nodes, their weights, or seeded draws."""

    def generate(self, *arguments: np.ndarray) -> np.ndarray:
        raise NotImplementedError
