"""An emitted predictor gives the model's own predictions, with only numpy."""

import ast
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from readings import BARS, FRAME, LABELS, LOGISTIC, SD, SQUARED, SY, TARGET_BARS, X, Y
from scipy import sparse

import crc_compiler as crc

FULL = np.nan_to_num(X)
THREE = np.array(['a"b', "it's\n", "class"], dtype=object)[np.digitize(Y, [-1, 1])]
MATRICES = SD[:, :, None] * (0.3 + 0.7 * np.eye(3)) * SD[:, None, :]
COUNTS = np.random.default_rng(0).poisson(np.exp(FULL[:, :1]) * [1, 4]).astype(float)
SKEWED = np.random.default_rng(0).normal(np.random.default_rng(1).exponential(size=(600, 1)), 0.22)
METHODS = ("predict", "decision_function", "predict_proba", "predict_interval", "true_values")
CASES = {
    "linear": ("", {}, FULL, LABELS, {}),
    "several classes": (LOGISTIC, {"standardize": True}, FRAME.fillna(1.0), THREE, {}),
    "sparse": ("regress absolute\nkernel linear", {}, sparse.csr_array(FULL), Y, {}),
    "rbf": (LOGISTIC + "kernel rbf(0.3)", {"standardize": True}, FULL, THREE, {}),
    "laplacian": ("regress squared\nkernel laplacian", {"n_components": 20}, FULL, Y, {}),
    "polynomial": ("kernel polynomial(2)", {"standardize": True}, sparse.csr_array(FULL), 1 * LABELS, {}),
    "precomputed": ("kernel precomputed", {}, FULL @ FULL.T, LABELS, {}),
    "gaps": ("measured x\n" + LOGISTIC, {}, np.column_stack([X, 0 * X[:, 0] + 7]), THREE, {}),
    "bars in the frame": (BARS + LOGISTIC, {"C": 100}, FRAME, LABELS, {}),
    "bars by keyword": (BARS + SQUARED, {}, X, Y, {"sd": SD}),
    "matrices": (
        "param V: covariance per row\nmeasured x ~ gaussian(V)\n" + SQUARED,
        {},
        X,
        Y,
        {"V": MATRICES},
    ),
    "one matrix": ("param V: covariance\nmeasured x ~ gaussian(V)", {"V": "0.1 * data.cov"}, X, LABELS, {}),
    "relative bars": (
        "param k = 0.1\nmeasured x ~ gaussian((k * row.x)^2 + 0.01 * data.std^2)",
        {"k": 0.05},
        X,
        LABELS,
        {},
    ),
    "measured kernel": (
        BARS + LOGISTIC + "kernel rbf",
        {"sd": {"a": 0.1, "b": 0, "c": 0.3}},
        FRAME,
        LABELS,
        {},
    ),
    "limits": (
        "param c: vector per row\nmeasured x ~ gaussian(0.1) upper limit c lower limit max(row.x - 3, 0)\n"
        + SQUARED,
        {},
        np.maximum(X, -0.5),
        Y,
        {"c": X < -0.5},
    ),
    "counts": ("measured x ~ gaussian(row.x)\n" + SQUARED, {}, COUNTS, Y, {}),
    "gaps that tell": (
        "measured x\n" + LOGISTIC,
        {},
        np.where(LABELS[:, None] & (FULL > 1), np.nan, FULL),
        LABELS,
        {},
    ),
    "mixture": (
        "param c: vector per row\nmeasured x ~ gaussian(0.05) upper limit c\n" + LOGISTIC,
        {},
        np.maximum(SKEWED, 0),
        np.random.default_rng(1).logistic(SKEWED[:, 0]) > 1,
        {"c": SKEWED < 0},
    ),
    "exact features": (TARGET_BARS + SQUARED, {"sy": SY[:7]}, FULL[:7], Y[:7], {}),
}


def predictor(model):
    namespace = {"__name__": "predictor"}
    exec(crc.emit_predictor(model), namespace)
    return SimpleNamespace(**namespace)


@pytest.mark.parametrize(("text", "options", "rows", "y", "bars"), CASES.values(), ids=CASES)
def test_the_same_predictions(text, options, rows, y, bars):
    model = crc.compile(text).estimator(**options).fit(rows, y, **bars)
    module = predictor(model)
    applies = {"predict_interval": hasattr(model, "scatter_"), "true_values": "measured x" in text}
    for method in METHODS:
        assert hasattr(module, method) == applies.get(method, hasattr(model, method))
        if hasattr(module, method):
            found, expected = (np.array(getattr(owner, method)(rows, **bars)) for owner in (module, model))
            same = pytest.approx(expected, abs=1e-7) if expected.dtype.kind == "f" else expected
            assert np.all(found == same), method


def test_bad_rows_are_refused():
    module = predictor(crc.CRCClassifier(BARS).fit(FRAME, LABELS))
    assert (module.predict(FRAME.iloc[:, ::-1]) == module.predict(FRAME)).all()
    for rows, bars, message in [
        (FRAME[["a", "b", "c"]], {}, "a_err"),
        (FRAME.drop(columns="a"), {}, "must have the columns"),
        (X, {}, "'sd' has no value"),
        (X, {"sd": -SD}, "0 or more"),
        (FULL, {"sd": SD}, "no empty value"),
        (X[:, :2], {"sd": 0}, "3 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.predict(rows, **bars)
    with pytest.raises(ValueError, match="no empty value"):
        predictor(crc.CRCClassifier().fit(FULL, LABELS)).predict(X)


def test_the_command_writes_a_module_that_stands_alone(run, tmp_path):
    names = ['"); raise SystemExit #', "lambda", "a\\\n\u2028'''"]
    model = crc.CRCClassifier('# """\nmeasured x').fit(pd.DataFrame(X, columns=names), THREE)
    model.save(tmp_path / "saved")
    run(f"emit {tmp_path}/saved --out {tmp_path}/model.py")
    assert "is a saved model" in run(f"explain {tmp_path}/saved", 1).err
    tree = ast.parse((tmp_path / "model.py").read_text(encoding="utf-8"))
    assert "SystemExit" not in {getattr(node, "id", "") for node in ast.walk(tree)}
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['crc_compiler', 'scipy', 'cvxpy']))\n"
        "import model; print(ascii([model.FEATURES, model.predict([[-3, 3, None], [3, 3, 0]]).tolist()]))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == ascii([names, ['a"b', "class"]]) + "\n", done.stderr
