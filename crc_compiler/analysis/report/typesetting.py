"""Formulas as MathML and specs as coloured text, safe to put into a page."""

from __future__ import annotations

from html import unescape
from typing import Any

import sympy as sp
from latex2mathml.converter import convert_to_element
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter

from crc_compiler.language.syntax.highlight import CrcLexer
from crc_compiler.symbolic import printing
from crc_compiler.symbolic.printing.steps import Step


def mathml(*sides: Any, block: bool = False) -> Markup:
    """Terms, or formulas that bring their own LaTeX, joined by equals signs."""
    latex = " = ".join(printing.latex(side) if isinstance(side, sp.Basic) else side.latex for side in sides)
    try:
        return _markup(convert_to_element(latex, display="block" if block else "inline"))
    except Exception:  # the converter has no base class for its errors, and plain text serves as well
        plain = (printing.text(side) if isinstance(side, sp.Basic) else side.text for side in sides)
        return Markup("<code>{}</code>").format(" = ".join(plain))


def _markup(element: Any) -> Markup:
    """The converter's own output leaves text unescaped, and a formula can hold a column's name."""
    attributes = Markup().join(
        Markup(' {}="{}"').format(name, value)
        for name, value in element.items()
        if name not in ("xmlns", "href")
    )
    if element.text and unescape(element.text) == "{" and element.get("fence"):
        attributes += Markup(' class="brace"')
    inside = escape(unescape(element.text or "")) + Markup().join(map(_markup, element))
    return Markup("<{0}{1}>{2}</{0}>").format(element.tag, attributes, inside)


def sentence(step: Step) -> Markup:
    formulas = [*map(mathml, step.terms), ""]
    return Markup().join(
        escape(prose) + f for prose, f in zip(step.sentence.split("{}"), formulas, strict=False)
    )


def highlighted(text: str) -> Markup:
    return Markup(highlight(text, CrcLexer(), HtmlFormatter(noclasses=True, nowrap=True, style="friendly")))
