"""The source of the definitions that a piece of code needs, so that an emitted module stands alone."""

from __future__ import annotations

import ast
import inspect
import re
from functools import cache

from crc_compiler import arrays
from crc_compiler.api import standalone
from crc_compiler.frontend import demands
from crc_compiler.syntax import limits

_MODULES = (standalone, arrays, limits, demands)
_SCIPY = ("sparse", "spatial", "special", "stats")


def imports(code: str) -> str:
    scipy = ", ".join(name for name in _SCIPY if name in _names(code))
    return (
        "from __future__ import annotations\n\n"
        "from collections.abc import Callable, Mapping\n"
        "from typing import Any, NamedTuple\n\n"
        f"import cvxpy as cp\nimport numpy as np\nfrom scipy import {scipy}"
    )


def helpers(code: str) -> str:
    """Every definition that `code` uses, directly or not, in the order of its file."""
    known, pending = _definitions(), _names(code)
    needed: set[str] = set()
    while pending := (pending & known.keys()) - needed:
        needed |= pending
        pending = set().union(*(_names(known[name]) for name in pending))
    return "\n\n\n".join(source for name, source in known.items() if name in needed)


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


@cache
def _definitions() -> dict[str, str]:
    found: dict[str, str] = {}
    for module in _MODULES:
        source = inspect.getsource(module)
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                name, first = node.name, min(part.lineno for part in (node, *node.decorator_list))
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                name, first = ast.unparse(target), node.lineno
            else:
                continue
            text = "\n".join(source.split("\n")[first - 1 : node.end_lineno])
            found.setdefault(name, re.sub(r"\b(arrays|limits)\.(?=\w)", "", text))
    return found
