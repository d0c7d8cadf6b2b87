"""The functions that the language cannot define for itself, and the kinds of argument that they take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import sympy as sp

from crc_compiler import atoms as h
from crc_compiler.atoms.symbols import Term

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


def _extreme(atom: type[h.Extreme]) -> Builtin:
    """Of one argument, it is the extreme entry."""

    def build(*parts: Term) -> Term:
        return atom(*parts) if len(parts) > 1 else atom.direction * h.Largest(atom.direction * parts[0])

    return Builtin(build, repeats=True)


BUILTINS = {
    **{name: Builtin(a.build, a.kinds, a.optional, a.repeats) for name, a in h.BY_KEYWORD.items()},
    "max": _extreme(h.Max),
    "min": _extreme(h.Min),
    "infconv": Builtin(sp.Tuple, ("entries", "entries")),
    # These return their argument, and refuse a value outside the type.
    **{name: Builtin(lambda x: x, (name,)) for name in ("positive", "nonnegative", "probability")},
}
