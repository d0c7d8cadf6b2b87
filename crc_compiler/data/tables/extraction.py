"""The arrays that a model is trained on, or applied to."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from crc_compiler.data.dataset import Replicates
from crc_compiler.data.inputs import Features
from crc_compiler.data.replicates import ERROR
from crc_compiler.data.suspects import summary_row
from crc_compiler.data.tables.cells import ZERO_FRACTION, folded, listed, plain_number, shown
from crc_compiler.data.tables.columns import Columns
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.data.tables.layout import Layout, Roles, plan
from crc_compiler.data.tables.limits import LimitRoles
from crc_compiler.data.tables.matching import locate, with_training_units
from crc_compiler.data.tables.pooling import error_correlations, pool
from crc_compiler.data.tables.table import Table
from crc_compiler.errors import DataError

Need = Literal["required", "optional", "ignored"]
MOST_LEVELS = 1000
_NONE_LEFT = "every row has a missing value; leave out the emptiest columns with --ignore"


def training_data(table: Table, roles: Roles) -> Extracted:
    layout = plan(table, roles)
    rows = UsedRows(table, layout, {name: name for name in layout.used}, roles.limits)
    _mention_totals(rows)
    return rows.encode(learn(rows.layout, [rows.summary()], table))


def _mention_totals(rows: "UsedRows") -> None:
    """A spreadsheet's last rows often sum up the others, and would count as data."""
    if found := summary_row([rows.numbers[name] for name in rows.layout.features if name in rows.numbers]):
        where = f"{rows.table.unit} {rows.lines[found[0]]}"
        rows.table.note(f"{where} is the {found[1]} of the rows above it; if it is no data, remove it")


def matching_data(
    table: Table,
    layout: Mapping[str, Any],
    roles: Roles | None = None,
    *,
    target: Need = "ignored",
    per_row: Need = "ignored",
) -> Extracted:
    """A new table, read as the training table was. `roles` adds to the stored layout, or overrides it."""
    stored, roles = Layout(**layout), roles or Roles()
    table = replace(table, na=[*stored.na, *table.na], notes=list(table.notes))
    wanted, where = locate(table, stored, roles, {"target": target, "per_row": per_row})
    if table.blank_lines and wanted.missing == "keep" and not (wanted.target or wanted.replicates):
        table.note(f"{table.unit} {listed(table.blank_lines)} has only empty cells, and counts as a row")
        table = table.with_blank_rows()
    elif skipped := [line for line in table.blank_lines if line < table.lines[-1]]:
        table.note(f"skipped {table.unit} {listed(skipped)}, which has only empty cells")
    if not len((rows := UsedRows(table, wanted, where, roles.limits)).lines):
        raise table.error(_NONE_LEFT)
    return rows.encode(wanted)


class Summary(NamedTuple):
    """What training needs to know of one part of the data; parts add up."""

    rows: int
    levels: dict[str, dict[str, float]]  # column -> spelling -> weight
    means: dict[str, tuple[float, float]]  # column -> mean, weight
    with_limits: list[str]  # of "x" and "y"


class UsedRows:
    """The rows of a table that are used, and their arrays."""

    def __init__(self, table: Table, layout: Layout, where: Mapping[str, str], limits: LimitRoles):
        table = with_training_units(table, layout, where)
        columns = Columns.read(table, layout, where, limits)
        self.correlations = None
        if layout.pooled:
            self.correlations = error_correlations(columns, layout)
            columns, layout = pool(columns, layout)
        columns = columns.complete(layout)
        self.table, self.layout, self.where = table, layout, where
        self.numbers, self.texts, self.sides = columns.numbers, columns.texts, columns.sides
        self.kept, self.lines = columns.rows, columns.lines

    def summary(self) -> Summary:
        weights = self.numbers[self.layout.weight] if self.layout.weight else np.ones(len(self.lines))
        levels = {
            c: pd.Series(weights).groupby(self.texts[c], observed=True).sum().to_dict()
            for c in self.layout.coded
        }
        means = {}
        if self.layout.missing == "mean":
            for name in self.numbers.keys() & self.layout.features:
                present = ~np.isnan(self.numbers[name])
                if (total := weights[present].sum()) > 0:
                    means[name] = (np.average(self.numbers[name][present], weights=weights[present]), total)
        return Summary(len(self.lines), levels, means, self.with_limits)

    @property
    def with_limits(self) -> list[str]:
        return sorted({"y" if name == self.layout.target else "x" for name in self.sides})

    def limits(self, subject: str, layout: Layout) -> np.ndarray:
        """The side of each value, with a column for each feature or one for the target."""
        none = np.zeros(len(self.lines))
        if subject == "y":
            return self.sides.get(layout.target or "", none)[:, None]
        return _side_by_side([self.sides.get(name, none) for name in _origins(layout)])

    def encode(self, layout: Layout) -> Extracted:
        """`layout` is this object's own, with levels, labels and means filled in."""
        table = self.table
        if table.stays_sparse:
            indices = [table.columns[self.where[name]] for name in layout.features]
            X = table.sparse[:, indices].tocsr()[self.kept]
        else:
            X = _side_by_side([column for name in layout.features for column in self._feature(name, layout)])
        per_row = {
            name: self._by_row(used) if isinstance(used, str) else self._error_bars(used, layout)
            for name, used in layout.per_row.items()
        }
        return Extracted(
            X=X,
            features=Features(X.shape[1]) if table.stays_sparse else Features.named(layout.feature_names),
            feature_names=layout.feature_names,
            y=self._target(layout.target, layout.labels) if layout.target else None,
            weights=self.numbers[layout.weight] if layout.weight else None,
            groups=np.asarray(self.texts[layout.group], object) if layout.group else None,
            risk_groups=np.asarray(self.texts[layout.risk_group], object) if layout.risk_group else None,
            ids=np.asarray(table.spelled(self.where[layout.id]))[self.kept] if layout.id else None,
            per_row=per_row,
            limits={subject: self.limits(subject, layout) for subject in self.with_limits},
            replicates=self._replicates(layout),
            lines=self.lines,
            notes=table.notes,
            layout=dict(vars(layout)),
            origins={0: f"{table.source}, {table.unit}"},
        )

    def _replicates(self, layout: Layout) -> Replicates | None:
        if self.correlations is None:
            return None
        pooled = list(layout.pooled)
        target = next((name for name in pooled if name not in layout.features), "")  # its name in training
        columns = [*_origins(layout), target]
        places = [j for j, name in enumerate(columns) if name in pooled]
        order = [pooled.index(columns[j]) for j in places]
        correlations = np.eye(len(columns))
        correlations[np.ix_(places, places)] = self.correlations[np.ix_(order, order)]
        bars = self.numbers.get(ERROR.format(target), np.zeros(len(self.lines)))
        return Replicates(correlations, np.nan_to_num(bars[:, None]) ** 2)

    def _feature(self, name: str, layout: Layout) -> list[np.ndarray]:
        if name not in layout.categories:
            values = self.numbers[name]
            mean = layout.means.get(name)
            return [values if mean is None else np.where(np.isnan(values), mean, values)]
        levels, text = layout.categories[name], self.texts[name]
        skipped = len(levels) - len(layout.encoded_levels[name])
        if_new = f"so it counts as {shown(levels[0])}" if skipped else "so all of its levels are 0 there"
        codes = np.append(self._positions(name, levels, if_new), -1)[text.codes]
        shares = layout.means.get(name, [np.nan] * (len(levels) - skipped))
        return [np.where(text.isna(), share, codes == j) for j, share in enumerate(shares, skipped)]

    def _by_row(self, name: str) -> np.ndarray:
        """A gap that is left belongs to a row with no values, where it makes no difference."""
        return np.where(np.isnan(self.numbers[name]), 0.0, self.numbers[name])

    def _error_bars(self, columns: Mapping[str, str], layout: Layout) -> np.ndarray:
        """A gap that is left belongs to a value that `measured x` estimates, where it makes no difference."""
        bars = []
        for name in _origins(layout):
            if name in layout.categories:
                bars.append(np.zeros(len(self.lines)))
            else:
                bar = self.numbers[columns[name]] if name in columns else 0.0
                is_gap = np.isnan(bar) | np.isnan(self.numbers[name])
                bars.append(np.where(is_gap, layout.deviations.get(name, 0), bar))
        return _side_by_side(bars)

    def _target(self, name: str, labels: Mapping[str, Any] | None) -> np.ndarray:
        if labels is None:
            return self.numbers[name]
        positions, text = self._positions(name, list(labels), None), self.texts[name]
        return np.array(list(labels.values()))[positions[text.codes]]

    def _positions(self, name: str, known: Sequence[str], if_new: str | None) -> np.ndarray:
        """Where each spelling of a column stands in `known`. A new one is -1, or refused without `if_new`."""
        text = self.texts[name]
        position = {_identity(level): j for j, level in enumerate(known)}
        position |= {level: j for j, level in enumerate(known)}
        found = np.array([position.get(s, position.get(_identity(s), -1)) for s in text.categories], int)
        if (new := np.append(found < 0, False)[text.codes]).any():
            place = self.table.place(np.searchsorted(self.table.lines, self.lines[new][0]), self.where[name])
            message = f"{place}: training saw no {listed(text[new].unique())}, only {listed(known)}"
            if if_new is None:
                raise DataError(f"{message}; correct it, or drop such rows with --na and --missing drop")
            self.table.notes.append(f"{message}, {if_new}")
        return found


def _origins(layout: Layout) -> list[str]:
    """The column that each feature comes from."""
    levels = layout.encoded_levels
    return [name for name in layout.features for _ in levels.get(name, [name])]


def _side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray:
    matrix = np.empty((len(columns[0]), len(columns)))
    for start in range(0, len(matrix), 4096):  # blocks that fit the cache are several times faster
        matrix[start : start + 4096] = np.array([column[start : start + 4096] for column in columns]).T
    return matrix


def _identity(spelling: str) -> int | float | str:
    number = plain_number(spelling.replace("−", "-"))
    spelling = re.sub(ZERO_FRACTION, r"\1\2\3", spelling)
    return folded(spelling).rstrip(".") if number is None else number


def learn(layout: Layout, parts: Sequence[Summary], table: Table) -> Layout:
    """The layout with the levels, labels and means of all parts. Notes go to `table`."""
    if not sum(part.rows for part in parts):
        raise table.error(_NONE_LEFT)
    layout = replace(layout, categories={}, means={})
    for name in parts[0].levels:
        weights = _merged_levels(name, (part.levels[name] for part in parts), table)
        if name == layout.target:
            numeric = not any(isinstance(_identity(level), str) for level in weights)
            layout.labels = {level: _identity(level) if numeric else level for level in weights}
            lone = [level for level, weight in weights.items() if weight == 1 and not layout.weight]
            if 0 < len(lone) < len(weights) - 1:
                table.note(f"the label {listed(lone)} is in one row only; if it is mistyped, correct it")
            continue
        if not 0 < len(weights) <= MOST_LEVELS:
            raise table.error(f"column {shown(name)} has {len(weights)} categories; use --ignore")
        layout.categories[name] = list(weights)
        if layout.missing == "mean":
            total = sum(weights.values()) or 1
            layout.means[name] = [weights[level] / total for level in layout.encoded_levels[name]]
    if layout.missing != "mean" or table.stays_sparse:
        return layout
    for name in layout.features:
        if found := [part.means[name] for part in parts if name in part.means]:
            means, totals = np.array(found).T
            layout.means[name] = float(np.average(means, weights=totals))
        elif name not in layout.categories:
            raise DataError(f"{table.source}: column {shown(name)} has no values, so no mean; use --ignore")
    return layout


def _merged_levels(name: str, parts: Iterable[Mapping[str, float]], table: Table) -> dict[str, float]:
    """Levels in order, with their weights. 1 and 1.0 are one level; Aa and aa may well be two."""
    weights: Counter[str] = Counter()
    for part in parts:
        weights.update(part)
    alike: dict[Any, list[str]] = {}
    for spelling, _ in weights.most_common():
        alike.setdefault(_identity(spelling), []).append(spelling)
    for identity, spellings in alike.items():
        these = f"in column {shown(name)}, {listed(spellings)}"
        if len(spellings) > 1 and isinstance(identity, str):
            table.note(f"{these} count as different; if not, spell them alike")
        elif len(spellings) > 1:
            table.note(f"{these} are one number, and count as the same")
            weights[spellings[0]] += sum(weights.pop(other) for other in spellings[1:])
    numeric = not any(isinstance(identity, str) for identity in alike)
    return {level: float(weights[level]) for level in sorted(weights, key=_identity if numeric else str)}
