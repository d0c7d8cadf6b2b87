"""Terms as text of the language, as LaTeX, and as ordinary sympy expressions."""

from __future__ import annotations

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var
from crc_compiler.symbolic.printing.notation import LATEX, TEXT
from crc_compiler.symbolic.printing.presentation import present


def text(term: Term) -> str:
    """The term in the language, so that it parses back."""
    return TEXT(present(sp.S(term)))


def latex(term: Term) -> str:
    return LATEX(present(sp.S(term)))


def plain_sympy(term: Term) -> Term:
    """The term in sympy's own functions; operations on vectors become undefined functions."""
    if isinstance(term, Var):
        return sp.Symbol(term.name)
    args = [plain_sympy(arg) for arg in term.args]
    if isinstance(term, atoms.Atom):
        return term.sympy(*args)
    return term.func(*args) if args else term
