"""Evidence about a fitted model: intervals, guarantees, stress tests, influence, plots and the report."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crc_compiler.analysis.bootstrap import coefficients
    from crc_compiler.analysis.certification import attack, certify
    from crc_compiler.analysis.fit_plot import plot_fit
    from crc_compiler.analysis.guarantees import Guarantee, guarantee
    from crc_compiler.analysis.plots import (
        plot_coefficients,
        plot_discount,
        plot_guarantee,
        plot_influence,
        plot_percentiles,
        plot_regularizer,
        plot_stress,
    )
    from crc_compiler.analysis.sensitivity import influence, influential_rows
    from crc_compiler.analysis.stressing import Stress, stress

__all__ = [
    "Guarantee", "Stress", "attack", "certify", "coefficients", "guarantee", "influence", "influential_rows",
    "plot_coefficients", "plot_discount", "plot_fit", "plot_guarantee", "plot_influence", "plot_percentiles",
    "plot_regularizer", "plot_stress", "stress",
]  # fmt: skip
_HOMES = {
    "attack": "certification",
    "certify": "certification",
    "guarantee": "guarantees",
    "stress": "stressing",
    "influence": "sensitivity",
    "influential_rows": "sensitivity",
    "coefficients": "bootstrap",
    "plot_fit": "fit_plot",
}


def __getattr__(name: str) -> Any:
    """Imports wait until they are needed, because `explain` uses this package without scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name.lower(), 'plots')}"), name)
