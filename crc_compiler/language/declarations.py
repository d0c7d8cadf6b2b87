"""A spec's statements by name, with every name checked: also those in a `let` that nothing uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path

from crc_compiler.errors import did_you_mean
from crc_compiler.language import builtins
from crc_compiler.language.builtins import BUILTINS, CONSTANTS
from crc_compiler.language.syntax import limits, tree
from crc_compiler.language.syntax.parser import parse_spec

TYPES = ("real", "positive", "nonnegative", "probability", "vector", "matrix", "covariance")
FIELDS = {"data": ("rows", "features", "std", "cov"), "row": ("x", "y", "cov")}
OPTIONS = (
    "spec", "tol", "method", "solver", "standardize", "class_weight", "n_components", "max_time", "verbose",
    "warm_start", "random_state",
)  # fmt: skip
_ARGUMENTS = ("X", "y", "self", "sample_weight", "groups", "probabilities")
_SLOTS = dict.fromkeys(("discount", "regularizer", "risk", "divergence"), "uncertainty") | {
    "regress": "classify"
}


@dataclass
class Declarations:
    params: dict[str, tree.Param] = field(default_factory=dict)
    lets: dict[str, tree.Definition] = field(default_factory=dict)
    statements: dict[str, tree.Definition | tree.Choice | tree.Measured] = field(default_factory=dict)
    outer: Declarations | None = None
    _checked: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, statements: Iterable[tree.Statement], outer: Declarations | None) -> Declarations:
        found = cls(outer=outer)
        for statement in statements:
            found._add(statement)
        for name in [*found.params, *found.lets]:
            found._check_definition(name, ())
        for statement in found.statements.values():
            if isinstance(statement, tree.Definition):
                found.check_names(statement.body, frozenset(statement.arguments))
        return found

    def _add(self, statement: tree.Statement) -> None:
        error = statement.place.error
        if isinstance(statement, tree.Param) or statement.keyword == "let":
            assert isinstance(statement, tree.Param | tree.Definition)
            name = statement.name
            if earlier := self.params.get(name) or self.lets.get(name):
                raise error(f"'{name}' is already defined on line {earlier.place.line}; rename or remove one")
            if name in ("E", "inf", *FIELDS) or (name == "C" and not isinstance(statement, tree.Param)):
                raise error(f"'{name}' is reserved; choose another name")
            if isinstance(statement, tree.Param):
                _check_param(statement)
                self.params[name] = statement
            else:
                self.lets[name] = statement
            return
        slot = _SLOTS.get(statement.keyword, statement.keyword)
        if isinstance(statement, tree.Definition) and statement.over:
            slot = "over"
        if other := self.statements.get(slot):
            raise error(
                f"line {other.place.line} already has '{other.keyword}', and a file takes only one of the two"
            )
        if isinstance(statement, tree.Definition) and len(statement.arguments) > 1 + (slot == "penalty"):
            allowed = "(w) or (w, b)" if slot == "penalty" else "one argument"
            raise error(f"a {statement.keyword} takes {allowed}; declare other names with 'param'")
        self.statements[slot] = statement

    def owner(self, name: str) -> Declarations | None:
        return self if name in self.params or name in self.lets else self.outer and self.outer.owner(name)

    def check_names(
        self, node: tree.Node, local: frozenset[str] = frozenset(), path: tuple[str, ...] = ()
    ) -> None:
        if isinstance(node, tree.Field) and isinstance(node.owner, tree.Name) and node.owner.name in FIELDS:
            known, name = FIELDS[node.owner.name], node.name.name
            if name not in known:
                hint = did_you_mean(name, known) or f"; it has {', '.join(known)}"
                raise node.name.place.error(f"'{node.owner.name}' has no field '{name}'{hint}")
            return
        if isinstance(node, tree.Name | tree.Call):
            self._check_use(node, local, path)
        if isinstance(node, tree.Where):
            local |= {binding.name for binding in node.bindings}
        if isinstance(node, tree.Minimum):
            local |= {node.variable}
        for child in children(node):
            self.check_names(child, local, path)

    def _check_use(self, node: tree.Name | tree.Call, local: frozenset[str], path: tuple[str, ...]) -> None:
        name, error, owner = node.name, node.place.error, self.owner(node.name)
        arity: tuple[int, float] | None = None
        if name not in local:
            if owner is self:
                self._check_definition(name, path)
            if owner and name in owner.lets and (count := len(owner.lets[name].arguments)):
                arity = (count, count)
            elif not owner and name in BUILTINS:
                arity = builtins.arity(BUILTINS[name])
            elif not owner and name not in (*CONSTANTS, "C", "E"):
                hint = did_you_mean(name, [*local, *self.names(), *BUILTINS])
                advice = (
                    "; define it with 'let'" if isinstance(node, tree.Call) else "; declare it with 'param'"
                )
                if node.place.source.file == "<assume>":
                    advice = "; the expression does not use it"
                raise error(
                    f"unknown {'function' if isinstance(node, tree.Call) else 'name'} "
                    f"'{name}'{hint or advice}"
                )
        if isinstance(node, tree.Name) and arity:
            raise error(f"'{name}' is a function; call it, as in {name}(…)")
        if isinstance(node, tree.Call) and not arity:
            hint = "write an expectation as E[…]" if name == "E" else f"to multiply, write {name} * (…)"
            raise error(f"'{name}' is not a function; {hint}")
        if isinstance(node, tree.Call) and arity and not arity[0] <= len(node.arguments) <= arity[1]:
            wanted = (
                f"{arity[0]}"
                if arity[0] == arity[1]
                else f"{arity[0]} or {arity[1] if arity[1] < 9 else 'more'}"
            )
            noun = "argument" if wanted == "1" else "arguments"
            raise error(f"'{name}' takes {wanted} {noun}, but is given {len(node.arguments)}")

    def _check_definition(self, name: str, path: tuple[str, ...]) -> None:
        definition = self.lets.get(name) or self.params[name]
        if name in path:
            loop = " → ".join([*path[path.index(name) :], name])
            raise definition.place.error(f"'{name}' is defined by itself ({loop}); recursion is not allowed")
        if len(path) > limits.NESTING:
            raise definition.place.error(f"definitions may build on each other {limits.NESTING} deep at most")
        if name not in self._checked:
            if isinstance(definition, tree.Definition):
                self.check_names(definition.body, frozenset(definition.arguments), (*path, name))
            elif definition.default:
                self.check_names(definition.default, path=(*path, name))
            self._checked.add(name)

    def names_used(self, node: tree.Node) -> set[str]:
        """Names and fields such as data.cov: in a node, and in the definitions and defaults that it names."""
        found, pending = set(), [node]
        while pending:
            node = pending.pop()
            if isinstance(node, tree.Field) and isinstance(node.owner, tree.Name):
                found.add(f"{node.owner.name}.{node.name.name}")
            if isinstance(node, tree.Name | tree.Call) and node.name not in found:
                found.add(node.name)
                pending += filter(None, [self.lets.get(node.name), self.params.get(node.name)])
            pending += children(node)
        return found

    def names(self) -> list[str]:
        return [*self.params, *self.lets, *(self.outer.names() if self.outer else ())]


def _check_param(param: tree.Param) -> None:
    if param.name in (*OPTIONS, *_ARGUMENTS) or "__" in param.name:
        raise param.place.error(
            f"a parameter cannot be named '{param.name}': estimators reserve it; rename it"
        )
    if param.type and param.type.name not in TYPES:
        hint = did_you_mean(param.type.name, TYPES) or f"; the types are {', '.join(TYPES)}"
        raise param.type.place.error(f"unknown type '{param.type.name}'{hint}")
    if param.per and param.per.name not in ("row", "class"):
        raise param.per.place.error("write 'per row' or 'per class'")
    if param.columns is not None and not (param.per and param.per.name == "row"):
        raise param.place.error("columns hold a value for each row; write 'per row' before 'from'")
    if param.columns in ("", "{}"):
        raise param.place.error('this pattern names no column of its own; write one such as "{}_err"')
    if param.columns and param.type and param.type.name == "matrix":
        raise param.place.error("columns give a number or a vector for each row, and never a matrix")
    if param.columns and "{}" in param.columns and not (param.type and param.type.name in TYPES[4:]):
        raise param.place.error(
            f"'{{}}' takes a column for each feature; write 'param {param.name}: vector', or name one column"
        )
    if param.name == "C" and (param.per or (param.type and param.type.name in TYPES[4:])):
        raise param.place.error(
            "'C' is one positive number; for rows or classes, use sample_weight or class_weight"
        )


def children(node: tree.Node) -> Iterator[tree.Node]:
    for attribute in fields(node):
        value = getattr(node, attribute.name)
        if isinstance(value, dict):
            value = tuple(value.values())
        parts = value if isinstance(value, tuple) else [value]
        yield from (part for part in parts if isinstance(part, tree.Node) and attribute.name != "name")


@cache
def prelude() -> Declarations:
    text = Path(__file__).with_name("prelude.crc").read_text(encoding="utf-8")
    return Declarations.of(parse_spec(text, "<prelude>"), None)
