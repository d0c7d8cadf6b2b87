"""One function at P arguments, such as each class's weights, or a class's differences from its P rivals.

Arguments and steps have the shape (P, n), and the function's c values (P, c). A function that `batches` is
expanded at all arguments in one call, and any other at one after another.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.function import Curvature, Curvatures, Function, Jacobian, Minorant


class Jacobians(ABC):
    """A matrix J of shape (c, n) for each argument."""

    @abstractmethod
    def apply(self, steps: Array) -> Array:
        """Each J·step."""

    @abstractmethod
    def adjoint(self, weights: Array) -> Array:
        """Each Jᵀ·weights."""

    @abstractmethod
    def mixed(self, mix: Any, rows: Array) -> Array:
        """These rows of each M·J, of shape (P, rows, n); one row may stand for all."""


@dataclass(frozen=True)
class _Gradients(Jacobians):
    """Of a single value."""

    slopes: Array

    def apply(self, steps: Array) -> Array:
        return np.einsum("pn,pn->p", self.slopes, steps)[:, None]

    def adjoint(self, weights: Array) -> Array:
        return weights * self.slopes

    def mixed(self, mix: Any, rows: Array) -> Array:
        return mix.times(Jacobian(np.ones(1)), rows) * self.slopes[:, None]


@dataclass(frozen=True)
class _JacobianList(Jacobians):
    each: list[Jacobian]

    def apply(self, steps: Array) -> Array:
        return np.array(list(map(Jacobian.apply, self.each, steps)))

    def adjoint(self, weights: Array) -> Array:
        return np.array(list(map(Jacobian.adjoint, self.each, weights)))

    def mixed(self, mix: Any, rows: Array) -> Array:
        return np.array([mix.times(jacobian, rows) for jacobian in self.each])


class Minorants(NamedTuple):
    """A `Minorant` for each argument."""

    intercept: Array
    jacobians: Jacobians

    @classmethod
    def of(cls, each: list[Minorant]) -> Minorants:
        return cls(np.array([m.intercept for m in each]), _JacobianList([m.jacobian for m in each]))


@dataclass(frozen=True)
class CurvatureList:
    """It does what `Curvatures` does, for Hessians of any structure."""

    each: list[Curvature]
    size: int

    @property
    def diagonal(self) -> Array:
        """Less the terms of low rank."""
        diagonals = [c.diagonal + (0 if c.dense is None else c.dense.diagonal()) for c in self.each]
        return np.array([diagonal + np.zeros(self.size) for diagonal in diagonals])

    def times(self, steps: Array) -> Array:
        return np.array(list(map(Curvature.times, self.each, steps)))

    def matrices(self) -> Array:
        return np.array([curvature.matrix(self.size) for curvature in self.each])


def values_at(function: Function, arguments: Array) -> Array:
    """The exact values."""
    if function.batches:
        return function.value(arguments)[:, None]
    return np.array([function.value(w) for w in arguments])


class Stack(ABC):
    """The smoothed values near each argument, as an `Expansion` gives them near one."""

    value: Array
    jacobians: Jacobians

    @staticmethod
    def of(function: Function, arguments: Array, multipliers: Any, mu: float) -> Stack:
        return (_Batch if function.batches else Each)(function, arguments, multipliers, mu)

    before: Any  # the multipliers that it used, which are the first ones if it was given none

    @property
    @abstractmethod
    def minorants(self) -> Minorants: ...

    @property
    @abstractmethod
    def slack(self) -> Array: ...

    @property
    @abstractmethod
    def multipliers(self) -> Any: ...

    @abstractmethod
    def curvatures(self, weights: Array) -> Curvatures | CurvatureList:
        """For each argument, the Hessian of the weighted sum of the values."""


class _Batch(Stack):
    def __init__(self, function: Function, arguments: Array, multipliers: Any, mu: float):
        self.before, self.expansion = multipliers, function.expand(arguments, multipliers, mu)
        self.value = self.expansion.value[:, None]
        self.jacobians = _Gradients(self.expansion.jacobian.rows(slice(None)))

    @property
    def minorants(self) -> Minorants:
        return Minorants(self.expansion.minorant.intercept[:, None], self.jacobians)

    @property
    def slack(self) -> Array:
        return self.expansion.slack[:, None]

    @property
    def multipliers(self) -> Any:
        return self.expansion.multipliers

    def curvatures(self, weights: Array) -> Curvatures:
        return self.expansion.curvatures(weights[:, 0])


class Each(Stack):
    """With one expansion for each argument."""

    def __init__(self, function: Function, arguments: Array, multipliers: Any, mu: float):
        self.before = multipliers or [function.first_multipliers(w) for w in arguments]
        self.size = arguments.shape[1]
        self.expansions = [function.expand(w, own, mu) for w, own in zip(arguments, self.before, strict=True)]
        self.value = np.array([expansion.value for expansion in self.expansions])
        self.jacobians = _JacobianList([expansion.jacobian for expansion in self.expansions])

    @cached_property
    def minorants(self) -> Minorants:
        return Minorants.of([expansion.minorant for expansion in self.expansions])

    @property
    def slack(self) -> Array:
        return np.array([expansion.slack for expansion in self.expansions])

    @property
    def multipliers(self) -> Any:
        return [expansion.multipliers for expansion in self.expansions]

    def curvatures(self, weights: Array) -> CurvatureList:
        pairs = zip(self.expansions, weights, strict=True)
        return CurvatureList([expansion.curvature(own) for expansion, own in pairs], self.size)
