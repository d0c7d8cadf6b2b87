"""A table's upper and lower limits: cells such as <4, columns that flag them, and their empty error bars."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from crc_compiler.data.limit_cells import ABOVE, LOWER, UPPER, WITH_NUMBER, WITHOUT_NUMBER
from crc_compiler.data.tables.cells import shown
from crc_compiler.data.tables.table import Table

_YES, _NO = ("true", "t", "yes", "y"), ("false", "f", "no", "n", "=")
_SIGNS = {UPPER: ("<", "≤", "<=", "nd", "u"), LOWER: (">", "≥", ">=")}
_CHANCE = 1e-4  # that bars which are lost at random are just those of the smallest or the largest values


@dataclass(frozen=True)
class LimitRoles:
    """What a spec says of limits. A subject is "x" or "y"."""

    subjects: Collection[str] = ()  # whose values may be limits
    bars: Mapping[str, str] = field(default_factory=dict)  # parameter -> subject
    flags: Mapping[str, tuple[str, float]] = field(default_factory=dict)  # parameter -> subject and side


def numbers_and_sides(table: Table, name: str, text_hint: str) -> tuple[np.ndarray, np.ndarray]:
    """A column's values, with a limit as its number, and the side of each."""
    values, others = table.try_numbers(name)
    if not len(others):
        table.mention_fill_values(name, values)
        return values, np.broadcast_to(0.0, len(values))
    text = table.text(name).fill_null("")
    bare = replace(table, columns={name: pc.replace_substring_regex(text, WITH_NUMBER, r"\1\2")})
    sides = np.where(pc.match_substring_regex(text, ABOVE), LOWER, UPPER)
    sides *= np.asarray(pc.match_substring_regex(text, WITH_NUMBER))
    return bare.numbers(name, text_hint, WITHOUT_NUMBER), sides


def flags_in(table: Table, name: str, side: float) -> np.ndarray:
    """1 for a limit on this side, and 0 for a measured value. An empty cell flags nothing."""
    values, others = table.try_numbers(name)
    words = pc.utf8_lower(table.spelled(name).take(others))
    is_set, is_clear = (np.asarray(pc.is_in(words, pa.array(own))) for own in (_YES + _SIGNS[side], _NO))
    if not (known := is_set | is_clear).all():
        row = others[known.argmin()]
        raise table.cell_error(
            row, name, f"is no flag of such a limit; write 1, true or {_SIGNS[side][0]}, and 0 or false"
        )
    flags = np.nan_to_num(values, posinf=np.inf, neginf=-np.inf)
    flags[others] = is_set
    return flags


def side_without_bars(values: np.ndarray, is_bare: np.ndarray) -> float:
    """If the values that lack an error bar are all the smallest or all the largest, they are limits."""
    bare, others = values[is_bare], values[~is_bare & ~np.isnan(values)]
    if not len(bare) or not len(others) or 2 / special.comb(len(bare) + len(others), len(bare)) > _CHANCE:
        return 0.0
    return UPPER * (bare.max() <= others.min()) + LOWER * (bare.min() >= others.max())


def counted(sides: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Such as "76 upper limits in column 'zinc'"."""
    for name, own in sides.items():
        for word, side in (("upper", UPPER), ("lower", LOWER)):
            if count := int(np.count_nonzero(own == side)):
                yield f"{count:,} {word} limit{'s' * (count > 1)} in column {shown(name)}"


def beside(used: Any, columns: Collection[str]) -> dict[str, list[str]]:
    """Each column of a per-row parameter, with those of these columns of values that it speaks of."""
    if isinstance(used, str):
        return {used: list(columns)}
    found: dict[str, list[str]] = {}
    for feature, column in used.items():
        found.setdefault(column, []).append(feature)
    return found
