"""The method of multipliers, with semismooth Newton steps (as in Li, Sun and Toh's SSNAL).

Each outer iteration, or *round*, minimises the augmented Lagrangian (see `lagrangian`), updates the dual
variables, and reduces the smoothing μ. Since the dual variables converge, μ need not go to 0. A `Space` says
how the unknowns are held, and on which part of them a round works.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time, seconds_left
from crc_compiler.solvers.newton.lagrangian import Multipliers
from crc_compiler.solvers.newton.line_search import Trial, line_search
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS
from crc_compiler.solvers.solver import Iterate, Start

_LEAST_MU = 1e-13
_ROUNDS, _STEPS = 200, 100
_IDLE_STEPS, _ROUNDING = 3, 1e-15
_IDLE_ROUNDS = 8  # without halving the slack
_CLIMB = 0.01
_LOOSE = 0.02  # of the slack: a smaller Newton decrement ends a round that is not the last
_TIGHT = 0.1  # of the accuracy: what the gradient may cost the bound
_EXHAUSTED = 1e-26  # of the value: a smaller decrement is rounding error
_SETTLED = 0.3  # the share by which the working set may still grow once μ falls
_NEGLIGIBLE = 1e-14  # times the height of the problem
_RUNAWAY = 1e30  # times the height of the problem
_DAMPING = 1e-4  # of each slope; so no step is much longer than 10,000 typical sizes


class Evaluated(Protocol):
    """What the method reads of the augmented Lagrangian at a point; see `State`."""

    value: float

    @property
    def loss_slack(self) -> float: ...

    @property
    def size(self) -> float: ...

    @property
    def slack(self) -> float: ...

    @property
    def rough_slack(self) -> float: ...


State = TypeVar("State", bound=Evaluated)


@dataclass(frozen=True)
class NewtonStep:
    """A Newton step, in the unknowns and in the scores. `slope` is the derivative along it."""

    x: Array
    scores: Array
    slope: float


class Space(ABC, Generic[State]):
    """The unknowns of a problem, and the working set among them."""

    cold_mu = 1.0  # of a start from nothing, in typical errors
    growing_mu = 0.15  # while the working set grows
    growing_steps = 4  # in such a round, whose solution will soon be out of date

    def __init__(self, problem: Problem):
        self.problem = problem

    @abstractmethod
    def begin(self, x: Array, multipliers: Multipliers, mu: float) -> State:
        """The state with which the first round starts."""

    @abstractmethod
    def residual(self, state: State) -> float:
        """What the gradient would cost a bound; ∞ unless the penalty is strongly convex."""

    def mismatch(self, state: State) -> float:
        """What it would cost a bound that a bundle's cuts lack the slope of its quadratic term."""
        return 0.0

    @abstractmethod
    def newton_step(self, state: State) -> NewtonStep: ...

    @abstractmethod
    def trial(self, state: State, step: NewtonStep, length: float) -> Trial[State]:
        """The state and the slope some way along a step."""

    @abstractmethod
    def pending(self, state: State) -> float:
        """The rows or columns that should join the working set, as a share of it."""

    @abstractmethod
    def iterate(self, state: State, error: float) -> Iterate: ...

    @abstractmethod
    def advance(self, state: State, mu: float) -> State:
        """The state with which the next round starts: new multipliers, and a new working set."""

    def iterates(self, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        """The method of multipliers in this space, from w = 0 unless a start is given."""
        start = start or Start(np.zeros(self.problem.objective.shape), self.cold_mu)
        mu = min(start.distance, self.cold_mu)
        return method_of_multipliers(self, start.x, dict(start.memory), mu, accuracy)

    def search(self, state: State, step: NewtonStep) -> Trial[State]:
        """A good point along a step."""
        return line_search(partial(self.trial, state, step), Trial(0.0, state.value, step.slope, state))

    def mu_divisor(self, steps: int) -> float:
        """By what to divide μ after a round of so many steps."""
        if steps <= 4:
            return 5.0
        return 3.0 if steps <= 10 else 2.0


def damping_for(gradient: Array, sizes: Array) -> Array | None:
    """What to add to the Hessian's diagonal; None if the gradient is 0 or not finite."""
    slopes = np.abs(gradient * sizes)
    if not 0 < slopes.sum() < np.inf:
        return None
    typical = np.sort(slopes[slopes > 0])[np.count_nonzero(slopes) // 3]
    return _DAMPING * (slopes + typical) / np.where(sizes > 0, sizes, 1.0) ** 2


def residual_of(gradient: Array, sizes: Array, modulus: Array) -> float:
    """`Space.residual`, for explicit features."""
    if not modulus[WEIGHTS].all():
        return np.inf
    # Balancing the intercept's slope moves each other by about a typical cell times as much.
    unbalanced = np.abs(gradient[INTERCEPT]) * sizes[INTERCEPT]
    moved = np.abs(gradient[WEIGHTS]) + unbalanced[..., None] / sizes[WEIGHTS]
    return float((moved**2 @ (0.5 / modulus[WEIGHTS]) + unbalanced).sum())


def _minimise(
    space: Space[State], state: State, accuracy: float, least: float, most_steps: int
) -> tuple[State, int]:
    """Newton's method at fixed multipliers. Values below `least` count as that large."""
    smallest, idle = np.inf, 0
    for steps in range(most_steps):
        check_time()
        size = max(state.size, least)
        if steps and space.residual(state) <= _TIGHT * max(accuracy * size, state.loss_slack):
            break
        step = space.newton_step(state)
        decrement = -step.slope
        if not decrement > _EXHAUSTED * size:
            break
        found = space.search(state, step)
        # Where rounding error hides the fall of the value, only a falling decrement shows progress.
        idle = 0 if decrement < smallest / 4 or found.value < state.value - _ROUNDING * size else idle + 1
        state, smallest = found.state, min(smallest, decrement)
        if idle == _IDLE_STEPS:
            break
        gain = decrement * max(found.length, 1)
        if not found.length or seconds_left() < 0 or state.size > _RUNAWAY * space.problem.height:
            break
        if gain < size and state.rough_slack > accuracy * size and gain <= _LOOSE * state.rough_slack:
            break
    return state, steps + 1


def method_of_multipliers(
    space: Space[State], x: Array, multipliers: Multipliers, mu: float, accuracy: float
) -> Iterator[Iterate]:
    """One iterate a round, for as long as rounds gain anything."""
    least, lowest, idle, before = _NEGLIGIBLE * space.problem.height, np.inf, 0, np.inf
    last_size = np.inf
    with np.errstate(all="ignore"):
        state = space.begin(x, multipliers, mu)
        growing = space.pending(state) >= _SETTLED
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):  # a trial may leave a domain, or overflow
            state, steps = _minimise(
                space, state, accuracy, least, space.growing_steps if growing else _STEPS
            )
            size, pending = max(state.size, least), space.pending(state)
            slack = state.slack / size
            error = slack + space.mismatch(state) / size
            if not np.isfinite(error):
                return
            iterate = space.iterate(state, max(error, min(pending, 1) + 10 * accuracy) if pending else error)
        yield iterate
        # The error may rise for some rounds while a soft boundary pushes the objective up to its level.
        climbing, last_size = size > (1 + _CLIMB) * last_size, size
        if pending or climbing or error < lowest / 2:
            idle = 0
        else:
            idle += 3 if error < accuracy / 100 else 1
        lowest = error if pending else min(lowest, error)
        if idle >= _IDLE_ROUNDS or seconds_left() < 0 or state.size > _RUNAWAY * space.problem.height:
            return
        # A needlessly small μ costs steps, and the multipliers their digits.
        growing = pending >= _SETTLED
        waiting = growing and mu <= space.growing_mu
        enough = slack <= accuracy / 100 or slack <= min(accuracy, error / 2)
        falling_anyway = slack <= min(before / 100, 100 * accuracy)
        if not (waiting or enough or falling_anyway):
            mu = max(mu / space.mu_divisor(steps), _LEAST_MU)
        before = slack
        with np.errstate(all="ignore"):
            state = space.advance(state, mu)
