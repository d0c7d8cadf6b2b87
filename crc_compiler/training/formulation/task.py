"""A spec with its values: everything of a fit but the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from crc_compiler.arrays import Array
from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.derivation.edges import by_cases
from crc_compiler.derivation.feature_space import UNITS
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.symbolic.conjugate.convex import Convex


def _lowered(g: Convex) -> Any:
    return g.lowered


@dataclass(frozen=True)
class Task:
    """`values` holds each class's value, or sample rows of a per-row one; `per` says which those are."""

    spec: CheckedSpec
    values: Values
    per: dict[str, str]
    scaling: tuple[Array, Array] | None = None  # the mean and deviation that `standardize` removes
    lifted: bool = False  # whether the discount is carried into feature space
    robust: bool = True  # False leaves the discount out
    averse: bool = True  # False takes the sum of the losses in place of their risk
    joint_classes: tuple[int, ...] = ()  # the positions of those that one joint problem takes

    def regularizer(self, need: Callable[[Convex], Any] = _lowered) -> tuple[Convex, Bound[Any]]:
        """g and its values. `need` derives what the caller will use, so that its conditions are checked."""
        return by_cases(partial(self._regularizer, need), self.spec, self.values)

    def _regularizer(self, need: Callable[[Convex], Any], values: Values) -> tuple[Convex, Bound[Any]]:
        spec = self.spec
        # Values such as a radius of 0 leave no discount to carry over.
        if not self.lifted or derive(spec).chains.at(values).derived.regularizer.term == 0:
            bound = derive(spec).chains.at(values, lambda chain: need(chain.regularizer))
            return bound.derived.regularizer, bound
        bound = (
            derive(spec).lifts[UNITS.name in values].at(values, lambda lift: need(lift.discount.conjugate))
        )
        return bound.derived.discount.conjugate, bound


def is_even(g: Convex) -> bool:
    """Whether g(−s) = g(s), by the look of g or of its conjugate."""
    return any(f.is_even for f in (g, g.source) if f)
