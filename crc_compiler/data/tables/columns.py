"""The used columns of a table as numbers or categories, and the rows that their gaps cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from crc_compiler.data.limit_cells import is_limit
from crc_compiler.data.tables import limits
from crc_compiler.data.tables.cells import listed, shown
from crc_compiler.data.tables.layout import WAYS_OUT, Layout
from crc_compiler.data.tables.table import Table, for_each_column
from crc_compiler.errors import DataError

_WAYS_WITH_GAPS = ("refuse", "drop", "mean", "keep")
_TO_FIT_LIMITS = {
    "x": "to fit limits, add the line 'measured x' to the spec",
    "y": "to fit limits, add the line 'measured y' to the spec of a linear model",
}
_NO_BAR = (
    "is a missing error bar, though its value is there; give it, or 0 if the value is exact. If the value is "
    "a limit, write it as <4.0, or flag it with 'upper limit' in the spec"
)


@dataclass(frozen=True)
class Columns:
    """`where` gives the table's name for each column of the layout, and `rows` the table's rows."""

    table: Table
    where: Mapping[str, str]
    numbers: dict[str, np.ndarray]
    texts: dict[str, Any]
    rows: np.ndarray
    sides: dict[str, np.ndarray] = field(default_factory=dict)  # of the columns that hold limits

    @classmethod
    def read(
        cls, table: Table, layout: Layout, where: Mapping[str, str], roles: limits.LimitRoles
    ) -> "Columns":
        if layout.missing not in _WAYS_WITH_GAPS:
            raise DataError(f"--missing cannot be {shown(layout.missing)}; choose refuse, drop, mean or keep")
        if table.stays_sparse and (layout.categories or layout.na or layout.per_row or layout.pooled):
            raise table.error("it is large and sparse; omit --categorical, --columns, --na, --replicates")
        numeric = [] if table.stays_sparse else [n for n in layout.features if n not in layout.categories]
        others = [*layout.per_row_columns, layout.weight, layout.target if layout.labels is None else None]
        hints = dict.fromkeys(filter(None, others), "this column must hold numbers")
        hints |= dict.fromkeys(numeric, f"the column holds text: {WAYS_OUT}")
        subjects = dict.fromkeys(numeric, "x") | ({layout.target: "y"} if layout.target in hints else {})
        flags = {
            column: side
            for name, (_, side) in roles.flags.items()
            for column in limits.beside(layout.per_row.get(name, {}), ())
        }
        sides = {}

        def numbers_of(name: str) -> np.ndarray:
            if name in flags:
                return limits.flags_in(table, where[name], flags[name])
            if name not in subjects:
                return table.numbers(where[name], hints[name])
            if subjects[name] not in roles.subjects:
                return table.numbers(where[name], hints[name], _TO_FIT_LIMITS[subjects[name]])
            values, sides[name] = limits.numbers_and_sides(table, where[name], hints[name])
            return values

        numbers = for_each_column(numbers_of, hints)
        names = filter(None, [*layout.coded, layout.group, layout.replicates, layout.risk_group])
        texts = {name: table.text(where[name]).dictionary_encode().to_pandas().array for name in names}
        columns = cls(table, where, numbers, texts, np.arange(len(table.lines)))
        for name in numbers.keys() - layout.per_row_columns:
            columns.refuse({name: np.isinf(numbers[name])}, "is not finite; correct it, or list it in --na")
        if layout.weight:
            columns.refuse({layout.weight: numbers[layout.weight] < 0}, "is a negative weight; correct it")
        for code in filter(is_limit, table.na):
            table.note(f"--na {shown(code)} is a limit, and a fit that counts limits as missing is biased")
        own = {s: [name for name in numbers if subjects.get(name) == s] for s in roles.subjects}
        return replace(columns, sides={n: sides[n] for n in numbers if n in sides})._with_limits(
            layout, roles, own
        )

    def _with_limits(
        self, layout: Layout, roles: limits.LimitRoles, own: Mapping[str, list[str]]
    ) -> "Columns":
        """A limit needs no error bar. `own` holds each subject's columns."""
        numbers, sides = dict(self.numbers), dict(self.sides)

        def pairs(parameter: str, subject: str) -> list[tuple[str, list[str]]]:
            found = limits.beside(layout.per_row.get(parameter, {}), own.get(subject, [])).items()
            return [(c, names) for c, names in found if c in numbers and names and set(names) <= set(sides)]

        needs_no_bar = {name: (sides[name] != 0) | np.isnan(numbers[name]) for name in sides}
        for parameter, (subject, _) in roles.flags.items():
            for flag, names in pairs(parameter, subject):
                needs_no_bar |= {name: needs_no_bar[name] | (numbers[flag] != 0) for name in names}
        for bar, names in (pair for entry in roles.bars.items() for pair in pairs(*entry)):
            is_bare = np.isnan(numbers[bar]) & ~np.all([needs_no_bar[name] for name in names], axis=0)
            if len(names) == 1 and (side := limits.side_without_bars(numbers[names[0]], is_bare)):
                sides[names[0]], is_bare = np.where(is_bare, side, sides[names[0]]), is_bare & False
                self.table.note(
                    f"the values of {shown(self.where[names[0]])} that have no error bar are its "
                    f"{'smallest' if side < 0 else 'largest'}, so they count as limits; if they are none, "
                    f"give their bars, or 0 if they are exact"
                )
            if layout.missing != "drop":
                self.refuse({bar: is_bare}, _NO_BAR)
            is_void = np.all([np.isnan(numbers[name]) for name in names], axis=0)
            numbers[bar] = np.where(np.isnan(numbers[bar]) & ~is_bare & ~is_void, 0.0, numbers[bar])
        sides = {name: found for name, found in sides.items() if found.any()}
        if sides:
            self.table.note(", ".join(limits.counted({self.where[n]: v for n, v in sides.items()})))
        return replace(self, numbers=numbers, sides=sides)

    @property
    def lines(self) -> np.ndarray:
        return self.table.lines[self.rows]

    def refuse(self, faults: Mapping[str, np.ndarray], problem: str) -> None:
        """Raise for the first cell that is marked."""
        if firsts := [(int(rows.argmax()), self.where[name]) for name, rows in faults.items() if rows.any()]:
            row, name = min(firsts, key=lambda first: first[0])
            raise self.table.cell_error(self.rows[row], name, problem)

    def complete(self, layout: Layout) -> "Columns":
        """The rows whose gaps `layout.missing` lets pass."""
        present = {n: v for n, v in (self.numbers | self.texts).items() if n not in layout.pooled_bars}
        gaps = {name: rows for name, values in present.items() if (rows := pd.isna(values)).any()}
        bars = [c for used in layout.per_row.values() if isinstance(used, dict) for c in used.values()]
        if layout.missing == "refuse":
            if empty := [self.where[name] for name, rows in gaps.items() if rows.all()]:
                problem = f"column {listed(empty)} is missing in every row from here on"
                raise self.table.error(f"{problem}; fill it in, or use --ignore or --missing", self.lines[0])
            ways = "--missing drop" if bars else "--missing drop or --missing mean"
            self.refuse(gaps, f"is a missing value; correct it, or use {ways}")
        allowed = {"mean": {*layout.features, *bars}, "keep": {*layout.features, *layout.per_row_columns}}
        gaps = {name: rows for name, rows in gaps.items() if name not in allowed.get(layout.missing, ())}
        kept = self._without(gaps) if gaps else self
        if layout.missing == "mean":
            kept._check_means(layout, bars)
        if layout.missing == "keep":
            kept._check_bars(layout)
        return kept

    def _without(self, gaps: Mapping[str, np.ndarray]) -> "Columns":
        names, dropped = listed(self.where[name] for name in gaps), np.any(list(gaps.values()), axis=0)
        self.table.note(
            f"dropped {dropped.sum()} rows with a missing value in column {names} "
            f"({self.table.unit} {listed(self.lines[dropped])}); {(~dropped).sum()} rows are left"
        )
        parts = self.numbers, self.texts, self.sides
        numbers, texts, sides = ({name: values[~dropped] for name, values in part.items()} for part in parts)
        return replace(self, numbers=numbers, texts=texts, rows=self.rows[~dropped], sides=sides)

    def _check_means(self, layout: Layout, bars: list[str]) -> None:
        """A mean has no error bar, so no number is filled in where the features have `bars`."""
        values = self.numbers | self.texts
        names = (name for name in [*layout.features, *bars] if name not in layout.pooled_bars)
        gaps = {name: pd.isna(values[name]) for name in names if name in values}
        if bars and not layout.deviations:
            self.refuse(
                {name: rows for name, rows in gaps.items() if name in self.numbers},
                "is a missing value, and --missing mean has no error bar for it; correct it, use "
                "--missing drop, or estimate missing features with 'measured x' and --missing keep",
            )
        if counts := {self.where[name]: rows.sum() for name, rows in gaps.items() if rows.any()}:
            self.table.note(f"filled in {sum(counts.values())} missing values in column {listed(counts)}")

    def _check_bars(self, layout: Layout) -> None:
        """Where gaps are kept, a per-row value may be missing only if its feature is."""
        values = self.numbers | self.texts
        gaps = {name: pd.isna(values[name]) for name in layout.features if name in values}
        if layout.target and (empty := [self.where[name] for name, rows in gaps.items() if rows.all()]):
            self.table.note(f"column {listed(empty)} is missing in every row; --ignore leaves a column out")
        if counts := {self.where[name]: rows.sum() for name, rows in gaps.items() if rows.any()}:
            total = sum(counts.values())
            self.table.note(f"estimating the missing values in column {listed(counts)}: {total:,}")
        empty_rows = np.all(list(gaps.values()), axis=0) & bool(gaps)
        for used in layout.per_row.values():
            voids = {used: empty_rows} if isinstance(used, str) else {c: gaps[f] for f, c in used.items()}
            voids = {name: void for name, void in voids.items() if name not in layout.pooled_bars}
            self.refuse({name: np.isnan(values[name]) & ~void for name, void in voids.items()}, _NO_BAR)
            if isinstance(used, str):
                continue
            for name, void in voids.items():
                if (stray := void & (values[name] > 0)).any():
                    self.table.note(
                        f"column {shown(self.where[name])} has an error bar with no value in "
                        f"{self.table.unit} {listed(self.lines[stray])}; such a value counts as missing"
                    )
