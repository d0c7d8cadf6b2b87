"""Compile a discount function or a risk measure into a robust classifier or regressor.

Names load on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from crc_compiler.errors import CRCError, CRCWarning, DataError, SolveError, SpecError

if TYPE_CHECKING:
    from crc_compiler.api.export import emit_predictor
    from crc_compiler.api.expression import conjugate, divergence, risk
    from crc_compiler.api.functions import ConvexFunction
    from crc_compiler.api.measure import RiskMeasure
    from crc_compiler.api.spec import Spec, compile, load
    from crc_compiler.data.replicates import pool_replicates
    from crc_compiler.data.tables import read_table
    from crc_compiler.estimators import CRCClassifier, CRCRegressor, load_model

__version__ = "0.1.0"
__all__ = [
    "CRCClassifier", "CRCError", "CRCRegressor", "CRCWarning", "ConvexFunction", "DataError", "RiskMeasure",
    "SolveError", "Spec", "SpecError", "compile", "conjugate", "divergence", "emit_predictor", "load",
    "load_model", "pool_replicates", "read_table", "risk",
]  # fmt: skip

_HOMES = {
    "Spec": "api.spec", "compile": "api.spec", "load": "api.spec", "conjugate": "api.expression",
    "ConvexFunction": "api.functions", "CRCClassifier": "estimators", "CRCRegressor": "estimators",
    "load_model": "estimators", "read_table": "data.tables", "risk": "api.expression",
    "divergence": "api.expression", "RiskMeasure": "api.measure", "pool_replicates": "data.replicates",
    "emit_predictor": "api.export",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crc_compiler' has no attribute {name!r}")
    return getattr(importlib.import_module(f"crc_compiler.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
