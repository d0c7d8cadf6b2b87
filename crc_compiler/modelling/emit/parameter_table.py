"""An emitted module's table of parameters: how each is read, its default, and its range."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crc_compiler.errors import DataError
from crc_compiler.language.binding import mapping_parameters
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.elaborate import Elaborator
from crc_compiler.language.parameters import Parameter
from crc_compiler.language.preconditions import Preconditions
from crc_compiler.language.syntax import tree
from crc_compiler.language.syntax.parser import parse_expression
from crc_compiler.modelling.emit.assumed import range_check, rule
from crc_compiler.modelling.emit.constants import Printer
from crc_compiler.modelling.emit.script import VALUES
from crc_compiler.modelling.emit.source import PythonSource, source
from crc_compiler.modelling.quantity import Quantity
from crc_compiler.symbolic.atoms.symbols import (
    DIMENSION,
    FEATURES,
    Literal,
    Term,
    Var,
    is_length,
    shape,
    symbols,
)
from crc_compiler.symbolic.evaluation.evaluator import Evaluator

_STATISTICS = {
    "data.rows": "number, lambda values: values.weight.sum()",
    "data.std": "covariance, data_std",
    "data.cov": "covariance, data_cov",
    "row.x": "lambda value, name, values: floats(value, name), lambda values: values.X",
    "row.y": "lambda value, name, values: floats(value, name), lambda values: values.y",
}


@dataclass
class ParameterTable:
    """`given` replaces the spec's defaults, and `statistics` the entries of `data.std` and the like."""

    spec: CheckedSpec
    given: Mapping[str, Any]
    statistics: Mapping[str, str] = field(default_factory=dict)
    required: Iterable[str] = ()  # the parameters that have no default here

    def __post_init__(self) -> None:
        self.parameters = self.spec.parameters | mapping_parameters(self.spec.elaborator)
        self.by_row = frozenset(self.spec.varying)
        self.used: set[str] = set()  # the statistics
        self.owners = {  # the array that sets each length, and its axis
            dim: (p.name, axis - len(p.symbol.dims))
            for p in sorted(self.parameters.values(), key=lambda p: p.type == "matrix")
            for axis, dim in reversed(list(enumerate(p.symbol.dims)))
            if dim != FEATURES
        }
        self.lengths = self._resolved()

    def _resolved(self) -> dict[Var, Term]:
        """Each length in terms of the number of features, and of the lengths that arrays are free to set."""
        pairs = [pair for both in self.spec.elaborator.preconditions.equal for pair in (both, both[::-1])]
        free = sorted(self.owners, key=lambda dim: self.parameters[self.owners[dim][0]].type != "matrix")
        lengths: dict[Var, Term] = {}
        for dim in (FEATURES, *free, *(s for pair in pairs for s in symbols(pair[0]))):
            lengths.setdefault(dim, dim if dim in self.owners else FEATURES)
            for _ in pairs:
                for one, other in pairs:
                    if one.is_Symbol and symbols(other) <= lengths.keys():
                        lengths.setdefault(one, other.xreplace(lengths))
        return lengths

    def length_of(self, symbol: Var) -> PythonSource | None:
        """None for any other symbol."""
        if not is_length(symbol.name):
            self.used |= {symbol.name} & _STATISTICS.keys()
            return None
        if (length := self.lengths.get(symbol, FEATURES)) != symbol:
            return self.printer.length(length)
        return VALUES.features if symbol in (FEATURES, DIMENSION) else self.actual_length(symbol)

    def actual_length(self, dim: Var) -> PythonSource:
        name, axis = self.owners[dim]
        return VALUES[name].shape[axis]

    @property
    def printer(self) -> Printer:
        def symbol(own: Var) -> Quantity:
            if (length := self.length_of(own)) is not None:
                return Quantity(length)
            return Quantity(VALUES[own.name], len(own.dims), own.name in self.by_row)

        return Printer(symbol)

    @property
    def patterns(self) -> dict[str, Any]:
        """The columns of each parameter that has a `from`."""
        found: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if pattern := parameter.columns:
                is_list = parameter.symbol.dims and "{}" not in pattern
                found[name] = [part.strip() for part in pattern.split(",")] if is_list else pattern
        return found

    def value_of(self, name: str) -> Any:
        """The value that was given, as a caller would write it."""
        return self._plain(self.given[name], self.parameters[name])

    def source(self, names: Iterable[str] | None = None) -> str:
        """Call it last, when all that uses a statistic is written."""
        entries = {
            name: self._entry(self.parameters[name]) for name in (self.parameters if names is None else names)
        }
        entries |= {name: self.statistics.get(name, _STATISTICS[name]) for name in sorted(self.used)}
        lines = [f"    {source(name)}: ({entry})," for name, entry in entries.items()]
        return "\n".join(["PARAMETERS = {  # how each is read, its default, and its range", *lines, "}"])

    def _entry(self, parameter: Parameter) -> str:
        raw = self.given.get(parameter.name)
        if parameter.name in self.required:
            raw = None
        elif raw is None:
            raw = parameter.default
        raw = parse_expression(raw, f"<value of {parameter.name}>") if isinstance(raw, str) else raw
        default_by_row = False
        if isinstance(raw, tree.Node) and not isinstance(raw, tree.Mapping | tree.Number):
            default, default_by_row = self._formula(raw, parameter)
        else:
            default = str(source(None if raw is None else self._plain(raw, parameter)))
        kind = "positive" if parameter.name == "C" else self.spec.ranges.get(parameter.name, "real")
        rules = rule(kind) if parameter.type not in ("covariance", "matrix") else []
        return ", ".join([self._reader(parameter, default_by_row), default, *rules])

    def _reader(self, parameter: Parameter, default_by_row: bool) -> str:
        dims = parameter.symbol.dims
        reader = parameter.type if dims else "number"
        if dims and reader != "matrix" and (length := self.lengths.get(dims[0], FEATURES)) != FEATURES:
            is_own = length == dims[0] and self.owners[length][0] == parameter.name
            size = -1 if is_own else self.printer.length(length)
            reader = f"lambda value, name, values: {reader}(value, name, values, {size})"
        if parameter.per:
            keyword = ", default_by_row=True" if default_by_row else ""
            return f"by_{parameter.per}({reader}, {len(dims)}{keyword})"
        return reader

    def _term(self, node: tree.Node) -> tuple[Term, Elaborator]:
        own = Elaborator(self.spec.declarations, Preconditions())
        return own.term(node), own

    def _formula(self, node: tree.Node, parameter: Parameter) -> tuple[str, bool]:
        term, own = self._term(node)
        if own.mappings:
            raise DataError(
                f"emit cannot compute with a mapping in the default of '{parameter.name}'; give a list"
            )
        value = self.printer.compact(term) if parameter.type == "covariance" else self.printer(term)
        if value.by_row and parameter.per != "row":
            raise DataError(f"'{parameter.name}' must be declared 'per row', because it uses per-row values")
        checks = [
            range_check(self.printer, *precondition)
            for precondition in own.preconditions.ranges
            if symbols(precondition[0])
        ]
        return f"lambda values: {' or '.join([*filter(None, checks), str(value.code)])}", value.by_row

    def _plain(self, raw: Any, parameter: Parameter) -> Any:
        """Numbers, lists and mappings, as a caller would write them."""
        raw = raw.entries if isinstance(raw, tree.Mapping) else raw
        if hasattr(raw, "columns"):
            raise DataError(
                f"give '{parameter.name}' to the emitted module, which matches its columns by name"
            )
        if hasattr(raw, "keys"):
            return {str(key): self._plain(raw[key], parameter) for key in list(raw.keys())}
        if isinstance(raw, tree.Node | str):
            term = self._term(parse_expression(raw, "<value>") if isinstance(raw, str) else raw)[0]
            if not all(isinstance(s, Literal) for s in symbols(term)):
                raise DataError(f"emit takes only numbers inside the mapping of '{parameter.name}'")
            value = Evaluator({}).value(term)
            raw = value[0] if shape(term) else value.item()
        return np.asarray(raw, dtype=float).tolist()
