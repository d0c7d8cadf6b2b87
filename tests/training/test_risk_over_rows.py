"""A risk over rows, groups or classes, against its definition written out in cvxpy."""

import warnings

import cvxpy as cp
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.api.evidence import write_report


def cvar(x, p, level=0.4):
    t = cp.Variable()
    return t + p @ cp.pos(x - t) / (1 - level), []


def chi_square(x, p):
    t = cp.Variable()
    return t + np.sqrt(1.2) * cp.norm(cp.multiply(np.sqrt(p), cp.pos(x - t))), []


def kl_ball(x, p):
    t, scale, z = cp.Variable(), cp.Variable(nonneg=True), cp.Variable(len(p))
    return t + 0.05 * scale, [cp.ExpCone(x - t, scale * np.ones(len(p)), z), p @ z <= scale]


def semideviation(x, p):
    return p @ x + 0.5 * cp.norm(cp.multiply(np.sqrt(p), cp.pos(x - p @ x))), []


RISKS = {
    "risk rho(X) = cvar(X, 0.4)": cvar,
    "risk rho(X) = entropic(X, 0.5)": lambda x, p: (2 * cp.log_sum_exp(x / 2 + np.log(p)), []),
    "divergence alpha(Q) = indicator(E[(Q - 1)^2] <= 0.2)": chi_square,
    "divergence alpha(Q) = indicator(kl(Q) <= 0.05)": kl_ball,
    "risk rho(X) = E[X] + 0.5 * sqrt(E[pos(X - E[X])^2])": semideviation,
}
WORST = "risk rho(X) = worst(X)"
LOSSES = {
    "classify hinge": lambda z, y, g: cp.pos(1 - cp.multiply(y, z) + g),
    "classify logistic": lambda z, y, g: cp.logistic(g - cp.multiply(y, z)),
    "regress absolute": lambda z, y, g: cp.abs(y - z) + g,
    "regress squared": lambda z, y, g: cp.square(cp.abs(y - z) + g),
}
BOX = "param sd: vector per row\ndiscount f(d) = indicator(abs(d) <= sd)\n"


def table(rows=80, seed=0, loss="classify"):
    random = np.random.default_rng(seed)
    X, groups = random.normal(size=(rows, 3)), random.choice(list("abcd"), rows, p=[0.4, 0.3, 0.2, 0.1])
    y = random.normal(X @ [2, -1, 0] + (groups == "d") * X[:, 2], 0.4)
    weights = np.where(np.arange(rows) % 17 == 5, 0, random.uniform(0.5, 2, rows))
    return X, np.sign(y) if "classify" in loss else y, weights, groups


def optimum(risk, loss, X, y, weights, groups, sd=0.0, penalty=lambda w: cp.sum_squares(w) / 2):
    kept, w, b = weights > 0, cp.Variable(X.shape[1]), cp.Variable()
    losses = LOSSES[loss](X @ w + b, y, (sd + 0 * X) @ cp.abs(w))[np.flatnonzero(kept)]
    members = pd.get_dummies(groups[kept]).to_numpy().T * weights[kept]
    above = cp.Variable(len(members))
    value, constraints = risk(above, members.sum(axis=1) / weights.sum())
    constraints.append(above >= members / members.sum(axis=1, keepdims=True) @ losses)
    return cp.Problem(cp.Minimize(penalty(w) + weights.sum() * value), constraints).solve("CLARABEL")


@settings(max_examples=16, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.sampled_from(list(RISKS)),
    st.sampled_from(list(LOSSES)),
    st.sampled_from(["rows", "groups"]),
    st.sampled_from(["direct", "newton"]),
    st.booleans(),
    st.booleans(),
)
def test_the_optimum_and_its_saddle_point(seed, risk, loss, over, method, is_robust, is_sparse):
    X, y, weights, groups = table(seed=seed, loss=loss)
    sd, others = np.random.default_rng(seed).uniform(0, 0.05, X.shape) * is_robust, BOX + loss
    model, given = crc.compile(f"{risk} over {over}\n{others}").estimator(method=method), {"groups": groups}
    with warnings.catch_warnings(action="ignore", category=crc.CRCWarning):
        model.fit(
            sparse.csr_array(X) if is_sparse else X, y, weights, sd=sd, **given if over == "groups" else {}
        )
        plain = crc.compile(others).estimator().fit(X, y, weights * model.row_weights_, sd=sd)
    outcomes = groups if over == "groups" else np.arange(len(y))
    assert model.objective_ == pytest.approx(
        optimum(RISKS[risk], loss, X, y, weights, outcomes, sd), rel=3e-6
    )
    assert np.average(model.row_weights_, weights=weights) == pytest.approx(1)
    assert plain.coef_ == pytest.approx(model.coef_, abs=0.03)
    assert "entropic" in risk or plain.objective_ == pytest.approx(model.objective_, rel=1e-5)


@pytest.mark.parametrize(
    ("line", "penalty"),
    [("penalty r(w) = 0", lambda w: 0), ("penalty r(w) = 3 * norm(w, 1)", lambda w: 3 * cp.norm1(w))],
)
@pytest.mark.parametrize("method", ["direct", "newton"])
def test_the_worst_class_under_other_penalties(line, penalty, method):
    X, y, weights, _ = table(200)
    model = crc.CRCClassifier(f"{WORST} over classes\nclassify logistic\n{line}", method=method).fit(
        X, y, weights
    )
    best = optimum(lambda x, p: (cp.max(x), []), "classify logistic", X, y, weights, y, penalty=penalty)
    assert model.objective_ == pytest.approx(best, rel=3e-6)


@pytest.mark.parametrize("risk", list(RISKS)[:4])
def test_many_rows_take_newton_steps(risk):
    X, y, weights, _ = table(10_000)
    model = crc.CRCClassifier(f"{risk} over rows\nclassify logistic").fit(X, y, weights)
    plain = crc.CRCClassifier("classify logistic").fit(X, y, weights * model.row_weights_)
    assert (model.route_, model.coef_) == ("newton", pytest.approx(plain.coef_, rel=5e-3, abs=5e-3))


def test_a_kernel_and_a_link():
    X, y, weights, _ = table()
    for loss, target in (("classify hinge", y), ("regress poisson", np.round(np.exp(X[:, 0])))):
        spec = f"risk rho(X) = cvar(X, 0.4) over rows\n{loss}\n"
        linear, kernel = (
            crc.compile(spec + k).estimator().fit(X, target, weights)
            for k in ("", "kernel polynomial(1, 1, 0)")
        )
        assert kernel.objective_ == pytest.approx(linear.objective_, rel=3e-6)


@pytest.mark.parametrize("over", ["rows", "groups", 'groups from "site"', "classes"])
@pytest.mark.parametrize(
    "risk", ["risk rho(X) = cvar(X, p)", "divergence alpha(Q) = indicator(kl(Q) <= p / 4)"]
)
def test_the_program_the_module_and_the_file_agree(risk, over, tmp_path):
    X, y, weights, groups = table(40)
    rows = pd.DataFrame(X, columns=list("uvw")).assign(**{"site": groups} if "from" in over else {})
    spec = crc.compile(
        f"param p: probability = 0.4\n{risk} over {over}\ndiscount f(d) = indicator(norm(d) <= 0.1)"
    )
    given, module = {"groups": groups} if over == "groups" else {}, {}
    model = spec.estimator(p=0.3).fit(rows, y, weights, **given)
    exec(spec.emit(), module)
    found = [spec.program(rows, y, weights, p=0.3, **given).problem.solve("CLARABEL")]
    found.append(module["fit"](rows, y, weights, p=0.3, **given).objective)
    assert found == pytest.approx([model.objective_] * 2, rel=1e-5)
    model.save(tmp_path / "m")
    loaded = crc.load_model(tmp_path / "m")
    assert (loaded.predict(rows[list("uvw")]) == model.predict(rows)).all()
    assert (loaded.row_weights_ == model.row_weights_).all()
    assert "C·W·ρ(ℓ)" in str(spec.explain())


def test_a_tail_that_is_thinner_than_the_errors_is_named():
    X, y, *_ = table()
    with pytest.warns(crc.CRCWarning, match="constant.*error rate exceeds cvar's tail"):
        crc.CRCClassifier("risk rho(X) = cvar(X, 0.98) over rows").fit(X, np.where(np.arange(80) % 8, y, -y))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("discount f(d) = norm(d) over rows", "only a risk or a divergence"),
        (f'{WORST} over rows from "site"', "only for groups"),
        (f"{WORST} over columns", "'over rows', 'over groups' or"),
        (WORST, "or end it with 'over rows'"),
        (f"{WORST} over classes\nregress squared", "no classes"),
        (f"{WORST} over rows\n{WORST} over groups", "line 1 already"),
        (f"{WORST} over rows\nmeasured x\nregress squared", "a likelihood"),
        ("risk rho(X) = E[X] + 2 * stdev(X) over rows", "not monotone"),
        ("param p: probability per row\nrisk rho(X) = cvar(X, p) over rows", "differs by row"),
    ],
)
def test_bad_specs(text, message):
    with pytest.raises(crc.SpecError, match=message):
        crc.compile(text)


def test_what_cannot_work_is_refused_by_name():
    X, y, _, groups = table()
    model = crc.CRCClassifier(f"{WORST} over groups")
    for arguments, keywords, message in [
        ((X, y), {}, "pass groups="),
        ((X, y), {"groups": groups[1:]}, "each of the 80 rows"),
        ((X, y), {"groups": [None, *groups[1:]]}, "row 0 .*has no group"),
    ]:
        with pytest.raises(crc.DataError, match=message):
            model.fit(*arguments, **keywords)
    with pytest.raises(crc.DataError, match="each of 3 classes against the rest"):
        crc.CRCClassifier(f"{WORST} over rows\nclassify hinge per class").fit(X, np.arange(80) % 3)
    with pytest.raises(crc.DataError, match="not monotone where an outcome is as rare"):
        crc.CRCClassifier("risk rho(X) = E[X] + 0.03 * stdev(X) over rows").fit(*table(3000)[:2])
    with pytest.raises(crc.CRCError, match="risk over classes"):
        analysis.influential_rows(crc.CRCClassifier(f"{WORST} over classes").fit(X, y), X, y)
    with pytest.raises(crc.DataError, match="use a risk such as cvar"):
        crc.CRCClassifier("risk rho(X) = E[X] + 0.5 * E[pos(X - E[X])] over rows").fit(da.from_array(X), y)


@pytest.mark.parametrize(
    ("risk", "model", "classes"),
    [
        ("risk rho(X) = cvar(X, 0.3) over rows", "discount f(d) = indicator(norm(d) <= 0.1)", 2),
        ("divergence a(Q) = indicator(kl(Q) <= 0.05) over rows", "regress huber(1)\npenalty r(w) = 0", 0),
        (
            f'{WORST} over groups from "site"',
            "regress absolute\ndiscount f(d) = indicator(abs(d) <= 0.1 * abs(row.x))",
            0,
        ),
        (f"{WORST} over classes", "classify logistic\ndiscount f(d) = indicator(norm(d) <= 0.1)", 3),
    ],
)
def test_dask_gives_the_same_fit(risk, model, classes):
    X, y, weights, groups = table(loss="regress")
    frame = pd.DataFrame(X, columns=list("uvw"))
    frame, y = (
        frame.assign(site=groups) if "site" in risk else frame,
        pd.qcut(y, classes, False) if classes else y,
    )
    weights = weights * (np.arange(len(y)) % 9 > 0)
    estimator = crc.compile(f"{risk}\n{model}").estimator
    near = estimator().fit(frame, y, weights)
    far = estimator().fit(dd.from_pandas(frame, npartitions=3), y, weights)
    assert far.gap_ <= 1e-6 and far.objective_ == pytest.approx(near.objective_, rel=2e-6)
    plain = crc.compile(model).estimator().fit(X, y, weights * far.row_weights_)
    assert plain.objective_ == pytest.approx(far.objective_, rel=1e-4)


@pytest.mark.parametrize(("over", "flag"), [("groups", "--group site"), ('groups from "site"', "")])
def test_the_commands_score_the_risk_and_each_group(run, tmp_path, monkeypatch, over, flag):
    monkeypatch.chdir(tmp_path)
    X, y, _, groups = table(loss="regress")
    frame = pd.DataFrame(X, columns=list("uvw"))
    frame.assign(site=groups, y=y).to_csv("t.csv", index=False)
    (tmp_path / "m.crc").write_text(f"{WORST} over {over}\nregress squared")
    found = run(f"fit m.crc t.csv --target y {flag} --out m --cv 2 --test t.csv --json").json
    squares = pd.Series((y - crc.load_model("m").predict(frame)) ** 2)
    assert found["group_losses"]["test"] == pytest.approx(squares.groupby(groups).mean().to_dict())
    assert found["test"] == pytest.approx(
        {"risk": squares.groupby(groups).mean().max(), "loss": squares.mean()}
    )
    assert (
        found["cross_validated"]["loss"]
        < found["cross_validated"]["risk"]
        < found["baseline"]["training"]["risk"]
    )
    frame.to_csv("new.csv", index=False)
    assert len(run("predict m new.csv").table) == 80
    tuned = run(f"tune m.crc t.csv --target y {flag} --grid C=0.1,1 --cv 2").out
    assert "risk ± standard error" in tuned and "Mean loss by group" in tuned
    run("report m t.csv")
    assert "mean loss in" in (tmp_path / "report.html").read_text()


def test_a_folder_names_its_groups(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _, groups = table(loss="regress")
    frame, spec = pd.DataFrame(X, columns=list("uvw")).assign(site=groups), f'{WORST} over groups from "site"'
    for k in range(2):
        frame.assign(y=y)[k::2].to_csv(f"part{k}.csv", index=False)
    (tmp_path / "m.crc").write_text(spec := f"{spec}\nregress squared")
    found = run("fit m.crc part*.csv --target y --json").json
    assert found["objective"] == pytest.approx(crc.CRCRegressor(spec).fit(frame, y).objective_, rel=2e-6)


def test_a_classifier_s_report(tmp_path):
    X, y, _, groups = table()
    model = crc.CRCClassifier(f"{WORST} over groups\nclassify logistic").fit(X, y, groups=groups)
    write_report(model, X, y, tmp_path / "r.html", groups=groups)
    page = (tmp_path / "r.html").read_text()
    assert "The model&#39;s risk is" in page and "mean loss in" in page and page.count("Not shown") == 1
