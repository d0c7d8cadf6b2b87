"""Advice on columns that look like error bars, and that nothing uses as such."""

import shlex
from collections.abc import Sequence

import numpy as np

from crc_compiler.data.bar_names import EXACT, Bar, bars_among
from crc_compiler.data.tables import Layout, Table
from crc_compiler.data.tables.cells import listed
from crc_compiler.language.checked import CheckedSpec

_MOST_NAMES = 50


def among_features(spec: CheckedSpec, layout: Layout) -> list[str]:
    """A note on the features that are named like error bars."""
    numeric = [name for name in layout.features if name not in layout.categories]
    if not (bars := bars_among(numeric, layout.order)):
        return []
    names = [bar.name for bar in bars]
    features = [name for name in numeric if name not in names]
    ways = [
        *_ways(spec, bars, features, layout.target),
        f"to leave it out, --ignore {shlex.quote(','.join(names[:_MOST_NAMES]))}",
    ]
    return [f"column {listed(names)} looks like an error bar, but is used as a feature; {'; '.join(ways)}"]


def split_off(spec: CheckedSpec, table: Table, layout: Layout) -> list[str]:
    """A note on the bars from cells with ± that no parameter takes."""
    idle = [name for name in table.bars if name not in layout.parameter_columns]
    bars = [bar for bar in bars_among(idle, layout.order) if bar.value in (*layout.features, layout.target)]
    ways = _ways(
        spec, bars, [name for name in layout.features if name not in layout.categories], layout.target
    )
    if not ways:
        return []
    return [f"the error bars {listed(bar.name for bar in bars)} are not used; {'; '.join(ways)}"]


def by_other_names(spec: CheckedSpec, table: Table, free: Sequence[str], target: str | None) -> list[str]:
    """A note for a spec that looks for its bars in vain. The `free` columns have no other part."""
    texts = [name for name in free if name != target and _is_text(table, name)]
    bars = bars_among([name for name in free if name not in texts], list(table.columns))
    features = [name for name in free if name not in (target, *texts, *(bar.name for bar in bars))]
    ways = _ways(spec, bars, features, target)
    notes = []
    if texts:
        notes.append(f"column {listed(texts)} holds text; give it with --id, --ignore or --categorical")
    if ways:
        notes.append(f"column {listed(bar.name for bar in bars)} looks like an error bar; {'; '.join(ways)}")
    return notes


def _is_text(table: Table, name: str) -> bool:
    values, others = table.try_numbers(name)
    return len(others) > np.isfinite(values).sum()


def _ways(spec: CheckedSpec, bars: Sequence[Bar], features: Sequence[str], target: str | None) -> list[str]:
    of_target = [bar for bar in bars if bar.value and bar.value == target]
    of_features = [bar for bar in bars if bar not in of_target]
    ways = [_for_features(spec, of_features, features)] if of_features else []
    return ways + [_for_target(spec, bar) for bar in of_target[:1] if spec.regression]


def _for_features(spec: CheckedSpec, bars: Sequence[Bar], features: Sequence[str]) -> str:
    owners = {bar.value: bar.name for bar in reversed(bars) if bar.value}
    patterns = {name.replace(value, "{}", 1) for value, name in owners.items()}
    if not owners:
        pattern = "COLUMN,…"
    elif len(patterns) == 1 and "{}" in min(patterns) and owners.keys() >= set(features):
        pattern = min(patterns)
    else:
        pattern = ",".join(owners.get(name, EXACT) for name in features)
    for name, parameter in spec.parameters.items():
        if parameter.per == "row" and parameter.type == "vector":
            return f"to use a feature's error bar, give --columns {shlex.quote(f'{name}={pattern}')}"
    return (
        f"to use a feature's error bar, add the lines 'param sd: vector per row from \"{pattern}\"' and "
        "'measured x ~ gaussian(sd^2)' to the spec"
    )


def _for_target(spec: CheckedSpec, bar: Bar) -> str:
    for name in sorted(spec.error_names.get("y", ())):
        if name in spec.parameters and spec.parameters[name].per == "row":
            return f"to use the target's, give --columns {shlex.quote(f'{name}={bar.name}')}"
    return (
        f"to use the target's, add the lines 'param sy: nonnegative per row from \"{bar.name}\"' and "
        "'measured y ~ gaussian(sy^2)' to the spec"
    )
