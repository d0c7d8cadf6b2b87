"""Python source that is written by calculating with it.

A `PythonSource` takes the operations of arrays and cvxpy expressions, so the code that builds objects also
prints them. It holds a syntax tree, which `ast.unparse` writes with the brackets that it needs. Users' text
gets in only through `source`, as a constant, and through `comment`.
"""

from __future__ import annotations

import ast
import math
from typing import Any

import numpy as np


def _binary(operator: ast.operator, reflected: bool = False) -> Any:
    def method(self: PythonSource, other: Any) -> PythonSource:
        left, right = (_node(other), self.node) if reflected else (self.node, _node(other))
        if isinstance(left, ast.BinOp) and {type(left.op), type(operator)} <= {ast.Add, ast.Sub}:
            left = ast.Name(ast.unparse(left))  # as a tree, a long sum would pass the recursion limit
        return PythonSource(ast.BinOp(left, operator, right))

    return method


def _comparison(operator: ast.cmpop) -> Any:
    def method(self: PythonSource, other: Any) -> PythonSource:
        return PythonSource(ast.Compare(self.node, [operator], [_node(other)]))

    return method


class PythonSource:
    """An expression, from its tree or from code. The code must never be users' text."""

    __array_ufunc__ = None  # so that numpy leaves its operators to this class

    def __init__(self, code: str | ast.expr):
        self.node = ast.parse(code, mode="eval").body if isinstance(code, str) else code

    def __str__(self) -> str:
        return ast.unparse(self.node)

    def __getattr__(self, name: str) -> PythonSource:
        if name.startswith("_"):
            raise AttributeError(name)
        return PythonSource(ast.Attribute(self.node, name))

    def __call__(self, *arguments: Any, **options: Any) -> PythonSource:
        keywords = [ast.keyword(name, _node(value)) for name, value in options.items()]
        return PythonSource(ast.Call(self.node, [_node(argument) for argument in arguments], keywords))

    def __getitem__(self, index: Any) -> PythonSource:
        return PythonSource(ast.Subscript(self.node, _node(index)))

    def __neg__(self) -> PythonSource:
        return PythonSource(ast.UnaryOp(ast.USub(), self.node))

    __add__, __radd__ = _binary(ast.Add()), _binary(ast.Add(), reflected=True)
    __sub__, __rsub__ = _binary(ast.Sub()), _binary(ast.Sub(), reflected=True)
    __mul__, __rmul__ = _binary(ast.Mult()), _binary(ast.Mult(), reflected=True)
    __truediv__, __rtruediv__ = _binary(ast.Div()), _binary(ast.Div(), reflected=True)
    __matmul__, __pow__ = _binary(ast.MatMult()), _binary(ast.Pow())
    __lt__, __le__ = _comparison(ast.Lt()), _comparison(ast.LtE())
    __gt__, __ge__ = _comparison(ast.Gt()), _comparison(ast.GtE())
    __eq__ = _comparison(ast.Eq())


def source(value: Any) -> PythonSource:
    """A literal for a number, text, slice, array or container of these."""
    return PythonSource(_node(value))


def _node(value: Any) -> ast.expr:
    if isinstance(value, PythonSource):
        return value.node
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind == "f" and np.isfinite(value).all():
        return ast.Name(repr(value.tolist()))  # a node for each of a model's numbers would be slow
    if isinstance(value, np.ndarray | np.generic):
        return _node(value.tolist())
    if isinstance(value, str):
        return ast.Constant(str(value))
    if isinstance(value, slice):
        start, stop = (None if end is None else _node(end) for end in (value.start, value.stop))
        return ast.Slice(start, stop)
    if isinstance(value, dict):
        return ast.Dict([_node(key) for key in value], [_node(entry) for entry in value.values()])
    if isinstance(value, list):
        return ast.List([_node(entry) for entry in value])
    if isinstance(value, tuple):
        return ast.Tuple([_node(entry) for entry in value])
    if value is None or value is ... or isinstance(value, bool):
        return ast.Constant(value)
    if math.copysign(1, value) < 0:  # ast.unparse would not bracket a negative constant, as in (-2) ** x
        return ast.UnaryOp(ast.USub(), _node(-value))
    if not math.isfinite(value):
        return ast.Attribute(ast.Name("np"), "nan" if math.isnan(value) else "inf")
    return ast.Constant(value)


def comment(words: str) -> list[str]:
    """Its lines. Nothing in them can end a line."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in words.splitlines())
    return [f"# {line}".rstrip() for line in lines]
