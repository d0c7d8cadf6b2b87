"""The picture of a fit among its data."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix

from crc_compiler.analysis.plots import BLUE, GREY, ORANGE, axes, label_text, legend, names_of
from crc_compiler.analysis.sample import Sample
from crc_compiler.arrays import Array, filled
from crc_compiler.data.inputs import require_level
from crc_compiler.errors import DataError
from crc_compiler.training.fit import conditioned
from crc_compiler.training.reductions.true_rows import Conditioning

MOST_POINTS = 1000
_MOST_WRITTEN = 8  # classes whose counts fit into the cells
_MOST_LETTERS = 36  # that fit side by side along an axis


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
        `measured`, or else the regularizer g(1) on a single feature.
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
    shown = _evenly_spread(len(sample))
    target_bars, target_name = None, label_text(target_name)
    if "y" in sample.spec.measured:
        plan = conditioned(model, sample.dataset)
        measured = plan.find(Conditioning)
        assert measured
        target_bars = np.sqrt(measured.targets(plan.rows.whole).variances[:, 0])[shown]
    if model.features.count == 1:
        ax = axes(ax, label_text(names_of(model, feature_names)[0]), target_name)
        return legend(_line(sample, shown, target_bars, level, ax))
    ax = axes(ax, f"observed {target_name}", "predicted")
    spread = 0 if model.coef is None else np.sqrt(sample.posterior.score_variances(model.coef))
    spread = np.broadcast_to(spread, sample.scores.shape)[shown, 0]
    _points(ax, sample.y[shown], sample.scores[shown, 0], target_bars, spread)
    ax.axline((sample.y[0],) * 2, slope=1, color=ORANGE, linestyle="--", label="equal", zorder=3)
    return legend(ax)


def plot_residuals(observed: Array, predicted: Array, target_name: str, ax: Any = None) -> Any:
    shown = _evenly_spread(len(observed))
    ax = axes(ax, f"predicted {label_text(target_name)}", "residual: observed − predicted")
    ax.axhline(0, color=ORANGE, linestyle="--")
    _points(ax, predicted[shown], (observed - predicted)[shown], None, None)
    return ax


def _evenly_spread(rows: int) -> Array:
    return np.unique(np.linspace(0, rows - 1, MOST_POINTS).round().astype(int))


def _points(ax: Any, x: Array, y: Array, x_bars: Any, y_bars: Any) -> None:
    """The view is that of the points, since one huge bar would hide them."""
    x_bars, y_bars = (bars if np.any(bars) else None for bars in (x_bars, y_bars))
    ax.plot(x, y, "o", color=BLUE, markersize=2.5, alpha=0.8, label="data")
    if x_bars is not None or y_bars is not None:
        view = ax.dataLim.frozen()
        ax.errorbar(x, y, y_bars, x_bars, "none", ecolor=GREY, elinewidth=0.6, alpha=0.45, zorder=1)
        ax.dataLim.set(view)
        ax.margins(0.08)


def _line(sample: Sample, shown: Array, target_bars: Array | None, level: float, ax: Any) -> Any:
    readings, scatter = sample.posterior.readings, sample.model.scatter
    x = filled(sample.X if readings is None else readings.X)[:, 0]
    bars = None if readings is None else np.sqrt(readings.variances[shown, 0])
    if readings is None and sample.spec.is_linear:  # how far the discount lets a row move
        reach = sample.regularizer_at(np.ones(1), np.ones(len(sample)))[0]
        bars = np.where(np.isfinite(reach), reach, 0)[shown]
    _points(ax, x[shown], sample.y[shown], bars, target_bars)
    known = sample.X if np.isnan(x).all() else x
    grid = np.linspace(np.nanmin(known), np.nanmax(known), 200)[:, None]
    fit = sample.model.scores_at(grid)[:, 0]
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
