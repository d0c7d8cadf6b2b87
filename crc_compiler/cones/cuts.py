"""Tangents that bound from below a convex function with no cone form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from crc_compiler.cones.affine import Affine
from crc_compiler.cones.form import Curve
from crc_compiler.terms.evaluate import Evaluator

_STEEPEST = 1e7  # a steeper tangent would swamp the solver
_KEPT = 300  # tangents of a function of a vector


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
        self.touch(x)
        # Near tangents on both sides leave only a second-order gap, so few rounds are needed.
        if self.by_entry and self.anchor is not None:
            for share in (0.3, -0.3, 0.02, -0.02):
                self.touch(x + share * (self.anchor - x))
        self.anchor = np.where(self._usable(*self._probe(x)), x, self.anchor)  # type: ignore[arg-type]
        return True

    def touch(self, x: np.ndarray) -> np.ndarray:
        """Add the tangents at x, or at the anchor where it has none; return their slopes."""
        value, slope = self._probe(x)
        if not (usable := self._usable(value, slope)).all() and self.anchor is not None:
            x = np.where(usable, x, self.anchor)
            value, slope = self._probe(x)
        rise = slope * x
        intercept = value - (rise if self.by_entry else rise.sum(axis=1, keepdims=True))
        self.lines.append((slope, intercept))
        return slope

    def touch_many(self, points: np.ndarray) -> np.ndarray:
        """`touch` for a stack of points, in one evaluation where the rows share their parameters."""
        if self.anchor is None:
            self._begin(np.zeros(points.shape[1:]))
        if any(len(value) > 1 for value in self.evaluator.parameters.values()):
            return np.array([self.touch(x) for x in points])
        value, slope = (
            a.reshape(*points.shape[:2], -1) for a in self._probe(points.reshape(-1, points.shape[2]))
        )
        usable = np.isfinite(value).all(axis=(1, 2)) & np.isfinite(slope).all(axis=(1, 2))
        self.lines += zip(
            slope[usable], (value - (slope * points).sum(axis=2, keepdims=True))[usable], strict=True
        )
        return np.where(usable[:, None, None], slope, slope[0])

    def _begin(self, zero: np.ndarray) -> None:
        guesses = [zero + guess for guess in ((0, 1, -1, 0.1, -0.1, 10, -10) if self.by_entry else (0,))]
        self.anchor = zero
        for x in reversed(guesses):
            self.anchor = np.where(self._usable(*self._probe(x)), x, self.anchor)
        for x in guesses:
            self.touch(x)

    def _probe(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.evaluator.gradient(self.curve.body, {self.curve.x: x}, self.curve.x)

    def _usable(self, value: np.ndarray, slope: np.ndarray) -> np.ndarray:
        gentle = np.abs(slope) < _STEEPEST * (1 if self.by_entry else 1e6)
        return np.isfinite(value) & (gentle if self.by_entry else gentle.all(axis=1, keepdims=True))

    def _retreat(self, x: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """A usable point toward the anchor. An end of the domain that lies between becomes a bound."""
        assert self.anchor is not None
        inner, outer = np.where(outside, self.anchor, x), x
        for _ in range(50):
            middle = (inner + outer) / 2
            usable = self._usable(*self._probe(middle))
            inner, outer = np.where(usable, middle, inner), np.where(usable, outer, middle)
        if self.by_entry:
            ends = outside & np.isinf(self._probe(outer)[0]) & (np.abs(self._probe(inner)[0]) < 1e100)
            side = np.sign(x - self.anchor) * ends
            self.edges.append((side, -side * outer - ~ends))
        return np.where(outside, inner + 0.1 * (self.anchor - inner), x)
