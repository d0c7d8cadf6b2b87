"""The report: one HTML page that needs no network and runs no script."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from crc_compiler.analysis import plots
from crc_compiler.analysis.fit_plot import MOST_POINTS, plot_fit
from crc_compiler.analysis.guarantees import guarantee
from crc_compiler.analysis.sample import Sample
from crc_compiler.analysis.sensitivity import Training, influential_rows, read_ids
from crc_compiler.analysis.stressing import stress
from crc_compiler.analysis.typesetting import highlighted, mathml, sentence
from crc_compiler.errors import CRCError, CRCWarning, DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.files import StrPath, check_writable, replacing
from crc_compiler.solvers.rows import moments

_DISTURBED_ENTRIES = 2e7  # a simulation draws about this many numbers, with 10 to 100 draws a row
_MOST_COEFFICIENTS = 500


@dataclass
class Part:
    title: str
    lead: str
    figures: list[tuple[str, str]] = field(default_factory=list)  # (description, SVG in base 64)
    table: list[list[str]] = field(default_factory=list)  # the first row is the head
    notes: list[str] = field(default_factory=list)

    def draw(self, description: str, plot: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        # The browser sets the text, since it has letters for every script.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crc", "text.usetex": False}):
            figure, stream = Figure(figsize=(4.8, 3.4), layout="constrained"), io.BytesIO()
            plot(*arguments, ax=figure.subplots(), **options)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")
                figure.savefig(stream, format="svg", metadata={"Date": None})
        self.figures.append((description, base64.b64encode(stream.getvalue()).decode()))


@contextmanager
def _part(parts: list[Part], title: str, lead: str) -> Iterator[Part]:
    """What does not apply to this model is said on the page, as are warnings."""
    parts.append(part := Part(title, lead))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CRCWarning)
        try:
            yield part
        except CRCError as error:
            part.notes.append(f"Not shown: {error}.")
    part.notes += dict.fromkeys(f"Warning: {warning.message}." for warning in caught)


def report(
    model: Any, X: Any, y: Any, path: StrPath, explanation: Any, ids: Any = None, sample_weight: Any = None,
    *, feature_names: Any = None, noise: Any = None, **per_row: Any,
) -> None:  # fmt: skip
    """Write the page for a fitted model and its training rows; `explanation` comes from `Spec.explain`.

    On other rows, the page goes without the plain model and the influence.
    """
    import jinja2

    check_writable(path)
    if y is None:
        raise DataError("a report needs the rows' targets; pass y")
    sample = Sample.read(model, X, y, sample_weight, per_row)
    names, ids = plots.names_of(model, feature_names), read_ids(ids, len(sample))
    plan = Fitted(model).plan(X, y, sample_weight, per_row) if hasattr(model, "coef_") else None
    hedged, values = sample.spec.fear.term != 0, sample.values
    parts: list[Part] = []

    with _part(parts, "Fit", "The model among these rows. Its own training rows flatter it.") as part:
        target = (getattr(model, "layout_", {}).get("target") or getattr(y, "name", None)) or "target"
        part.draw("The fit", plot_fit, model, X, y, feature_names=names, target_name=target, **per_row)
        if sample.fitted.regression and len(sample) > MOST_POINTS:
            part.notes.append(f"The picture shows {MOST_POINTS:,} of {len(sample):,} rows, evenly spread.")

    if hedged:
        lead = "How much each disturbance is discounted, and the room that each row must leave for the rest."
        with _part(parts, "Discount and regularizer", lead) as part:
            part.draw("The discount", plots.plot_discount, model, X, y, **per_row)
            part.draw("The regularizer", plots.plot_regularizer, model, X, y, **per_row)
            if any(len(value) > 1 for value in values.values()):
                part.notes.append("Rows have their own values; these are the first row's.")

    if plan:
        with _part(parts, "Coefficients", "The features that move the score most come first.") as part:
            spread, coef = np.sqrt(moments(plan.rows)[2]), np.atleast_2d(model.coef_)
            part.draw(
                "The largest coefficients", plots.plot_coefficients, model, feature_names=names, spread=spread
            )
            order = np.argsort(-np.abs(coef * spread).max(axis=0), kind="stable")[:_MOST_COEFFICIENTS]
            part.table = [["feature", *(map(str, model.classes_) if len(coef) > 1 else ["coefficient"])]]
            part.table += [[names[j], *map(_number, coef[:, j])] for j in order]
            part.table += [["(intercept)", *map(_number, np.atleast_1d(model.intercept_))]]
            part.notes += [f"The table shows {len(order)} of {len(names):,} features."] * (
                len(order) < len(names)
            )

    if hedged or noise is not None or sample.spec.law or not sample.spec.measured:
        _under_noise(parts, sample, (X, y, sample_weight), noise, per_row)

    lead = "The root mean square change in the scores, per share of a row's weight that is taken away."
    with _part(parts, "Most influential rows", lead) as part:
        head = influential_rows(model, X, y, ids, sample_weight, **per_row).head(15)
        if head["influence"].any():  # otherwise a warning says why, and nothing is shown
            part.draw("The most influential rows", plots.plot_influence, head)
        part.table = [
            list(head),
            *([*map(str, row[:-1]), _number(row[-1])] for row in head.itertuples(index=False)),
        ]
        part.notes.append(
            "Rows count from 0. This is a derivative: deleting a whole row may do less or more."
        )

    facts = {
        "rows": f"{len(sample):,}",
        "features": f"{len(names):,}",
        "objective": _number(model.objective_),
    }
    facts |= {"gap": f"{model.gap_:.1e}"}
    facts |= {"scatter": _number(model.scatter_)} if hasattr(model, "scatter_") else {}
    scalars = (name for name in sample.spec.parameters if name in values and values[name].size == 1)
    template = jinja2.Template(
        Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8"),
        autoescape=True,
        trim_blocks=True,
    )
    page = template.render(
        kind="regressor" if Fitted(model).regression else "classifier",
        facts=[*facts.items(), *((name, _number(values[name].item())) for name in scalars)],
        spec=highlighted(sample.spec.text),
        parts=parts,
        sections=explanation.sections,
        math=mathml,
        sentence=sentence,
    )
    with replacing(path) as stream:
        stream.write(page.encode("utf-8", "replace"))


def _under_noise(
    parts: list[Part], sample: Sample, rows: tuple[Any, Any, Any], noise: Any, per_row: dict[str, Any]
) -> None:
    """The guarantee and the stress test."""
    model, hedged, options = sample.model, sample.spec.fear.term != 0, {"noise": noise, **per_row}
    draws = int(np.clip(_DISTURBED_ENTRIES / (len(sample) * model.n_features_in_), 10, 100))
    lead = "A violation is how far noise pushes a row's score past the room that the fit left for it."
    with _part(parts, "Guarantee", lead) as part:
        bounds = guarantee(model, *rows, **options)
        part.draw("Bounds on each size of violation", plots.plot_guarantee, bounds, draws=draws)
        part.table, part.notes = _summary(bounds, sample.weight), list(bounds.notes)

    with _part(
        parts, "Stress test", f"Each row is disturbed {draws} times, at each scale of the noise."
    ) as part:
        results = {"this model": (own := stress(model, *rows, draws=draws, **options))}
        part.notes.append(f"The noise is {own.noise}. Rows that a model was fitted on flatter it.")
        if own.tolerance is not None:
            part.notes.append(
                f"A prediction within {_number(own.tolerance)} of its target counts as correct."
            )
        try:
            if hedged:
                plain = Fitted(model).without_discount(Training.of(model, *rows, per_row).plan)
                results["plain model"] = stress(plain, *rows, draws=draws, **options)
        except CRCError as error:
            part.notes.append(f"The plain model is not shown: {error}.")
        part.draw("Error against the scale of the noise", plots.plot_stress, results)
        part.draw("Percentile performance", plots.plot_percentiles, results)


def _summary(bounds: Any, weight: np.ndarray) -> list[list[str]]:
    def mean(values: np.ndarray) -> float:
        return float(np.average(values[weight > 0], weights=weight[weight > 0]))

    table = [["", "Gaussian", "any noise"]]
    if bounds.confidence is None:
        widths = (mean(np.diff(both)[:, 0]) for both in (bounds.interval, bounds.interval_any))
        return [*table, ["mean width of the 95% interval", *map(_number, widths)]]
    both = (bounds.confidence, bounds.confidence_any)
    table.append(["mean chance of keeping the label", *(f"{mean(c):.1%}" for c in both)])
    return table + [
        [f"rows at least {level:.0%} sure to keep it", *(f"{mean(c >= level):.1%}" for c in both)]
        for level in (0.75, 0.9, 0.99)
    ]


def _number(value: float) -> str:
    return f"{value + 0.0:.4g}"
