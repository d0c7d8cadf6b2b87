"""The parts that a table's columns play, by the flags and by the spec."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from crc_compiler.cli import settings
from crc_compiler.cli.options import ColumnRoles, WrongCall, given
from crc_compiler.data.bar_names import EXACT
from crc_compiler.data.per_row import columns_for
from crc_compiler.data.replicates import ERROR
from crc_compiler.data.tables import Layout, Roles, Table
from crc_compiler.data.tables.cells import listed
from crc_compiler.data.tables.limits import LimitRoles
from crc_compiler.errors import DataError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.parameters import Parameter
from crc_compiler.symbolic.atoms.symbols import Var
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.measurement.errors_of_rows import SIDES


def as_given(spec: CheckedSpec, columns: ColumnRoles) -> Roles:
    """By the flags alone."""
    if columns.missing == "keep" and "x" not in spec.measured:
        raise WrongCall("--missing keep needs a line 'measured x' in the spec, which estimates the values")
    entries = _entries(_patterns(spec, columns))
    return Roles(**given(replace(columns, columns=entries)), labels=not spec.regression, limits=_limits(spec))


def _limits(spec: CheckedSpec) -> LimitRoles:
    bars = {p.name: subject for subject in spec.measured for p in _bars(spec, subject)}
    flags = {
        term.name: (subject, SIDES[words])
        for subject, clauses in spec.clauses.items()
        for words, term in clauses.items()
        if words in SIDES and isinstance(term, Var)
    }
    return LimitRoles(spec.with_limits, bars, flags)


def _bars(spec: CheckedSpec, subject: str) -> list[Parameter]:
    """The per-row parameters of a `measured` statement's variance."""
    law = spec.declarations.statements[f"measured {subject}"].body
    named = spec.declarations.names_used(law) if law else set()
    return [p for name, p in spec.parameters.items() if name in named and p.per == "row"]


def for_training(spec: CheckedSpec, columns: ColumnRoles, valued: Collection[str]) -> Roles:
    """A value goes before `--columns`, that before the bars of `--replicates`, and those before `from`."""
    declared = {name: p.columns for name, p in spec.parameters.items() if p.columns}
    flagged = _patterns(spec, columns)
    pooled = _pooled(spec, columns.target or "", [*valued, *flagged]) if columns.replicates else {}
    patterns = {name: pattern for name, pattern in declared.items() if name not in valued} | pooled | flagged
    roles = replace(as_given(spec, columns), columns=_entries(patterns), reserved=list(declared.values()))
    if spec.takes_groups:
        roles = replace(roles, group=None, risk_group=roles.group)
    else:
        roles = replace(roles, risk_group=spec.group_column)
    # With an intercept the levels are collinear, and then only a penalty or a discount settles their weights.
    is_unregularised = spec.penalty.term == 0 and spec.uncertainty.term == 0
    roles = replace(roles, reference_levels=spec.is_linear and spec.intercept and is_unregularised)
    return replace(roles, missing=roles.missing or "keep") if "x" in spec.measured else roles


def set_aside(table: Table, columns: ColumnRoles) -> list[str]:
    """The columns to which the flags give a part that takes no error bar."""
    flags = given(columns)
    singles = (flags[part] for part in ("weight", "group", "id", "replicates") if part in flags)
    return table.find_all([*singles, *flags.get("ignore", ()), *flags.get("categorical", ())])


def _entries(patterns: dict[str, str]) -> list[str]:
    return [f"{name}={pattern}" for name, pattern in patterns.items()]


def _patterns(spec: CheckedSpec, columns: ColumnRoles) -> dict[str, str]:
    patterns = settings.assignments(columns.columns, "--columns", list(spec.parameters))
    for name in (name for name in patterns if spec.parameters[name].per != "row"):
        raise DataError(f"--columns: '{name}' is one value for all rows; declare it 'per row', or use --set")
    return patterns


def _pooled(spec: CheckedSpec, target: str, settled: Collection[str]) -> dict[str, str]:
    """The means' error bars go to the one per-row parameter of each `measured` statement."""
    patterns = {}
    for subject in spec.measured:
        own = _bars(spec, subject)
        if len(own) != 1 or (name := own[0].name) in settled:
            continue
        if own[0].type == "covariance" or spec.measured[subject] == own[0].symbol:
            raise DataError(
                f"--replicates gives standard errors, and '{name}' is a variance; in the spec, write "
                f"'measured {subject} ~ gaussian(sd^2)' with a per-row sd"
            )
        patterns[name] = ERROR if subject == "x" else ERROR.format(target)
    return patterns


def use_of_pooled_bars(layout: Layout) -> str:
    """A note on where the error bars of `--replicates` went."""
    own = {name: replace(layout, per_row={name: used}) for name, used in layout.per_row.items()}
    if takers := [name for name, part in own.items() if part.parameter_columns != part.per_row_columns]:
        return f"the means' standard errors go to the parameter {listed(takers)}"
    return (
        "the means' standard errors are not used; to use them, add the lines 'param sd: vector per row' and "
        "'measured x ~ gaussian(sd^2)' to the spec"
    )


def declared_columns(model: FittedModel, features: Sequence[str]) -> dict[str, Any]:
    """What `from` says of the parameters that a fit was given by row, in the form of `Layout.per_row`."""
    found: dict[str, Any] = {}
    for name in (name for name in model.given_by_row if model.spec.parameters[name].columns):
        parameter = model.spec.parameters[name]
        columns = columns_for(parameter, features)
        by_feature = parameter.symbol.dims and len(columns) == len(features)
        inexact = {
            feature: column for feature, column in zip(features, columns, strict=False) if column != EXACT
        }
        found[name] = inexact if by_feature else columns[0]
    return found
