"""Terms as text of the language, as LaTeX, and as ordinary sympy expressions."""

from __future__ import annotations

import re
from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter, greek_letters_set
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from crc_compiler.terms import heads as h
from crc_compiler.terms.presentation import Between, Branch, Call, Defines, call, present
from crc_compiler.terms.symbols import OUTCOMES, Literal, Term, Var, is_random, shape, variables

_NAMES = {
    h.Abs: "abs", sp.Abs: "abs", h.Max: "max", h.Min: "min", h.XLogX: "xlogx", sp.LambertW: "lambertw",
    h.Mahalanobis: "mahalanobis", h.Diag: "diag", h.Centred: "centred", h.LogSinhc: "logsinhc",
    h.NormalQuantile: "normal_quantile", h.StudentQuantile: "student_quantile",
    h.StudentDensity: "student_density", h.NormalDensity: "normal_density",
    h.LargestEigenvalue: "lambda_max", h.Root: "root",
}  # fmt: skip
_LOOSE = (Branch, h.If, h.Product)


def _as_call(term: Term) -> Term:
    """An operation that is written `name(arguments)`, as that."""
    args = term.args
    if type(term) in _NAMES:
        return call(_NAMES[type(term)], *args)
    if isinstance(term, h.Sum):
        return call("E" if args[1] == OUTCOMES else "sum", args[0])
    if isinstance(term, h.Largest):
        return call("worst" if is_random(args[0]) else "max", args[0])
    if isinstance(term, h.Quantile):
        return call("quantile", *args[:2])
    if isinstance(term, h.Indicator):
        return Branch(args[0], 0, sp.oo) if shape(term) else call("indicator", args[0])
    if isinstance(term, h.QuadNorm):
        return sp.sqrt(call("quad", *args))
    if isinstance(term, h.LogAddExp):
        return sp.log(sp.Add(*map(sp.exp, args)))
    if isinstance(term, h.Head) and not isinstance(term, Call):
        raise TypeError(f"no printed form for {type(term).__name__}")
    return term if isinstance(term, Call) else call(type(term).__name__, *args)


def _decimal(number: Term) -> str | None:
    text = f"{float(number):.12g}"
    return text if sp.Rational(text) == number else None


class _Notation:
    """What text and LaTeX share: order, brackets, and the shape of conditions."""

    words: dict[Any, str]

    def _print(self, expr: Term, **options: Any) -> str:
        # Some of our operations share their names with sympy's own, by which it finds its methods.
        if isinstance(expr, h.Head):
            return self._print_Function(expr, **options)
        return super()._print(expr, **options)  # type: ignore[misc]

    def _as_ordered_terms(self, expr: Term, order: Any = None) -> list[Term]:
        ordered = expr.as_ordered_terms()
        return sorted(ordered, key=lambda part: (part.could_extract_minus_sign(), not variables(part)))

    def _print_Add(self, expr: Term, order: Any = None) -> str:
        text = ""
        for part in self._as_ordered_terms(expr):
            minus = part.could_extract_minus_sign()
            text += (" - " if minus else " + ") + self.wrap(-part if minus else part, (Branch, h.If, sp.Add))
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def wrap(self, expr: Term, loose: tuple[type, ...] = (*_LOOSE, sp.Add, sp.Mul, sp.Pow)) -> str:
        while isinstance(expr, Call) and not expr.args[0].name:
            expr = expr.args[1]
        bracketed = isinstance(expr, loose) or (isinstance(expr, h.Indicator) and bool(shape(expr)))
        return self.words["()"] % self._print(expr) if bracketed else self._print(expr)

    def _print_Function(self, expr: Term, exp: str | None = None) -> str:
        if isinstance(expr, h.Every):
            return self._print(expr.args[0])
        if isinstance(expr, h.Both):
            return self.words[h.Both].join(map(self._print, expr.args))
        if isinstance(expr, Between):
            return f"{self._relation(expr.args[0])} {self._relation(expr.args[1], tail=True)}"
        if isinstance(expr, Defines):
            return f"{self._print(expr.args[0])} = {self._print(expr.args[1])}"
        if isinstance(expr, h.Comparison):
            if variables(expr.args[1]) and not variables(expr.args[0]) and not isinstance(expr, h.Equal):
                sign = self.words[type(expr)].replace("<", ">").replace("le", "ge")
                return f"{self.wrap(expr.args[1], (Branch, h.If))} {sign} {self._print(expr.args[0])}"
            return self._relation(expr)
        method = getattr(self, f"_write_{type(expr).__name__}", None)
        if isinstance(expr, Call) and not expr.args[0].name:
            text = self.wrap(expr.args[1], (Branch, h.If))
        else:
            text = method(*expr.args) if method else self._print(_as_call(expr))
        return text if exp is None else f"{{{text}}}^{{{exp}}}"

    def _relation(self, expr: Term, tail: bool = False) -> str:
        left, right = (self.wrap(side, (Branch, h.If)) for side in expr.args)
        return f"{'' if tail else left + ' '}{self.words[type(expr)]} {right}"

    def _write_If(self, *args: Term) -> str:
        return self._print(Branch(*args))

    def _print_Rational(self, expr: Term) -> str:
        return _decimal(expr) or super()._print_Rational(expr)  # type: ignore[misc]

    def _print_Mul(self, expr: Term) -> str:
        number, rest = expr.as_coeff_Mul()
        if number.is_Rational and 1 not in (abs(number.p), number.q) and (text := _decimal(number)):
            return text + self.words["*"] + self.wrap(rest, (*_LOOSE, sp.Add))
        return super()._print_Mul(expr)  # type: ignore[misc]

    def _print_Float(self, expr: Term) -> str:
        return f"{float(expr):.15g}"


class _Text(_Notation, StrPrinter):
    words = {"()": "(%s)", "*": "*", h.Both: " and ", h.AtMost: "<=", h.Below: "<", h.Equal: "=="}  # noqa: RUF012

    def parenthesize(self, item: Term, level: int, strict: bool = False) -> str:
        if isinstance(item, h.Head):
            return self.wrap(item, (*_LOOSE, sp.Add))
        if item.is_Rational and item > 0 and _decimal(item):
            return self._print(item)
        return super().parenthesize(item, level, strict)

    def _print_Pow(self, expr: Term, rational: bool = False) -> str:
        if expr.exp in (sp.S.Half, -sp.S.Half, -1):
            return super()._print_Pow(expr)
        return "^".join(self.parenthesize(part, PRECEDENCE["Pow"]) for part in expr.args)

    def _print_Infinity(self, expr: Term) -> str:
        return "inf"

    def _print_NegativeInfinity(self, expr: Term) -> str:
        return "-inf"

    def _print_Exp1(self, expr: Term) -> str:
        return "exp(1)"

    def _write_Call(self, name: Term, *args: Term) -> str:
        inside = ", ".join(map(self._print, args))
        return f"E[{inside}]" if name.name == "E" else f"{name.name}({inside})"

    def _write_Branch(self, condition: Term, then: Term, otherwise: Term) -> str:
        return f"{self.wrap(then, (Branch, h.If))} if {self._print(condition)} else {self._print(otherwise)}"

    def _write_Minimize(self, body: Term, t: Var) -> str:
        range = " > 0" if t.is_positive else ": vector" if shape(t) else ""
        return f"min({self._print(body)} for {t.name}{range})"

    def _write_Entry(self, x: Term, position: Term) -> str:
        return f"{self.wrap(x)}[{self._print(position)}]"

    def _write_Slice(self, x: Term, start: Term, stop: Term) -> str:
        return f"{self.wrap(x)}[{self._print(start)}:{'' if stop == shape(x)[0] else self._print(stop)}]"

    def _write_Stack(self, *entries: Term) -> str:
        return f"[{', '.join(map(self._print, entries))}]"

    def _write_Product(self, matrix: Term, x: Term) -> str:
        return f"{self.wrap(matrix)} @ {self.wrap(x)}"

    def _write_Transpose(self, matrix: Term) -> str:
        return f"{self.wrap(matrix)}.T"


class _Latex(_Notation, LatexPrinter):
    words = {  # noqa: RUF012
        "()": r"\left(%s\right)", "*": r" \, ", h.Both: r",\ ", h.AtMost: r"\leq", h.Below: "<", h.Equal: "=",
    }  # fmt: skip

    def _needs_mul_brackets(self, expr: Term, first: bool = False, last: bool = False) -> bool:
        return isinstance(expr, h.Minimize) or super()._needs_mul_brackets(expr, first, last)

    def _print_Symbol(self, expr: Term, style: str = "plain") -> str:
        if isinstance(expr, Literal):
            rows = expr.array.reshape(len(expr.array), -1) if expr.array.ndim > 1 else expr.array[None]
            cells = r" \\ ".join(" & ".join(f"{value:.12g}" for value in row) for row in rows)
            return rf"\begin{{bmatrix}} {cells} \end{{bmatrix}}"
        if expr.name in greek_letters_set or (expr.name.lower() in greek_letters_set and expr.name.istitle()):
            return super()._print_Symbol(expr)
        # A name is the user's text, so nothing in it may act as a command.
        safe = re.sub(r"[^\w.,:() -]", "", expr.name).replace("_", r"\_")
        return safe if len(safe) == 1 else rf"\mathrm{{{safe}}}"

    def _write_Call(self, name: Term, *args: Term) -> str:
        shown = [self._print(arg) for arg in args]
        match name.name, *shown:
            case "norm", x, *p:
                return rf"\left\| {x} \right\|_{{{p[0] if p else 2}}}"
            case "mahalanobis", x, _:
                return rf"\left\| {x} \right\|_{{{{{self.wrap(args[1])}}}^{{-1}}}}"
            case "abs", x:
                return rf"\left| {x} \right|"
            case "pos", x:
                return rf"\left( {x} \right)_{{+}}"
            case "E", x:
                return rf"\mathbb{{E}}\left[ {x} \right]"
            case "xlogx", _:
                return rf"{self.wrap(args[0])} \log {self.wrap(args[0])}"
            case "quad", *_:
                return rf"{{{self.wrap(args[0])}}}^\top {self.wrap(args[1])} \, {self.wrap(args[0])}"
            case "dot", *_:
                return rf"{{{self.wrap(args[0])}}}^\top {self.wrap(args[1])}"
        operator = {"lambertw": "W", "normal_density": r"\varphi", "normal_quantile": r"\Phi^{-1}"}.get(
            name.name, name.name.replace("_", r"\_")
        )
        return rf"\operatorname{{{operator}}}\left({', '.join(shown)}\right)"

    def _write_QuadNorm(self, x: Term, matrix: Term) -> str:
        return rf"\left\| {self._print(x)} \right\|_{{{self._print(matrix)}}}"

    def _write_Branch(self, *args: Term) -> str:
        rows = []
        while True:
            rows.append(rf"{self._print(args[1])} & \text{{if }} {self._print(args[0])}")
            if not isinstance(args[2], Branch | h.If):
                break
            args = args[2].args
        rows.append(rf"{self._print(args[2])} & \text{{otherwise}}")
        return r"\begin{cases} " + r" \\ ".join(rows) + r" \end{cases}"

    def _write_Minimize(self, body: Term, t: Var) -> str:
        return (
            rf"\min_{{{self._print(t)}{' > 0' if t.is_positive else ''}}} "
            rf"\left\{{ {self._print(body)} \right\}}"
        )

    def _write_Entry(self, x: Term, position: Term) -> str:
        return f"{{{self.wrap(x)}}}_{{{self._print(position)}}}"

    def _write_Slice(self, x: Term, start: Term, stop: Term) -> str:
        return (
            f"{{{self.wrap(x)}}}_{{{self._print(start)}:{'' if stop == shape(x)[0] else self._print(stop)}}}"
        )

    def _write_Stack(self, *entries: Term) -> str:
        return self.words["()"] % ", ".join(map(self._print, entries))

    def _write_Product(self, matrix: Term, x: Term) -> str:
        return rf"{self.wrap(matrix)} \, {self.wrap(x)}"

    def _write_Transpose(self, matrix: Term) -> str:
        return rf"{{{self.wrap(matrix)}}}^\top"


def _written(term: Term, printer: Any, where: str) -> str:
    body, bindings = present(sp.S(term))
    clauses = ", ".join(f"{printer._print(name)} = {printer._print(value)}" for name, value in bindings)
    return printer._print(body) + (where + clauses if bindings else "")


def text(term: Term) -> str:
    """The term in the language, so that it parses back."""
    return _written(term, _Text(), " where ")


def latex(term: Term) -> str:
    return _written(term, _Latex(), r" \quad \text{where } ")


def plain_sympy(term: Term) -> Term:
    """The term in sympy's own functions; operations on vectors become undefined functions."""
    same: dict[Any, Any] = {
        h.Abs: sp.Abs, h.Max: sp.Max, h.Min: sp.Min, h.AtMost: sp.Le, h.Below: sp.Lt, h.Equal: sp.Eq,
        h.Both: sp.And, h.Every: lambda holds: holds, h.Opaque: lambda _, label: label,
        h.XLogX: lambda x: sp.Piecewise((0, sp.Eq(x, 0)), (x * sp.log(x), True)),
        h.If: lambda c, a, b: sp.Piecewise((a, c), (b, True)),
        h.Indicator: lambda c: sp.Piecewise((0, c), (sp.oo, True)),
        h.LogAddExp: lambda *parts: sp.log(sp.Add(*map(sp.exp, parts))),
        h.QuadNorm: lambda *args: sp.sqrt(sp.Function("quad", nonnegative=True)(*args)),
        h.Sum: lambda x, length: sp.Function("E" if length.name == "outcomes" else "sum", real=True)(x)
        if length.is_Symbol else sp.Function("sum", real=True)(x),
    }  # fmt: skip

    def convert(node: Term) -> Term:
        if isinstance(node, Var):
            return sp.Symbol(node.name)
        args = [convert(arg) for arg in node.args]
        if type(node) in same:
            return same[type(node)](*args)
        if isinstance(node, h.Head):
            return sp.Function(_NAMES.get(type(node), type(node).__name__.lower()), real=True)(*args)
        return node.func(*args) if args else node

    return convert(term)
