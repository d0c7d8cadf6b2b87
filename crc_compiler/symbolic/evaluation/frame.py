"""A point at which terms are evaluated, with what has been computed there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from crc_compiler.arrays import Array
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var

Point = Mapping[Var, Array]
Gradients = dict[Var, Array]
Pullback = Callable[[Array, Gradients], None]  # adds a weighted subgradient to the totals
Traced = tuple[Array, Pullback | None]


@dataclass
class Frame:
    """The variables' values, and the subterms' values and running error bounds."""

    point: Point
    known: dict[Term, Traced] = field(default_factory=dict)
    errors: dict[Term, Array] = field(default_factory=dict)

    def row(self, i: int) -> Frame:
        return Frame({x: value[i % len(value)][None] for x, value in self.point.items()})


@lru_cache(maxsize=20_000)
def stabler(term: Term) -> Term | None:
    """The equal term that is computed in its place, if its atom knows one."""
    stable = atoms.atom_of(term).stable(term)
    return None if stable is term else stable
