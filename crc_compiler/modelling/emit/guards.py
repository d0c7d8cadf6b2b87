"""Which conditions each function of an emitted module must check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.derivation.loss_ends import FAR
from crc_compiler.modelling.emit.assumed import case_check, condition_check, range_check, require
from crc_compiler.modelling.emit.constants import Printer, Unprintable
from crc_compiler.modelling.emit.parameter_table import ParameterTable
from crc_compiler.modelling.emit.script import VALUES, Script
from crc_compiler.modelling.emit.source import PythonSource
from crc_compiler.modelling.native import Spelled
from crc_compiler.modelling.quantity import Quantity
from crc_compiler.symbolic.atoms.symbols import FEATURES, Literal, Term, Var, is_length, symbols, variable
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.printing import text


class Checks:
    """Each is written once. Those of g come first, since `build` runs them too."""

    def __init__(self, table: ParameterTable):
        self.table, self.spec = table, table.spec
        self.written: set[str] = set()
        self.unchecked = dict(self.spec.elaborator.preconditions.ranges)

    def of_case(
        self, printer: Printer, bound: Bound[Any], found: Spelled, inputs: list[Var]
    ) -> Iterator[str]:
        preconditions = self.spec.elaborator.preconditions
        checks = [*self._range_checks(printer, inputs), *self._length_checks(printer, inputs)]
        for symbol, stand_in in bound.case.substitution.items():
            if not is_length(symbol.name) and not symbol.name.startswith("data."):
                checks.append(case_check(printer, symbol, stand_in))
        for condition in (c for c in preconditions.assumed if self._settled_by(inputs, c)):
            checks.append(require(printer(condition).code, text(condition)))
        checks += [condition_check(printer, c) for c in (*bound.case.conditions, *found.conditions)]
        fresh = [check for check in checks if check and check not in self.written]
        self.written.update(fresh)
        return iter(fresh)

    def _range_checks(self, printer: Printer, inputs: list[Var]) -> Iterator[str | None]:
        """Those that these symbols settle, unless the table or an earlier check covers them."""
        for term, kind in [key for key in self.unchecked if self._settled_by(inputs, key[0])]:
            del self.unchecked[term, kind]
            parameter = self.table.parameters.get(term.name) if term.is_Symbol else None
            covered = (parameter.type, self.spec.ranges.get(parameter.name)) if parameter else ()
            is_covered = kind in covered or (kind == "scale" and "nonnegative" in covered)
            if not is_covered and not all(isinstance(s, Literal) for s in symbols(term)):
                yield range_check(printer, term, kind)

    def _settled_by(self, inputs: list[Var], term: Term) -> bool:
        needed = {s for part in symbols(term) for s in symbols(self.table.lengths.get(part, part))}
        known = {FEATURES, *inputs, *(dim for s in inputs for dim in s.dims)}
        return all(isinstance(s, Literal) or s in known for s in needed)

    def _length_checks(self, printer: Printer, inputs: list[Var]) -> Iterator[str]:
        preconditions, lengths = self.spec.elaborator.preconditions, self.table.lengths
        parameters = (self.table.parameters.get(symbol.name) for symbol in inputs)
        for matrix in (p.symbol for p in parameters if p and p.type == "matrix"):
            for axis, dim in enumerate(matrix.dims, -2):
                length = lengths.get(dim, dim)
                if length != dim or self.table.owners.get(dim) != (matrix.name, axis):
                    holds = VALUES[matrix.name].shape[axis] == printer.length(length)
                    yield require(holds, f"{text(length)} {('rows', 'columns')[axis]} in {matrix.name}")
        for sign, pairs in (("==", preconditions.equal), (">=", preconditions.at_least)):
            for one, other in ([length.xreplace(lengths) for length in pair] for pair in pairs):
                both = sp.Tuple(one, other)
                if other not in (one, 0) and symbols(both) and self._settled_by(inputs, both):
                    holds = f"{printer(one).code} {sign} {printer(other).code}"
                    yield require(holds, f"{text(one)} {sign} {text(other)}")

    def _at(self, script: Script, function: Convex, point: Quantity) -> PythonSource:
        """The function's value in numpy."""
        x = variable("point", function.x.dims)
        printer = replace(script.printer, symbol=lambda s: point if s == x else script.printer.symbol(s))
        script.divides_by_zero = True
        return printer(function.term.xreplace({function.x: x})).code

    def at_zero(self, script: Script, g: Convex) -> Iterator[str]:
        """f(0) = 0 and g(0) = 0, which is inf f = 0, where each is a formula in the parameters."""
        for letter, function in (("f", g.source), ("g", g)):
            if function and symbols(function.term.xreplace({function.x: sp.S.Zero})):
                with suppress(Unprintable):
                    value = self._at(script, function, Quantity(PythonSource("np.zeros(s.shape[-1])"), 1))
                    yield require(f"~(np.abs({value}) > 1e-9)", f"{letter}(0) = 0")

    def of_sides(self, script: Script, loss: Convex, sides: list[int]) -> Iterator[str]:
        """An end of the interval is left out only while the loss does not rise that way."""
        if not derive(self.spec).losses.inputs:
            return
        for side in {1, -1} - set(sides):
            near, far = (
                self._at(script, loss, Quantity(PythonSource("np").float64(side * size))) for size in FAR
            )
            yield require(far <= near, f"a loss that does not rise towards {side * np.inf}")
