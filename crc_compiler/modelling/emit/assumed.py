"""What a derivation took for granted, as the checks of an emitted module."""

from __future__ import annotations

import sympy as sp

from crc_compiler.modelling.emit.constants import Printer
from crc_compiler.modelling.emit.source import PythonSource, source
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape
from crc_compiler.symbolic.calculus.assumptions import Condition
from crc_compiler.symbolic.printing import text

_RANGES = {
    "positive": ("{0} > 0", "be positive"),
    "nonnegative": ("{0} >= 0", "be 0 or more"),
    "scale": ("{0} >= 0", "be 0 or more, as an error bar"),
    "probability": ("({0} >= 0) & ({0} <= 1)", "lie between 0 and 1"),
    "norm order": ("{0} >= 1", "be at least 1, to give a norm"),
    "probabilities": (
        "np.min({0}) >= 0 and np.allclose(np.sum({0}, -1), 1, 0, 1e-8)",
        "be 0 or more, with a sum of 1",
    ),
    "draws": ("np.isfinite({0})", "be finite"),
}


def require(holds: object, condition: str) -> str:
    return f"check({holds}, {source(f'this module holds only for {condition}; emit one for other values')})"


def rule(kind: str) -> list[str]:
    """The test and the words for a parameter's range, if it has one."""
    return (
        [f"lambda x: {_RANGES[kind][0].format('x')}", str(source(_RANGES[kind][1]))]
        if kind in _RANGES
        else []
    )


def range_check(printer: Printer, term: Term, kind: str) -> str | None:
    """An expression that raises an error, or else is None."""
    term = term.args[0] if kind == "covariance" and isinstance(term, atoms.Diag) else term
    if kind == "covariance" and len(shape(term)) == 2:
        found = printer.compact(term)
        matrices = found.code if found.by_row else [found.code]
        return (
            f'check([covariance(S, {source(text(term))}, values, -1).size for S in {source(matrices)}], "")'
        )
    if (kind := "nonnegative" if kind == "covariance" else kind) not in _RANGES:
        return None
    holds, words = _RANGES[kind]
    test = PythonSource(holds.format(f"({printer.compact(term).code})"))
    return f"check({test}, {source(f'{text(term)} must {words}')})"


def case_check(printer: Printer, symbol: Var, stand_in: Term) -> str | None:
    """That a parameter is the number, or has the sign, that it was derived for. Arrays may hold zeros."""
    name, value = symbol.name, printer.compact(symbol)
    if stand_in.is_number:
        return require(value.code == printer(stand_in).code, f"{name} = {float(stand_in):g}")
    if stand_in.is_negative:
        return require(f"(-np.inf < {value.code}) & ({value.code} < 0)", f"-inf < {name} < 0")
    if stand_in.is_positive and value.is_number:
        return require(f"0 < {value.code} < np.inf", f"0 < {name} < inf")
    if stand_in.is_positive:
        return require(f"(0 <= {value.code}) & ({value.code} < np.inf)", f"0 <= {name} < inf")
    return None


def condition_check(printer: Printer, condition: Condition) -> str:
    """Some rows may sit on the edge, where the formula holds in the limit."""
    term = condition.term()
    if isinstance(term, atoms.Below) and printer(sp.Add(*term.args, evaluate=False)).by_row:
        term = atoms.AtMost(*term.args, evaluate=False)
    return require(printer(term).code, text(term))
