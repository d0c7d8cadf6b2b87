"""A cone program's optimality conditions, solved to machine precision, and their derivative.

Away from its apex, each cone is one smooth inequality. At its apex it is a set of equations. Every kink of a
loss, a penalty or a regularizer is a place where such constraints meet, so one mechanism serves them all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, optimize, sparse
from scipy.sparse.linalg import splu

from crc_compiler.conic.affine import Affine, side_by_side
from crc_compiler.conic.program import ConeBlock, ConeProgram
from crc_compiler.symbolic.canonical.cone_form import Kind
from crc_compiler.symbolic.canonical.tangents import Tangents
from crc_compiler.symbolic.evaluation.evaluator import Array

_ON = 1e-8  # a slack or a multiplier below this is 0; the program is scaled so that both are about 1
_APEX = 1e-6
_RIDGE = 1e-11  # lets repeated rows and idle auxiliary unknowns through the factorisation

Objective = Callable[[Array], tuple[Array, Any]]  # a point to the gradient and the sparse Hessian
# Entries (cones × width) to each cone's slack, its gradient, and minus its Hessian as diag(d) + c·uuᵀ.
Slack = Callable[[Array], tuple[Array, ...]]


class Unsettled(Exception):
    """Newton's method did not reach a point where the conditions hold and can be differentiated."""


def _linear(s: Array) -> tuple[Array, ...]:
    return s[:, 0], np.ones_like(s), 0 * s, 0 * s[:, 0], 0 * s


def _norm(s: Array) -> tuple[Array, ...]:
    legs = np.arange(s.shape[1]) > 0
    length = np.linalg.norm(s * legs, axis=1, keepdims=True)
    inverse = 1 / np.where(length > 0, length, np.inf)
    unit = s * legs * inverse
    return s[:, 0] - length[:, 0], ~legs - unit, legs * inverse, -inverse[:, 0], unit


def _perspective(
    s: Array, curve: Callable[[Array], tuple[Array, ...]], order: list[int]
) -> tuple[Array, ...]:
    """above − b·φ(x / b), for entries (x, b, above) in this order."""
    x, b, above = s.T[order]
    value, slope, curvature = curve(ratio := x / np.where(b > 0, b, np.nan))
    gradient = np.column_stack([-slope, slope * ratio - value, np.ones(len(s))])
    return (
        above - b * value,
        gradient[:, order],
        0 * s,
        curvature / b,
        np.column_stack([x**0, -ratio, 0 * x])[:, order],
    )


def _power(x: Array, k: Array) -> tuple[Array, ...]:
    size = np.abs(x)
    return size**k, k * np.sign(x) * size ** (k - 1), k * (k - 1) * size ** (k - 2)


def _curve(s: Array, tangents: Tangents, rows: int) -> tuple[Array, ...]:
    """above − φ(x) for a φ that has no cone form; its curvature comes from differences."""
    x, curve = s[:, 1].reshape(rows, -1), tangents.curve
    step = 1e-4 * np.abs(x) + 1e-7
    (value, slope), (_, before), (_, after) = (
        tangents.evaluator.gradient(curve.body, {curve.x: x + k * step}, curve.x) for k in (0, -1, 1)
    )
    gradient, curvature = np.column_stack([np.ones(len(s)), -slope.ravel()]), (after - before) / (2 * step)
    return s[:, 0] - value.ravel(), gradient, 0 * s, curvature.ravel().clip(0), 0 * s + [0, 1]


def _slack_of(block: ConeBlock, rows: Array) -> tuple[Any, int]:
    """The slack of these cones, and the entry whose multiplier is the slack's."""
    if block.kind is Kind.EXPONENTIAL:
        return partial(_perspective, curve=lambda x: (np.exp(x),) * 3, order=[0, 1, 2]), 2
    if block.kind is Kind.POWER:
        assert block.alpha is not None
        return partial(_perspective, curve=partial(_power, k=1 / block.alpha[rows]), order=[2, 1, 0]), 0
    return _norm if block.kind is Kind.NORM else _linear, 0


def _inside_dual(block: ConeBlock, rows: Array, z: Array) -> bool:
    if block.kind is Kind.EXPONENTIAL:
        z = np.column_stack([z[:, 0] - z[:, 1], -z[:, 0], z[:, 2]])
    elif block.alpha is not None:
        z = z / np.column_stack([block.alpha[rows], 1 - block.alpha[rows], np.ones(len(z))])
    return bool((_slack_of(block, rows)[0](z)[0] > _ON).all())


@dataclass
class _Family:
    """Constraints of one kind."""

    entries: Affine
    slack: Slack
    start: Array  # the solver's multipliers
    equation: bool = False
    check: Callable[[Array], bool] | None = None  # of the final multipliers

    def at(self, x: Array, multipliers: Array) -> tuple[Array, Any, Any]:
        """The slacks, their Jacobian, and their share of the Lagrangian's Hessian."""
        slack, gradient, diagonal, curvature, along = self.slack(self.entries.at(x))
        A, active = self.entries.matrix(len(x)), np.where(multipliers > 1e-13, multipliers, 0)

        def combined(weights: Array) -> Any:
            starts = np.arange(0, weights.size + 1, weights.shape[1])
            return sparse.csr_array((weights.ravel(), np.arange(weights.size), starts)) @ A

        parts = (
            (A, (active[:, None] * diagonal).ravel()),
            (combined(along), np.where(active > 0, active * curvature, 0)),
        )
        return slack, combined(gradient), sum(M.T @ sparse.diags_array(d) @ M for M, d in parts)


def _families(program: ConeProgram, x: Array, z: Array, gradient: Array) -> list[_Family]:
    families, used = [], 0
    for block in program.blocks:
        entries = block.entries
        own, used = (
            z[used : used + entries.constant.size].reshape(entries.shape),
            used + entries.constant.size,
        )
        gradient = gradient - entries.matrix(len(x)).T @ own.ravel()
        size = np.abs(entries.at(x)).max(axis=1)
        apex = (size < np.minimum(_APEX, np.abs(own).max(axis=1))) & (entries.shape[1] > 1)
        if apex.any():
            inside = partial(_inside_dual, block, apex)
            check = partial(
                lambda z, test, width: test(z.reshape(-1, width)), test=inside, width=entries.shape[1]
            )
            families.append(_Family(entries[apex].reshape(-1, 1), _linear, own[apex].ravel(), True, check))
        if not apex.all():
            slack, main = _slack_of(block, ~apex)
            families.append(_Family(entries[~apex], slack, own[~apex, main], block.kind is Kind.ZERO))
    for tangents, above, argument in program.curves:
        if not (isinstance(tangents, Tangents) and tangents.by_entry):
            raise Unsettled
        pair = side_by_side([part.broadcast(above.shape).reshape(-1, 1) for part in (above, argument)])
        slack = partial(_curve, tangents=tangents, rows=above.shape[0])
        # What the cones leave of the gradient is borne by the tangents.
        families.append(_Family(pair, slack, above.matrix(len(x)) @ gradient))
    return families


class _Factors:
    """The equations [H Jᵀ; J 0], balanced and factorised."""

    def __init__(self, hessian: Any, jacobian: Any, columns: Array, leading: int):
        self.unknowns = len(columns)
        self.scales = np.concatenate([columns, 1 / _largest(jacobian * columns, axis=1, least=1e-12)])
        balance = sparse.diags_array(self.scales)
        self.matrix = balance @ sparse.block_array([[hessian, jacobian.T], [jacobian, None]]) @ balance
        ridge = sparse.diags_array(np.where(np.arange(len(self.scales)) < self.unknowns, _RIDGE, -_RIDGE))
        if leading > 150 and len(self.scales) < 5 * leading:  # a kernel's: mostly dense
            self.matrix = self.matrix.toarray()
            self.once = partial(linalg.lu_solve, linalg.lu_factor(self.matrix + ridge), check_finite=False)
        else:
            self.once = splu(sparse.csc_array(self.matrix + ridge)).solve

    def solve(self, right: Array) -> tuple[Array, Array]:
        """The solution for each column, and the share of it that undoing the ridge changed."""
        right = self.scales[:, None] * np.pad(right, ((0, len(self.scales) - len(right)), (0, 0)))
        first = self.once(right)
        change = self.once(right - self.matrix @ first)
        return self.scales[:, None] * (first + change), self.scales[:, None] * change


def _largest(matrix: Any, axis: int, least: float) -> Array:
    """Of each row or column; 1 for an empty one."""
    sizes = (
        abs(matrix).max(axis=axis).toarray().ravel()
        if min(matrix.shape)
        else np.zeros(matrix.shape[1 - axis])
    )
    return np.where(sizes > least, sizes, 1.0)


class KKTPoint:
    """A program's exact solution `x`, and how its leading unknowns answer a change in the objective."""

    def __init__(self, program: ConeProgram, objective: Objective, x: Array, z: Array, leading: int):
        self.leading, self.x = leading, x
        with np.errstate(all="ignore"):
            families = _families(program, x, z, objective(x)[0])
            hessian, jacobian, columns, firm, loose = self._polish(families, objective, bool(program.curves))
        self._factors = _Factors(hessian, jacobian[firm], columns, leading)
        # A constraint that holds with multiplier 0 binds in one direction only.
        self._boundaries = (
            jacobian[loose] / _largest(jacobian[loose] * columns, 1, 1e-12)[:, None]
        ).toarray()
        self._yielding = self._inverse(self._boundaries.T)

    def _polish(self, families: list[_Family], objective: Objective, inexact: bool) -> tuple[Any, ...]:
        """Newton's method on the constraints that bind, which are chosen anew at each step."""
        multipliers = np.concatenate([np.zeros(0), *(family.start for family in families)])
        counts = [len(family.start) for family in families]
        equation = np.repeat([family.equation for family in families], counts).astype(bool)
        for _ in range(20):
            shares = np.split(multipliers, np.cumsum(counts))
            parts = [family.at(self.x, own) for family, own in zip(families, shares, strict=False)]
            gradient, hessian = objective(self.x)
            slack = np.concatenate([np.zeros(0), *(part[0] for part in parts)])
            jacobian = sparse.vstack(
                [sparse.csr_array((0, len(self.x))), *(p[1] for p in parts)], format="csr"
            )
            hessian = hessian + sum((part[2] for part in parts), sparse.csr_array(hessian.shape))
            if not all(np.isfinite(a).all() for a in (gradient, slack, jacobian.data, hessian.data)):
                raise Unsettled
            sizes = np.maximum(_largest(jacobian, 0, 0), np.sqrt(hessian.diagonal().clip(0)))
            sizes[: self.leading] = np.maximum(sizes[: self.leading], 1)
            rows = _largest(jacobian / sizes, 1, 1e-12)
            room, dual = slack / rows, multipliers * rows
            residual = gradient - jacobian.T @ multipliers
            error = max(
                np.max(np.abs(residual) / (sizes + np.abs(gradient) + abs(jacobian).T @ np.abs(multipliers))),
                np.max(np.abs(np.where(equation, room, np.minimum(room, dual))), initial=0),
            )
            if error < (1e-7 if inexact else _ON / 20):
                if not all(f.check(own) for f, own in zip(families, shares, strict=False) if f.check):
                    raise Unsettled
                firm = equation | (dual > np.maximum(_ON, room))
                return hessian, jacobian, 1 / sizes, firm, ~firm & (room < _ON)
            binding = equation | (dual > room)
            multipliers = multipliers * binding
            right = np.concatenate([jacobian.T @ multipliers - gradient, -slack[binding]])
            step = _Factors(hessian, jacobian[binding], 1 / sizes, self.leading).solve(right[:, None])[0][
                :, 0
            ]
            if np.abs(step[: self.leading]).max() > 1e4:  # nothing that binds holds the model
                break
            self.x = self.x + step[: len(self.x)]
            multipliers[binding] -= step[len(self.x) :]
        raise Unsettled

    def _inverse(self, gradients: Array) -> Array:
        return self._factors.solve(gradients)[0][: len(self.x)] if gradients.size else gradients

    def is_unique(self, count: int) -> bool:
        """Whether more than the ridge holds the first `count` unknowns."""
        scales = self._factors.scales[:count, None]
        push = np.random.default_rng(0).normal(size=(count, 2)) / scales
        whole, change = (np.abs(part[:count] / scales).max() for part in self._factors.solve(push))
        return bool(change <= 0.01 * whole + 1e-6)

    def response(self, gradients: Array) -> Array:
        """dx/dε when ε·max(forces @ x) is added to the objective."""
        moves = np.hstack([-self._inverse(gradients.T), self._yielding])
        if moves.shape[1] == 1:
            return moves[:, 0]
        # The dual: the least force in the hull of these, plus any that the boundaries can supply.
        gram = np.vstack([-gradients, self._boundaries]) @ moves
        sizes = np.sqrt(gram.diagonal().clip(0))
        sizes[: len(gradients)] = sizes[: len(gradients)].max() or 1
        sizes = np.where(sizes > 1e-7, sizes, np.maximum(sizes.max(), 1))
        values, vectors = np.linalg.eigh((gram + gram.T) / 2 / np.outer(sizes, sizes))
        in_hull = np.arange(len(sizes)) < len(gradients)
        system = np.vstack([np.sqrt(values.clip(0))[:, None] * vectors.T, in_hull])
        mix = optimize.nnls(system, np.eye(len(system))[-1], maxiter=30 * len(system))[0] / sizes
        return moves @ mix / mix[in_hull].sum()

    def responses(self, gradients: Any) -> Array:
        """`response` of the leading unknowns to each row of a sparse matrix, by itself."""
        inverse = self._inverse(np.eye(self.leading))
        moves = -gradients[:, : self.leading].toarray() @ inverse[: self.leading]
        moves -= gradients[:, self.leading :] @ inverse[self.leading :]
        blocked = (gradients @ self._yielding).max(axis=1, initial=0) > _ON * (1 + np.abs(moves).max(axis=1))
        for row in np.flatnonzero(blocked):
            moves[row] = self.response(gradients[[row]].toarray())[: self.leading]
        return moves
