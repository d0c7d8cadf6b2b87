"""Repeated readings as a mean and its error bar.

The readings of all groups are taken to vary alike about their group's true value. With n readings in a group,

    s² = Σ (reading − its group's mean)² / Σ (n − 1),      bar = s/√n,

so that a group with one reading has the bar s. The deviations of two columns within groups give the
correlation of their errors.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from crc_compiler.arrays import Array
from crc_compiler.errors import CRCWarning, DataError, did_you_mean

ERROR = "{} error"  # the name of a mean's error bar


@dataclass(frozen=True)
class Pooled:
    """One column, by group. Its `deviation` s is NaN if no group has two readings."""

    means: Array
    counts: Array
    deviation: float

    @classmethod
    def of(cls, readings: Array, group: Array) -> Pooled:
        """NaN is no reading. Groups count from 0."""
        grouped = pd.Series(readings).groupby(group)
        firsts, counts = grouped.first().to_numpy(), grouped.count().to_numpy()
        offsets = pd.Series(readings - firsts[group])  # so that equal readings have a bar of exactly 0
        shifts = offsets.groupby(group).mean().to_numpy()
        freedom = np.maximum(counts - 1, 0).sum()
        variance = ((offsets - shifts[group]) ** 2).sum() / freedom if freedom else np.nan
        return cls(firsts + shifts, counts, float(np.sqrt(variance)))

    def bars(self, deviation: float) -> Array:
        """NaN for a group with no reading."""
        return deviation / np.sqrt(np.where(self.counts > 0, self.counts, np.nan))


def correlations_within(readings: Array, group: Array) -> Array:
    """Of the columns' errors. A prior of one uncorrelated reading for each column keeps them definite."""
    frame = pd.DataFrame(readings)
    offsets = frame - frame.groupby(group).transform("first")  # so that equal readings give exactly 0
    deviations = (offsets - offsets.groupby(group).transform("mean")).fillna(0).to_numpy()
    sizes = np.linalg.norm(deviations, axis=0)
    deviations = deviations / np.where(sizes > 0, sizes, 1)
    freedom = len(group) - len(np.unique(group))
    found = deviations.T @ deviations * freedom / (freedom + max(int(np.count_nonzero(sizes)), 1))
    np.fill_diagonal(found, 1)
    return found


def agreed(values: Any, group: Array) -> tuple[Array, Array]:
    """For each group, its first row that has a value; and the rows that hold another value than that one."""
    codes, rows = pd.factorize(values)[0], np.arange(len(group))
    order = np.lexsort((rows, codes < 0, group))
    firsts = order[np.unique(group[order], return_index=True)[1]]
    return firsts, np.flatnonzero((codes >= 0) & (codes != codes[firsts][group]))


def pool_replicates(frame: Any, by: Any) -> pd.DataFrame:
    """Turn repeated readings into one row a group, with each column's mean and its error bar.

    Parameters
    ----------
    frame : pandas.DataFrame
        A row for each reading. An empty cell is no reading.
    by : str or list of str
        The columns that tell which rows are readings of the same thing.

    Returns
    -------
    pandas.DataFrame
        The groups in the order of their first rows. Each column of numbers becomes its mean and a column
        "NAME error": the deviation within groups, pooled over all of them, over the root of the group's
        number of readings. The other columns, `by` among them, keep their group's one value.
        `attrs["correlations"][a][b]` is the correlation of two columns' errors, for a `covariance`.

    Warns
    -----
    CRCWarning
        If no group has two readings of a column, whose error bars are then empty.

    Raises
    ------
    DataError
        If a row has no group, a column that holds no numbers varies within a group, or no group has two rows.
        Also if a column of `by` is lacking, a reading is infinite, or two columns would share a name.

    Examples
    --------
    >>> import pandas as pd
    >>> import crc_compiler as crc
    >>> readings = pd.DataFrame({"person": ["a", "a", "b"], "mass": [69.0, 71.0, 80.0]})
    >>> crc.pool_replicates(readings, by="person").round(2)
      person  mass  mass error
    0      a  70.0        1.00
    1      b  80.0        1.41
    """
    keys = by if isinstance(by, list) else [by]
    group, found, averaged = _groups(frame, keys), {}, {}
    for name, column in frame.items():
        if name in keys or column.dtype.kind not in "iuf":
            firsts, others = agreed(column, group)
            if len(others):
                raise DataError(
                    f"column '{name}' holds no numbers to average, and changes within a group in row "
                    f"{others[0]} (counting from 0); convert it to numbers, correct it, or leave it out"
                )
            found[name] = column.array[firsts]
            continue
        if (bar := ERROR.format(name)) in frame.columns:
            raise DataError(f"the frame has a column '{bar}' already; rename it, or leave it out")
        readings = column.to_numpy(dtype=float, na_value=np.nan)
        if np.isinf(readings).any():
            row = np.isinf(readings).argmax()
            raise DataError(f"column '{name}' is infinite in row {row} (counting from 0); correct it")
        pooled, averaged[name] = Pooled.of(readings, group), readings
        if np.isnan(pooled.deviation):
            message = f"no group has two readings of '{name}', so '{bar}' is empty; use 0 if it is exact"
            warnings.warn(message, CRCWarning, stacklevel=2)
        found |= {name: pooled.means, bar: pooled.bars(pooled.deviation)}
    result, names = pd.DataFrame(found), list(averaged)
    correlations = correlations_within(pd.DataFrame(averaged, range(len(group))).to_numpy(), group)
    result.attrs["correlations"] = pd.DataFrame(correlations, names, names).to_dict()
    return result


def _groups(frame: Any, keys: list[Any]) -> Array:
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"the readings must be a pandas DataFrame, but are a {type(frame).__name__}")
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise DataError(f"the frame has two columns '{repeated[0]}'; rename one")
    for key in keys or [""]:
        if key not in list(frame.columns):
            hint = did_you_mean(str(key), frame.columns) or "; name the column that tells the groups apart"
            raise DataError(f"the frame has no column '{key}'{hint}")
    if len(gaps := np.argwhere(frame[keys].isna().to_numpy())):
        row, k = gaps[0]
        raise DataError(f"column '{keys[k]}' is empty in row {row} (counting from 0); name its group")
    group = frame.reset_index(drop=True).groupby(keys, sort=False, observed=True).ngroup().to_numpy()
    if len(np.unique(group)) == len(group):
        raise DataError("no group has two rows, so nothing shows how readings vary; check `by`")
    return group
