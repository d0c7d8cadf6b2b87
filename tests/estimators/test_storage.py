"""Model files: old ones load, new ones round-trip exactly, and bad ones are refused."""

import errno
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import crc_compiler as crc
from crc_compiler.cli import main

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
EXPECTED = json.loads((MODELS / "expected.json").read_text())
BALL = "param r: vector = 0.1\ndiscount f(d) = indicator(norm(d / r) <= 1)\n"
X = np.random.default_rng(0).normal(size=(30, 3))
FRAME, SIDE = pd.DataFrame(X, columns=["a", "größe", "c"]), X[:, 0] + X[:, 1] > 0


def scores(model, rows):
    return getattr(model, "decision_function", model.predict)(rows)


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_file_of_format_1_predicts_as_when_it_was_saved(kind):
    model, expected = crc.load_model(MODELS / f"{kind}.crcmodel"), EXPECTED[kind]
    rows = pd.DataFrame(expected["X"], columns=expected["names"]) if expected["names"] else expected["X"]
    # Another machine's BLAS may round differently.
    np.testing.assert_allclose(scores(model, rows), expected["scores"], rtol=1e-12, atol=1e-12)
    assert model.predict(rows).tolist() == pytest.approx(expected["predictions"])


@pytest.mark.parametrize(
    ("name", "flags"), [("measured", ["--probabilities"]), ("replicates", ["--interval"])]
)
def test_a_file_of_format_2_predicts_as_when_it_was_saved(name, flags, capsys):
    assert main(["predict", str(MODELS / f"{name}.crcmodel"), str(MODELS / "readings.csv"), *flags]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(found, pd.read_csv(MODELS / f"{name}.csv"), rtol=1e-10)


def test_a_file_that_would_unpack_to_far_more_than_its_size_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED) as archive:
        for part in range(40):
            archive.writestr(f"{part}.npy", bytes(1_000_000))
    with pytest.raises(crc.DataError, match="unpack to 40 MB, past the limit of 16 MB"):
        crc.load_model(tmp_path / "model")


def test_the_package_can_go_to_a_worker_process():
    assert pickle.loads(cloudpickle.dumps(crc)) is crc  # as joblib and Dask send it


def test_a_file_of_format_1_remembers_its_table(capsys):
    assert (
        main(["predict", str(MODELS / "command-line.crcmodel"), str(MODELS / "rows.csv"), "--id", "sample"])
        == 0
    )
    assert capsys.readouterr().out == (MODELS / "command-line.csv").read_text()


@pytest.mark.parametrize(
    ("text", "options", "rows", "y"),
    [
        (BALL, {"r": {"a": 0.1, "größe": 0, "c": 0.3}}, FRAME, np.where(SIDE, "ja", "née").astype(object)),
        (BALL, {"r": pd.Series([0.1, 0.2, 0.3], FRAME.columns[::-1])}, FRAME, SIDE),
        (BALL, {"class_weight": {0: 2.0, 1: 1.0, 2: 1.0}}, sparse.csr_array(X), X.argmax(axis=1)),
        (BALL + "regress absolute\nintercept false", {"r": np.float32(0.2)}, X, X[:, 0]),
        ("regress squared\nkernel laplacian(0.5)", {"standardize": True, "n_components": 9}, X, X[:, 0]),
        ("kernel rbf(0.5)", {"max_time": np.inf}, np.asfortranarray(X), X.argmax(axis=1)),
        ("kernel polynomial(2, 1, 1)", {}, sparse.csr_array(X), SIDE),
        ("kernel linear", {}, X, SIDE),
        ("kernel precomputed", {}, X @ X.T, SIDE),
        ("measured x ~ gaussian((0.2 * data.std)^2)\nkernel rbf(1)", {}, np.where(X > 1.5, np.nan, X), SIDE),
        ("measured y ~ gaussian(0.1)\nregress absolute\nintercept false", {}, FRAME, X[:, 0] ** 3),
    ],
)
def test_a_loaded_model_predicts_bit_for_bit_and_can_be_fitted_again(text, options, rows, y, tmp_path):
    model = crc.compile(text).estimator(**options).fit(rows, y)
    model.save(tmp_path / "first")
    loaded = crc.load_model(tmp_path / "first")
    assert scores(loaded, rows).tobytes() == scores(model, rows).tobytes()
    assert loaded.predict(rows).tolist() == model.predict(rows).tolist()
    loaded.save(tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()
    assert loaded.fit(rows, y).objective_ == pytest.approx(model.objective_)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), crc.DataError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_file_whole(fault, raised, tmp_path, monkeypatch):
    def fail(*_):
        raise fault

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        crc.load_model(MODELS / "linear.crcmodel").save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(NotFittedError):
        crc.CRCClassifier().save(tmp_path / "model")
    with pytest.raises(crc.DataError, match="cannot save"):
        crc.load_model(MODELS / "linear.crcmodel").set_params(alpha=object()).save(tmp_path / "model")
    with pytest.raises(crc.DataError, match="changed after its fit"):
        crc.load_model(MODELS / "linear.crcmodel").set_params(spec="kernel rbf").save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def rewritten(member, change):
    with zipfile.ZipFile(MODELS / "linear.crcmodel") as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    return out.getvalue()


def npy(array):
    np.save(stream := io.BytesIO(), array, allow_pickle=True)
    return stream.getvalue()


BAD_FILES = {
    "empty": (b"", "is damaged"),
    "pickle": (pickle.dumps([1]), "no model file"),
    "cut short": ((MODELS / "linear.crcmodel").read_bytes()[:-30], "is damaged"),
    "newer": (rewritten("model.json", lambda _: '{"format": 4}'), "format 4.*upgrade"),
    "deep": (rewritten("model.json", lambda _: "[" * 100_000), "is damaged"),
    "bad spec": (
        rewritten("model.json", lambda raw: raw.replace(b"let size", b"let")),
        "spec that is refused",
    ),
    "pickled array": (rewritten("1.npy", lambda _: npy(np.array([{}]))), "is damaged"),
    "short array": (rewritten("1.npy", lambda _: npy(np.ones((1, 2)))), "is damaged"),
    "not finite": (rewritten("1.npy", lambda _: npy(np.full((1, 3), np.nan))), "is damaged"),
    "huge array": (
        rewritten("1.npy", lambda raw: raw.replace(b"3), }" + b" " * 11, b"300000000000), }")),
        "is damaged",
    ),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(kind, tmp_path):
    content, cause = BAD_FILES[kind]
    (tmp_path / "bad.crcmodel").write_bytes(content)
    with pytest.raises(crc.DataError, match=f"bad.crcmodel .*{cause}"):
        crc.load_model(tmp_path / "bad.crcmodel")


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(crc.DataError, match=r"cannot read the model .*absent"):
        crc.load_model(tmp_path / "absent")
