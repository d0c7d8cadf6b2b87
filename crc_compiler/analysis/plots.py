"""Pictures of the evidence. Each function draws on the given axes, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crc_compiler.analysis.guarantees import Guarantee, derived_chain
from crc_compiler.analysis.sample import Sample
from crc_compiler.analysis.stressing import Stress
from crc_compiler.data.order import by_feature
from crc_compiler.errors import CRCError, DataError
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.fitted import FittedModel

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#6b7280"
_MOST_BARS = 15


def axes(ax: Any, xlabel: str, ylabel: str) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Any) -> Any:
    for label in ax.legend(frameon=False, fontsize="small").get_texts():
        label.set_parse_math(False)
    return ax


def label_text(label: Any) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(label))
    return text if len(text) <= 24 else text[:23] + "…"


def _bars(ax: Any, labels: Sequence[Any], lengths: Array, names: Sequence[Any] = ()) -> Any:
    """One group of bars for each label, and one bar in it for each row of `lengths`."""
    places, height = np.arange(len(labels)), 0.8 / len(lengths)
    for k, own in enumerate(lengths):
        name = {"label": f" {names[k]}"} if len(lengths) > 1 else {"color": BLUE}
        ax.barh(places - 0.4 + (k + 0.5) * height, own, height, **name)
    ax.set_yticks(places, [label_text(label) for label in labels], parse_math=False)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return legend(ax) if len(lengths) > 1 else ax


def _along_weights(model: Any, X: Any, y: Any, per_row: dict[str, Any]) -> tuple[Any, Any, Array]:
    """The chain and an evaluator for the first row, and the direction of w."""
    sample = Sample.read(model, X, y, None, per_row)
    if sample.spec.in_feature_space and not sample.spec.is_linear:
        raise CRCError(
            f"the discount reads {sample.spec.in_feature_space[0]} in feature space, which has no picture"
        )
    bound = derived_chain(sample)
    w = np.zeros(sample.model.features.count) if sample.model.coef is None else sample.coef[0]
    w = w if w.any() else np.eye(1, len(w))[0]
    return bound.derived, bound.evaluator().row(0), w


def _ray(ax: Any, function: Any, evaluator: Any, direction: Array) -> Any:
    """The function up to twice this direction, with the stretch where it is infinite shaded."""
    steps = np.linspace(0, 2, 201 if function.has_formula else 21)
    with blaming_values():
        values = evaluator.value(function.term, {function.x: steps[:, None] * direction})[:, 0] + 0 * steps
    lengths, finite = steps * np.linalg.norm(direction), np.isfinite(values)
    ax.plot(lengths[finite], values[finite], color=BLUE, linewidth=2)
    if not finite.all():
        ax.axvspan(
            lengths[finite].max(initial=0), lengths[-1], color=GREY, alpha=0.15, lw=0, label="infinite"
        )
    ax.set_xlim(0, lengths[-1])
    return ax


def plot_regularizer(model: Any, X: Any, y: Any = None, ax: Any = None, **per_row: Any) -> Any:
    """Draw g along the fitted w (with a nonlinear kernel, the first feature), with the first row's values.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
        With more than two classes, w is that of the first.
    X, y, **per_row
        The rows, as for `fit`. Without y, each row has its predicted label.
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DataError
        If the model is not fitted, or the rows or their values are faulty.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_regularizer
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> plot_regularizer(model, [[1]], ax=Figure().subplots()).get_xlabel()
    'length of s, along w'
    """
    chain, evaluator, w = _along_weights(model, X, y, per_row)
    direction = "w" if np.any(getattr(model, "coef_", 0)) else "the first feature"
    ax = _ray(
        axes(ax, f"length of s, along {direction}", "regularizer g(s)"), chain.regularizer, evaluator, w
    )
    if direction == "w":
        ax.axvline(np.linalg.norm(w), color=ORANGE, linestyle="--", label="fitted w")
    return legend(ax) if ax.get_legend_handles_labels()[0] else ax


def plot_discount(model: Any, X: Any, y: Any = None, ax: Any = None, **per_row: Any) -> Any:
    """Draw f along the disturbance that is worst for the fitted w, with the first row's values.

    Parameters
    ----------
    model, X, y, **per_row
        As for `plot_regularizer`.
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DataError
        If the model is not fitted, or the rows or their values are faulty.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_discount
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> plot_discount(model, [[1]], ax=Figure().subplots()).get_ylabel()
    'discount f(δ)'
    """
    chain, evaluator, w = _along_weights(model, X, y, per_row)
    g = chain.regularizer
    # Where g is flat the worst disturbance is 0, so look further out for a direction.
    values, slopes = evaluator.gradient(g.term, {g.x: 4.0 ** np.arange(8)[:, None] * w}, g.x)
    usable = np.flatnonzero(np.isfinite(values[:, 0] + slopes.sum(axis=1)) & slopes.any(axis=1))
    worst = slopes[usable[0]] if len(usable) else w / (w @ w)
    ax = _ray(
        axes(ax, "length of δ, along the worst direction", "discount f(δ)"), chain.discount, evaluator, worst
    )
    if len(usable) and usable[0] == 0 and hasattr(model, "coef_"):
        ax.axvline(np.linalg.norm(worst), color=ORANGE, linestyle="--", label="worst δ")
    return legend(ax) if ax.get_legend_handles_labels()[0] else ax


def plot_coefficients(model: Any, ax: Any = None, feature_names: Any = None, spread: Any = None) -> Any:
    """Draw the largest coefficients as bars, for at most 15 features.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.
    feature_names : list of str, default=None
        By default the names that the fit saw, or else x0, x1 and so on.
    spread : array of shape (n_features,), default=None
        Each feature's standard deviation, by which its coefficient is multiplied.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    CRCError
        If the model has a nonlinear kernel.
    DataError
        If the model is not fitted, or `feature_names` or `spread` has the wrong length.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_coefficients
    >>> model = crc.CRCClassifier().fit([[-1, -2], [1, 2]], [0, 1])
    >>> ax = plot_coefficients(model, Figure().subplots(), feature_names=["age", "mass"])
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['mass', 'age']
    """
    model = fitted_model(model)
    if model.coef is None:
        raise CRCError("a kernel model has no coefficients by feature")
    if spread is not None and np.shape(spread) not in ((), (model.features.count,)):
        raise DataError(f"spread must hold one number for each of the {model.features.count} features")
    coef = model.coef * (
        1 if spread is None else np.asarray(by_feature(spread, model.features.labels, "spread"))
    )
    names = names_of(model, feature_names)
    largest = np.argsort(-np.abs(coef).max(axis=0), kind="stable")[:_MOST_BARS]
    ax = axes(ax, "coefficient" if spread is None else "coefficient × standard deviation", "")
    ax.axvline(0, color=GREY, linewidth=0.8)
    return _bars(
        ax, [names[j] for j in largest], coef[:, largest], model.class_names if len(coef) > 1 else ()
    )


def names_of(model: FittedModel, given: Any) -> list[str]:
    count = model.features.count
    names = model.features.names if given is None else given
    if names is None:
        return [f"x{j}" for j in range(count)]
    if len(names) != count:
        raise DataError(f"feature_names must name all {count} features, but has {len(names)} entries")
    return [str(name) for name in names]


def plot_guarantee(result: Guarantee, ax: Any = None, draws: int = 100) -> Any:
    """Draw the bounds on each size of violation, and its simulated frequency.

    Parameters
    ----------
    result : Guarantee
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.
    draws : int, default=100
        The number of disturbances for each row.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    DataError
        If `draws` is not a positive whole number.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import guarantee, plot_guarantee
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> plot_guarantee(guarantee(model, [[1]], noise=0.25), Figure().subplots()).get_xlabel()
    'size of violation s'
    """
    ax = axes(ax, "size of violation s", "chance of a violation ≤ s")
    ax.plot(
        result.sizes, result.simulate(draws), ".", color="black", markersize=4, label="simulated", zorder=3
    )
    for curve, color, style, label in (
        (result.fitted_bound, BLUE, "-", "Gaussian, with the fitted w"),
        (result.bound, BLUE, "--", "Gaussian, before training"),
        (result.fitted_bound_any, ORANGE, "-", "any noise, with the fitted w"),
        (result.bound_any, ORANGE, "--", "any noise, before training"),
    ):
        if curve is not None:
            ax.plot(result.sizes, curve, style, color=color, label=label)
    ax.set_ylim(0, 1.03)
    return legend(ax)


def _named(results: Stress | Mapping[str, Stress]) -> Mapping[str, Stress]:
    return {"model": results} if isinstance(results, Stress) else results


def plot_stress(results: Stress | Mapping[str, Stress], ax: Any = None) -> Any:
    """Draw the error against the scale of the noise, ± two standard errors.

    Parameters
    ----------
    results : Stress or mapping of str to Stress
        One result, or several by name.
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_stress, stress
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> plot_stress(stress(model, [[1]], [1], noise=0.25), Figure().subplots()).get_ylabel()
    'error rate'
    """
    ax = axes(ax, "scale of the noise", "")
    for name, result in _named(results).items():
        (line,) = ax.plot(result.scales, result.error, "o-", markersize=4, label=f" {name}")
        band = (result.error + k * result.standard_error for k in (-2, 2))
        ax.fill_between(result.scales, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set_ylabel(result.measure)
    return legend(ax)


def plot_percentiles(results: Stress | Mapping[str, Stress], ax: Any = None) -> Any:
    """Draw the paper's percentile performance: the share of rows whose `correct` reaches each threshold.

    Parameters
    ----------
    results : Stress or mapping of str to Stress
        One result, or several by name.
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import plot_percentiles, stress
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> plot_percentiles(stress(model, [[1]], [1], noise=0.25), Figure().subplots()).get_xlabel()
    'confidence threshold'
    """
    ax = axes(ax, "confidence threshold", "share of rows that reach it")
    for name, result in _named(results).items():
        ax.plot(result.thresholds, result.percentile, "o-", markersize=4, label=f" {name}")
    return legend(ax)


def plot_influence(table: Any, ax: Any = None) -> Any:
    """Draw the most influential rows as bars.

    Parameters
    ----------
    table : pandas.DataFrame
        What `influential_rows` returns. Its first 15 rows are drawn.
    ax : matplotlib.axes.Axes, default=None
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import pandas as pd
    >>> from matplotlib.figure import Figure
    >>> from crc_compiler.analysis import plot_influence
    >>> table = pd.DataFrame({"row": [3, 2], "influence": [0.5, 0.44]})
    >>> [label.get_text() for label in plot_influence(table, Figure().subplots()).get_yticklabels()]
    ['row 3', 'row 2']
    """
    head = table.head(_MOST_BARS)
    labels = head["id"] if "id" in head else [f"row {row}" for row in head["row"]]
    return _bars(
        axes(ax, "influence on the scores", ""),
        list(labels),
        head["influence"].to_numpy()[None],
    )
