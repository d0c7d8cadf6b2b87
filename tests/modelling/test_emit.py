"""An emitted module gives the same values and the same optimum as the package, or refuses."""

import ast
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import crc_compiler as crc
from crc_compiler.modelling.emit.source import PythonSource
from crc_compiler.modelling.emit.source import source as literal

ROOT = Path(__file__).parents[2]
CASES = json.loads((ROOT / "tests/fixtures/cases/conjugates.json").read_text(encoding="utf-8"))
PAPER = (ROOT / "examples/paper.crc").read_text(encoding="utf-8")

random = np.random.default_rng(0)
X = random.normal(size=(40, 3)) * [1, 2, 0.5]
TARGET = X @ [1.5, -1, 2] + 1 + random.normal(size=40)
LABELS = np.where(TARGET > 1, "yes", "no")
BARS = random.uniform(0.02, 0.3, X.shape) * (random.random(X.shape) > 0.1)
WEIGHTS = random.integers(0, 3, 40)
DRAWS = (skewed := random.exponential(0.2, (12, 3))) - skewed.mean(axis=0)
FACTORS = random.normal(0, 0.1, (40, 3, 3))


def emitted(text, **values):
    namespace = {"__name__": "emitted"}
    exec(crc.compile(text).emit(**values), namespace)
    return SimpleNamespace(**namespace)


def least(expression, constraints):
    problem = cp.Problem(cp.Minimize(expression), constraints)
    problem.solve(solver="CLARABEL")
    return np.inf if problem.status == cp.INFEASIBLE else problem.value


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("case", [case for case in CASES if case["discount"]], ids=lambda case: case["id"])
def test_known_conjugates(case):
    spec = crc.compile("discount f(d) = " + (f"sum({case['f']})" if case["dim"] == 1 else case["f"]))
    if spec.explain().facts["route"] == "cuts":
        with pytest.raises(crc.SolveError, match="needs cuts"):
            spec.emit()
        return
    module = emitted(spec.text)
    for point, value in case["points"][1::3]:
        s = np.atleast_1d(point)
        found = least(*module.regularizer(s))
        assert found == pytest.approx(float(value), rel=1e-5, abs=1e-5)
        assert found == pytest.approx(least(*spec.regularizer.to_cvxpy(s)), rel=1e-5, abs=1e-5)


GAUGES = ["norm(d)", "norm(d, 1)", "norm(d, inf)", "norm(d, 3)", "mahalanobis(d, S)", "norm(d / k)"]
PROFILES = ["a * {}", "a * {}^2", "{}^1.5", "indicator({} <= c)", "a * pos({} - c)", "huber({}, c)"]
OTHERS = ["sum(max(a * d, -c * d))", "sum(k * d^2)", "indicator(-c <= d <= k)", "norm(d[0:2]) + d[2]^2"]
PIECES = st.builds(str.format, st.sampled_from(PROFILES), st.sampled_from(GAUGES)) | st.sampled_from(OTHERS)
FUNCTIONS = PIECES | st.builds(
    str.format, st.sampled_from(["{} + {}", "infconv({}, {})", "max({}, {})"]), PIECES, PIECES
)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(FUNCTIONS, st.integers(0, 2**16))
def test_numpy_cones_and_module_agree(function, seed):
    draw = np.random.default_rng(seed)
    factor, s = draw.normal(size=(3, 3)), draw.normal(0, 0.5, 3)
    values = {"a": draw.uniform(0.5, 2), "c": draw.uniform(0.5, 2), "k": draw.uniform(0.5, 2, 3)}
    values["S"] = factor @ factor.T + 0.1 * np.eye(3)
    text = "param a: positive\nparam c: positive\nparam k: vector\nparam S: covariance\n"
    text += f"discount f(d) = {function}"
    g = crc.compile(text).regularizer
    expected = pytest.approx(g(s, **values), rel=1e-5, abs=1e-5)
    assert least(*g.to_cvxpy(s, **values)) == expected
    assert least(*emitted(text, **values).regularizer(s)) == expected


BALL = "discount f(d) = indicator(norm(d) <= 0.1)\n"
UNEVEN = "discount f(d) = indicator(-0.05 <= d <= 0.3)\n"
SAMPLES = "param D: matrix\nnoise ~ samples(D)\n"
BY_ROW = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)\n"
MODELS = {
    "plain": ("", {}),
    "paper": (PAPER, {}),
    "singular covariance": (PAPER, {"alpha": 0.1, "Sigma": np.full((3, 3), 0.05), "C": 3}),
    "data defaults": (
        "param C = 10 / data.rows\nparam S: covariance = data.cov / data.features + diag(data.std^2) / 9\n"
        "discount f(d) = mahalanobis(d, S)^2\nclassify logistic",
        {},
    ),
    "uneven hinge": (UNEVEN + "classify squared_hinge\nintercept false", {}),
    "one-sided domain": ("discount f(d) = sum(pos(d)^2 + 9 * pos(-d))\npenalty r(w) = norm(w, 1)", {}),
    "loss with two ends": (UNEVEN + "let both(m) = max(1 - m, (m - 1) / 4)\nclassify both", {}),
    "pinball": (UNEVEN + "param tau: probability = 0.5\nregress pinball(tau)", {"tau": 0.8}),
    "huber": (UNEVEN + "param c = 1\nregress huber(c)\npenalty r(w, b) = norm(w)^2 + abs(b)", {"c": 0.4}),
    "sign constraint": (BALL + "regress squared\npenalty r(w) = indicator(w >= 0)", {}),
    "error bars": (BY_ROW, {"sd": BARS}),
    "error bars by duality": (
        "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1 and norm(d / sd, 1) <= 1.2)",
        {"sd": BARS},
    ),
    "no formula in cvxpy": ("param sd: vector per row\ndiscount f(d) = sum(cosh(d / sd) - 1)", {"sd": BARS}),
    "uneven by row": ("param u: vector per row\ndiscount f(d) = indicator(-0.05 <= d <= u)", {"u": BARS}),
    "power by row": ("param p per row = 3\ndiscount f(d) = 9 * norm(d)^p", {"p": 2.1 + BARS[:, 0]}),
    "budget": ("param k = 1.5\ndiscount f(d) = indicator(abs(d) <= 0.1 and norm(d, 1) <= 0.1 * k)", {}),
    "an impossible sample": (
        "param D: matrix\nparam q: vector\nnoise ~ samples(D, q)\nrisk rho(X) = entropic(X, 2)",
        {"D": DRAWS, "q": np.append(np.full(10, 0.1), [0, 0])},
    ),
    "tube by row": (BY_ROW + "param e per row\nregress eps_insensitive(e)", {"sd": BARS, "e": BARS[:, 0]}),
    "covariance by row": (
        "param S: covariance per row\ndiscount f(d) = indicator(mahalanobis(d, S) <= 1)",
        {"S": FACTORS @ FACTORS.swapaxes(1, 2)},
    ),
    "by class": ("param c per class = {no: 0, yes: 0.3}\ndiscount f(d) = indicator(norm(d) <= c)", {}),
    "by row and by class": (
        "param sd: vector per row\nparam k per class = {no: 0.5, yes: 1}\n"
        "discount f(d) = indicator(norm(d / sd) <= k)",
        {"sd": BARS},
    ),
    "relative errors": ("discount f(d) = indicator(abs(d) <= 0.1 * abs(row.x))\nregress absolute", {}),
    "blocks": ("discount f(d) = indicator(norm(d[0:2]) <= 0.1) + d[-1]^2 + indicator(d[0] <= d[1])", {}),
    "polytope": (
        "param A: matrix\nparam h: vector = 0.1\ndiscount f(d) = indicator(A @ d <= h)",
        {"A": np.vstack([np.eye(3), -np.ones(3)])},
    ),
    "cvar of samples": (SAMPLES + "risk rho(X) = cvar(X, 0.8)\nregress absolute", {"D": DRAWS}),
    "divergence": (SAMPLES + "divergence alpha(Q) = E[(Q - 1)^2]", {"D": DRAWS}),
    "entropic": (
        "param D: matrix\nparam q: vector\nnoise ~ samples(D, q)\nrisk rho(X) = entropic(X, 2)",
        {"D": DRAWS, "q": np.full(12, 1 / 12)},
    ),
    "student": (
        "param nu = 5\nparam p = 0.9\nnoise ~ student(nu, 0.01)\nrisk rho(X) = cvar(X, p)",
        {"nu": 3, "p": 0.8},
    ),
    "kernel": ("param c = 0.05\ndiscount f(d) = norm(d)^2 / c\nkernel rbf(0.3) in feature space", {}),
    "kernel by duality": (
        "discount f(d) = 9 * (norm(d)^2 + norm(d)^4)\nkernel rbf(0.3) in feature space",
        {},
    ),
    "lifted kernel": (BALL + "kernel rbf", {}),
    "kernel regression": (BALL + "kernel polynomial(2) in feature space\nregress absolute", {}),
}


@pytest.mark.parametrize(("text", "values"), MODELS.values(), ids=MODELS)
def test_same_optimum_as_the_estimator(text, values):
    y = TARGET if "regress" in text else LABELS
    model = crc.compile(text).estimator(**values).fit(X, y, sample_weight=WEIGHTS)
    fit = emitted(text).fit(X, y, WEIGHTS, **values)
    assert fit.objective == pytest.approx(model.objective_, rel=1e-5)
    if "regress" not in text:
        assert np.mean(fit.predict(X) == model.predict(X)) >= 0.95
    program = crc.compile(text).program(X, y, WEIGHTS, **values)
    assert program.problem.solve(solver="CLARABEL") == pytest.approx(model.objective_, rel=1e-5)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.crc")), ids=lambda path: path.name)
def test_every_example(path):
    spec = crc.load(path)
    if spec.compiled.measured:
        with pytest.raises(crc.SolveError, match="emit the model"):
            spec.emit()
        return
    table = pd.read_csv(ROOT / "examples/data/breast_cancer.csv")[::8]
    rows, y = table.drop(columns="diagnosis"), table.diagnosis
    expected = spec.estimator().fit(rows, y, 2.0).objective_
    assert emitted(spec.text).fit(rows, y, 2.0).objective == pytest.approx(expected, rel=1e-5)


def test_the_paper_s_module_is_short_and_says_what_an_expert_would():
    source = crc.compile(PAPER).emit()
    sizes = {
        node.name: node.end_lineno - node.lineno + 1
        for node in ast.parse(source).body
        if hasattr(node, "name")
    }
    assert len(source.splitlines()) < 160
    assert sizes["g"] + sizes["build"] + sizes["regularizer"] <= 40
    assert "# g(s) = pos(sqrt(quad(s, Sigma)) - alpha)" in source
    assert "cp.pos(cp.norm(root(Sigma) @ s) - alpha)" in source
    assert "covariance" not in crc.compile(BALL).emit()


@pytest.mark.parametrize("count", [2, 9, 14])
def test_a_root_keeps_all_its_squares(count):
    squares = " + ".join(f"(w - {k}/10)^2" for k in range(count))
    text = f"regress squared\npenalty r(w) = sum(sqrt({squares}))"
    fit, model = emitted(text).fit(X, TARGET), crc.CRCRegressor(text).fit(X, TARGET)
    assert fit.objective == pytest.approx(model.objective_, rel=1e-6)


def test_source_keeps_its_meaning():
    x = PythonSource("x")
    assert eval(str(literal(-2) ** x), {"x": 2}) == 4
    assert eval(str((x + 1) * (x - (x - 1))), {"x": 2}) == 3
    assert eval(str(sum([x] * 600, x)), {"x": 1}) == 601


def test_exponents_stay_exact():
    module = emitted("param p = 3.14159\ndiscount f(d) = sum(abs(d)^p) / p")
    q = 3.14159 / 2.14159
    assert least(*module.regularizer([30, -200])) == pytest.approx((30**q + 200**q) / q, rel=1e-7)


def test_it_takes_what_the_estimator_takes():
    module, model = emitted(BY_ROW), crc.compile(BY_ROW).estimator()
    square, labels = X[:3], np.array([["a"], ["b"], ["a"]])
    for rows, y, weight, sd in [
        (X, LABELS, 2.0, sparse.csr_array(BARS)),
        (square, labels.ravel(), None, np.array([0.1, 0.5, 0.02])),
        (sparse.coo_array(X), pd.Series(LABELS), pd.Series(WEIGHTS), pd.DataFrame(BARS)),
        (X.tolist(), list(TARGET > 1), None, [0.1, 0.2, 0]),
    ]:
        expected = model.fit(rows, y, weight, sd=sd).objective_
        assert module.fit(rows, y, weight, sd=sd).objective == pytest.approx(expected, rel=1e-5)
    for rows, sd, message in [
        (square, [0.1, 0.5, 0.02], "by rows or by features"),
        (square, "0.1 * data.std", "no expressions"),
        (np.ma.masked_greater(square, 1), 0.1, "no empty value"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.fit(rows, labels, sd=sd)


def test_bars_in_the_frame():
    text = BY_ROW.replace("per row", 'per row from "{}_err"')
    frame = pd.DataFrame(np.hstack([BARS[:, ::-1], X]), columns=["c_err", "b_err", "a_err", "a", "b", "c"])
    expected, fit = crc.compile(BY_ROW).estimator().fit(X, LABELS, sd=BARS), emitted(text).fit(frame, LABELS)
    assert fit.decision_function(frame) == pytest.approx(expected.decision_function(X), abs=2e-3)


def test_names_and_sparse_rows():
    text = "param h: vector = {c: 0.1, a: 0.2, b: 0}\ndiscount f(d) = indicator(abs(d) <= h)"
    frame, module = pd.DataFrame(X, columns=["a", "b", "c"]), emitted(text)
    model = crc.compile(text).estimator().fit(frame, LABELS)
    fit = module.fit(frame, LABELS)
    assert fit.decision_function(frame[["c", "b", "a"]]) == pytest.approx(
        model.decision_function(frame), abs=1e-3
    )
    problem, w, _ = module.build(sparse.csr_array(X), LABELS, h=[0.2, 0, 0.1])
    assert problem.solve() == pytest.approx(model.objective_, rel=1e-4)
    assert w.value == pytest.approx(model.coef_[0], abs=1e-2)


def test_values_choose_the_case_and_become_defaults():
    expected = crc.compile(PAPER).estimator(alpha=0).fit(X, LABELS).objective_
    module = emitted(PAPER, alpha="0")
    assert module.fit(X, LABELS).objective == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="only for alpha = 0"):
        module.fit(X, LABELS, alpha=0.2)


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        (PAPER, {"alpha": 0}, "0 < alpha < inf"),
        (PAPER, {"alpha": np.inf}, "0 < alpha < inf"),
        (PAPER, {"alpha": -1}, "0 or more"),
        (PAPER, {"alpha": [1, 2]}, "of size 1"),
        (PAPER, {"alfa": 1}, "unknown parameter"),
        (PAPER, {"C": 0}, "be positive"),
        (PAPER, {"Sigma": [1, 2]}, "of size 3 × 3"),
        (PAPER, {"Sigma": [[1, 2, 0], [2, 1, 0], [0, 0, 1]]}, "positive semidefinite"),
        (BY_ROW, {}, "has no value"),
        ("param a per row = inf\ndiscount f(d) = a * norm(d)", {"a": [np.inf] * 39 + [1]}, "a = inf"),
        (BY_ROW, {"sd": -BARS}, "0 or more"),
        (BY_ROW, {"sd": BARS[:7]}, "of size 3"),
        ("param p = 3\ndiscount f(d) = norm(d)^p", {"p": 0.5}, "holds only for"),
        ("param m = 0.1\ndiscount f(d) = indicator(norm(d - m) <= 1)", {"m": 0.7}, r"f\(0\) = 0"),
        (MODELS["student"][0], {"nu": 1}, "holds only for"),
        (MODELS["student"][0], {"p": 1.5}, "between 0 and 1"),
        ("discount f(d) = norm([1, 2] * d)", {}, "holds only for"),
    ],
)
def test_other_values_are_refused(text, values, message):
    with pytest.raises(ValueError, match=message):
        emitted(text).build(X, LABELS, **values)


def test_three_classes_are_refused():
    with pytest.raises(ValueError, match="two classes"):
        emitted(PAPER).build(X, np.arange(40) % 3)


def test_cuts_are_refused_with_the_reason():
    with pytest.raises(crc.CRCError, match="no cone form and needs cuts"):
        crc.compile("noise ~ uniform(0.1)\nrisk rho(X) = entropic(X, 1)").emit()


def test_a_users_text_stays_text():
    text = (
        "# coding: utf-7 \"\"\" ''' \\\n# \x0c\x85\u2028 raise SystemExit\n"
        "param lambda = 0.1\nparam np = 2\nparam cp = 3\nparam p = 1\nparam s = 1\n"
        "param h: vector = {'\"); raise SystemExit #': 1}\n"
        "discount f(d) = np * cp * p * s * norm(d)^2 / lambda"
    )
    assert "SystemExit" not in {
        getattr(node, "id", "") for node in ast.walk(ast.parse(crc.compile(text).emit()))
    }
    assert least(*emitted(text).regularizer([3, 4], **{"lambda": 6, "s": 2})) == pytest.approx(25 / 8)


def test_the_module_stands_alone_and_is_always_the_same(tmp_path):
    spec = crc.compile(PAPER)
    source = spec.emit()
    spec.estimator(alpha=0.7).fit(X, LABELS)
    assert spec.emit() == source
    (tmp_path / "model.py").write_text(source, encoding="utf-8")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['crc_compiler', 'sympy', 'sklearn', 'lark']))\n"
        "import model; print(model.fit([[0], [1], [3], [4]], list('aabb')).predict([[0.5], [5]]))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "['a' 'b']\n", done.stderr
