"""Model files: a zip archive of one JSON document and `.npy` arrays. Nothing in it is ever run."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.errors import DataError, SpecError
from crc_compiler.estimators.base import CRCEstimator
from crc_compiler.estimators.features import Gram
from crc_compiler.estimators.models import CRCClassifier, CRCRegressor
from crc_compiler.files import StrPath, replacing

FORMAT = 1
_KINDS = {"classifier": CRCClassifier, "regressor": CRCRegressor}
_FITTED = (
    "classes_", "coef_", "intercept_", "objective_", "gap_", "route_", "n_passes_", "n_features_in_",
    "feature_names_in_", "support_", "support_vectors_", "dual_coef_", "layout_", "_statistics",
    "_given_by_row",
)  # fmt: skip


def save_model(model: CRCEstimator, path: StrPath) -> None:
    arrays: list[np.ndarray] = []
    gram = model._gram
    document = {
        "format": FORMAT,
        "kind": "regressor" if model._regression else "classifier",
        "parameters": _encode(model.get_params() | {"spec": model._model.text}, arrays),
        "fitted": _encode({name: vars(model)[name] for name in _FITTED if name in vars(model)}, arrays),
        "kernel": _encode(gram and [gram.name, gram.arguments, gram.scaling], arrays),
    }
    if not _is_whole(model):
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
    array = np.asarray(value.toarray() if sparse.issparse(value) else value)
    if array.dtype != object:
        arrays.append(array)
        return {"array": len(arrays) - 1}
    if array.ndim != 1 or not all(isinstance(entry, str | int | float | np.generic) for entry in array):
        raise DataError(
            f"cannot save {str(value)[:60]!r} in a model file; use numbers, text, lists or arrays"
        )
    return {"objects": _encode(array.tolist(), arrays)}


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(value, dict):
        return [_decode(entry, arrays) for entry in value] if isinstance(value, list) else value
    ((tag, content),) = value.items()
    if tag == "array":
        return arrays.pop(f"{content}.npy")
    content = _decode(content, arrays)
    if tag == "frame":
        import pandas as pd

        return pd.Series(*content[:2]) if content[2] is None else pd.DataFrame(*content)
    if tag == "objects":
        return np.array(content, dtype=object)
    return {"float": float, "mapping": dict}[tag](content)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    info = archive.getinfo(name)
    if info.file_size > 2**20 + 1000 * info.compress_size:
        raise ValueError("a part is larger than it can be")
    return archive.read(name)


def _read_array(raw: bytes) -> np.ndarray:
    """An array that is no larger than its bytes, whatever its header claims."""
    stream = io.BytesIO(raw)
    npy = np.lib.format
    shape, fortran, dtype = (
        npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    )(stream)
    return (
        np.frombuffer(raw, dtype, offset=stream.tell())
        .reshape(shape, order="F" if fortran else "C")
        .copy(order="K")
    )


def load_model(path: StrPath) -> Any:
    """The fitted `CRCClassifier` or `CRCRegressor` that `save` wrote."""
    try:
        with open(path, "rb") as stream:
            return _load(stream, path)
    except OSError as error:
        raise DataError(f"cannot read the model {path}: {error.strerror}; check the path") from None


def _load(stream: Any, path: StrPath) -> CRCEstimator:
    try:
        with zipfile.ZipFile(stream) as archive:
            document = json.loads(_read(archive, "model.json"))
            if (version := document["format"]) == FORMAT:
                names = (name for name in archive.namelist() if name.endswith(".npy"))
                return _restored(document, {name: _read_array(_read(archive, name)) for name in names})
        if not version > FORMAT:
            raise ValueError("its format is unknown")
        problem = f"has format {version}, and this version reads up to {FORMAT}; upgrade crc-compiler"
    except SpecError as error:
        problem = f"holds a spec that is refused (line {error.line}: {error.message}); fit again"
    except Exception as error:  # zipfile, numpy and json raise errors of every type on damaged input
        reason = str(error).split("\n")[0][:100]
        problem = f"is damaged, or is no model file ({reason}); restore it from a copy, or fit again"
    raise DataError(f"{path} {problem}")


def _restored(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> CRCEstimator:
    parameters, fitted, kernel = (_decode(document[p], arrays) for p in ("parameters", "fitted", "kernel"))
    model: Any = _KINDS[document["kind"]](**parameters)
    vars(model).update({name: fitted[name] for name in _FITTED if name in fitted})
    model._gram = None if kernel is None else Gram(kernel[0], kernel[1], kernel[2] and tuple(kernel[2]))
    if arrays or not isinstance(model.spec, str) or not _is_whole(model):
        raise ValueError("its parts do not fit together")
    return model


def _is_whole(model: Any) -> bool:
    """The parts must fit together, or a damaged file could predict without complaint."""
    spec, gram, features = model._model, model._gram, model.n_features_in_
    outputs = 1 if spec.regression or len(model.classes_) == 2 else len(model.classes_)
    weights = np.atleast_2d(model.dual_coef_ if gram else model.coef_)
    numbers = [weights, model.intercept_, *([model.support_vectors_, *(gram.scaling or ())] if gram else ())]
    if gram and gram.name == "precomputed":
        scores = (
            model.support_.dtype.kind == "i" and 0 <= min(model.support_) <= max(model.support_) < features
        )
    else:
        with np.errstate(all="ignore"):
            scores = model._score_block(np.zeros((1, features)), checked=True).shape == (1, outputs)
    facts = [
        scores,
        spec.regression == model._regression,
        (gram.name if gram else "linear") == (spec.kernel.name if spec.kernel else "linear"),
        not gram or gram.arguments.keys() == spec.kernel.arguments.keys(),
        weights.shape == (outputs, len(model.support_) if gram else features),
        np.shape(model.intercept_) == (() if spec.regression else (outputs,)),
        all(np.asarray(part).dtype == float and np.isfinite(part).all() for part in numbers),
        spec.regression or len(set(model.classes_.tolist())) == len(model.classes_) > 1,
        len(getattr(model, "feature_names_in_", range(features))) == features,
        all(isinstance(name, str) for name in getattr(model, "feature_names_in_", ())),
        isinstance(model.objective_, float) and isinstance(model.gap_, float),
        all(isinstance(value, np.ndarray) for value in model._statistics.values()),
        set(model._given_by_row) <= set(spec.parameters),
        isinstance(getattr(model, "layout_", {}), dict),
    ]
    return all(facts)
