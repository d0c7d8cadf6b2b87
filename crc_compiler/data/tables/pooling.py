"""A table's repeated readings, as one row a group."""

from dataclasses import replace

import numpy as np
import pandas as pd

from crc_compiler.data.replicates import ERROR, Pooled, agreed, correlations_within
from crc_compiler.data.tables.cells import shown
from crc_compiler.data.tables.columns import Columns
from crc_compiler.data.tables.layout import Layout
from crc_compiler.errors import DataError


def pool(readings: Columns, layout: Layout) -> tuple[Columns, Layout]:
    """The groups' columns with the means' error bars, and the layout with each deviation within a group.

    A deviation that the layout has from training is kept, since new rows may be too few to show it.
    """
    readings.refuse(
        {name: sides != 0 for name, sides in readings.sides.items()},
        "is a limit, which has no mean with other readings; give each group one row, without --replicates",
    )
    group, deviations = _groups(readings, layout), dict(layout.pooled)
    numbers: dict[str, np.ndarray] = {}
    for name, known in layout.pooled.items():
        if (column := _column(name, layout)) is None:
            continue
        pooled = Pooled.of(readings.numbers[column], group)
        deviations[name] = deviation = pooled.deviation if np.isnan(known) else known
        if np.isnan(deviation) and ERROR.format(name) in layout.parameter_columns:
            raise DataError(
                f"{readings.table.source}: no group has two readings of {shown(name)}, so it has no "
                "error bar; if it is exact, repeat it in each of its group's rows"
            )
        numbers |= {column: pooled.means, ERROR.format(name): pooled.bars(deviation)}
    numbers |= {n: v[_firsts(readings, n, group)] for n, v in readings.numbers.items() if n not in numbers}
    texts = {name: values[_firsts(readings, name, group)] for name, values in readings.texts.items()}
    rows = np.unique(group, return_index=True)[1]
    return replace(readings, numbers=numbers, texts=texts, rows=rows), replace(layout, pooled=deviations)


def error_correlations(readings: Columns, layout: Layout) -> np.ndarray:
    """Among the pooled columns, as the readings of a group vary together."""
    none = np.zeros(len(readings.rows))
    columns = [readings.numbers.get(_column(name, layout) or "", none) for name in layout.pooled]
    group = readings.rows if layout.replicates is None else pd.factorize(readings.texts[layout.replicates])[0]
    return correlations_within(np.column_stack(columns), group)


def _column(pooled: str, layout: Layout) -> str | None:
    """A new table's target may have another name, or be absent."""
    return pooled if pooled in layout.features else layout.target


def _groups(readings: Columns, layout: Layout) -> np.ndarray:
    table = readings.table
    if layout.replicates is None:
        table.note("it has no column of replicates, so each row counts as one reading")
        return readings.rows
    keys = readings.texts[layout.replicates]
    readings.refuse({layout.replicates: pd.isna(keys)}, "names no group; say whose reading this is")
    group = pd.factorize(keys)[0]
    if group.max() + 1 == len(group) and np.isnan(list(layout.pooled.values())).all():
        problem = f"no two rows agree in column {shown(readings.where[layout.replicates])}"
        raise table.error(f"{problem}, so nothing shows how readings vary; check --replicates")
    table.note(f"pooled {len(group):,} readings into {group.max() + 1:,} rows")
    return group


def _firsts(readings: Columns, name: str, group: np.ndarray) -> np.ndarray:
    """Of a column that is not averaged, the row that gives each group its value."""
    firsts, others = agreed((readings.numbers | readings.texts)[name], group)
    readings.refuse(
        {name: np.isin(readings.rows, others)},
        "differs from the earlier readings of its group, and is not averaged; correct it",
    )
    return firsts
