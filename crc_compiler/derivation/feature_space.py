"""Which discounts a kernel takes in feature space (Theorem 5), and how one gets there (Theorem 6)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy as sp

from crc_compiler.language.elaborate import IN_FEATURE_SPACE
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import (
    DIMENSION,
    FEATURES,
    Term,
    Var,
    shape,
    split_factor,
    subterms,
    symbols,
    variable,
)
from crc_compiler.symbolic.calculus import patterns
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.expressions.algebra import summands
from crc_compiler.symbolic.verify.checks import Refusal

UNITS = Var("data.unit", (FEATURES,))  # what standardising divides the features by


@dataclass(frozen=True)
class Lifted:
    """The discount h(‖δ‖) in feature space."""

    discount: Convex
    profile: Term  # h
    rho: Var
    floor: Term  # the profile of ‖δ‖ that lies under the stated discount
    r: Var


def is_radial(term: Term, x: Var) -> bool:
    return x not in symbols(term.xreplace({atoms.Norm(x, 2): variable("r")}))


def is_basis_free(term: Term, x: Var) -> bool:
    """Whether a term in x, row.x and data.cov stays the same in any orthonormal basis, or turns with it."""
    if not any(map(shape, subterms(term))):
        return FEATURES not in symbols(term)
    if isinstance(term, Var):
        return term == x or term.name in IN_FEATURE_SPACE
    parts, ranks = term.args, [len(shape(part)) for part in term.args]
    if isinstance(term, atoms.Norm):
        is_allowed = parts[1] == 2 or not ranks[0]
    elif isinstance(term, atoms.Sum):  # an inner product
        parts = sp.Mul.make_args(parts[0])
        is_allowed = [len(shape(part)) for part in parts if shape(part)] == [1, 1]
    elif isinstance(term, atoms.Diag):  # a multiple of the identity
        is_allowed = not ranks[0]
    elif isinstance(term, atoms.Product):
        is_allowed = all(ranks)
    elif isinstance(term, atoms.QuadNorm | atoms.Mahalanobis):
        is_allowed = ranks[0] == 1 and ranks[1] != 1
    elif term.is_Add:
        is_allowed = len(set(ranks)) == 1
    else:
        is_allowed = np.count_nonzero(ranks) <= term.is_Mul
    return is_allowed and all(is_basis_free(part, x) for part in parts)


def lift(regularizer: Convex, name: str, gamma: Term, units: Term) -> Lifted:
    """The best h with h(‖φ(x) − φ(x − δ)‖) ≤ t(‖δ‖) ≤ f(δ), for the RBF (2-norm) or Laplacian
    (1-norm) kernel.
    """
    assume, s = regularizer.assume, regularizer.x
    u, rho, d = variable("u"), variable("rho"), variable("d", (DIMENSION,))
    # t* is the most that g reaches on a ball of the dual norm.
    ceiling = _ceiling(regularizer.term.xreplace({s: s / units}), s, atoms.Abs(u), 2 if name == "rbf" else 1)
    floor = Convex(ceiling, u, assume).conjugate
    r = variable("r", positive=True)
    profile = floor.term.xreplace({floor.x: r})
    spent = -sp.log(1 - rho**2 / 2) / gamma
    distance = sp.sqrt(spent) if name == "rbf" else spent
    reach = atoms.Indicator(atoms.Below(rho, sp.sqrt(2)))
    for limit in summands(profile):  # state a bound on the distance as one on ρ
        if isinstance(limit, atoms.Indicator) and limit.args[0].args[0] == r:
            radius = limit.args[0].args[1]
            reach = atoms.Indicator(
                limit.args[0].func(
                    rho, sp.sqrt(2 - 2 * sp.exp(-gamma * radius ** (2 if name == "rbf" else 1)))
                )
            )
            lifted = (profile - limit).xreplace({r: distance}) + reach
            break
    else:
        lifted = profile.xreplace({r: distance}) + reach
    return Lifted(Convex(lifted.xreplace({rho: atoms.Norm(d, 2)}), d, assume), lifted, rho, profile, r)


def _ceiling(g: Term, s: Var, u: Term, order: int) -> Term:
    """A bound on g(s) over the ball of radius u: in the 2-norm for order 2, in the largest entry
    for order 1.
    """
    if s not in symbols(g):
        return g
    found = patterns.as_profile(g, s, sums_too=True)
    if found is not None and (stretch := _stretch(found.gauge, s, order)) is not None:
        return found.profile.xreplace({found.r: stretch * u})
    entry = variable("t")
    if (body := patterns.as_entry_function(g, s, entry)) is not None and not shape(body):
        return FEATURES * atoms.Max(body.xreplace({entry: u}), body.xreplace({entry: -u}))
    if len(parts := summands(g)) > 1:
        return sp.Add(*(_ceiling(part, s, u, order) for part in parts))
    raise Refusal(
        "has no bound by a function of the disturbance's length, so Theorem 6 gives no h; "
        "state it through norm(d) or mahalanobis(d, S), or add 'in feature space' to the kernel"
    )


def _stretch(gauge: Term, s: Var, order: int) -> Term | None:
    """A bound on the gauge over the unit ball."""
    scale, core = split_factor(gauge.args[0], frozenset([s]))
    if core != s or isinstance(gauge, atoms.Mahalanobis):
        return None
    if isinstance(gauge, atoms.QuadNorm):
        matrix = gauge.args[1]
        if shape(scale):
            matrix, scale = (
                atoms.Product(atoms.Diag(scale), atoms.Product(matrix, atoms.Diag(scale))),
                sp.S.One,
            )
        if order == 2:
            return atoms.Abs(scale) * sp.sqrt(atoms.LargestEigenvalue(matrix))
        return atoms.Abs(scale) * sp.sqrt(atoms.Sum(atoms.Product(atoms.Abs(matrix), 1), FEATURES))
    p = gauge.args[1]
    if order == 2 and not p.is_number:
        return None
    power = p
    if order != 1:  # Hölder's inequality
        power = sp.oo if p >= 2 else 2 * p / (2 - p)
    return atoms.Norm(scale, power) if shape(scale) else atoms.Abs(scale) * FEATURES ** (1 / power)
