"""Values at which to check and show a spec that has no data: its defaults, and invented ones for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from crc_compiler.derivation import invented
from crc_compiler.derivation.derivations import derive
from crc_compiler.language.binding import ParameterBinder, Setting, Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.preconditions import Unmet
from crc_compiler.language.stated import CheckedFunction
from crc_compiler.symbolic.atoms.symbols import Var, is_length
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.verify import checks

_ATTEMPTS = 30  # at invented values that make a valid spec
_ORDINARY = 0.7


def example(checked: CheckedFunction, given: Mapping[str, Any], attempt: int = 0) -> Values:
    """One attempt at values that meet the preconditions."""
    preconditions, stated = checked.elaborator.preconditions, checked.uncertainty

    def bind(numbers: invented.Numbers, assumptions: bool = False) -> Values:
        binder = ParameterBinder(checked, given, Setting(), lambda parameter: numbers[parameter.name], data)
        return binder.bind(checked.symbols, assumptions)

    data: Values = {}
    numbers = invented.invented(checked.ranges, attempt)
    if preconditions.assumed:
        numbers = invented.meeting(preconditions, checked.ranges, numbers, bind)
    values = bind(numbers)
    if data := invented.data_in_domain(stated.term, stated.x, values):
        values = bind(numbers)
    try:
        return bind(numbers, assumptions=True) if preconditions.assumed else values
    except Unmet as fault:
        if given or all(p.default is not None for p in checked.parameters.values()):
            raise
        ranges = ", ".join(f"{name}: {kind}" for name, kind in checked.ranges.items() if name != "C")
        raise Unmet(
            f"no values were found that meet the assumptions within the types ({ranges}); correct the "
            "assumption, or widen a type, as types= and --type do for an expression",
            fault.place,
        ) from None


def derivable(checked: CheckedFunction, given: Mapping[str, Any]) -> Values:
    """Example values at which every statement derives. Invented ones get several attempts."""
    invents = any(p.default is None and p.name not in given for p in checked.parameters.values())
    # Values at which a bare function is nowhere finite say nothing of it, so they are the last resort.
    wants_proper = invents and not isinstance(checked, CheckedSpec)
    attempts = [(attempt, wants_proper) for attempt in range(_ATTEMPTS if invents else 1)]
    if wants_proper:
        attempts.append((0, False))
    faults = []
    for attempt, must_be_proper in attempts:
        try:
            values = example(checked, given, attempt)
            if must_be_proper and seems_improper(checked, values):
                continue
            for cases in derive(checked).required:
                cases.at(values)
            return values
        except Unmet as fault:
            faults.append(fault)
    raise faults[0]


def generic(checked: CheckedFunction, given: Mapping[str, Any]) -> Values:
    """Like `derivable`, but a default of 0 or ∞ gives way to an ordinary number, so that its symbol shows."""
    values = derivable(checked, given)
    scalars = {s.name for s in derive(checked).chains.inputs if not s.dims}
    defaulted = (scalars & checked.parameters.keys()) - given.keys()
    edges = [name for name in defaulted if values[name].size == 1 and values[name].item() in (0, np.inf)]
    if edges:
        with suppress(Unmet):
            return derivable(checked, {**given, **dict.fromkeys(edges, _ORDINARY)})
    return values


def seems_improper(checked: CheckedFunction, values: Values) -> bool:
    """Whether the stated function seems to be nowhere finite at these values."""
    lengths = {Var(name, positive=True): value for name, value in values.items() if is_length(name)}
    point = {symbol: values[symbol.name] for symbol in derive(checked).chains.inputs} | lengths
    return checks.seems_improper(checked.uncertainty.term, checked.uncertainty.x, ConicEvaluator(point))
