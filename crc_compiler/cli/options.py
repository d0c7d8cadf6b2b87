"""The arguments and options that several commands share."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

from crc_compiler.errors import CRCError, CRCNote


class WrongCall(CRCError):
    """A command line that makes no sense, whatever its files hold."""


def option(metavar: str | None, help: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **more)


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("give a positive number")
    return value


_reading = functools.partial(option, panel="Reading the table")
_column = functools.partial(option, panel="Columns")
_training = functools.partial(option, panel="Training")

SpecPath = Annotated[str, typer.Argument(metavar="SPEC", help="A .crc file.")]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="A file that fit or tune saved.")]
DataPath = Annotated[
    str, typer.Argument(metavar="DATA", help="CSV, TSV, Excel, Parquet, LIBSVM or .npy; - is standard input.")
]
Settings = Annotated[
    list[str] | None, option("NAME=VALUE", "A parameter's value: an expression, or @FILE.", "--set")
]
OutFile = Annotated[str | None, option("FILE", "Write to this file, not to standard output.")]
OutModel = Annotated[str | None, option("MODEL", "Save the model to this file.")]
AsJson = Annotated[bool, option("", "Print one JSON object.", "--json")]
TestFile = Annotated[str | None, option("FILE", "Also score the model on this table.")]
TestSheet = Annotated[str | None, option("NAME", "The Excel sheet of the --test table.")]
NoiseLaw = Annotated[str | None, option("LAW", "In place of the spec's noise, as in 'gaussian(0.1^2)'.")]
Seed = Annotated[int, option("N", "Seeds folds, noise, resamples and Nyström rows.", min=0)]


Level = Annotated[float, option("P", "The chance that an interval holds.")]
Counts = Annotated[
    bool, option("", "For an interval, each weight counts that many observations of its row.", "--counts")
]


class Missing(StrEnum):
    refuse = "refuse"
    drop = "drop"
    mean = "mean"
    keep = "keep"


class Method(StrEnum):
    auto = "auto"
    direct = "direct"
    screened = "screened"
    newton = "newton"


@dataclass
class Reading:
    sheet: Annotated[str | None, _reading("NAME", "The Excel sheet, by name or position.")] = None
    na: Annotated[list[str] | None, _reading("CODE", "A code that means missing, such as -999.")] = None
    header: Annotated[bool | None, _reading("", "Whether the first row holds names.")] = None
    sep: Annotated[str | None, _reading("CHAR", "The separator; also tab or space.")] = None
    decimal: Annotated[str | None, _reading("MARK", "The decimal mark: . or ,")] = None
    encoding: Annotated[str | None, _reading("NAME", "The text's encoding, such as cp1251.")] = None
    skip: Annotated[int, _reading("N", "Lines to pass over at the top.", min=0)] = 0
    first_index: Annotated[int | None, _reading("0|1", "Where LIBSVM indices start.", min=0, max=1)] = None

    def __post_init__(self) -> None:
        for code in self.na or ():
            if "," in code:  # other flags take lists, but here it may be a decimal mark
                message = f"--na {code} is one code; for several, give --na once for each"
                warnings.warn(message, CRCNote, stacklevel=2)


@dataclass
class ColumnRoles:
    """The roles that can be given for any table."""

    target: Annotated[str | None, _column("COLUMN", "What to predict.")] = None
    ignore: Annotated[list[str] | None, _column("COLUMNS", "Columns to leave out.")] = None
    columns: Annotated[
        list[str] | None, _column("NAME=PATTERN", "A per-row parameter's columns, as in 'sd={} error'.")
    ] = None
    weight: Annotated[str | None, _column("COLUMN", "Each row's weight.")] = None
    id: Annotated[str | None, _column("COLUMN", "An identifier: no feature, and kept as spelled.")] = None
    missing: Annotated[Missing | None, _column(None, "What to do with missing values.")] = None
    replicates: Annotated[
        str | None, _column("COLUMN", "Rows that agree here are readings of one thing: pool them.")
    ] = None


@dataclass
class TrainingColumns(ColumnRoles):
    features: Annotated[list[str] | None, _column("COLUMNS", "The features; by default, all the rest.")] = (
        None
    )
    categorical: Annotated[list[str] | None, _column("COLUMNS", "Columns to one-hot encode.")] = None
    group: Annotated[str | None, _column("COLUMN", "Rows that stay together in one fold.")] = None


@dataclass
class TrainingFlags:
    standardize: Annotated[bool, _training("", "Scale features and noise together.", "--standardize")] = False
    class_weight: Annotated[str | None, _training("WEIGHTS", "balanced, or LABEL=NUMBER,…")] = None
    n_components: Annotated[int | None, _training("N", "Rows in a Nyström kernel model.", min=1)] = None
    tol: Annotated[float, _training("GAP", "The relative gap to reach.", callback=positive)] = 1e-6
    method: Annotated[Method, _training(None, "The solver to try first.")] = Method.auto
    max_time: Annotated[
        float | None, _training("SECONDS", "Stop a fit then, with its best model.", callback=positive)
    ] = None
    verbose: Annotated[bool, _training("", "Show each pass and its gap.", "--verbose")] = False


def given(group: Any) -> dict[str, Any]:
    """The options of a group that have a value, as plain keywords."""
    return {k: v.value if isinstance(v, StrEnum) else v for k, v in vars(group).items() if v is not None}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads signatures. Show it each field of a dataclass argument as an option of its own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [
        entry
        for name, own in parameters.items()
        for entry in (inspect.signature(groups[name]).parameters.values() if name in groups else [own])
    ]

    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**values)

    run.__name__, run.__annotations__ = command.__name__, {p.name: p.annotation for p in flat}
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    return run
