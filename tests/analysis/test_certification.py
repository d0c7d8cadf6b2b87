"""`certify` and `attack`, against every vertex of a box and against a numerical supremum."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse

import crc_compiler as crc
from crc_compiler.analysis import attack, certify

BOX = "param sd: vector per row\ndiscount f(d) = indicator(-sd / 2 <= d and d <= sd)\n"


def table(classes, seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(60) % classes
    return random.normal(2 * random.normal(size=(classes, 3))[y]), y, random.uniform(0, 0.8, (60, 3))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(2, 4), st.sampled_from(["hinge", "logistic"]), st.booleans())
def test_a_row_is_certified_if_no_vertex_of_its_box_is_misclassified(seed, classes, loss, is_sparse):
    X, y, sd = table(classes, seed)
    model = crc.CRCClassifier(f"{BOX}classify {loss}").fit(X, y, sd=sd / 4)
    safe = np.all(
        [model.predict(X - sd * corner) == y for corner in itertools.product([-0.5, 1], repeat=3)], axis=0
    )
    rows = sparse.csr_array(X) if is_sparse else X
    assert (certify(model, rows, y, sd=sd) == safe).all()
    moved = attack(model, rows, y, sd=sd)
    assert ((model.predict(moved) == y) == safe).all()
    assert (np.abs(X - moved - sd / 4) <= 0.75 * sd + 1e-9).all()


def test_another_discount_is_taken_net():
    X, y, _ = table(2)
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(60) + 7)
    model, discount = crc.CRCClassifier().fit(frame, y), "norm(d / data.std)^2"
    moved, signs, w = attack(model, frame, y, discount=discount), 2 * y - 1, model.coef_[0]
    best = optimize.minimize(lambda d: np.sum((d / X.std(axis=0)) ** 2) - w @ d, np.zeros(3))
    assert moved.index.equals(frame.index)
    assert (frame - moved).to_numpy() == pytest.approx(signs[:, None] * best.x, abs=1e-4)
    assert (
        certify(model, frame, y, discount=discount) == (signs * model.decision_function(frame) > -best.fun)
    ).all()
    assert not certify(model, frame, y, discount="0.001 * norm(d)").any()
    with pytest.raises(crc.CRCError, match="no limit"):
        attack(model, frame, y, discount="0.001 * norm(d)")
    with pytest.raises(crc.SpecError):
        certify(model, frame, y, discount="norm(d)\nregress squared")


@pytest.mark.parametrize(
    ("spec", "message"), [("regress squared", "no label"), ("kernel rbf", "has a kernel")]
)
def test_other_models_are_refused(spec, message):
    X, y, _ = table(2)
    with pytest.raises(crc.CRCError, match=message):
        certify(crc.compile(spec).estimator().fit(X, y), X, y)


def test_the_commands_show_the_certified_accuracy(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = table(3)
    (frame := pd.DataFrame(X, columns=list("abc"))).assign(y=y).to_csv("t.csv", index=False)
    (tmp_path / "m.crc").write_text(f"discount f(d) = {(ball := 'indicator(norm(d / data.std) <= 0.3)')}")
    found = run("fit m.crc t.csv --target y --out m --json").json["training"]
    assert found["accuracy"] > found["certified_accuracy"] == certify(crc.load_model("m"), frame, y).mean()
    run("report m t.csv --test t.csv")
    plain = certify(crc.CRCClassifier().fit(frame, y), frame, y, discount=ball).mean()
    assert f"<td>{plain:.2%} ±" in (tmp_path / "report.html").read_text().split("<th>certified accuracy")[1]
