"""Model files: a zip archive of one JSON document and `.npy` arrays. Nothing in it is ever run."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.errors import CRCError, DataError
from crc_compiler.estimators.base import CRCEstimator
from crc_compiler.estimators.features import Gram
from crc_compiler.estimators.models import CRCClassifier, CRCRegressor
from crc_compiler.files import StrPath, replacing

FORMAT = 1
_KINDS = {"classifier": CRCClassifier, "regressor": CRCRegressor}
_FITTED = (
    "classes_", "coef_", "intercept_", "objective_", "gap_", "route_", "n_passes_", "n_features_in_",
    "feature_names_in_", "support_", "support_vectors_", "dual_coef_", "layout_", "_statistics",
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


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(value, dict):
        return [_decode(entry, archive) for entry in value] if isinstance(value, list) else value
    ((tag, content),) = value.items()
    if tag == "array":
        return _read_array(_read(archive, f"{content}.npy"))
    content = _decode(content, archive)
    if tag == "frame":
        import pandas as pd

        return pd.Series(*content[:2]) if content[2] is None else pd.DataFrame(*content)
    return {"float": float, "mapping": dict, "objects": lambda entries: np.array(entries, dtype=object)}[tag](
        content
    )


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
    newer = None
    try:
        with zipfile.ZipFile(stream) as archive:
            document = json.loads(_read(archive, "model.json"))
            if document["format"] != FORMAT:
                newer = document["format"] if document["format"] > FORMAT else None
                raise ValueError("its format is unknown")
            parameters, fitted, kernel = (
                _decode(document[part], archive) for part in ("parameters", "fitted", "kernel")
            )
        model = _KINDS[document["kind"]](**parameters)
        vars(model).update({name: fitted[name] for name in _FITTED if name in fitted})
        model._gram = kernel and Gram(kernel[0], kernel[1], kernel[2] and tuple(kernel[2]))
        _require_whole(model)
        return model
    except (
        CRCError, zipfile.BadZipFile, zlib.error, ArithmeticError, AttributeError, EOFError, LookupError,
        OSError, RuntimeError, SyntaxError, TypeError, ValueError,
    ) as error:  # fmt: skip
        if newer:
            raise DataError(
                f"{path} has format {newer}, and this version reads up to {FORMAT}; upgrade crc-compiler"
            ) from None
        reason = str(error).split("\n")[0][:100]
        raise DataError(
            f"{path} is damaged, or is no model file ({reason}); restore it from a copy, or fit again"
        ) from None


def _require_whole(model: Any) -> None:
    """The parts must fit together, or a damaged file could predict without complaint."""
    features, outputs = model.n_features_in_, len(np.atleast_1d(model.intercept_))
    weights = np.atleast_2d(model.dual_coef_ if model._gram else model.coef_)
    facts = [
        model._model.regression == model._regression,
        bool(model._gram) == bool(model._model.kernel and model._model.kernel.name != "linear"),
        weights.shape == (outputs, len(model.support_) if model._gram else features),
        np.isfinite(weights).all() and np.isfinite(model.intercept_).all(),
        outputs == (1 if model._regression or len(model.classes_) == 2 else len(model.classes_)),
        model._regression or model.classes_.ndim == 1,
        len(getattr(model, "feature_names_in_", range(features))) == features,
        model.objective_ + model.gap_ is not None and isinstance(model._statistics, dict),
        isinstance(getattr(model, "layout_", {}), dict),
    ]
    if not all(facts):
        raise ValueError("its parts do not fit together")
    model._score_block(np.zeros((1, features)))
