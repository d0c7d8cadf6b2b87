"""Arrays and cvxpy expressions that know their axes, whether they are objects or source.

A number has no axis, a vector one and a matrix two. What differs by row has one more, in front.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Quantity:
    code: Any
    rank: int = 0
    by_row: bool = False

    def __add__(self, other: Any) -> Quantity:
        return by_entry(operator.add, self, other)

    def __sub__(self, other: Any) -> Quantity:
        return by_entry(operator.sub, self, other)

    def __neg__(self) -> Quantity:
        return replace(self, code=-self.code)

    def __truediv__(self, other: Any) -> Quantity:
        return by_entry(operator.truediv, self, other)

    @property
    def is_number(self) -> bool:
        """Whether it has no axis at all."""
        return not (self.rank or self.by_row)

    def at(self, index: Any) -> Quantity:
        """An entry, or a slice of the entries."""
        code = self.code[_ALL, index] if self.by_row else self.code[index]
        return Quantity(code, self.rank - (not isinstance(index, slice)), self.by_row)

    def _beside(self, rank: int, by_row: bool) -> Any:
        """With an axis of length 1 for each that it lacks; cvxpy is slow to broadcast without them."""
        if self.is_number or (self.rank, self.by_row) == (rank, by_row):
            return self.code
        return self.code[(_ALL, *[None] * (rank - self.rank))] if self.by_row else self.code[None]


def by_entry(function: Callable[..., Any], *arguments: Any, **options: Any) -> Quantity:
    """A function that acts by entry, on quantities and plain numbers."""
    quantities = [argument for argument in arguments if isinstance(argument, Quantity)]
    rank, by_row = max((q.rank for q in quantities), default=0), any(q.by_row for q in quantities)
    codes = (a._beside(rank, by_row) if isinstance(a, Quantity) else a for a in arguments)
    return Quantity(function(*codes, **options), rank, by_row)


def reduced(function: Callable[..., Any], x: Quantity, *others: Any, **options: Any) -> Quantity:
    """A function from a vector to a number. The other arguments are one for all rows."""
    codes = (other.code if isinstance(other, Quantity) else other for other in others)
    return Quantity(function(x.code, *codes, **options, **{"axis": 1} if x.by_row else {}), 0, x.by_row)
