"""Which ends of a score's interval can have the worse loss. The regularizer is imposed at those alone."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from crc_compiler.arrays import Array

FAR = (1e9, 1e150)  # two arguments between which a convex loss shows whether it rises in the end
_FLAT = 1e-9


def rising_sides(loss: Callable[[Array], Array], unit: float = 1.0) -> tuple[int, ...]:
    """The directions ±1 in which the loss of any row grows without limit. `unit` is a typical argument."""

    def rises(side: int) -> bool:
        near, far = (loss(np.full((1, 1), side * size)) for size in (FAR[0] * unit, FAR[1]))
        return not np.all((far <= near + _FLAT) & (far < np.inf))

    return tuple(side for side in (1, -1) if rises(side))
