"""Standard errors and intervals of the coefficients, by the bootstrap.

Each resample draws N rows, or whole groups, with replacement, and is fitted anew, with its own population
under `measured x`. For p coefficients in a binary problem,

    se = sd(the resamples' coefficients)·√(N/(N − p)),      interval = coef ± t·se,

where t is Student's quantile with N − p degrees of freedom. For G groups, G − 1 replaces N − p, and G
replaces N.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from crc_compiler.analysis.guarantees import generator
from crc_compiler.analysis.plots import names_of
from crc_compiler.analysis.sample import Sample
from crc_compiler.analysis.sensitivity import SolvedProblems
from crc_compiler.arrays import Array, filled, spectrum
from crc_compiler.data.inputs import require_counts, require_level
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import CRCError, CRCWarning, DataError, SolveError, option
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.solvers.objective.unknowns import joined
from crc_compiler.training.fit import refit
from crc_compiler.training.measurement.posterior import MOST_FEATURES

INTERCEPT = "(intercept)"
DRAWS = 200
_FEWEST_DRAWS = 20
_MOST_FAILED = 0.05  # of the resamples
_FEWEST_UNITS = 20  # rows or groups, below which the bootstrap is rough
_FEWEST_ODD_VALUES = 5  # rows in which a column leaves its commonest value
_INVOLVED = 1e-6  # a column's share in a linear dependence
_MOST_NAMED = 5


def coefficients(
    model: Any, X: Any, y: Any, level: float = 0.95, sample_weight: Any = None, *, groups: Any = None,
    counts: bool = False, draws: int = DRAWS, seed: int | None = 0, **per_row: Any,
) -> pd.DataFrame:  # fmt: skip
    r"""Each coefficient of a linear model with its standard error and interval, in the data's own units.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        As they were given to `fit`.
    level : float, default=0.95
        The chance that an interval holds its coefficient.
    groups : array of shape (n_samples,), default=None
        Rows of one group are not independent, and are resampled together.
    counts : bool, default=False
        Whether each weight is a number of independent observations of its row. By default a row is one
        observation whatever its weight, as in a survey.
    draws : int, default=200
        The number of resamples, 20 or more, each of which costs about one fit.
    seed : int, default=0

    Returns
    -------
    pandas.DataFrame
        The columns `coef`, `se`, `lower` and `upper`, by feature and then "(intercept)"; with more than two
        classes, by class first. A coefficient that the rows do not determine, or that rests on fewer than
        five of them, has an infinite `se`.

    Warns
    -----
    CRCWarning
        If a penalty or a discount biases the coefficients, or an interval rests on few rows.
        `attrs["notes"]` holds the same sentences.

    Raises
    ------
    CRCError
        If the model has a nonlinear kernel.
    DataError
        If the model is not fitted, the rows are not the fit's or are too few, or an option is faulty.
    SolveError
        If over 5% of the resamples cannot be fitted.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import coefficients
    >>> X, y = [[0], [0], [1], [1]] * 10, [-1, 1, 1, 3] * 10
    >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit(X, y)
    >>> slope = coefficients(model, X, y, draws=20).loc["x0"]
    >>> print(round(slope.coef, 2), 1 < slope.lower < slope.upper < 3)
    2.0 True
    """
    model = fitted_model(model)
    require_level(level)
    random = generator(draws, seed)
    if draws < _FEWEST_DRAWS:
        raise DataError(f"draws must be {_FEWEST_DRAWS} or more to give a standard error, but is {draws}")
    if model.coef is None:
        raise CRCError("a kernel model has no coefficients by feature; leave out the kernel")
    if model.features.count > MOST_FEATURES:
        raise DataError(f"intervals are for {MOST_FEATURES:,} features at most; use fewer")
    training = SolvedProblems.of(Sample.read(model, X, y, sample_weight, per_row, groups=groups))
    sample, names = training.sample, np.array([*names_of(model, None), INTERCEPT])
    groups = None if model.spec.takes_groups else groups
    rank, undetermined = _rank(sample)
    repeats = _repeats(sample.weight, counts)
    units, places = _Units.of(sample.weight, repeats, groups, rank), training.plan.places
    rare = np.append(_odd_values(sample, repeats) < _FEWEST_ODD_VALUES, False) & ~undetermined

    def resample() -> Array:
        fits = refit(model, replace(sample.dataset, weights=units.resampled(random)))
        found = np.vstack([joined(fit.w, fit.b) for fit in fits])
        if len(found) < len(places):
            raise SolveError("a class has no row in it")
        if not all(fit.gap <= model.options.tol for fit in fits):
            raise SolveError("the fit did not reach its tolerance")
        return found

    resampled = _repeated(resample, draws)
    coef = np.column_stack([model.coef, model.intercept])
    se = training.plan.by_output(resampled.std(axis=0, ddof=1) * np.sqrt(units.count / units.freedom), np.inf)
    biases = _biases(training)
    if not biases:
        se[:, undetermined | rare] = np.inf
    half = special.stdtrit(units.freedom, (1 + level) / 2) * se
    columns = {"coef": coef, "se": se, "lower": coef - half, "upper": coef + half}
    index = pd.MultiIndex.from_product([model.classes, names]) if len(coef) > 1 else pd.Index(names)
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index=index)
    table.attrs["notes"] = [*biases, *_doubts(names, undetermined, rare, units, draws - len(resampled))]
    for note in table.attrs["notes"]:
        warnings.warn(note, CRCWarning, stacklevel=2)
    return table


def _repeats(weight: Array, counts: Any) -> Array:
    """The number of independent observations of each row."""
    require_counts(counts)
    if not counts:
        return (weight > 0).astype(float)
    if len(fractional := np.flatnonzero(weight % 1)):
        raise DataError(
            f"{option('counts', True)} needs whole weights, but row {fractional[0]} (counting from 0) has "
            f"{weight[fractional[0]]:g}; leave it out if the weights do not count observations"
        )
    return weight


@dataclass(frozen=True)
class _Units:
    """What is drawn: rows, their repeats, or groups."""

    unit: Array  # of each row
    chances: Array  # of each unit
    weight: Array  # that a row gains with each draw of its unit
    count: int
    freedom: int

    @classmethod
    def of(cls, weight: Array, repeats: Array, groups: Any, rank: int) -> _Units:
        rows = int(repeats.sum())
        if rows <= rank:
            raise DataError(
                f"{rows} rows leave nothing over for the errors of {rank} coefficients; use fewer features"
            )
        if groups is None:
            return cls(
                np.arange(len(weight)), repeats / rows, weight / np.maximum(repeats, 1), rows, rows - rank
            )
        if np.shape(groups) != weight.shape or pd.isna(groups := np.asarray(groups, dtype=object)).any():
            raise DataError(f"groups must name a group for each of the {len(weight)} rows")
        unit = pd.factorize(groups)[0]
        used = np.bincount(unit, weight) > 0
        if (count := int(used.sum())) < 2:
            raise DataError("all rows are in one group, so their errors cannot be told; leave out the groups")
        return cls(unit, used / count, weight, count, min(count - 1, rows - rank))

    def resampled(self, random: np.random.Generator) -> Array:
        return self.weight * random.multinomial(self.count, self.chances)[self.unit]


def _repeated(resample: Callable[[], Array], draws: int) -> Array:
    """The results of the resamples that can be fitted, which must be nearly all."""
    found, failed = [], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CRCWarning)
        warnings.simplefilter("error", ConvergenceWarning)
        for _ in range(draws):
            try:
                found.append(resample())
            except (DataError, SolveError, ConvergenceWarning) as error:
                if (failed := failed + 1) > _MOST_FAILED * draws:
                    raise SolveError(
                        f"these rows give no intervals: over {_MOST_FAILED:.0%} of their resamples cannot be "
                        f"fitted, the last because {error}"
                    ) from None
    return np.array(found)


def _rank(sample: Sample) -> tuple[int, Array]:
    """How many coefficients the rows determine, and which they do not, with the intercept last."""
    count, intercept = len(sample), sample.spec.intercept
    block = Block(sample.X, np.ones(count), np.zeros(count), sample.weight, np.zeros(count), np.arange(count))
    _, centre, products = moments(Rows(block), full=True)
    (units,), (values,), (vectors,) = spectrum((products + np.outer(centre, centre) * (not intercept))[None])
    null, offsets = vectors[:, values <= 0], centre / units
    shifts = intercept and (np.abs(offsets @ null) > _INVOLVED * (1 + np.abs(offsets) @ np.abs(null))).any()
    return int((values > 0).sum()) + intercept, np.append((np.abs(null) > _INVOLVED).any(axis=1), shifts)


def _biases(training: SolvedProblems) -> list[str]:
    task = training.plan.task
    with blaming_values():
        penalised = derive(task.spec).penalties.at(task.values).derived.term != 0
        robust = task.regularizer(id)[0].term != 0
    causes = {"penalty": "raise C, or write 'penalty r(w) = 0'"} if penalised else {}
    causes |= {"discount": "fit without it"} if robust else {}
    return [
        f"the {cause} biases the coefficients, as a rule toward 0: the intervals show how this fit varies, "
        f"and may miss the true values; to estimate those, {fix}"
        for cause, fix in causes.items()
    ]


def _doubts(names: Array, undetermined: Array, rare: Array, units: _Units, failed: int) -> Iterator[str]:
    def listed(chosen: Array) -> str:
        shown = ", ".join(f"'{name}'" for name in names[chosen][:_MOST_NAMED])
        return shown + ", …" * int(chosen.sum() > _MOST_NAMED)

    if undetermined.any():
        yield (
            f"the rows do not determine the coefficients of {listed(undetermined)} one by one, since the "
            "columns are constant or collinear; leave one of them out, or give levels as columns of 0 and 1 "
            "without the first"
        )
    if rare.any():
        yield f"only a few rows vary in {listed(rare)}, so resamples cannot show the error there"
    if units.count < _FEWEST_UNITS:
        yield f"only {units.count} rows or groups are resampled, so the intervals are rough"
    if failed:
        yield f"{failed} resamples could not be fitted and are left out, so the intervals may be narrow"


def _odd_values(sample: Sample, repeats: Array) -> Array:
    """For each column, the number of observations in which it is not at its median."""
    columns = (filled(sample.X[:, [j]])[:, 0] for j in range(sample.X.shape[1]))
    return np.array(
        [repeats @ (x != np.quantile(x, 0.5, weights=repeats, method="inverted_cdf")) for x in columns]
    )
