"""A fitted model's report, with its derivation."""

from __future__ import annotations

from typing import Any

from crc_compiler.analysis.report.page import Choices, write_page
from crc_compiler.analysis.sample import Sample
from crc_compiler.errors import DataError
from crc_compiler.files import StrPath, check_writable


def write_report(
    model: Any, X: Any, y: Any, path: StrPath, ids: Any = None, sample_weight: Any = None,
    feature_names: Any = None, *, noise: Any = None, groups: Any = None, **per_row: Any,
) -> None:  # fmt: skip
    """Write one HTML page on a fitted model: its held-out score, formula, evidence and derivation.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        As they were given to `fit`; the score is then cross-validated. Other rows are scored as they are,
        and the page goes without the plain model and the influence.
    path : str or path
    ids : array of shape (n_samples,), optional
        Names for the influential rows.
    feature_names : list of str, optional
    noise : str, float or array, optional
        It replaces the spec's law, as in `stress`.
    groups : array of shape (n_samples,), optional
        Rows of one group stay in one fold.

    Raises
    ------
    DataError
        If the model is not fitted, the rows or an option are faulty, or the file cannot be written.

    Examples
    --------
    >>> from pathlib import Path
    >>> import crc_compiler as crc
    >>> from crc_compiler.api.evidence import write_report
    >>> X, y = [[0], [1], [3], [4]], ["low", "low", "high", "high"]
    >>> write_report(crc.CRCClassifier().fit(X, y), X, y, "report.html", feature_names=["dose"])
    >>> "(high or low) be told from dose?" in Path("report.html").read_text(encoding="utf-8")
    True
    """
    check_writable(path)
    if y is None:
        raise DataError("a report needs the rows' targets; pass y")
    sample = Sample.read(model, X, y, sample_weight, per_row, ids=ids, groups=groups)
    choices = Choices(ids, feature_names, getattr(y, "name", None), noise)
    write_page(
        sample.model, sample.dataset.with_groups(None if sample.spec.takes_groups else groups), path, choices
    )
