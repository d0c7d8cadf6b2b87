"""Reading the model files that `saving` writes. Nothing in one is ever run."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.derivation.compiler import compile_spec
from crc_compiler.errors import DataError, SpecError
from crc_compiler.estimators.attributes import model_of
from crc_compiler.estimators.estimator import CRCEstimator, adopt
from crc_compiler.estimators.models import CRCClassifier, CRCRegressor
from crc_compiler.estimators.saving import FORMAT, is_whole
from crc_compiler.files import StrPath
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.gram import Gram
from crc_compiler.training.measurement.conditioning import Population
from crc_compiler.training.measurement.errors_of_rows import Pooling
from crc_compiler.training.measurement.mixture import Mixture
from crc_compiler.training.measurement.posterior import Measurement
from crc_compiler.training.measurement.scatter import Forecast, Scatter, Weighting

_FREE_BYTES, _MOST_GROWTH = 16_000_000, 10  # a file may unpack to the first, plus so many times its size
_FIRST_JOINT = 3  # in earlier formats, each class was set against the rest
_KINDS = {"classifier": CRCClassifier, "regressor": CRCRegressor}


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
    if tag == "sparse":
        table = sparse.csr_array(tuple(content[:3]), shape=content[3])
        table.check_format()
        return table
    if tag == "objects":
        return np.array(content, dtype=object)
    return {"float": float, "mapping": dict}[tag](content)


def _require_modest(archive: zipfile.ZipFile, size: int) -> None:
    """`save` does not compress, so its own files pass at any size."""
    unpacked, limit = sum(info.file_size for info in archive.infolist()), _FREE_BYTES + _MOST_GROWTH * size
    if unpacked > limit:
        raise ValueError(
            f"it would unpack to {unpacked / 1e6:,.0f} MB, past the limit of {limit / 1e6:,.0f} MB"
        )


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
    """Read the fitted model that `save` wrote. Nothing in the file is run.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    CRCClassifier or CRCRegressor

    Raises
    ------
    DataError
        If the file cannot be read, is damaged, has a newer format, or holds a spec that is refused.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> crc.CRCClassifier().fit([[-1], [1]], ["low", "high"]).save("model.crcmodel")
    >>> crc.load_model("model.crcmodel").predict([[3]]).tolist()
    ['high']
    """
    try:
        with open(path, "rb") as stream:
            return _load(stream, path)
    except OSError as error:
        raise DataError(f"cannot read the model {path}: {error.strerror}; check the path") from None


def _load(stream: Any, path: StrPath) -> CRCEstimator:
    try:
        with zipfile.ZipFile(stream) as archive:
            _require_modest(archive, stream.seek(0, io.SEEK_END))
            document = json.loads(archive.read("model.json"))
            if (version := document["format"]) in range(1, FORMAT + 1):
                names = (name for name in archive.namelist() if name.endswith(".npy"))
                return _restored(document, {name: _read_array(archive.read(name)) for name in names})
        if not version > FORMAT:
            raise ValueError("its format is unknown")
        problem = f"has format {version}, and this version reads up to {FORMAT}; upgrade crc-compiler"
    except SpecError as error:
        problem = f"holds a spec that is refused (line {error.line}: {error.message}); fit again"
    except Exception as error:  # zipfile, numpy and json raise errors of every type on damaged input
        reason = str(error).split("\n")[0][:100]
        problem = f"is damaged, or is no model file ({reason}); restore it from a copy, or fit again"
    raise DataError(f"{path} {problem}")


def _measurement(population: Any, scatter: Any, pooling: Any = (), **others: Any) -> Measurement:
    if scatter is not None:
        forecast = scatter["forecast"] and Forecast(**scatter["forecast"])
        by_counts = scatter.get("forecast_by_counts", scatter["forecast"])  # format 2 has only one
        weighting = Weighting(**scatter["weighting"])
        scatter = Scatter(scatter["variance"], weighting, forecast, by_counts and Forecast(**by_counts))
    pooling = {subject: Pooling(**parts) for subject, parts in dict(pooling).items()}
    return Measurement(population and _population(population), scatter=scatter, pooling=pooling, **others)


def _population(parts: dict[str, Any]) -> Population | Mixture:
    if "components" not in parts:
        return Population(**parts)
    return Mixture(parts["shares"], tuple(Population(**component) for component in parts["components"]))


def _restored(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> CRCEstimator:
    parameters, fitted, kernel = (_decode(document[p], arrays) for p in ("parameters", "fitted", "kernel"))
    if document["format"] < _FIRST_JOINT and len(fitted.get("classes_", ())) > 2:
        spec = compile_spec(parameters["spec"])
        parameters["spec"] = spec.text_per_class() if spec.joint_loss else spec.text
    estimator = _KINDS[document["kind"]](**parameters)
    options = FitOptions(random_state=parameters["random_state"])
    if kernel is not None:
        fitted["_gram"] = Gram(kernel[0], kernel[1], kernel[2] and tuple(kernel[2]))
    if document["format"] > 1 and document["measurement"] is not None:
        fitted["_measurement"] = _measurement(**_decode(document["measurement"], arrays))
    model = model_of(compile_spec(parameters["spec"]), options, fitted)
    is_its_kind = model.spec.regression == (document["kind"] == "regressor")
    if arrays or not is_its_kind or not is_whole(model):
        raise ValueError("its parts do not fit together")
    return adopt(estimator, model)
