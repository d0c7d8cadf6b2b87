"""A bare expression as a model, with its names declared by their use."""

from __future__ import annotations

from functools import lru_cache

from crc_compiler.frontend.builtins import BUILTINS, CONSTANTS
from crc_compiler.frontend.declarations import FIELDS, Declarations, children, prelude
from crc_compiler.frontend.model import Model
from crc_compiler.syntax import tree
from crc_compiler.syntax.parser import parse_expression

_RANKED = ("positive", "vector", "matrix", "covariance")


@lru_cache(maxsize=128)
def compile_expression(text: str) -> Model:
    body = parse_expression(text)
    uses: dict[str, int] = {}
    _note_uses(body, {}, 0, uses)
    # A printed conjugate is in s, and should parse back.
    subject = "s" if "s" in uses and "d" not in uses else "d"
    declarations = Declarations(outer=prelude())
    for name, rank in uses.items():
        if name != subject:
            declarations.params[name] = tree.Param(
                body.place, name, tree.Name(body.place, _RANKED[rank]), None, None
            )
    declarations.check_names(body, frozenset([subject]))
    keyword = "function" if uses.get(subject) else "scalar function"
    declarations.statements["fear"] = tree.Definition(body.place, keyword, "f", (subject,), body)
    return Model(text, declarations, "<expression>").checked()


def _is_array(node: tree.Node) -> bool:
    return isinstance(node, tree.List) or (isinstance(node, tree.Chain) and node.operators == ("@",))


def _note_uses(node: tree.Node, local: dict[str, tree.Node | None], rank: int, uses: dict[str, int]) -> None:
    """`rank` is what the place demands. Only d and s inherit it through arithmetic."""
    if isinstance(node, tree.Name):
        name = node.name
        if (bound := local.get(name)) is not None:
            _note_uses(bound, local | {name: None}, rank, uses)
        elif name not in (*local, *CONSTANTS, *FIELDS, "E"):
            uses[name] = max(uses.get(name, 0), max(rank, 0) if name not in ("d", "s") else min(abs(rank), 1))
        return
    if isinstance(node, tree.Where):
        _note_uses(node.body, local | {binding.name: binding.body for binding in node.bindings}, rank, uses)
        return
    if isinstance(node, tree.Minimum):
        local = local | {node.variable: None}
    parts = list(children(node))
    ranks = [0 if isinstance(node, tree.List) else -abs(min(rank, 1))] * len(
        parts
    )  # −1: a vector, if it is d
    if isinstance(node, tree.Call) and node.name in BUILTINS:
        kinds = (
            BUILTINS[node.name].kinds if len(parts) > 1 or node.name not in ("max", "min") else ("vector",)
        )
        demands = {"vector": 1 if node.name == "dot" else -1, "array": 1, "matrix": 2, "covariance": 3}
        ranks = [
            demands.get(kind, own) for kind, own in zip([*kinds, *[""] * len(parts)], ranks, strict=False)
        ]
    elif isinstance(node, tree.Chain) and "@" in node.operators:
        for i, operator in enumerate(node.operators):
            if operator == "@":
                ranks[i], ranks[i + 1] = 2, 1
    elif isinstance(node, tree.Chain) and any(map(_is_array, parts)):
        ranks = [-1] * len(parts)
    elif isinstance(node, tree.Index | tree.Slice | tree.Field):
        ranks = [2 if isinstance(node, tree.Field) else 1] + [0] * (len(parts) - 1)
    for part, own in zip(parts, ranks, strict=True):
        _note_uses(part, local, own, uses)
    return
