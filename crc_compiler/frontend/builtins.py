"""The functions that the language cannot define for itself, and the kinds of argument that they take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import sympy as sp

from crc_compiler.terms import heads as h
from crc_compiler.terms.symbols import Term, shape

CONSTANTS = {"inf": sp.oo, "pi": sp.pi}


@dataclass(frozen=True)
class Builtin:
    """`kinds` has a key of `Elaborator.expect` for each argument; the last `optional` may be left out."""

    build: Callable[..., Term]
    kinds: tuple[str, ...] = ("entries",)
    optional: int = 0
    repeats: bool = False

    @property
    def arity(self) -> tuple[int, float]:
        return len(self.kinds) - self.optional, float("inf") if self.repeats else len(self.kinds)


def _lambert(x: Term, branch: Term = 0) -> Term:
    return sp.LambertW(x) if branch == 0 else sp.LambertW(x, -1)


def _length(x: Term) -> Term:
    return shape(x)[0] if shape(x) else sp.S.One


BUILTINS = {
    "abs": Builtin(h.Abs),
    "sqrt": Builtin(sp.sqrt),
    "xlogx": Builtin(h.XLogX),
    "logsinhc": Builtin(h.LogSinhc),
    **{
        name: Builtin(getattr(sp, name))
        for name in ("exp", "log", "cosh", "sinh", "tanh", "asinh", "acosh", "atanh")
    },
    "lambertw": Builtin(_lambert, ("entries", "number"), optional=1),
    "max": Builtin(lambda *x: h.Max(*x) if len(x) > 1 else h.Largest(x[0]), repeats=True),
    "min": Builtin(lambda *x: h.Min(*x) if len(x) > 1 else -h.Largest(-x[0]), repeats=True),
    "sum": Builtin(h.total, ("vector",)),
    "dot": Builtin(lambda a, b: h.total(a * b), ("vector", "vector")),
    "len": Builtin(_length, ("array",)),
    "diag": Builtin(h.Diag, ("array",)),
    "norm": Builtin(lambda x, p=2: h.Norm(x, p), ("vector", "norm order"), optional=1),
    "quad": Builtin(lambda x, q: h.QuadNorm(x, q) ** 2, ("vector", "covariance")),
    "mahalanobis": Builtin(h.Mahalanobis, ("vector", "covariance")),
    "lambda_max": Builtin(h.LargestEigenvalue, ("covariance",)),
    "centred": Builtin(
        lambda d, p=None: h.Centred(d, p or 1 / _length(d)), ("matrix", "probabilities"), optional=1
    ),
    "indicator": Builtin(lambda holds: h.Indicator(h.Every(holds)), ("condition",)),
    "infconv": Builtin(sp.Tuple, ("entries", "entries")),
    "worst": Builtin(h.Largest, ("random",)),
    "quantile": Builtin(lambda x, p: h.Quantile(x, p, 1), ("random", "probability")),
    "normal_density": Builtin(h.NormalDensity, ("number",)),
    "normal_quantile": Builtin(h.NormalQuantile, ("probability",)),
    "student_density": Builtin(h.StudentDensity, ("number", "positive")),
    "student_quantile": Builtin(h.StudentQuantile, ("probability", "positive")),
    # These return their argument, and refuse a value outside the type.
    **{name: Builtin(lambda x: x, (name,)) for name in ("positive", "nonnegative", "probability")},
}
