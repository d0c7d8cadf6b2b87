"""What makes a function a risk measure or a divergence, and the measures that have names."""

from __future__ import annotations

import numpy as np
import sympy as sp

from crc_compiler.convex.checks import Refusal, is_explicit, show
from crc_compiler.convex.function import Convex
from crc_compiler.convex.implicit import Solving
from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import summands, weigh
from crc_compiler.terms.evaluate import Array, Point
from crc_compiler.terms.symbols import Term, Var, shape, split_factor, variable, variables

_CHANCES = np.array([[0.002, 0.048, 0.15, 0.3, 0.5]])  # a rare outcome shows what is not monotone


def on_densities(term: Term, q: Var) -> Term:
    return term + h.Indicator(h.Every(h.AtMost(0, q))) + h.Indicator(h.Equal(h.total(q), 1))


def evaluate(function: Convex, parameters: Point, outcomes: Array, chances: Array) -> tuple[Array, Array]:
    """A function of a random variable on finitely many outcomes, and its subgradient in them."""
    count = sp.Integer(outcomes.shape[1])
    x, p = variable("X", (count,)), Var("probabilities'", (count,), positive=True)
    term = weigh(function.term, {function.x: x}, p, count)
    return Solving({**parameters, p: chances}).gradient(term, {x: outcomes}, x)


def _trials(function: Convex) -> Array:
    random = np.random.default_rng(0)
    count = 4 if not is_explicit(function.term) else 24
    trials = random.normal(size=(count, 5)) * 10 ** random.uniform(-1.5, 1, (count, 1))
    trials[:2] = [[0, 0, 0, 0, 0], [-10, 0, 0, 0, 0]]
    trials[-1] = [-1e3, 0, 0, 0, 0]
    return trials


def require_risk(rho: Convex) -> bool:
    """Refuse what is not a normalised convex risk measure; say whether it is monotone as well."""
    if not rho.term.has(h.Quantile):
        rho.require_convex()
    trials = _trials(rho)
    values, slopes = evaluate(rho, rho.assume.probe.parameters, np.vstack([trials, trials + 1]), _CHANCES)
    values, moved = np.split(np.broadcast_to(values[:, 0], 2 * len(trials)), 2)
    room = 1e-6 * (1 + np.abs(trials).max(axis=1) + np.where(np.isfinite(values), np.abs(values), 0))
    name, where = rho.x.name, f"with probabilities {show(_CHANCES[0])}"
    if not abs(values[0]) <= room[0]:
        raise Refusal(f"must be 0 at {name} = 0, but is {values[0]:.9g}; subtract that constant")
    with np.errstate(invalid="ignore"):
        for i in np.flatnonzero(np.abs(moved - values - 1) > room)[:1]:
            raise Refusal(
                f"is not translation invariant: adding 1 to {name} = {show(trials[i])} adds "
                f"{moved[i] - values[i]:.9g} to it, not 1; for a loss ℓ, "
                f"try min(t + E[ℓ({name} - t)] for t), "
                f"and for a spread, add E[{name}]"
            )
    if rho.term.has(h.Quantile):
        return True
    for i in np.flatnonzero(values < (means := trials @ _CHANCES[0]) - room)[:1]:
        raise Refusal(
            f"is below the mean: it is {values[i]:.9g} at {name} = {show(trials[i])} {where}, whose mean is "
            f"{means[i]:.9g}; try max(E[{name}], …) or cvar({name}, p)"
        )
    return not (slopes < -1e-6).any()


def require_divergence(alpha: Convex) -> None:
    alpha.require_convex()
    trials = np.exp(_trials(alpha).clip(-3, 3))
    trials /= (trials @ _CHANCES[0])[:, None]
    values = evaluate(alpha, alpha.assume.probe.parameters, trials, _CHANCES)[0][:, 0]
    name = alpha.x.name
    if not abs(values[0]) <= 1e-7:
        raise Refusal(
            f"must be 0 at {name} = 1, the noise law itself, but is {values[0]:.9g}; "
            f"measure the distance from 1, as in E[({name} - 1)^2]"
        )
    for i in np.flatnonzero(values < -1e-7)[:1]:
        raise Refusal(f"must never be negative, but is {values[i]:.9g} at {name} = {show(trials[i])}")


def scales(rho: Convex) -> bool:
    """Whether doubling a loss doubles its risk, on sample losses."""
    trials = _trials(rho)[:-1]
    once, twice = np.split(
        evaluate(rho, rho.assume.probe.parameters, np.vstack([trials, 2 * trials]), _CHANCES)[0], 2
    )
    return bool(np.allclose(2 * once, twice, rtol=1e-6, atol=1e-6))


def cvar_level(term: Term, x: Var) -> Term | None:
    """p, if the term is min t + E[pos(x − t)] / (1 − p)."""
    if not isinstance(term, h.Minimize) or shape(term.bound) or term.bound.is_positive:
        return None
    factor, rest = split_factor(term.args[0] - term.bound, variables(term.args[0]))
    return 1 - 1 / factor if rest == h.total(h.Max(x - term.bound, 0)) else None


def known_as(rho: Convex) -> tuple[str, tuple[Term, ...]] | None:
    """The prelude's name for this risk, and its arguments after X, judged by the dual."""
    q = rho.conjugate.x
    parts = set(summands(rho.conjugate.term)) - set(summands(on_densities(sp.S.Zero, q)))
    if (level := cvar_level(rho.term, rho.x)) is not None:
        return "cvar", (level,)
    if len(parts) != 1:
        return None
    (part,), entropy = parts, h.total(h.XLogX(q))
    if not variables(entropy / part):
        return "entropic", (entropy / part,)
    if (
        isinstance(part, h.Indicator)
        and isinstance(bound := part.args[0], h.AtMost)
        and bound.args[0] == entropy
    ):
        return "evar", (1 - sp.exp(-bound.args[1]),)
    return None
