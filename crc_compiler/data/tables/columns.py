"""The used columns of a table as numbers or categories, and the rows that their gaps cost."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from crc_compiler.data.tables.cells import listed, shown
from crc_compiler.data.tables.layout import WAYS_OUT, Layout
from crc_compiler.data.tables.table import Table, for_each_column
from crc_compiler.errors import DataError

_WAYS_WITH_GAPS = ("refuse", "drop", "mean", "keep")


@dataclass(frozen=True)
class Columns:
    """`where` gives the table's name for each column of the layout, and `rows` the table's rows."""

    table: Table
    where: Mapping[str, str]
    numbers: dict[str, np.ndarray]
    texts: dict[str, Any]
    rows: np.ndarray

    @classmethod
    def read(cls, table: Table, layout: Layout, where: Mapping[str, str]) -> "Columns":
        if layout.missing not in _WAYS_WITH_GAPS:
            raise DataError(f"--missing cannot be {shown(layout.missing)}; choose refuse, drop, mean or keep")
        if table.stays_sparse and (layout.categories or layout.na or layout.per_row or layout.pooled):
            raise table.error("it is large and sparse; omit --categorical, --columns, --na, --replicates")
        numeric = [] if table.stays_sparse else [n for n in layout.features if n not in layout.categories]
        others = [*layout.per_row_columns, layout.weight, layout.target if layout.labels is None else None]
        hints = dict.fromkeys(filter(None, others), "this column must hold numbers")
        hints |= dict.fromkeys(numeric, f"the column holds text: {WAYS_OUT}")
        numbers = for_each_column(lambda name: table.numbers(where[name], hints[name]), hints)
        names = filter(None, [*layout.coded, layout.group, layout.replicates])
        texts = {name: table.text(where[name]).dictionary_encode().to_pandas().array for name in names}
        columns = cls(table, where, numbers, texts, np.arange(len(table.lines)))
        for name in numbers.keys() - layout.per_row_columns:
            columns.refuse({name: np.isinf(numbers[name])}, "is not finite; correct it, or list it in --na")
        if layout.weight:
            columns.refuse({layout.weight: numbers[layout.weight] < 0}, "is a negative weight; correct it")
        return columns

    @property
    def lines(self) -> np.ndarray:
        return self.table.lines[self.rows]

    def refuse(self, faults: Mapping[str, np.ndarray], problem: str) -> None:
        """Raise for the first cell that is marked."""
        if firsts := [(int(rows.argmax()), self.where[name]) for name, rows in faults.items() if rows.any()]:
            row, name = min(firsts, key=lambda first: first[0])
            cell = self.table.spelled(name)[self.rows[row]].as_py()
            place = self.table.place(self.rows[row], name)
            raise DataError(f"{place}: {shown(cell) if cell else 'an empty cell'} {problem}")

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
        numbers, texts = ({n: v[~dropped] for n, v in part.items()} for part in (self.numbers, self.texts))
        return replace(self, numbers=numbers, texts=texts, rows=self.rows[~dropped])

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
            self.refuse(
                {name: np.isnan(values[name]) & ~void for name, void in voids.items()},
                "is a missing error bar, though its value is there; give it, or 0 if the value is exact",
            )
            if isinstance(used, str):
                continue
            for name, void in voids.items():
                if (stray := void & (values[name] > 0)).any():
                    self.table.note(
                        f"column {shown(self.where[name])} has an error bar with no value in "
                        f"{self.table.unit} {listed(self.lines[stray])}; such a value counts as missing"
                    )
