"""Splitting a dataset into folds, and giving each side the form that a spec takes."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from crc_compiler.arrays import Array
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.inputs import Features
from crc_compiler.data.per_row import given_values, row_values
from crc_compiler.errors import DataError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.measurement.errors_of_rows import SIDES, StatedLimits
from crc_compiler.training.measurement.variances import Given
from crc_compiler.training.plan import Plan

D = TypeVar("D", bound=Dataset)
Fold = tuple[Array, Array]  # the rows that are kept for training, and those that are held out


def with_row_values(spec: CheckedSpec, dataset: Dataset, options: FitOptions) -> Dataset:
    """With those of the options' values that have an entry for each row, so that folds split them."""
    given = given_values(spec, options.values, dataset.per_row, dataset.features)
    return replace(dataset, per_row=dataset.per_row | row_values(spec, given, len(dataset)))


def with_target_limits(spec: CheckedSpec, dataset: D, options: FitOptions) -> D:
    """With the targets that the spec flags among its `limits`, so that every model's score heeds them."""
    if dataset.is_distributed or not spec.clauses.get("y", {}).keys() & SIDES:
        return dataset
    plan = Plan.of(spec, dataset, options)
    given = Given(plan.given, frozenset(dataset.per_row), {}, dataset.features, plan.fields)
    stated = StatedLimits.bind(spec, "y", dataset.X, given)
    sides = stated.of(dataset.X, dataset.of_measurement, np.arange(len(dataset)))
    return replace(dataset, limits=dataset.limits | {"y": sides}) if np.any(sides) else dataset


def most_folds(dataset: Dataset, by_class: bool, among: Array | None = None) -> tuple[int, str]:
    """How many folds these rows allow, and what runs short."""
    rows = _counted(dataset, among)
    sizes = [(len(rows), "rows")]
    if dataset.groups is not None:
        sizes.append((len(set(dataset.groups[rows])), "groups"))
    if by_class:
        counts = np.unique(dataset.y[rows], return_counts=True)[1]
        sizes.append((int(min(counts, default=0)), "rows in the smallest class"))
    return min(sizes, key=lambda size: size[0])


def folds_of(
    dataset: Dataset, count: int, seed: int, by_class: bool, among: Array | None = None
) -> list[Fold]:
    """Shuffled folds that keep groups whole and classes in proportion, without the rows of weight 0."""
    most, what = most_folds(dataset, by_class, among)
    if most < count:
        fix = "lower --cv" if most > 1 else "that is too few to hold any out"
        where = "the table" if among is None else "a training fold"
        raise DataError(f"{count} folds need {count} {what}, and {where} has {most}; {fix}")
    rows = _counted(dataset, among)
    strata = dataset.y[rows]
    if dataset.risk_groups is not None:  # each fold should have its share of every group
        parts = [dataset.risk_groups[rows], *[strata] * by_class]
        finer = pd.MultiIndex.from_arrays(parts).factorize()[0]
        if np.bincount(finer).min() >= count:
            strata, by_class = finer, True
    if dataset.groups is None:
        groups, kind = None, StratifiedKFold if by_class else KFold
    else:
        groups, kind = dataset.groups[rows], StratifiedGroupKFold if by_class else GroupKFold
    splitter = kind(count, shuffle=True, random_state=seed % 2**32)
    return [(rows[kept], rows[held]) for kept, held in splitter.split(rows, strata, groups)]


def _counted(dataset: Dataset, among: Array | None) -> Array:
    rows = np.arange(len(dataset)) if among is None else among
    return rows if dataset.weights is None else rows[dataset.weights[rows] > 0]


def side_of(spec: CheckedSpec, dataset: Dataset, rows: Array, kept: Array) -> Dataset:
    """These rows, for a model that is trained on those `kept`. A kernel matrix keeps only their columns."""
    side = dataset[rows]
    return replace(side, X=side.X[:, kept], features=Features(len(kept))) if spec.is_precomputed else side


def imputed(spec: CheckedSpec, dataset: Dataset, training: Dataset) -> Dataset:
    """Without `measured x`, each gap gets its column's mean in training, or 0 if there is none."""
    if "x" in spec.measured or not dataset.has_gaps:
        return dataset
    return replace(dataset, X=np.where(np.isnan(dataset.X), column_means(training), dataset.X))


def column_means(dataset: Dataset) -> Array:
    """Over the values that are there."""
    return np.ma.filled(np.ma.average(np.ma.masked_invalid(dataset.X), axis=0, weights=dataset.weights), 0)
