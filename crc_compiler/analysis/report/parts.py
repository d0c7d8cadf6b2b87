"""One section of the report, as data for its template."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from crc_compiler.errors import BadValue, CRCError, CRCWarning


@dataclass
class ReportSection:
    title: str
    lead: str
    finding: str = ""
    lines: list[str] = field(default_factory=list)  # formulas in plain text
    sections: list[Any] = field(default_factory=list)  # of the derivation, whose formulas are typeset
    figures: list[tuple[str, str]] = field(default_factory=list)  # (description, SVG in base 64)
    tables: list[list[list[str]]] = field(default_factory=list)  # the first row of each is its head
    notes: list[str] = field(default_factory=list)

    def draw(self, description: str, plot: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        # The browser sets the text, since it has letters for every script.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crc", "text.usetex": False}):
            figure, stream = Figure(figsize=(4.8, 3.4), layout="constrained"), io.BytesIO()
            plot(*arguments, ax=figure.subplots(), **options)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")
                figure.savefig(stream, format="svg", metadata={"Date": None})
        self.figures.append((description, base64.b64encode(stream.getvalue()).decode()))


@contextmanager
def new_part(parts: list[ReportSection], title: str, lead: str = "") -> Iterator[ReportSection]:
    """What does not apply to this model is said on the page, as are warnings. A bad value stops it."""
    parts.append(part := ReportSection(title, lead))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CRCWarning)
        try:
            yield part
        except BadValue:
            raise
        except CRCError as error:
            part.notes.append(f"Not shown: {error}.")
    part.notes += dict.fromkeys(f"Warning: {warning.message}." for warning in caught)


def number(value: float) -> str:
    return f"{value + 0.0:.4g}"
