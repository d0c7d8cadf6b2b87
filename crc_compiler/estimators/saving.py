"""Model files: a zip archive of one JSON document and `.npy` arrays. Nothing in it is ever run."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.errors import DataError
from crc_compiler.files import StrPath, replacing

FORMAT = 3
FITTED = (
    "classes_", "coef_", "intercept_", "objective_", "gap_", "route_", "n_passes_", "n_features_in_",
    "feature_names_in_", "support_", "support_vectors_", "dual_coef_", "layout_", "_statistics",
    "_given_by_row", "scatter_", "_columns",
)  # fmt: skip


def save_model(model: Any, path: StrPath) -> None:
    arrays: list[np.ndarray] = []
    gram = model._gram
    document = {
        "format": FORMAT,
        "kind": "regressor" if model._regression else "classifier",
        "parameters": _encode(
            model.get_params() | {"spec": model._model.text, "random_state": model._seed}, arrays
        ),
        "fitted": _encode({name: vars(model)[name] for name in FITTED if name in vars(model)}, arrays),
        "kernel": _encode(gram and [gram.name, gram.arguments, gram.scaling], arrays),
        "measurement": _encode(model._measurement and asdict(model._measurement), arrays),
    }
    if not is_whole(model):
        raise DataError("this model was changed after its fit, so it could not be loaded again; fit it anew")
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.json"), json.dumps(document, indent=1))
        for i, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{i}.npy"), "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """JSON in which every object is a tagged container, so that a user's keys never clash with ours."""
    if isinstance(value, np.generic):
        return _encode(value.item(), arrays)
    if value is None or isinstance(value, str | int | float):
        return {"float": repr(value)} if isinstance(value, float) and not np.isfinite(value) else value
    if isinstance(value, Mapping):
        return {"mapping": [[_encode(key, arrays), _encode(entry, arrays)] for key, entry in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode(entry, arrays) for entry in value]
    if hasattr(value, "index") and hasattr(value, "to_numpy"):
        labels = [value.index.tolist(), value.columns.tolist() if value.ndim == 2 else None]
        return {"frame": _encode([value.to_numpy(dtype=float), *labels], arrays)}
    if sparse.issparse(value):
        table = sparse.csr_array(value)
        return {"sparse": _encode([table.data, table.indices, table.indptr, list(table.shape)], arrays)}
    array = np.asarray(value)
    if array.dtype != object:
        arrays.append(array)
        return {"array": len(arrays) - 1}
    if array.ndim != 1 or not all(isinstance(entry, str | int | float | np.generic) for entry in array):
        raise DataError(
            f"cannot save {str(value)[:60]!r} in a model file; use numbers, text, lists or arrays"
        )
    return {"objects": _encode(array.tolist(), arrays)}


def is_whole(model: Any) -> bool:
    """The parts must fit together, or a damaged file could predict without complaint."""
    spec, gram, features = model._model, model._gram, model.n_features_in_
    outputs = 1 if spec.regression or len(model.classes_) == 2 else len(model.classes_)
    weights = np.atleast_2d(model.dual_coef_ if gram else model.coef_)
    numbers = [weights, model.intercept_, *([model.support_vectors_, *(gram.scaling or ())] if gram else ())]
    stored = [part.data if sparse.issparse(part) else part for part in numbers]
    if gram and gram.name == "precomputed":
        scores = (
            model.support_.dtype.kind == "i" and 0 <= min(model.support_) <= max(model.support_) < features
        )
    else:
        with np.errstate(all="ignore"):
            scores = model._score_block(sparse.csr_array((1, features))).shape == (1, outputs)
    facts = [
        scores,
        spec.regression == model._regression,
        (gram.name if gram else "linear") == (spec.kernel.name if spec.kernel else "linear"),
        not gram or gram.arguments.keys() == spec.kernel.arguments.keys(),
        weights.shape == (outputs, len(model.support_) if gram else features),
        np.shape(model.intercept_) == (() if spec.regression else (outputs,)),
        all(np.asarray(part).dtype == float and np.isfinite(part).all() for part in stored),
        spec.regression or len(set(model.classes_.tolist())) == len(model.classes_) > 1,
        len(getattr(model, "feature_names_in_", range(features))) == features,
        all(isinstance(name, str) for name in getattr(model, "feature_names_in_", ())),
        isinstance(model.objective_, float) and isinstance(model.gap_, float),
        all(isinstance(value, np.ndarray) for value in model._statistics.values()),
        set(model._given_by_row) <= set(spec.parameters),
        all(isinstance(label, str | int | float | np.number) for label in model._columns),
        isinstance(getattr(model, "layout_", {}), dict),
        _is_measurement_whole(model) if spec.measured else model._measurement is None,
    ]
    return all(facts)


def _is_measurement_whole(model: Any) -> bool:
    spec, width = model._model, model.n_features_in_
    if (measurement := model._measurement) is None:
        return False
    population, scatter = measurement.population, measurement.scatter
    shaped = [(value, np.shape(value)) for value in measurement.statistics.values()]
    sizes = []
    if population:
        shaped += [(population.mean, (width,)), (population.covariance, (width, width))]
    if scatter:
        shaped += [(scatter.weighting.w, (width,)), (scatter.weighting.b, ())]
        sizes += [model.scatter_, scatter.variance, scatter.weighting.variance, scatter.weighting.typical]
    for forecast in filter(None, [scatter.forecast, scatter.forecast_by_counts] if scatter else []):
        shaped += [(forecast.centre, (width,)), (forecast.root, (width, forecast.root.shape[1]))]
        sizes += [forecast.variance, forecast.freedom - 1, forecast.at_centre]
    return (
        (population is not None) == ("x" in spec.measured)
        and (scatter is not None) == (spec.regression and spec.is_linear)
        and set(measurement.needs) <= set(spec.parameters)
        and all(np.shape(part) == shape and np.isfinite(part).all() for part, shape in shaped)
        and all(0 <= size < np.inf for size in sizes)
        and (population is None or population.is_valid)
    )
