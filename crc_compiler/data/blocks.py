"""A dataset as the blocks of rows that a pass reads, in memory or in Dask chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data import inputs
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.rows import Block, DaskRows, Ranked, Rows
from crc_compiler.errors import DataError
from crc_compiler.language.checked import CheckedSpec

STAND_INS = 64
# It takes a chunk's features, its per-row values and the number of its first row.
ChunkWork = Callable[[Any, dict[str, Array], int], Array]


class Labelled(NamedTuple):
    rows: Rows  # their `offset` is a regression's target
    classes: Array | None
    totals: Array  # each class's weight


def as_rows(
    spec: CheckedSpec, dataset: Dataset, in_chunks: Mapping[str, Any], classes: Array | None
) -> Labelled:
    """`in_chunks` holds the per-row values that go with Dask rows, and `classes` those of an earlier fit."""
    own = dataset.of_measurement if spec.measured else {}
    if dataset.is_distributed:
        return _in_chunks(spec, dataset, {**in_chunks, **own})
    y = inputs.read_target(dataset.y, spec.regression)
    if classes is None and not spec.regression:
        classes = inputs.sorted_labels(y)
    label = np.zeros(len(y), dtype=np.intp) if classes is None else class_positions(y, classes)
    block = _block(dataset.X, y, label, inputs.read_weights(dataset.weights, len(y)), 0, spec.regression, own)
    return Labelled(
        Rows(block), classes, np.bincount(label, block.weight, 1 if classes is None else len(classes))
    )


def class_positions(y: Array, classes: Array) -> Array:
    """Each label's place among the sorted classes."""
    is_known = np.isin(y, classes)
    if not is_known.all():
        raise DataError(
            f"y holds {y[~is_known].tolist()[0]!r}, but the model's classes are {classes.tolist()}"
        )
    return np.searchsorted(classes, y)


def _block(
    X: Any, y: Array, label: Array, weights: Array, first: int, regression: bool, own: dict[str, Array]
) -> Block:
    count = X.shape[0]
    offset = y if regression else np.zeros(count)
    return Block(X, np.ones(count), offset, weights, label, np.arange(first, first + count), own)


def _by_row(names: list[str], values: tuple[Any, ...]) -> dict[str, Array]:
    """A chunk's per-row values, each with at least one axis after that of the rows."""
    arrays = (
        np.asarray(value, dtype=float).reshape(len(value), *value.shape[1:] or (1,)) for value in values
    )
    return dict(zip(names, arrays, strict=True))


def _first_rows_of(X: Any) -> Any:
    """The number of each chunk's first row, in chunks of its own."""
    import dask.array as da

    return da.from_array(np.cumsum((0, *X.chunks[0][:-1])), chunks=1)


def _in_chunks(spec: CheckedSpec, dataset: Dataset, own: Mapping[str, Any]) -> Labelled:
    """This reads the targets and weights once, and the features not at all."""
    import dask
    import dask.array as da

    X, y, weights, regression = dataset.X, dataset.y, dataset.weights, spec.regression

    def by_chunk(work: Callable[..., Any], *columns: Any) -> list[Any]:
        """One task for each chunk, given its first row's number, fused with the tasks that read it."""
        columns = (_first_rows_of(X), *columns)
        axes = [tuple(range(column.ndim)) for column in columns]
        pairs = (part for pair in zip(columns, axes, strict=True) for part in pair)
        meta = np.empty((0,) * len(max(axes)))
        return list(da.blockwise(work, max(axes), *pairs, align_arrays=False, meta=meta).to_delayed().ravel())

    if not X.shape[0]:
        raise DataError("X has no rows; check the data's source and filters")
    if np.isscalar(weights := 1.0 if weights is None else weights):
        weights = da.full(X.shape[:1], weights, chunks=X.chunks[:1])
    y = inputs.aligned(y if inputs.is_dask(y) else inputs.read_target(y, regression), X, "y", not regression)
    weights = inputs.aligned(weights, X, "sample_weight")
    totals: Counter[Any] = Counter()
    parts = dask.compute(*by_chunk(partial(_class_totals, regression), y, weights))
    for labels, sums in parts:
        totals.update(dict(zip(labels, sums, strict=True)))
    # Repeats keep scikit-learn from taking a few distinct labels for a regression's targets.
    found = inputs.sorted_labels(np.concatenate([labels for labels, _ in parts] * 3))
    classes = None if regression else found
    columns = [inputs.aligned(value, X, f"'{name}'") for name, value in own.items()]
    read = partial(_chunk, classes, dataset.features.names, "x" in spec.measured, list(own))
    rows = DaskRows(by_chunk(read, X, y, weights, *columns), *X.shape)
    return Labelled(rows, classes, np.array([totals[label] for label in found]))


def _class_totals(regression: bool, first: Array, y: Any, weights: Any) -> tuple[Array, Array]:
    y = inputs.read_target(y, regression, first.item())
    if regression:
        labels, label = np.zeros(1, dtype=int), np.zeros(len(y), dtype=np.intp)
    else:
        labels = inputs.sorted_labels(y) if len(y) else y
        label = np.searchsorted(labels, y)
    return labels, np.bincount(label, inputs.read_weights(weights, len(y), first.item()), len(labels))


def _chunk(
    classes: Array | None,
    names: Any,
    gaps: bool,
    own: list[str],
    first: Array,
    X: Any,
    y: Any,
    weights: Any,
    *values: Any,
) -> Block:
    inputs.require_finite(X, names, first.item(), gaps)
    y, weights = inputs.read_target(y, classes is None), inputs.read_weights(weights, len(y))
    label = np.zeros(len(y), dtype=np.intp) if classes is None else np.searchsorted(classes, y)
    return _block(X, y, label, weights, first.item(), classes is None, _by_row(own, values))


def map_chunks(dataset: Dataset, own: Mapping[str, Any], work: ChunkWork, width: int, gaps: bool) -> Any:
    """A lazy array of so many columns, from `work` on each chunk. `own` is aligned with the rows."""
    import dask.array as da

    X = dataset.X
    arguments = [_first_rows_of(X), (0,), X, (0, 1)]
    for k, value in enumerate(own.values(), 1):
        arguments += [value, (0, 2 * k, 2 * k + 1)[: value.ndim]]
    return da.blockwise(
        partial(_on_chunk, work, dataset.features.names, gaps, list(own)), (0, 1), *arguments,
        align_arrays=False, concatenate=True, adjust_chunks={0: X.chunks[0], 1: width}, meta=np.zeros((0, 0)),
    )  # fmt: skip


def _on_chunk(
    work: ChunkWork, names: Any, gaps: bool, own: list[str], first: Array, X: Any, *values: Any
) -> Array:
    inputs.require_finite(X, names, first.item(), gaps)
    return work(X, _by_row(own, values), first.item())


def first_rows(rows: Rows, of_block: Callable[[Block], Array]) -> Array:
    """Some value of the first rows, which stands in for that of all rows on Dask."""
    return _repeated(of_block(rows.total(_first_rows).rows), STAND_INS)


def _first_rows(block: Block) -> Ranked:
    return Ranked.of(block, block.index, STAND_INS)


def _repeated(rows: Array, count: int) -> Array:
    return rows[np.arange(count) % len(rows)]


def stand_ins(rows: Rows, names: list[str]) -> dict[str, Array]:
    """For each per-row value on Dask: a few rows and its extremes, which are enough to derive with."""

    def work(block: Block) -> tuple[Ranked, list[dict[str, Any]]]:
        own = {name: block.values[name] for name in names}
        ends = {name: [v.min(axis=0), v.max(axis=0)] if v.ndim == 2 else v[:1] for name, v in own.items()}
        return _first_rows(block), [ends]

    first, ends = rows.total(work)
    found = {}
    for name in names:
        some = first.rows.values[name]
        seen = np.concatenate([part[name] for part in ends])
        extremes = [seen.min(axis=0), seen.max(axis=0)] if some.ndim == 2 else _repeated(seen, 2)
        found[name] = np.concatenate([_repeated(some, STAND_INS - 2), extremes])
    return found
