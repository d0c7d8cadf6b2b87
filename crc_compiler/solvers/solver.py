"""What every solver declares, and how its iterates reach the certificate."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import seconds_left
from crc_compiler.solvers.certificate.dual_point import Dual
from crc_compiler.solvers.certificate.duality_gap import Certificate
from crc_compiler.solvers.objective.problem import Problem

_OFFER_INTERVAL = 0.25  # seconds, after which even a rough iterate is offered if progress is shown
_PROMISING = 1.5  # times the tolerance


@dataclass(frozen=True)
class Start:
    """Unknowns near the optimum, about how near in typical errors, and what a solver kept from before."""

    x: Array
    distance: float
    memory: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Iterate:
    """A proposal. `error` is the solver's own guess at its relative gap, which proves nothing."""

    x: Array
    model: Array  # x's own, moved onto the kinks that hold it
    hoisted: list[Array]
    error: float
    dual: Callable[[], Dual]
    memory: dict[Any, Any] = field(default_factory=dict)


class Solver(ABC):
    """A method that offers models and dual points to a certificate."""

    name: ClassVar[str]

    @abstractmethod
    def accepts(self, problem: Problem) -> bool:
        """Whether it applies."""

    @abstractmethod
    def cost(self, problem: Problem) -> float:
        """About how many seconds it takes. The cheapest solver runs first."""

    def may_follow(self, problem: Problem, affordable: float) -> bool:
        """Whether to try it after another solver has left the gap open."""
        return self.cost(problem) <= affordable

    @abstractmethod
    def solve(self, problem: Problem, certificate: Certificate, start: Start | None) -> None:
        """Offer points until the certificate is finished or no more can be gained."""


def _offer(certificate: Certificate, iterate: Iterate, thorough: bool) -> None:
    certificate.offer_model(iterate.model)
    certificate.offer_dual(iterate.dual(), thorough)
    if certificate.gap > certificate.tol:  # a weight on a huge cell may count although it is tiny
        certificate.offer_model(certificate.problem.objective.basis.model(iterate.x))
    if thorough:
        certificate.polish()


class IterativeSolver(Solver):
    """A solver for rows in memory, which can also solve a reduced problem for another solver."""

    @abstractmethod
    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        """Ever better proposals, which aim at this relative gap."""

    def solution(self, problem: Problem, start: Start | None, accuracy: float) -> Iterate | None:
        """The first iterate within the accuracy, or else the last."""
        iterate = None
        for iterate in self.iterates(problem, start, accuracy):
            if iterate.error <= accuracy:
                break
        return iterate

    def solve(self, problem: Problem, certificate: Certificate, start: Start | None) -> None:
        certificate.rows_kept = problem.rows.count
        iterate, offered, tol = None, time.monotonic(), certificate.tol
        for iterate in self.iterates(problem, start, tol):
            interval = _OFFER_INTERVAL if certificate.report else np.inf
            overdue = time.monotonic() - offered > min(interval, seconds_left() / 2)
            if iterate.error <= _PROMISING * tol or overdue:
                _offer(certificate, iterate, thorough=iterate.error <= tol / 100)
                offered = time.monotonic()
            if certificate.finished:
                break
        else:
            if iterate:
                _offer(certificate, iterate, thorough=True)
