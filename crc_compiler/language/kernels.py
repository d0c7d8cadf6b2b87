"""The kernels that a spec can name."""

from __future__ import annotations

from dataclasses import dataclass

import sympy as sp

from crc_compiler.symbolic.atoms.symbols import FEATURES, Term

# Each kernel's arguments: their names in scikit-learn, their kinds, and their defaults.
_GAMMA = ("gamma", "positive", 1 / FEATURES)
KERNELS: dict[str, tuple[tuple[str, str, Term], ...]] = {
    "rbf": (_GAMMA,),
    "laplacian": (_GAMMA,),
    "polynomial": (("degree", "positive", sp.S(3)), _GAMMA, ("coef0", "nonnegative", sp.S.One)),
    "linear": (),
    "precomputed": (),
}


@dataclass(frozen=True)
class Kernel:
    name: str
    arguments: dict[str, Term]
    in_feature_space: bool
