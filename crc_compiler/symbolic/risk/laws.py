"""Noise laws. Each says what it knows in closed form about X = s·δ, and how to draw δ."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import sympy as sp

from crc_compiler import arrays
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import FEATURES, Shape, Term, shape
from crc_compiler.symbolic.evaluation.evaluator import Array, Evaluator
from crc_compiler.symbolic.risk import tails

# How fast a risk may grow and stay finite. A polynomial's growth is its degree.
EXPONENTIAL, FASTER = 1e6, np.inf
NODES, DRAWS = 40_001, 2**14
_SOBOL_BITS = 30  # each point is the middle of its cell, so none is 0


@dataclass(frozen=True)
class Law:
    """A closed form that a law lacks is None. `x` is `spread(s)`, scaled."""

    arguments: tuple[Term, ...]

    name: ClassVar[str]
    signature: ClassVar[tuple[str, ...]]

    def bears(self, growth: float, evaluator: Evaluator) -> bool:
        """Whether the tails keep a risk of this growth finite."""
        return True

    def spread(self, s: Term) -> Term:
        """What the law of s·δ depends on."""
        raise NotImplementedError

    def deviation(self, x: Term) -> Term:
        return None

    def cumulant(self, x: Term) -> Term:
        return None

    def absolute_moment(self, p: Term) -> Term:
        """E|s·δ|^p at a spread of 1."""
        return None

    def worst(self, x: Term) -> Term:
        return None

    def cvar(self, x: Term, p: Term) -> Term:
        return None

    def outcomes(self, x: Term) -> tuple[Term, Term]:
        """Values of s·δ and their probabilities."""
        raise NotImplementedError

    def draw(self, random: np.random.Generator, rows: int, evaluator: Evaluator) -> Array:
        """One δ for each row."""
        raise NotImplementedError


class Nodes(atoms.Generated):
    """Nodes(kind, order, which): a trapezoid rule (0) and its weights (1), dense where the mass is."""

    dims: Shape = (sp.Integer(NODES),)

    @classmethod
    def value(cls, *arguments: Array) -> Array:
        kind, order, which = arguments
        tau = np.linspace(-1, 1, NODES)[None]
        if kind.item() == 0:
            z = np.sinh(4.3 * tau)
            mass = np.exp(-(z**2) / 2) * np.cosh(4.3 * tau)
        elif kind.item() == 1:
            z = np.sinh(angle := np.sinh(6 * tau))
            mass = np.exp(
                np.log(np.cosh(angle) * np.cosh(6 * tau)) - (order + 1) / 2 * np.log1p(z**2 / order)
            )
        else:
            z, mass = np.sin(np.pi / 2 * tau), np.abs(np.cos(np.pi / 2 * tau)) ** order
        return mass / mass.sum(axis=1, keepdims=True) if which.item() else z


class Elliptical(Law):
    """s·δ is ‖s‖_Σ times one standard variable."""

    signature: ClassVar[tuple[str, ...]] = ("covariance",)
    kind: ClassVar[int]

    def spread(self, s: Term) -> Term:
        return atoms.QuadNorm(s, self.arguments[-1])

    @property
    def order(self) -> Term:
        return FEATURES

    def quantile(self, p: Term) -> Term:
        return None

    def tail_mean(self, p: Term) -> Term:
        """The mean of the worst 1 − p."""
        return None

    def cvar(self, x: Term, p: Term) -> Term:
        return None if (tail := self.tail_mean(p)) is None else tail * x

    def outcomes(self, x: Term) -> tuple[Term, Term]:
        return x * Nodes(self.kind, self.order, 0), Nodes(self.kind, self.order, 1)

    def radius(self, random: np.random.Generator, normal: Array, evaluator: Evaluator) -> Array:
        return np.ones((1, 1))

    def draw(self, random: np.random.Generator, rows: int, evaluator: Evaluator) -> Array:
        normal = random.normal(size=(rows, evaluator.length(FEATURES)))
        factor = arrays.transpose(evaluator.matrix(atoms.Root(self.arguments[-1])))
        return arrays.apply(factor, normal * self.radius(random, normal, evaluator))


class Gaussian(Elliptical):
    name, kind = "gaussian", 0

    @property
    def order(self) -> Term:
        return sp.S.Zero

    def bears(self, growth: float, evaluator: Evaluator) -> bool:
        return growth <= EXPONENTIAL

    def deviation(self, x: Term) -> Term:
        return x

    def cumulant(self, x: Term) -> Term:
        return x**2 / 2

    def absolute_moment(self, p: Term) -> Term:
        return 2 ** (p / 2) * sp.gamma((p + 1) / 2) / sp.sqrt(sp.pi)

    def quantile(self, p: Term) -> Term:
        return atoms.NormalQuantile(p)

    def tail_mean(self, p: Term) -> Term:
        return atoms.NormalDensity(self.quantile(p)) / (1 - p)


class Student(Elliptical):
    name, kind, signature = "student", 1, ("positive", "covariance")

    @property
    def order(self) -> Term:
        return self.arguments[0]

    def bears(self, growth: float, evaluator: Evaluator) -> bool:
        return bool((evaluator.value(self.order) > max(growth, 1)).all()) and growth < EXPONENTIAL

    def deviation(self, x: Term) -> Term:
        return x * sp.sqrt(self.order / (self.order - 2))

    def quantile(self, p: Term) -> Term:
        return atoms.StudentQuantile(p, self.order)

    def tail_mean(self, p: Term) -> Term:
        q, nu = self.quantile(p), self.order
        return atoms.StudentDensity(q, nu) * (nu + q**2) / ((nu - 1) * (1 - p))

    def radius(self, random: np.random.Generator, normal: Array, evaluator: Evaluator) -> Array:
        nu = np.broadcast_to(evaluator.value(self.order), (len(normal), 1))
        return np.sqrt(nu / random.chisquare(nu))


class Ellipsoid(Elliptical):
    name, kind = "ellipsoid", 2

    def deviation(self, x: Term) -> Term:
        return x / sp.sqrt(FEATURES + 2)

    def worst(self, x: Term) -> Term:
        return x

    def quantile(self, p: Term) -> Term:
        q = atoms.StudentQuantile(p, FEATURES + 1)  # one coordinate of a ball is a rescaled Student variable
        return q / sp.sqrt(FEATURES + 1 + q**2)

    def radius(self, random: np.random.Generator, normal: Array, evaluator: Evaluator) -> Array:
        reach = random.random((len(normal), 1)) ** (1 / normal.shape[1])
        return reach / np.linalg.norm(normal, axis=1, keepdims=True)


class Moments(Elliptical):
    """The worst law with a given covariance. Its draws, for stress tests alone, are Gaussian."""

    name = "moments"

    def bears(self, growth: float, evaluator: Evaluator) -> bool:
        return growth <= 2

    def deviation(self, x: Term) -> Term:
        return x

    def quantile(self, p: Term) -> Term:
        return sp.sqrt(p / (1 - p))

    tail_mean = quantile


class Draws(atoms.Generated):
    """Draws(kind, features, seed): scrambled Sobol' points, each beside its mirror image for a mean of 0."""

    dims: Shape = (sp.Integer(DRAWS), FEATURES)

    @classmethod
    def value(cls, *arguments: Array) -> Array:
        from scipy.stats import qmc

        kind, features, seed = (int(argument.item()) for argument in arguments)
        random, even = np.random.default_rng(seed), min(features, qmc.Sobol.MAXDIM)
        points = qmc.Sobol(even, bits=_SOBOL_BITS, rng=random).random(DRAWS // 2) + 0.5 ** (_SOBOL_BITS + 1)
        half = INDEPENDENT[kind].standard(np.hstack([points, random.random((len(points), features - even))]))
        return np.vstack([half, -half])[None]


class TailMean(atoms.AxisAtom):
    """TailMean(x, level, kind): the cvar of a sum of independent entries with the scales x ≥ 0."""

    is_nonnegative, homogeneous = True, True

    @classmethod
    def value(cls, *x: Any) -> Array:
        return _tail_mean(*x)[0]

    @classmethod
    def derivative(cls, i: int, y: Array, *x: Any) -> Any:
        return _tail_mean(*x)[1]


def _tail_mean(x: Array, level: Array, kind: Array) -> tuple[Array, Array]:
    """The value and the gradient come together, but are asked for in turn."""
    return _kept_tail_mean(x.astype(float).tobytes(), len(x), tuple(level.flat), int(kind.item()))


@lru_cache(maxsize=1)
def _kept_tail_mean(x: bytes, rows: int, levels: tuple[float, ...], kind: int) -> tuple[Array, Array]:
    scales = np.frombuffer(x).reshape(rows, -1)
    return tails.tail_mean(INDEPENDENT[kind].transform, scales, np.array(levels)[:, None])


class Independent(Law):
    signature = ("scale",)
    variance: ClassVar[Term]
    transform: ClassVar[tails.Transform]

    @staticmethod
    def standard(uniform: Array) -> Array:
        """The quantile function at a scale of 1."""
        raise NotImplementedError

    @property
    def kind(self) -> int:
        return INDEPENDENT.index(type(self))

    def spread(self, s: Term) -> Term:
        return self.arguments[0] * s

    def deviation(self, x: Term) -> Term:
        return sp.sqrt(self.variance) * atoms.Norm(x, 2)

    def worst(self, x: Term) -> Term:
        return atoms.Norm(x, 1)

    def cvar(self, x: Term, p: Term) -> Term:
        scale = sp.Mul(*(factor for factor in sp.Mul.make_args(x) if not shape(factor)))
        return atoms.Abs(scale) * TailMean(atoms.Abs(x / scale), p, self.kind)

    def outcomes(self, x: Term, seed: int = 0) -> tuple[Term, Term]:
        return atoms.Product(Draws(self.kind, FEATURES, seed), x), sp.Rational(1, DRAWS)

    def draw(self, random: np.random.Generator, rows: int, evaluator: Evaluator) -> Array:
        uniform = random.random((rows, evaluator.length(FEATURES)))
        return evaluator.value(self.arguments[0]) * self.standard(uniform)


class Uniform(Independent):
    name, variance = "uniform", sp.Rational(1, 3)
    transform = tails.UNIFORM

    @staticmethod
    def standard(uniform: Array) -> Array:
        return 2 * uniform - 1

    def cumulant(self, x: Term) -> Term:
        return atoms.total(atoms.LogSinhc(x))


class Rademacher(Independent):
    name, variance = "rademacher", sp.S.One
    transform = tails.RADEMACHER

    @staticmethod
    def standard(uniform: Array) -> Array:
        return np.where(uniform < 0.5, -1.0, 1.0)

    def cumulant(self, x: Term) -> Term:
        return atoms.total(sp.log(sp.cosh(x)))


class Laplace(Independent):
    name, variance = "laplace", sp.S(2)
    transform = tails.LAPLACE

    @staticmethod
    def standard(uniform: Array) -> Array:
        return np.sign(0.5 - uniform) * np.log(2 * np.minimum(uniform, 1 - uniform))

    def bears(self, growth: float, evaluator: Evaluator) -> bool:
        return growth < EXPONENTIAL

    def worst(self, x: Term) -> Term:
        return None

    def cumulant(self, x: Term) -> Term:
        return atoms.total(-sp.log(1 - x**2) + atoms.Indicator(atoms.Below(atoms.Abs(x), 1)))


class Samples(Law):
    name, signature = "samples", ("draws", "probabilities")

    @property
    def probabilities(self) -> Term:
        return self.arguments[1] if len(self.arguments) > 1 else 1 / shape(self.arguments[0])[0]

    @property
    def draws(self) -> Term:
        return atoms.Centred(self.arguments[0], self.probabilities)

    def spread(self, s: Term) -> Term:
        return s

    def outcomes(self, x: Term) -> tuple[Term, Term]:
        return atoms.Product(self.draws, x), self.probabilities

    def draw(self, random: np.random.Generator, rows: int, evaluator: Evaluator) -> Array:
        draws, chances = evaluator.value(self.draws), evaluator.value(self.probabilities)
        ends = np.cumsum(np.broadcast_to(chances, (len(chances), draws.shape[1])), axis=1)[:, :-1]
        luck = random.random(rows)
        picks = (
            np.searchsorted(ends[0], luck, "right") if len(ends) == 1 else (ends <= luck[:, None]).sum(axis=1)
        )
        return draws[np.arange(rows) % len(draws), picks]


INDEPENDENT: list[type[Independent]] = [Uniform, Rademacher, Laplace]
_ALL: list[type[Law]] = [Gaussian, Student, Ellipsoid, Moments, Samples, *INDEPENDENT]
LAWS = {law.name: law for law in _ALL}
