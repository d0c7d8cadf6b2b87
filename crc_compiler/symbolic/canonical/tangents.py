"""Outer approximation: in a cone program, tangents stand for a convex function with no cone form.

Each row and entry has tangents of its own. `ConeSolver.solve_with_cuts` solves, and asks for more.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from crc_compiler.conic.affine import Affine
from crc_compiler.symbolic.canonical.cone_form import Curve
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.evaluation.probing import bisected

_STEEPEST = 1e7  # a steeper tangent would swamp the solver
_KEPT = 300  # tangents of a function of a vector
_BISECTIONS = 50


@dataclass
class Tangents:
    curve: Curve
    evaluator: Evaluator
    lines: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # (slope, value at 0)
    edges: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # slope·x + value ≤ 0
    anchor: np.ndarray | None = None  # a point at which the function is finite

    @property
    def by_entry(self) -> bool:
        return not self.curve.x.dims

    def slacks(self, above: Affine, argument: Affine) -> Iterator[Affine]:
        """What must be non-negative."""
        if not self.lines:
            self._begin(np.zeros(argument.broadcast(above.shape).shape))
        if not self.by_entry:
            del self.lines[1:-_KEPT]
            slopes, values = (
                np.stack(np.broadcast_arrays(*part), axis=1) for part in zip(*self.lines, strict=True)
            )
            yield above - argument.transform(slopes) - values[:, :, 0]
            return
        for slope, value in self.lines:
            yield above - argument * slope - value
        for slope, value in self.edges:
            yield argument * -slope - value

    def refine(self, x: np.ndarray, above: np.ndarray, tolerance: float = 1e-9) -> bool:
        """Add tangents at x, unless `above` already bounds the function there."""
        x = np.broadcast_to(x, np.broadcast_shapes(x.shape, above.shape))
        value, slope = self._probe(x)
        if (value <= above + tolerance * (np.abs(above) + 1e-2)).all():
            return False
        if (outside := ~self._usable(value, slope)).any():
            x = self._retreat(x, outside)
        # Near tangents on both sides leave only a second-order gap, so few rounds are needed.
        shares = np.array([0, 0.3, -0.3, 0.02, -0.02] if self.by_entry else [0])[:, None, None]
        self.touch(x + shares * (self.anchor - x))
        self.anchor = x
        return True

    def touch(self, points: np.ndarray) -> np.ndarray:
        """Add the tangents at a stack of points, and return their slopes.

        The first stands in where there is none.
        """
        if self.anchor is None:
            self._begin(np.zeros(points.shape[1:]))
        values, slopes = self._probe_all(points)
        with np.errstate(invalid="ignore"):
            rises = slopes * points
            intercepts = values - (rises if self.by_entry else rises.sum(axis=2, keepdims=True))
        usable = self._usable(values, slopes)
        for slope, intercept, fine in zip(slopes, intercepts, usable, strict=True):
            if fine.all() or (fine.any() and self.lines):
                spare = self.lines[0] if self.lines else (0, 0)
                self.lines.append((np.where(fine, slope, spare[0]), np.where(fine, intercept, spare[1])))
        return np.where(usable, slopes, slopes[0])

    def _begin(self, zero: np.ndarray) -> None:
        guesses = zero + np.array([0, 1, -1, 0.1, -0.1, 10, -10] if self.by_entry else [0])[:, None, None]
        first = self._usable(*self._probe_all(guesses)).argmax(axis=0)
        self.anchor = np.take_along_axis(guesses, first[None], axis=0)[0]
        self.touch(np.concatenate([self.anchor[None], guesses[1:]]))

    def _probe(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.evaluator.gradient(self.curve.body, {self.curve.x: x}, self.curve.x)

    def _probe_all(self, points: np.ndarray) -> list[np.ndarray]:
        """In one evaluation, where the rows share their parameters."""
        if any(len(value) > 1 for value in self.evaluator.parameters.values()):
            return [np.array(part) for part in zip(*map(self._probe, points), strict=True)]
        return [
            part.reshape(*points.shape[:2], -1) for part in self._probe(points.reshape(-1, points.shape[2]))
        ]

    def _usable(self, value: np.ndarray, slope: np.ndarray) -> np.ndarray:
        gentle = np.abs(slope) < _STEEPEST * (1 if self.by_entry else 1e6)
        return np.isfinite(value) & (gentle if self.by_entry else gentle.all(axis=1, keepdims=True))

    def _retreat(self, x: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """A usable point toward the anchor. An end of the domain that lies between becomes a bound."""
        assert self.anchor is not None
        start = np.where(outside, self.anchor, x)
        inner, outer = bisected(lambda z: self._usable(*self._probe(z)), start, x, _BISECTIONS)
        if self.by_entry:
            ends = outside & np.isinf(self._probe(outer)[0]) & (np.abs(self._probe(inner)[0]) < 1e100)
            side = np.sign(x - self.anchor) * ends
            self.edges.append((side, -side * outer - ~ends))
        return np.where(outside, inner + 0.1 * (self.anchor - inner), x)
