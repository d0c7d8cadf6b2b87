"""A declared parameter, and the range that its use gives it."""

from __future__ import annotations

from dataclasses import dataclass

from crc_compiler.language.preconditions import Preconditions
from crc_compiler.language.syntax import tree
from crc_compiler.symbolic.atoms.symbols import Var

_NARROWER = {
    "probability": "probability",
    "positive": "positive",
    "nonnegative": "nonnegative",
    "scale": "nonnegative",
    "probabilities": "nonnegative",
}


@dataclass(frozen=True)
class Parameter:
    symbol: Var
    type: str
    per: str | None = None  # row or class
    default: tree.Node | None = None
    place: tree.Place | None = None
    inferred: bool = False  # whether an expression's use gave the type
    columns: str | None = None  # the pattern of the table's columns that hold it
    is_loss_weight: bool = False  # C, which is positive and finite whatever its type

    @property
    def name(self) -> str:
        return self.symbol.name

    def range_under(self, preconditions: Preconditions) -> str:
        """The type, or the narrower range that the parameter's use requires."""
        for required, narrower in _NARROWER.items():
            if (self.symbol, required) in preconditions.ranges and self.type != "probability":
                return narrower
        return "positive" if self.type == "covariance" else self.type
