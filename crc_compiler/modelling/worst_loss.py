"""The training program: each row pays its worst loss on the interval [z − g(w), z + g(−w)] about its score z.

A margin y·z then moves down by g(y·w) and up by g(−y·w), and a residual y − z up by g(w) and down by g(−w).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crc_compiler.derivation.loss_ends import rising_sides
from crc_compiler.errors import SolveError
from crc_compiler.modelling.translation import Target
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.printing import text


def no_cone_form(role: str, function: Convex) -> SolveError:
    return SolveError(
        f"the {role} {text(function.term)} has no cone form and needs cuts, so no finite cone program is "
        "exact; use spec.estimator().fit or crc fit"
    )


def sides_of(loss: Convex, evaluator: Evaluator) -> list[int]:
    """The ends that the program takes the loss at."""
    return list(rising_sides(lambda x: evaluator.value(loss.term, {loss.x: x}))) or [-1]


@dataclass(frozen=True)
class RegularizerAt:
    """`at(w, signs)` is g(w), or for each row g(sign·w); only a g that goes `by_row` is given signs."""

    at: Callable[[Any, Any], Any]
    even: bool
    by_row: bool
    sides: list[int]


@dataclass(frozen=True)
class TrainingTerms:
    """The parts of the program, as objects or as source. A classifier's labels are −1 and 1."""

    target: Target
    argument: str  # of the loss: "margin", "residual" or "score"
    intercept: bool
    regularizer: RegularizerAt | None
    loss: Callable[[Any], Any]  # by row
    penalty: Callable[[Any, Any], Any]
    risk: Callable[[Any], Any] | None = None  # of the rows' losses, in place of their mean

    def program(self, X: Any, y: Any, weight: Any, C: Any) -> tuple[Any, Any, Any]:
        """The problem, w and b."""
        target, cp = self.target, self.target.cp
        w, b = target.variable("w", (X.shape[1],)), target.variable("b", ())
        if not self.intercept:
            target.require(b == 0)
        if self.argument == "residual":
            observed = target.named("residual", y - (X @ w + b))
        elif self.argument == "score":
            observed = target.named("score", X @ w + b)
        else:
            observed = target.named("margin", cp.multiply(y, X @ w + b))
        ends = [self.loss(end) for end in self._ends(observed, y, w)]
        loss = target.named("loss", cp.maximum(*ends) if len(ends) > 1 else ends[0])
        return self._problem(loss, target.named("penalty", self.penalty(w, b)), weight, C), w, b

    def joint_program(
        self, size: tuple[Any, Any], losses_of: Callable[[Any, Any], Any], weight: Any, C: Any
    ) -> tuple[Any, Any, Any]:
        """The same with a row of w for each class. `losses_of` and `penalty` take all of w and b."""
        target = self.target
        w, b = target.variable("w", size), target.variable("b", size[:1])
        if not self.intercept:
            target.require(b == 0)
        loss = target.named("loss", losses_of(w, b))
        return self._problem(loss, target.named("penalty", self.penalty(w, b)), weight, C), w, b

    def _problem(self, loss: Any, penalty: Any, weight: Any, C: Any) -> Any:
        """From the rows' losses."""
        target, cp = self.target, self.target.cp
        total = weight @ loss if self.risk is None else weight.sum() * target.named("risk", self.risk(loss))
        return cp.Problem(cp.Minimize(penalty + C * total), target.constraints)

    def _ends(self, observed: Any, y: Any, w: Any) -> list[Any]:
        if (regularizer := self.regularizer) is None:
            return [observed]
        known: dict[int, Any] = {}

        def along(sign: int) -> Any:
            """g(sign·w)."""
            if (sign := 1 if regularizer.even else sign) not in known:
                known[sign] = self._reach(regularizer.at(w if sign > 0 else -w, None), regularizer.by_row)
            return known[sign]

        def reach(side: int) -> Any:
            if self.argument != "margin" or regularizer.even:
                return along(side if self.argument == "residual" else -side)
            if regularizer.by_row:
                return self._reach(regularizer.at(w, y if side < 0 else -y), True)
            return along(-side) * (y > 0) + along(side) * (y < 0)

        return [observed + reach(side) if side > 0 else observed - reach(side) for side in regularizer.sides]

    def _reach(self, g: Any, by_row: bool) -> Any:
        """A variable above g. The worst loss only grows with it, so at the optimum it may as well equal g."""
        reach = self.target.variable("reach", (self.target.rows,) if by_row else ())
        self.target.require(g <= reach)
        return reach
