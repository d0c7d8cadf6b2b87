"""The picture of a fit among its data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import confusion_matrix

from crc_compiler.analysis.plots import BLUE, GREY, ORANGE, axes, label_text, legend, names_of
from crc_compiler.analysis.sample import Sample
from crc_compiler.arrays import Array, filled
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.inputs import read_weights, require_level
from crc_compiler.errors import DataError
from crc_compiler.training.fit import conditioned
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.measurement.conditioning import Readings
from crc_compiler.training.reductions.true_rows import Conditioning

MOST_POINTS = 1000
_MOST_WRITTEN = 8  # classes whose counts fit into the cells
_MOST_LETTERS = 36  # that fit side by side along an axis
_ROWS_IN_A_BIN, _MOST_BINS = 20, 10
_Z = 1.96
_ARROW = np.array(
    [[0, 0], [1, 0], [0.65, 0.22], [1, 0], [0.65, -0.22], [1, 0]]
)  # from its point, to the right
_QUARTER_TURN = np.array([[0, 1], [-1, 0]])


def plot_fit(
    model: Any, X: Any, y: Any, ax: Any = None, *, level: float = 0.95, feature_names: Any = None,
    target_name: str = "target", **per_row: Any,
) -> Any:  # fmt: skip
    r"""Draw a regression on one feature among its data, and any other model as predicted against observed.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, **per_row
        The rows, as for `fit`. A regression shows at most 1,000, evenly spread, with the error bars of
        `measured`, or else the regularizer g(1) on a single feature. A limit is an arrow.
    ax : matplotlib.axes.Axes, default=None
    level : float, default=0.95
        The share of true targets in the band, which a linear model with `measured` has.
    feature_names : list of str, default=None
    target_name : str, default="target"

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DataError
        If the model is not fitted, or the rows or an option are faulty.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_fit
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 5, 7]
    >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit(X, y)
    >>> plot_fit(model, X, y, Figure().subplots(), target_name="mass").get_ylabel()
    'mass'
    """
    require_level(level)
    sample = Sample.read(model, X, y, None, per_row)
    model = sample.model
    if sample.dataset.y is None:
        raise DataError("a picture of the fit needs the rows' targets; pass y")
    if not sample.spec.regression:
        return _classes(sample, axes(ax, "predicted", "observed"))
    targets, target_name = _Coordinate(sample.y), label_text(target_name)
    if "y" in sample.spec.with_limits:
        plan = conditioned(model, sample.dataset)
        measured = plan.find(Conditioning)
        assert measured
        targets = _Coordinate.of(measured.targets(plan.rows.whole))
    if model.features.count == 1:
        ax = axes(ax, label_text(names_of(model, feature_names)[0]), target_name)
        return legend(_line(sample, targets, level, ax))
    ax = axes(ax, f"observed {target_name}", "predicted")
    spread = 0 if model.coef is None else np.sqrt(sample.posterior.score_variances(model.coef))
    predictions = model.decisions(sample.scores)
    _points(ax, targets, _Coordinate(predictions, np.ravel(spread) * (predictions if model.spec.link else 1)))
    ax.axline((sample.y[0],) * 2, slope=1, color=ORANGE, linestyle="--", label="equal", zorder=3)
    return legend(ax)


def plot_residuals(observed: Array, predicted: Array, sides: Array, target_name: str, ax: Any = None) -> Any:
    ax = axes(ax, f"predicted {label_text(target_name)}", "residual: observed − predicted")
    ax.axhline(0, color=ORANGE, linestyle="--")
    _points(ax, _Coordinate(predicted), _Coordinate(observed - predicted, sides=sides))
    return legend(ax) if sides.any() else ax


def plot_calibration(model: FittedModel, rows: Dataset, probabilities: Array, ax: Any = None) -> Any:
    """How often a class occurs against its probability, in bins of equal weight, with Wilson's intervals."""
    is_binary, occurs = probabilities.shape[1] == 2, rows.y[:, None] == model.classes
    columns = [1] if is_binary else range(probabilities.shape[1])
    chances, occurs = probabilities[:, columns].ravel(), occurs[:, columns].ravel()
    weights = np.repeat(read_weights(rows.weights, len(rows)), len(columns))
    count = int(np.clip(len(chances) // _ROWS_IN_A_BIN, 2, _MOST_BINS))
    edges = np.quantile(chances, np.arange(1, count) / count, weights=weights, method="inverted_cdf")
    bins = np.searchsorted(edges, chances)
    sums = np.array([np.bincount(bins, weights * v) for v in (1, weights, chances, occurs)])
    total, squares, predicted, observed = sums[:, sums[0] > 0]
    predicted, observed, pull = predicted / total, observed / total, _Z**2 * squares / total**2
    centre = (observed + pull / 2) / (1 + pull)
    half = np.sqrt(pull * np.maximum(observed * (1 - observed), 0) + pull**2 / 4) / (1 + pull)
    what = label_text(model.class_names[1]) if is_binary else "a class"
    ax = axes(ax, f"predicted probability of {what}", "observed share")
    ax.axline((0, 0), slope=1, color=ORANGE, linestyle="--", label="calibrated")
    ax.vlines(predicted, centre - half, centre + half, color=GREY, linewidth=0.8, label="95% interval")
    ax.plot(predicted, observed, "o", color=BLUE, markersize=4, label="a bin of rows")
    end = 1.03 * max(predicted.max(), (centre + half).max())
    ax.set(xlim=(-0.03 * end, end), ylim=(-0.03 * end, end))
    return legend(ax)


class _Coordinate(NamedTuple):
    """Of some points."""

    values: Array
    bars: Any = 0.0
    sides: Any = 0.0  # of limits

    @classmethod
    def of(cls, readings: Readings) -> _Coordinate:
        sides = 0.0 if readings.limits is None else readings.limits[:, 0]
        return cls(readings.X[:, 0], np.sqrt(readings.variances[:, 0]) * (sides == 0), sides)


def _points(ax: Any, across: _Coordinate, up: _Coordinate) -> None:
    """The view is that of the points, since one huge bar would hide them."""
    shown = np.unique(np.linspace(0, len(across.values) - 1, MOST_POINTS).round().astype(int))
    x, x_bars, x_sides, y, y_bars, y_sides = (part[shown] for part in np.broadcast_arrays(*across, *up))
    is_limit = (x_sides != 0) | (y_sides != 0)
    ax.plot(x[~is_limit], y[~is_limit], "o", color=BLUE, markersize=2.5, alpha=0.8, label="data")
    label = "limits"
    for angle, chosen in enumerate([x_sides > 0, y_sides > 0, x_sides < 0, y_sides < 0]):
        if chosen.any():
            arrow = {"marker": _ARROW @ np.linalg.matrix_power(_QUARTER_TURN, angle), "markersize": 16}
            ax.plot(
                x[chosen],
                y[chosen],
                linestyle="",
                color=GREY,
                fillstyle="none",
                mew=0.7,
                label=label,
                **arrow,
            )
            label = ""
    if x_bars.any() or y_bars.any():
        view, bars = ax.dataLim.frozen(), (bars if bars.any() else None for bars in (y_bars, x_bars))
        ax.errorbar(x, y, *bars, "none", ecolor=GREY, elinewidth=0.6, alpha=0.45, zorder=1)
        ax.dataLim.set(view)
    if x_bars.any() or y_bars.any() or is_limit.any():
        ax.margins(0.08)


def _line(sample: Sample, targets: _Coordinate, level: float, ax: Any) -> Any:
    readings, scatter = sample.posterior.readings, sample.model.scatter
    feature = _Coordinate(filled(sample.X)[:, 0]) if readings is None else _Coordinate.of(readings)
    if readings is None and sample.spec.is_linear:  # how far the discount lets a row move
        reach = sample.regularizer_at(np.ones(1), np.ones(len(sample)))[0]
        feature = feature._replace(bars=np.where(np.isfinite(reach), reach, 0))
    _points(ax, feature, targets)
    x = feature.values
    known = sample.X if np.isnan(x).all() else x
    grid = np.linspace(np.nanmin(known), np.nanmax(known), 200)[:, None]
    fit = sample.model.decisions(sample.model.scores_at(grid))
    ax.plot(grid, fit, color=ORANGE, linewidth=2, label="fit", zorder=3)
    if scatter and (forecast := scatter.forecast):
        half = forecast.half_width(grid, np.zeros(1), level)
        label = f"{100 * level:g}% of true targets"
        ax.fill_between(grid[:, 0], fit - half, fit + half, color=ORANGE, alpha=0.15, lw=0, label=label)
    return ax


def _classes(sample: Sample, ax: Any) -> Any:
    """The confusion matrix, laid out as scikit-learn's: a row for each observed class, from the top."""
    labels = [label_text(label) for label in sample.model.class_names]
    counts = confusion_matrix(sample.y, sample.model.decisions(sample.scores), labels=range(len(labels)))
    edges = np.arange(len(labels) + 1) - 0.5
    ax.pcolormesh(edges, edges, counts, cmap="Blues", vmin=0, vmax=2 * counts.max())
    ax.set_ylim(edges[-1], edges[0])
    slanted = {"rotation": 30, "ha": "right"} if max(map(len, labels)) * len(labels) > _MOST_LETTERS else {}
    ax.set_xticks(range(len(labels)), labels, parse_math=False, **slanted)
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    if len(labels) <= _MOST_WRITTEN:
        for (observed, predicted), count in np.ndenumerate(counts):
            ax.text(predicted, observed, f"{count:,}", ha="center", va="center")
    return ax
