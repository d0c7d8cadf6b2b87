"""What the parts of a `measured` statement give each row, with every error bar checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.data.inputs import Features, column_name, is_dask
from crc_compiler.errors import BadValue, Cell, DataError
from crc_compiler.language.binding import DataFields, ParameterBinder, Setting, Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.elaborate import DATA
from crc_compiler.language.parameters import Parameter
from crc_compiler.language.preconditions import blaming_values, range_fault
from crc_compiler.language.stated import inputs_of
from crc_compiler.symbolic.atoms.symbols import Term, Var, is_length
from crc_compiler.symbolic.evaluation.evaluator import Evaluator

_ROW = DATA["row.x"]
_VARIANCE = "the errors' variance"


def needs_array(name: str) -> DataError:
    return DataError(f"with Dask data, pass the per-row parameter '{name}' as an array")


@dataclass(frozen=True)
class Given:
    """The parameters' values for one call."""

    values: Mapping[str, Any]
    by_call: frozenset[str]  # the names that came with the rows, and not from the options
    in_chunks: Mapping[str, Any]  # the values that Dask holds beside the rows
    features: Features
    fields: DataFields  # of the observed rows
    shared: bool = False  # whether the options' own arrays are known to hold for all rows


@dataclass(frozen=True)
class _Screen:
    """Checks error bars where there is a value, and makes them harmless where there is none."""

    signless: frozenset[str]  # the parameters that may not be negative
    names: Any
    of_features: bool

    def bars(
        self, name: str, bars: Array, missing: Array, index: Array, limits: Array | None = None
    ) -> Array:
        bars = filled(bars)
        if limits is not None and bars.shape == limits.shape:  # a limit needs no error bar
            bars = np.where(np.isnan(bars) & (limits != 0), 0.0, bars)
        by_feature = self.of_features and set(bars.shape[1:]) == {missing.shape[1]}
        if self.of_features and len(bars) == len(missing) and missing.any():
            void: Any = missing if by_feature else missing.all(axis=1, keepdims=True)
            if bars.ndim == 2:
                bars = np.where(void, 1.0, bars)
            elif by_feature:
                bars = np.where(void[:, :, None] | void[:, None, :], 0.0, bars)
        signed = name not in self.signless or bars.ndim > 2
        if bars.min() > (-np.inf if signed else -1e-300) and bars.max() < np.inf:
            return bars
        cell = tuple(np.argwhere(~np.isfinite(bars) | ((bars < 0) & (not signed)))[0])
        row = int(index[cell[0]]) if len(bars) == len(missing) else None
        raise self._error(name, bars[cell], row, int(cell[1]) if by_feature else None)

    def _error(self, name: str, bar: float, row: int | None, column: int | None) -> DataError:
        what, (fault, fix) = name if name == _VARIANCE else f"'{name}'", self._fault(bar)
        named = None if column is None else column_name(self.names, column)
        if row is None:
            where = f" in {named} (counting from 0)" if named else ""
            return DataError(f"{what} is {fault}{where}; {fix}")
        lead = ", in row " if fault.endswith(",") else " in row "
        within = f", {named}" if named else ""
        cell = Cell((lead, f"{within} (counting from 0)"), row, column, name)
        return BadValue(f"{what} is {fault.removesuffix(',')}", f"; {fix}", cell)

    def _fault(self, bar: float) -> tuple[str, str]:
        if np.isnan(bar):
            fix = (
                "give the error bar, or 0 if the value is exact; if it is a limit, say so with 'upper limit'"
            )
            return "empty (NaN), though its value is not,", fix
        if np.isinf(bar):
            advice = "leave the value empty" if self.of_features else "drop the row"
            return "infinite (inf)", f"give a finite error bar, or {advice} if nothing is known of it"
        return f"negative ({bar:g})", "an error bar is 0 or more"


@dataclass(frozen=True)
class RowTerm:
    """A part of a `measured` statement, for the rows that it was bound to, or a chunk of them."""

    term: Term
    point: dict[Var, Array]
    screen: _Screen
    by_chunk: list[Var]  # the inputs that each chunk brings
    from_rows: list[str]  # the parameters that came with the rows, and so must come with new ones
    stray: list[tuple[str, Array]] = field(default_factory=list)  # the cells that have a bar and no value

    @classmethod
    def bind(
        cls, spec: CheckedSpec, term: Term, subject: str, X: Any, given: Given, limits: Array | None = None
    ) -> RowTerm:
        """X holds the observed rows; it is None for rows in chunks. `subject` says whose gaps count."""
        inputs, stray, width = inputs_of(term), [], given.features.count
        signless = frozenset(
            name for name, kind in spec.ranges.items() if kind in ("positive", "nonnegative")
        )
        screen = _Screen(signless, given.features.names, subject == "x")
        # Any number of stand-ins will do that is not the number of features.
        observed = np.ones((2 + (width == 2), width)) if X is None else X
        count = observed.shape[0]
        missing = np.isnan(observed) if subject == "x" else np.zeros((count, 1), dtype=bool)

        def screened(parameter: Parameter, bars: Array) -> Array:
            if parameter.type == "matrix" or parameter.per != "row":
                return bars
            if parameter.name in given.by_call and bars.shape == missing.shape and missing.any():
                stray.append(
                    (parameter.name, np.argwhere(missing & (filled(bars) > 0) & np.isfinite(filled(bars))))
                )
            return screen.bars(parameter.name, bars, missing, np.arange(count), limits)

        fields = replace(given.fields, of_rows={_ROW.name: lambda: np.nan_to_num(filled(observed))})
        values = {name: v for name, v in given.values.items() if name not in given.in_chunks}
        binder = ParameterBinder(
            spec, values, Setting(width, given.features.names, count, None, fields, screen=screened)
        )
        names = set().union(*spec.error_names.values())
        for name in (given.by_call & names) - given.in_chunks.keys():
            _require_unambiguous(spec.parameters[name], values[name], count, width)
        for name in values.keys() - given.by_call:
            if given.shared and name in spec.parameters and not isinstance(values[name], str):
                binder.parameters[name] = replace(spec.parameters[name], per=None)
        for name, bars in given.in_chunks.items():
            binder.values[name], binder.per[name] = np.ones((count, *(bars.shape[1:] or (1,)))), "row"
        with blaming_values():
            bound: Values = binder.bind(inputs)
        by_chunk = [symbol for symbol in inputs if X is None and symbol.name in binder.per]
        for symbol in by_chunk:
            if symbol != _ROW and symbol.name not in given.in_chunks:
                raise needs_array(symbol.name)
        lengths = [Var(name, positive=True) for name in bound if is_length(name)]
        arrays = {name for name in binder.per if not isinstance(given.values.get(name, ""), str)}
        used = (given.by_call | arrays) & bound.keys() & spec.error_names[subject]
        point = {symbol: bound[symbol.name] for symbol in (*inputs, *lengths)}
        return cls(term, point, screen, by_chunk, sorted(used), stray)

    @property
    def by_row(self) -> bool:
        return any(len(value) > 1 for value in self.point.values())

    def _evaluator(
        self, X: Any, values: Mapping[str, Array], index: Array, limits: Array | None
    ) -> Evaluator:
        own = {}
        for symbol in self.by_chunk:
            if symbol == _ROW:
                own[symbol] = np.nan_to_num(filled(X))
            else:
                own[symbol] = self.screen.bars(symbol.name, values[symbol.name], self._gaps(X), index, limits)
        return Evaluator(self.point | own)

    def _gaps(self, X: Any) -> Array:
        return np.isnan(X) if self.screen.of_features else np.zeros((X.shape[0], 1), dtype=bool)

    def entries(
        self, X: Any, values: Mapping[str, Array], index: Array, limits: Array | None = None
    ) -> Array:
        """One for each value of these rows, and 0 for a missing one."""
        return np.where(
            self._gaps(X), 0.0, filled(self._evaluator(X, values, index, limits).value(self.term))
        )

    def variances(
        self, X: Any, values: Mapping[str, Array], index: Array, limits: Array | None = None
    ) -> Array:
        """As a diagonal or a matrix for each of these rows, or once for all."""
        missing = self._gaps(X)
        variance = filled(self._evaluator(X, values, index, limits).matrix(self.term))
        if variance.ndim == 2:
            variance = np.broadcast_to(variance, (len(variance), missing.shape[1]))
        elif self.by_chunk and (fault := range_fault("covariance", variance)):
            raise DataError(f"the errors' covariance must {fault}, counting from row {index[0]}")
        screen = replace(self.screen, signless=frozenset([_VARIANCE]))
        return screen.bars(_VARIANCE, variance, missing if self.by_row else missing[:0], index)


def _require_unambiguous(parameter: Parameter, value: Any, rows: int, width: int) -> None:
    if not (parameter.symbol.dims and 1 < rows == width) or isinstance(value, str):
        return
    if isinstance(value, np.ndarray) and value.ndim == 1:
        raise DataError(
            f"'{parameter.name}' must be a ({rows}, {rows}) array, since a flat one could go by rows or by "
            "features"
        )
    if parameter.type == "covariance" and np.shape(value) == (rows, rows) and _is_symmetric(value):
        raise DataError(
            f"'{parameter.name}' could be one matrix, or the variances of {rows} rows; give a matrix for "
            f"each row, as an array of shape {(rows,) * 3}"
        )


def _is_symmetric(value: Any) -> bool:
    matrix = np.asarray(filled(value))
    return matrix.dtype.kind in "iuf" and np.allclose(matrix, matrix.T, atol=0)


def without_void_bars(spec: CheckedSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked error bars, for any discount that uses them too: 0 where a missing value has none."""
    robust = spec.error_names.get("x", set()) - spec.of_errors_alone
    return {
        name: np.nan_to_num(value, posinf=np.inf) if name in robust and _has_gaps(value) else value
        for name, value in values.items()
    }


def _has_gaps(value: Any) -> bool:
    return (
        not is_dask(value) and (array := np.asarray(value)).dtype.kind == "f" and bool(np.isnan(array).any())
    )
