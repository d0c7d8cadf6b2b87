"""Invented values of the parameters, for deriving and checking a spec that has no data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from crc_compiler.language.binding import Values
from crc_compiler.language.elaborate import DATA
from crc_compiler.language.preconditions import Preconditions, Unmet
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, is_length, is_random, symbols, variable
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.evaluation.probing import projected, width_of
from crc_compiler.symbolic.expressions.domains import excess_of

Numbers = dict[str, Any]
ORDERLY = 6  # the first attempts rise or fall with the parameters' order; later ones are drawn
# Ordinary sizes on both sides of 1 and of 2, but not so near 1 that a dual exponent overflows.
_SIZES = np.array([0.23, 0.41, 0.67, 1.37, 1.71, 2.9, 4.3])
_REMOTE_POWERS = (1, 2, 3, 5, 9)
_MARGIN = 0.2  # by which invented values keep inside an assumption, where they can
_BOUNDS = {"probability": (1e-3, 1 - 1e-3), "positive": (1e-9, np.inf), "nonnegative": (1e-9, np.inf)}


def invented(ranges: Mapping[str, str], attempt: int) -> Numbers:
    """One number for each parameter, which a vector repeats."""
    if attempt >= ORDERLY:
        return drawn(ranges, attempt)
    numbers = {}
    for position, (name, kind) in enumerate(ranges.items()):
        rank = position * (1, -1)[attempt % 2] % len(ranges)
        size = (2.3 + 0.37 * rank) * (1, 0.1, 10)[attempt // 2]
        numbers[name] = 0.95 - 0.4 / (2 + rank) if kind == "probability" else size
    return numbers


def drawn(ranges: Mapping[str, str], seed: int) -> Numbers:
    """One number for each parameter, from anywhere in its range."""
    random, numbers = np.random.default_rng(seed), {}
    for name, kind in ranges.items():
        size = random.choice(_SIZES) * random.uniform(0.95, 1.05)
        sign = 1 if kind in _BOUNDS else random.choice([-1, 1])
        numbers[name] = float(size / (1 + size) if kind == "probability" else sign * size)
    return numbers


def remote(ranges: Mapping[str, str]) -> Iterator[Numbers]:
    """One parameter at a time, ever further from the ordinary sizes."""
    for power, direction, (name, kind) in product(_REMOTE_POWERS, (1, -1), ranges.items()):
        size = 1.37 * 10.0 ** (direction * power)
        yield {name: size / (1 + size) if kind == "probability" else size}
        if kind not in _BOUNDS:
            yield {name: -size}


def data_in_domain(term: Term, x: Var, values: Values) -> Values:
    """Other invented vectors of data, such as row.x, if a statement is infinite at 0 with those at hand.

    A discount may hold only for rows within some range, of which an invented row knows nothing.
    """
    named = {s: values[s.name] for s in symbols(term) if not s.serial and s.name in values}
    unknown = sorted((s for s in named if s in DATA.values() and len(s.dims) == 1), key=str)
    if not unknown or is_random(x):
        return {}
    lengths = {Var(name, positive=True): value for name, value in values.items() if is_length(name)}
    evaluator, found = Evaluator(named | lengths), {}
    for symbol in unknown:
        origin, data = Var("origin'", x.dims), variable("data", symbol.dims)
        at_zero = Evaluator({**evaluator.parameters, origin: np.zeros((1, width_of(x, evaluator)))})
        moved = projected(term.xreplace({x: origin, symbol: data}), data, named[symbol], at_zero)
        if not np.array_equal(moved, named[symbol]):
            found[symbol.name] = moved
            evaluator = Evaluator({**evaluator.parameters, symbol: moved})
    return found


def meeting(
    preconditions: Preconditions,
    ranges: Mapping[str, str],
    numbers: Numbers,
    bind: Callable[[Numbers], Values],
) -> Numbers:
    """Numbers near these that meet the stated assumptions, if least squares finds any."""
    from scipy.optimize import least_squares

    named = {symbol.name: symbol for condition in preconditions.assumed for symbol in condition.free_symbols}
    free = [name for name in numbers if name in named]

    def shortfall(vector: np.ndarray, margin: float) -> np.ndarray:
        values = bind(numbers | dict(zip(free, vector, strict=True)))
        evaluator = Evaluator({symbol: values[name] for name, symbol in named.items() if name in values})
        parts = []
        for condition in preconditions.assumed:
            excess = np.nan_to_num(evaluator.value(excess_of(condition)).ravel(), nan=1e6)
            parts.append(excess if isinstance(condition, atoms.Equal) else np.maximum(excess + margin, 0))
        return np.concatenate(parts)

    if not free:
        return numbers
    vector = np.array([numbers[name] for name in free])
    bounds = np.array([_BOUNDS.get(ranges[name], (-np.inf, np.inf)) for name in free]).T
    try:
        for margin in (_MARGIN, 1e-2, 1e-6):
            if np.abs(shortfall(vector, 1e-9)).max() <= 1e-12:
                break
            tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
            vector = least_squares(shortfall, vector, bounds=bounds, args=(margin,), **tolerances).x
    except Unmet:
        return numbers
    return numbers | dict(zip(free, vector.tolist(), strict=True))
