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
from crc_compiler.estimators.attributes import attributes_of
from crc_compiler.files import StrPath, replacing
from crc_compiler.training.fitted import FittedModel

FORMAT = 3


def save_model(model: FittedModel, path: StrPath) -> None:
    if not is_whole(model):
        raise DataError("this model was changed after its fit, so it could not be loaded again; fit it anew")
    spec, gram, options = model.spec, model.gram, dict(vars(model.options))
    values = options.pop("values")
    if spec.regression:
        del options["class_weight"]
    parts = {
        "parameters": {"spec": spec.text, **options, **dict.fromkeys(spec.parameters), **values},
        "fitted": attributes_of(model),
        "kernel": gram and [gram.name, gram.arguments, gram.scaling],
        "measurement": model.measurement and asdict(model.measurement),
    }
    arrays: list[np.ndarray] = []
    document = {"format": FORMAT, "kind": "regressor" if spec.regression else "classifier"}
    document |= {name: _encode(part, arrays) for name, part in parts.items()}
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


def is_whole(model: FittedModel) -> bool:
    """The parts must fit together, or a damaged file could predict without complaint."""
    spec, classes, features = model.spec, model.classes, model.features
    if spec.regression != (classes is None):
        return False
    outputs = 1 if classes is None or len(classes) == 2 else len(classes)
    facts = [
        model.intercept.shape == (outputs,),
        _are_finite(model.intercept),
        classes is None or len(set(classes.tolist())) == len(classes) > 1,
        features.names is None or len(features.names) == features.count,
        features.names is None or all(isinstance(name, str) for name in features.names),
        all(isinstance(label, str | int | float | np.number) for label in features.numbered),
        isinstance(model.objective, float) and isinstance(model.gap, float),
        all(isinstance(value, np.ndarray) for value in model.statistics.values()),
        set(model.given_by_row) <= set(spec.parameters),
        isinstance(model.layout, dict | None),
        model.row_weights is None or _are_finite(model.row_weights),
        _is_measurement_whole(model) if spec.measured else model.measurement is None,
    ]
    if not spec.is_linear:
        return all(facts) and _is_expansion_whole(model, outputs)
    if model.coef is None or model.gram is not None:
        return False
    return all(facts) and model.coef.shape == (outputs, features.count) and _are_finite(model.coef)


def _are_finite(*parts: Any) -> bool:
    stored = (np.asarray(part.data if sparse.issparse(part) else part) for part in parts)
    return all(part.dtype == float and np.isfinite(part).all() for part in stored)


def _is_expansion_whole(model: FittedModel, outputs: int) -> bool:
    kernel, expansion, gram, width = model.spec.kernel, model.expansion, model.gram, model.features.count
    if not (kernel and expansion and gram) or model.coef is not None:
        return False
    support = expansion.support
    facts = [
        gram.name == kernel.name and gram.arguments.keys() == kernel.arguments.keys(),
        expansion.coefficients.shape == (outputs, len(support)),
        _are_finite(expansion.coefficients, expansion.vectors, *(gram.scaling or ())),
    ]
    if not all(facts):
        return False
    if model.spec.is_precomputed:
        return bool(support.dtype.kind == "i" and 0 <= min(support) <= max(support) < width)
    with np.errstate(all="ignore"):
        return bool(model.scores_at(sparse.csr_array((1, width))).shape == (1, outputs))


def _is_measurement_whole(model: FittedModel) -> bool:
    spec, width = model.spec, model.features.count
    if (measurement := model.measurement) is None:
        return False
    population, scatter = measurement.population, measurement.scatter
    shaped: list[Any] = [(value, np.shape(value)) for value in measurement.statistics.values()]
    sizes = []
    for component in population.components if population else ():
        shaped += [(component.mean, (width,)), (component.covariance, (width, width))]
    for subject, pooling in measurement.pooling.items():
        shape = (width if subject == "x" else 1,)
        shaped += [(pooling.variances, shape), (pooling.with_zeros, shape)]
        sizes.append(np.min(pooling.variances))
    optional = [
        (measurement.correlations, (width + 1, width + 1)),
        (measurement.expanded_at, (len(model.intercept), width + 1)),
        (measurement.gap_offsets, (len(model.intercept), width + 1)),
        (scatter and scatter.weighting.tilt, (width,)),
    ]
    shaped += [(part, shape) for part, shape in optional if part is not None]
    if scatter:
        shaped += [(scatter.weighting.w, (width,)), (scatter.weighting.b, ())]
        sizes += [scatter.variance, scatter.weighting.variance, scatter.weighting.typical]
    for forecast in filter(None, [scatter.forecast, scatter.forecast_by_counts] if scatter else []):
        shaped += [(forecast.centre, (width,)), (forecast.root, (width, forecast.root.shape[1]))]
        sizes += [forecast.variance, forecast.freedom - 1, forecast.at_centre]
    return (
        (population is not None) == ("x" in spec.measured)
        and (scatter is not None) == spec.has_scatter
        and set(measurement.needs) <= set(spec.parameters)
        and measurement.pooling.keys() <= {"x", "y"}
        and isinstance(measurement.standardised, bool)
        and all(np.shape(part) == shape and np.isfinite(part).all() for part, shape in shaped)
        and all(0 <= size < np.inf for size in sizes)
        and (population is None or population.is_valid)
    )
