"""Every error and warning that the package raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class CRCError(Exception):
    """The base of all errors that come from bad input or a failed solve."""


class SpecError(CRCError):
    """A fault in a spec. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int = 1, column: int = 1, text: str = "", file: str = "<spec>"):
        super().__init__(message, line, column, text, file)
        self.message, self.line, self.column, self.text, self.file = message, line, column, text, file

    def __str__(self) -> str:
        head = f"{self.file}:{self.line}:{self.column}: {self.message}"
        lines = self.text.split("\n")
        if not self.text or self.line > len(lines):
            return head
        start = max(0, self.column - 80)
        shown = "".join(c if c.isprintable() else " " for c in lines[self.line - 1][start : start + 120])
        return f"{head}\n    {shown}\n    {' ' * (self.column - 1 - start)}^"


class DataError(CRCError, ValueError):
    """A fault in a table, an array, a parameter's value or a model file."""


class SolveError(CRCError):
    """The program has no optimum, or the solver found none."""


class CRCWarning(UserWarning):
    """A result is valid, but probably not what the user hoped for."""


class CRCNote(CRCWarning):
    """Advice on the choice of a model."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown name; empty when nothing is close."""
    by_case = {str(k).casefold(): k for k in known}
    close = difflib.get_close_matches(name.casefold()[:200], by_case, n=1)
    return f"; did you mean '{by_case[close[0]]}'?" if close else ""
