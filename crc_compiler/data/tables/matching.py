"""Finding a model's columns again in a new table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from crc_compiler.data.tables.cells import listed, shown
from crc_compiler.data.tables.layout import Layout, Roles, claimed_by, parse_patterns, resolve_pattern
from crc_compiler.data.tables.table import LIBSVM_TARGET, Table
from crc_compiler.errors import DataError, did_you_mean

NAMED_NOW = "\0"  # precedes the key of a column that the layout does not know


def locate(
    table: Table, layout: Layout, roles: Roles, needs: Mapping[str, str]
) -> tuple[Layout, dict[str, str]]:
    """A stored layout cut down to what is wanted of a new table, and the table's name for each column."""
    patterns = parse_patterns(roles)
    if roles.replicates and not layout.pooled:
        raise DataError("the model was not fitted on replicates; leave out --replicates, or fit with it")
    named = {part: getattr(roles, part) for part in ("weight", "group", "id", "replicates")}
    given = {part: table.find(name) for part, name in named.items() if name}
    if table.sparse is not None or roles.target:
        given["target"] = LIBSVM_TARGET if table.sparse is not None else table.find(roles.target or "")
    claimed = [c for pattern in patterns.values() for c in claimed_by(table, pattern)]
    where = match_columns(table, layout, {*given.values(), *claimed, *table.find_all(roles.ignore)})

    def found(what: str, columns: Sequence[str | None], need: str) -> bool:
        absent = [name for name in columns if name not in where]
        if absent and need == "required":
            hint = did_you_mean(absent[0] or "", {*table.columns} - {*where.values()}) or "; add or rename it"
            problem = f"{table.source} has no column {listed(absent)} for {what}{hint}"
            raise DataError(problem if absent[0] else "name the target's column with --target")
        return not absent and need != "ignored"

    def mine(column: str) -> str:
        """A key for a column that the user named just now, which no name of the layout can shadow."""
        where[NAMED_NOW + column] = column
        return NAMED_NOW + column

    found("the model's features", layout.features, "required")
    parts: dict[str, Any] = {"group": None, "id": None} | {part: mine(c) for part, c in given.items()}
    target = parts.pop("target", layout.target)
    parts["target"] = target if found("the target", [target], needs["target"]) else None
    parts.setdefault("weight", layout.weight if found("the weight", [layout.weight], "optional") else None)
    parts.setdefault("replicates", layout.replicates if layout.replicates in where else None)
    parts["id"] = parts["id"] or parts["replicates"]
    if not parts["target"]:
        parts["weight"] = parts["risk_group"] = None
    elif layout.weight and not parts["weight"]:
        table.note(f"it has no weight column {shown(layout.weight)}, so every row counts the same")
    if parts["target"] and layout.risk_group:
        found("the groups of the risk", [layout.risk_group], "required")
    per_row = {
        name: used
        for name, used in layout.per_row.items()
        if name not in patterns
        and found(
            f"the parameter {shown(name)} (--set {name}=… would give it too; an error bar of 0 means exact)",
            replace(layout, per_row={name: used}).per_row_columns,
            needs["per_row"],
        )
    }
    measured = {name: where[name] for name in layout.features if name not in layout.categories}
    for name, pattern in patterns.items():
        if layout.pooled:
            raise DataError("the model takes its error bars from replicates; leave out --columns")
        new = resolve_pattern(table, name, pattern, measured)
        per_row[name] = mine(new) if isinstance(new, str) else {f: mine(c) for f, c in new.items()}
    # Dropping rows would put predictions beside the wrong ones, so it must be asked for each time.
    missing = roles.missing or (layout.missing if layout.missing in ("mean", "keep") else "refuse")
    if missing == "mean" and layout.missing != "mean":
        raise DataError("the model holds no means to fill in; fit with --missing mean, or use --missing drop")
    return replace(layout, per_row=per_row, missing=missing, **parts), where


def with_training_units(table: Table, layout: Layout, where: Mapping[str, str]) -> Table:
    """The table, set to read durations as training did. A plain number does not say what unit it is in."""
    carried = (layout.id, layout.group, layout.replicates, layout.risk_group)
    used = [name for name in layout.used if name not in carried or name in layout.features]
    if layout.durations is None:
        if found := [where[name] for name in used if table.is_duration(where[name])]:
            table.note(
                f"column {listed(found)} counts in the unit that the file stores it in, since this model "
                "does not record its own; fit it again, and any unit will do"
            )
        return replace(table, in_seconds=False)
    for name in used:
        if name.startswith(NAMED_NOW) or table.is_duration(where[name]) == (name in layout.durations):
            continue
        now, then = ("no durations", "it did") if name in layout.durations else ("durations", "it did not")
        raise table.error(
            f"column {shown(where[name])} holds {now}, but in training {then}, so the units may differ; "
            "save it as durations in every table, or as plain numbers of one unit"
        )
    return table


def match_columns(table: Table, layout: Layout, taken: set[str]) -> dict[str, str]:
    """The table's name for each column of the layout that it has. No column in `taken` is a feature."""
    if table.sparse is not None:
        return _libsvm_columns(table, layout)
    if table.named and layout.named:
        where = {name: found for name in layout.used if (found := table.lookup(name))}
        # Of x and X, one that is absent must not borrow the other's values.
        return {name: found for name, found in where.items() if name == found or found not in where}
    every = [name for name in table.columns if name not in table.index]
    free = [name for name in every if name not in taken]
    features = set(layout.features)
    orders = [
        layout.order,
        [name for name in layout.order if name != layout.target],
        [name for name in layout.order or layout.features if name in features],
    ]
    for columns, order in product([every, free], orders):
        where = dict(zip(order, columns, strict=False))
        if len(columns) == len(order) > 0 and taken.isdisjoint(used := [where[f] for f in layout.features]):
            if used != layout.features:
                table.note(f"matched by position: the features are columns {listed(used)}")
            return where
    raise DataError(
        f"{table.source} has {len(free)} columns to match by position, but the model has {len(features)} "
        "features; set the others aside with --target, --id or --ignore, or give both tables a header"
    )


def _libsvm_columns(table: Table, layout: Layout) -> dict[str, str]:
    """LIBSVM leaves zeros out, so a feature that never appears is zero."""
    if table.first_index is None and not layout.libsvm and table.sparse.shape[1] <= len(layout.features):
        problem = f"with neither the index 0 nor {len(layout.features)}, it may be zero-based or one-based"
        raise table.error(f"{problem}; give its base: --first-index 0, as scikit-learn writes, or 1")
    first = int(table.first_index != 0)
    where = {name: name if layout.libsvm else str(j) for j, name in enumerate(layout.features, first)}
    indices = [int(column) for column in where.values()]
    known = range(min(indices), max(indices) + 1)
    if extra := [int(name) for name in table.columns if name.isdigit() and int(name) not in known]:
        table.note(f"the model does not use the indices {listed(extra)}")
    table.sparse.resize(len(table.lines), max(table.sparse.shape[1], max(indices) + 1))
    table.columns |= {str(j): j for j in indices}
    return where
