"""Python source that is written by calculating with it.

A `PythonSource` takes the operations of arrays and cvxpy expressions, so the code that builds objects also
prints them. Users' text gets in only through `string` and `comment`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np


class Binding(IntEnum):
    """How tightly an expression holds together."""

    COMPARISON = 0
    SUM = 1
    PRODUCT = 2
    SIGN = 3
    POWER = 4
    ATOM = 5


def _operator(sign: str, binding: Binding, reflected: bool = False) -> Any:
    def method(self: PythonSource, other: Any) -> PythonSource:
        left, right = (source(other), self) if reflected else (self, source(other))
        is_power = binding is Binding.POWER
        return PythonSource(f"{left.within(binding + is_power)} {sign} {right.within(binding + 1)}", binding)

    return method


@dataclass(frozen=True, eq=False)
class PythonSource:
    text: str
    binding: Binding = Binding.ATOM

    __array_ufunc__ = None  # so that numpy leaves its operators to this class

    def __str__(self) -> str:
        return self.text

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def __getattr__(self, name: str) -> PythonSource:
        if name.startswith("_"):
            raise AttributeError(name)
        return PythonSource(f"{self.within(Binding.ATOM)}.{name}")

    def __call__(self, *arguments: Any, **options: Any) -> PythonSource:
        parts = [*map(source, arguments), *(f"{name}={source(value)}" for name, value in options.items())]
        return PythonSource(f"{self.within(Binding.ATOM)}({', '.join(map(str, parts))})")

    def __getitem__(self, index: Any) -> PythonSource:
        parts = index if isinstance(index, tuple) else (index,)
        return PythonSource(f"{self.within(Binding.ATOM)}[{', '.join(str(source(part)) for part in parts)}]")

    def __neg__(self) -> PythonSource:
        return PythonSource(f"-{self.within(Binding.POWER)}", Binding.SIGN)

    __add__, __radd__ = _operator("+", Binding.SUM), _operator("+", Binding.SUM, True)
    __sub__, __rsub__ = _operator("-", Binding.SUM), _operator("-", Binding.SUM, True)
    __mul__, __rmul__ = _operator("*", Binding.PRODUCT), _operator("*", Binding.PRODUCT, True)
    __truediv__, __rtruediv__ = _operator("/", Binding.PRODUCT), _operator("/", Binding.PRODUCT, True)
    __matmul__, __pow__ = _operator("@", Binding.PRODUCT), _operator("**", Binding.POWER)
    __lt__, __le__ = _operator("<", Binding.COMPARISON), _operator("<=", Binding.COMPARISON)
    __gt__, __ge__ = _operator(">", Binding.COMPARISON), _operator(">=", Binding.COMPARISON)
    __eq__ = _operator("==", Binding.COMPARISON)


def source(value: Any) -> PythonSource:
    """A literal for a number, text, slice, array or container of these."""
    if isinstance(value, PythonSource):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return source(value.tolist())
    if isinstance(value, str):
        return PythonSource(string(value))
    if isinstance(value, slice):
        return PythonSource(
            ":".join("" if end is None else str(source(end)) for end in (value.start, value.stop))
        )
    if isinstance(value, dict):
        return PythonSource(
            f"{{{', '.join(f'{source(key)}: {source(entry)}' for key, entry in value.items())}}}"
        )
    if isinstance(value, list | tuple):
        entries = ", ".join(str(source(entry)) for entry in value)
        return PythonSource(
            f"[{entries}]" if isinstance(value, list) else f"({entries}{',' * (len(value) == 1)})"
        )
    if value is None or value is ... or isinstance(value, bool):
        return PythonSource("..." if value is ... else str(value))
    written = (
        repr(value) if math.isfinite(value) else repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    )
    return PythonSource(written, Binding.SIGN if written[0] == "-" else Binding.ATOM)


def string(text: str) -> str:
    written = repr(str(text))
    return written if '"' in text or "'" in text else f'"{written[1:-1]}"'


def comment(words: str) -> list[str]:
    """Its lines. Nothing in them can end a line."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in words.splitlines())
    return [f"# {line}".rstrip() for line in lines]
