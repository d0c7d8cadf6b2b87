"""Which column of a training table plays which part."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from crc_compiler.data.bar_names import EXACT, lone_bar
from crc_compiler.data.replicates import ERROR
from crc_compiler.data.tables.cells import listed, shown
from crc_compiler.data.tables.grid import counts_rows
from crc_compiler.data.tables.limits import LimitRoles
from crc_compiler.data.tables.table import LIBSVM_TARGET, Table, matches
from crc_compiler.errors import DataError

WAYS_OUT = (
    "leave it out with --ignore, choose columns with --features, or one-hot encode it with --categorical"
)


class MissingBars(DataError):
    """A pattern names columns that the table lacks."""


@dataclass(frozen=True)
class Roles:
    """What the user says about the columns; a field is the flag of that name, where there is one."""

    target: str | None = None
    labels: bool = True  # False for a regression
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    columns: Sequence[str] = ()  # NAME=PATTERN
    weight: str | None = None
    group: str | None = None
    id: str | None = None
    missing: str | None = None  # refuse, drop, mean or keep
    replicates: str | None = None
    reserved: Sequence[str] = ()  # patterns whose columns are no features, though nothing reads them
    limits: LimitRoles = field(default_factory=LimitRoles)
    reference_levels: bool = False
    risk_group: str | None = None  # the column of the groups that a risk is over


@dataclass
class Layout:
    """What a model remembers of its table. It is stored as a JSON object with these keys."""

    features: list[str]  # columns, before one-hot encoding
    target: str | None = None
    labels: dict[str, Any] | None = None  # spelling -> class; None for a regression
    categories: dict[str, list[str]] = field(default_factory=dict)
    per_row: dict[str, Any] = field(default_factory=dict)  # a column, or {feature: column} of the inexact
    weight: str | None = None
    group: str | None = None
    id: str | None = None
    missing: str = "refuse"
    means: dict[str, Any] = field(default_factory=dict)  # of a categorical column: each level's share
    deviations: dict[str, float] = field(default_factory=dict)  # only in older files: the bar of a gap
    na: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # every column of the training table
    named: bool = True
    libsvm: bool = False
    replicates: str | None = None
    pooled: dict[str, float] = field(default_factory=dict)  # column -> its deviation among replicates
    durations: list[str] | None = None  # the columns of durations, in seconds; None if that was not recorded
    reference_levels: bool = False  # whether each categorical column's first level has no feature
    risk_group: str | None = None

    @property
    def parameter_columns(self) -> list[str]:
        groups = ([used] if isinstance(used, str) else used.values() for used in self.per_row.values())
        return [column for group in groups for column in group]

    @property
    def pooled_bars(self) -> list[str]:
        """The columns that pooling adds."""
        return [ERROR.format(name) for name in self.pooled]

    @property
    def per_row_columns(self) -> list[str]:
        """Those of the parameters that the table must have."""
        added = set(self.pooled_bars)
        return [name for name in self.parameter_columns if name not in added]

    @property
    def coded(self) -> list[str]:
        """The columns of levels or labels."""
        if self.target and self.labels is not None:
            return [*self.categories, self.target]
        return list(self.categories)

    @property
    def used(self) -> list[str]:
        singles = [self.target, self.weight, self.group, self.id, self.replicates, self.risk_group]
        return list(dict.fromkeys([*self.features, *self.per_row_columns, *filter(None, singles)]))

    @property
    def feature_names(self) -> list[str]:
        names = {c: [f"{c}={level}" for level in levels] for c, levels in self.encoded_levels.items()}
        return [name for column in self.features for name in names.get(column, [column])]

    @property
    def encoded_levels(self) -> dict[str, list[str]]:
        """Those that have a feature."""
        return {name: levels[self.reference_levels :] or levels for name, levels in self.categories.items()}

    def filling(self, means: Iterable[float]) -> "Layout":
        """The layout that reads no error bars, and fills gaps with these means, one for each feature."""
        remaining, levels = map(float, means), self.encoded_levels
        by_column = {
            name: [next(remaining) for _ in levels[name]] if name in levels else next(remaining)
            for name in self.features
        }
        per_row = {name: used for name, used in self.per_row.items() if isinstance(used, str)}
        return replace(self, missing="mean", means=by_column, per_row=per_row)


def layout_for(features: Iterable[str] | int, classes: Iterable[Any] | None = None) -> dict[str, Any]:
    """The layout of a model trained from Python, of which only feature names or a count are known."""
    names = [str(name) for name in (range(1, features + 1) if isinstance(features, int) else features)]
    labels = None if classes is None else {str(c): c for c in np.asarray(list(classes)).tolist()}
    return vars(Layout(names, labels=labels, named=not isinstance(features, int), durations=[]))


def checked_layout(stored: Mapping[str, Any], features: int) -> dict[str, Any]:
    """A layout from a model file, which must describe this many features."""
    try:
        layout = Layout(**stored)
        texts = [*layout.used, *layout.order, *layout.na, *(layout.labels or {}), layout.missing]
        texts += layout.durations or []
        texts += [p for p in (layout.target, layout.weight, layout.group, layout.id) if p is not None]
        texts += [level for levels in layout.categories.values() for level in levels]
        measured = {name for name in layout.features if name not in layout.categories}
        encoded = layout.encoded_levels
        shares = {name: layout.means.get(name, [0] * len(levels)) for name, levels in encoded.items()}
        numbers = [*layout.deviations.values(), *(layout.means.get(name, 0.0) for name in measured)]
        if (
            all(isinstance(text, str) for text in texts)
            and all(isinstance(label, str | int | float) for label in (layout.labels or {}).values())
            and all(isinstance(number, float) and math.isfinite(number) for number in numbers)
            and all(len(shares[n]) == len(encoded[n]) and math.fsum(shares[n]) < 2 for n in shares)
            and all(isinstance(s, float) and not s < 0 for s in layout.pooled.values())
            and (not layout.pooled or layout.pooled.keys() - {layout.target} == measured)
            and len(layout.feature_names) == features
            and layout.categories.keys() <= set(layout.features)
            and all(isinstance(used, str) or used.keys() <= measured for used in layout.per_row.values())
            and (not layout.libsvm or all(map(str.isdecimal, layout.features)))
        ):
            return vars(layout)
    except (AttributeError, OverflowError, TypeError, ValueError):
        pass
    raise DataError("the model's record of its columns is damaged; fit the model again")


def plan(table: Table, roles: Roles) -> Layout:
    """The parts that the columns of a training table play."""
    libsvm = table.sparse is not None
    if roles.target is None and not libsvm:
        raise table.error(f"name the column to predict with --target; it has {listed(table.columns, 20)}")
    target = LIBSVM_TARGET if libsvm else table.find(roles.target or "")
    parts = (roles.weight, roles.group, roles.id, roles.replicates, roles.risk_group)
    weight, group, row_id, replicates, risk_group = (name and table.find(name) for name in parts)
    patterns, ignored = parse_patterns(roles), table.find_all(roles.ignore)
    chosen, categorical = table.find_all(roles.features), table.find_all(roles.categorical)
    claimed = (c for pattern in (*patterns.values(), *roles.reserved) for c in claimed_by(table, pattern))
    taken = {target, weight, *ignored, *claimed}
    if clash := [name for name in [*chosen, *categorical] if name in taken]:
        raise table.error(f"{listed(clash)} cannot be a feature and have another part too; choose one")
    taken.update([*table.index, *table.bars, group, row_id, replicates, risk_group])
    features = list(dict.fromkeys([*(chosen or [n for n in table.columns if n not in taken]), *categorical]))
    if not features:
        raise table.error("no column is left as a feature; check --ignore, and the separator (--sep)")
    measured = [name for name in features if name not in categorical]
    if not chosen and not libsvm:
        for name in measured:
            _check_not_identifier(table, name)
    pooled = []
    if replicates:
        pooled = measured if roles.labels else [*measured, target]
    offered, own = _with_pooled_bars(table, pooled), {name: name for name in measured}
    layout = Layout(
        features,
        target,
        labels={} if roles.labels else None,
        categories={name: [] for name in categorical},
        per_row={name: resolve_pattern(offered, name, pattern, own) for name, pattern in patterns.items()},
        weight=weight,
        group=group,
        id=row_id,
        missing=roles.missing or "refuse",
        na=list(table.na),
        order=[] if libsvm else [name for name in table.columns if name not in table.index],
        named=table.named,
        libsvm=libsvm,
        replicates=replicates,
        pooled=dict.fromkeys(pooled, math.nan),
        reference_levels=roles.reference_levels,
        risk_group=risk_group,
    )
    return replace(layout, durations=[name for name in layout.used if table.is_duration(name)])


def _with_pooled_bars(table: Table, pooled: Iterable[str]) -> Table:
    """The table with the names of the columns that pooling will add, for patterns to find."""
    bars = [ERROR.format(name) for name in pooled]
    if clash := [found for name in bars if (found := table.lookup(name))]:
        raise table.error(f"rename the column {listed(clash)}: --replicates would add one of that name")
    return replace(table, columns=table.columns | dict.fromkeys(bars))


def parse_patterns(roles: Roles) -> dict[str, str]:
    patterns = {}
    for entry in roles.columns:
        name, _, pattern = (part.strip() for part in entry.partition("="))
        if not name or pattern in ("", "{}") or name in patterns:
            raise DataError(f"cannot use --columns {shown(entry)}; give each name once, as in 'sd={{}}_err'")
        patterns[name] = pattern
    return patterns


def claimed_by(table: Table, pattern: str) -> list[str]:
    """The columns that a pattern takes, those of the target and of ignored columns too."""
    if "{}" not in pattern:
        with suppress(DataError):  # `resolve_pattern` says so, if the columns are needed
            return [column for column in _listed_columns(table, pattern) if column]
        return []
    return [found for name in table.columns if (found := table.lookup(pattern.replace("{}", name)))]


def resolve_pattern(
    table: Table, name: str, pattern: str, features: Mapping[str, str]
) -> str | dict[str, str]:
    """`features` gives the table's name for each feature that needs a value."""
    if "{}" in pattern:
        wanted = {feature: pattern.replace("{}", column) for feature, column in features.items()}
        if absent := [column for column in wanted.values() if not table.lookup(column)]:
            if lone := lone_bar(pattern, [f for f, column in wanted.items() if column in absent]):
                raise MissingBars(f"{table.source}: {lone}; correct its name, or use --columns or --ignore")
            raise MissingBars(
                f"{table.source} has no column {listed(absent)} for the parameter {shown(name)}; add it, use "
                f"--ignore, or name the columns, with 0 for an exact feature: --columns {name}=COLUMN,0,…"
            )
        return {feature: table.find(column) for feature, column in wanted.items()}
    columns = _listed_columns(table, pattern)
    if len(columns) not in (1, len(features)):
        raise DataError(
            f"--columns gives {len(columns)} columns for {shown(name)}; give one, or one for each of the "
            f"{len(features)} features {listed(features)}"
        )
    if len(columns) == 1 and columns[0]:
        return columns[0]
    return {feature: column for feature, column in zip(features, columns, strict=False) if column}


def _listed_columns(table: Table, pattern: str) -> list[str | None]:
    """A 0 that names no column stands for an exact feature."""
    found: list[str | None] = []
    for part in [pattern] if table.lookup(pattern) else map(str.strip, pattern.split(",")):
        found += [None] if part == EXACT and part not in table.columns else table.find_all([part])
    return found


def _check_not_identifier(table: Table, name: str) -> None:
    sample = replace(table, columns={name: table.cells(name)[:2000]})
    text = sample.spelled(name)
    if not matches(text, r"^\d+$", pc.all):
        return
    values = sample.try_numbers(name)[0]
    distinct = len(values) >= 10 and len(np.unique(values)) >= 0.9 * len(values)
    message = f"column {shown(name)} looks like an identifier"
    if distinct and matches(text, r"^0\d", pc.any):
        raise DataError(f"{table.source}: {message}; {WAYS_OUT}")
    is_called_so = re.search(r"(?i:(^|[\W_])(id|index|no|nr)\.?$)|[a-z]I[dD]$", name)
    is_first = name == next(iter(table.columns))
    if is_called_so or (distinct and (counts_rows(values) or (is_first and values.min() >= 1000))):
        table.note(f"{message}, but is used as a feature; {WAYS_OUT}")
