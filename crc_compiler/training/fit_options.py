"""What a fit takes beside the spec and the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from crc_compiler.errors import DataError
from crc_compiler.solvers.choice import METHODS


def _positive(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value > 0  # type: ignore[operator]


_ALLOWED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "tol": (_positive, "a positive number"),
    "method": (lambda v: isinstance(v, str) and v in METHODS, "'auto', 'direct', 'screened' or 'newton'"),
    "solver": (lambda v: isinstance(v, str), "the name of a cvxpy solver"),
    "standardize": (lambda v: isinstance(v, bool | np.bool_), "True or False"),
    "n_components": (lambda v: v is None or _positive(v, Integral), "None or a positive whole number"),
    "max_time": (lambda v: v is None or _positive(v), "None or a positive number of seconds"),
    "random_state": (
        lambda v: (
            v is None or isinstance(v, np.random.RandomState) or (isinstance(v, Integral) and int(v) >= 0)
        ),
        "None, a whole number from 0, or a numpy RandomState",
    ),
}


@dataclass(frozen=True)
class FitOptions:
    """The options of `CRCClassifier`, and the `values` of the spec's parameters."""

    tol: float = 1e-6
    method: str = "auto"
    solver: str = "CLARABEL"
    standardize: bool = False
    class_weight: Any = None
    n_components: int | None = None
    max_time: float | None = None
    verbose: bool | None = None
    warm_start: bool = False
    random_state: Any = 0
    values: Mapping[str, Any] = field(default_factory=dict)  # None stands for the default in the spec

    def with_values(self, values: Mapping[str, Any]) -> FitOptions:
        return replace(self, values={**self.values, **values})

    def checked(self) -> FitOptions:
        """With a seed drawn from any RandomState, so that an analysis can find the Nyström rows again."""
        for name, (allowed, wanted) in _ALLOWED.items():
            if not allowed(getattr(self, name)):
                raise DataError(f"{name} must be {wanted}, but is {getattr(self, name)!r}")
        if isinstance(self.random_state, np.random.RandomState):
            return replace(self, random_state=int(self.random_state.randint(2**31)))
        return self
