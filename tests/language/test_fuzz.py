"""Seeded fuzzing: whatever a spec or a model file holds, the outcome is a result or a CRCError."""

import io
import json
import random
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import crc_compiler as crc
from crc_compiler.cli import main
from crc_compiler.data.dataset import Dataset
from crc_compiler.estimators.estimator import fitted_model

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
SPECS = [
    "param a: nonnegative = 0.2\nparam S: covariance = (0.5 * data.std)^2\nlet size(d) = mahalanobis(d, S)\n"
    "discount f(d) = a * size(d) if size(d) <= 1 else inf",
    "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd, inf) <= 1)\nregress pinball(0.9)",
    "param p: probability = 0.9\nnoise ~ gaussian([1, 2])\nrisk rho(X) = cvar(X, p)\nclassify logistic",
    "regularizer g(s) = sum(huber(s, 2))\npenalty r(w, b) = norm(w, 1) + b^2\nintercept false",
    "noise ~ samples([[1, 0], [-1, 0.5]])\ndivergence alpha(Q) = 2 * kl(Q)",
    "param c: positive per class = {a: 1, b: 2}\ndiscount f(d) = c * norm(d)^2\nkernel rbf(0.5)",
    "discount f(d) = max(abs(u)) + quad(d[0:2], [[2, 0], [0, 1]]) where u = d - 0",
]
WORD = re.compile(r"[\w.]+|<=|>=|==|\s|.")
WORDS = sorted({word for spec in SPECS for word in WORD.findall(spec)})
ODD_WORDS = [
    "0",
    "-1",
    "inf",
    "1e308",
    "1e-320",
    "E",
    "row.x",
    "δ",
    "²",
    "−",
    "\0",
    "\r",
    '"',
    "@",
    ".T",
    "for",
]
FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} / {})", "{}^2", "({})^{}", "-{}", "abs({})", "pos({})",
    "exp({})", "log({})", "sqrt({})", "xlogx({})", "cosh({})", "max({}, {})", "min({}, {})", "max({})",
    "sum({})", "norm({})", "norm({}, {})", "huber({}, {})", "dot({}, {})", "quad({}, {})",
    "mahalanobis({}, {})", "diag({})", "({} @ {})", "indicator({} <= {})", "({} if {} < {} else {})",
    "infconv({}, {})", "min({} + t^2 for t)", "[{}, {}]", "{}[0]", "E[{}]", "worst({})", "cvar({}, {})",
    "stdev({})", "quantile({}, {})",
]  # fmt: skip
STATEMENTS = [
    "discount f(x) = {}", "discount f(x) = sum({})", "discount f(x) = norm({})", "regularizer g(x) = {}",
    "penalty r(x) = sum({})", "let L(x) = {}\nregress L", "noise ~ uniform(v)\nrisk rho(x) = E[{}]",
    "noise ~ gaussian(v)\nrisk rho(x) = {}", "noise ~ rademacher(v)\ndivergence alpha(x) = E[{}]",
]  # fmt: skip


def mutated_spec(rng):
    words = WORD.findall(rng.choice(SPECS))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(words))
        words[at : at + rng.randint(0, 2)] = rng.choices(rng.choice([WORDS, ODD_WORDS]), k=rng.randint(0, 2))
    return "".join(words)


def generated_spec(rng):
    def expression(depth):
        if depth == 0:
            return rng.choice(["x", "x", "x", "x", "x", "a", "v", "0", "1", "2", "0.5", "inf"])
        form = rng.choice(FORMS)
        return form.format(*(expression(rng.randrange(depth)) for _ in range(form.count("{}"))))

    return "param a: positive = 1.5\nparam v: vector = 1\n" + rng.choice(STATEMENTS).format(
        expression(rng.randint(1, 3))
    )


def explained(text):
    """Whether the spec is accepted. Any error but a CRCError passes through."""
    try:
        explanation = crc.compile(text).explain()
    except crc.CRCError as error:
        assert str(error)
        return False
    return bool(explanation.latex() and json.loads(explanation.json()))


@pytest.mark.parametrize(("make", "count"), [(mutated_spec, 200), (generated_spec, 80)])
def test_a_spec_is_explained_or_refused(make, count):
    outcomes = set()
    for seed in range(count):
        text = make(random.Random(seed))
        try:
            outcomes.add(explained(text))
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
    assert outcomes == {True, False}


DOUBLING = "".join(f"let a{i + 1}(x) = a{i}(x) + a{i}(2 * x)\n" for i in range(50))


@pytest.mark.parametrize(
    "text",
    [
        "discount f(d) = 9^9^9^9 * norm(d)",
        "discount f(d) = ((9^999)^999)^999 * norm(d)",
        "discount f(d) = 1e999999999 * norm(d)",
        "discount f(d) = " + "(" * 10_000 + "norm(d)" + ")" * 10_000,
        "discount f(d) = " + "-" * 10_000 + "norm(d)",
        f"let a0(x) = norm(x)\n{DOUBLING}discount f(d) = a50(d)",
        "discount f(d) = abs(d[999999999999])",
        "# long\n" * 100_000,
    ],
    ids=["tower", "powers", "exponent", "brackets", "signs", "doubling", "position", "size"],
)
def test_a_spec_beyond_the_limits_is_refused(text):
    with pytest.raises(crc.SpecError):
        crc.compile(text)


def with_damaged_bytes(raw, rng):
    at = rng.randrange(len(raw))
    return raw[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + raw[at + rng.choice([1, 1, 4, len(raw)]) :]


ODD_VALUES = [
    None, True, 0, -1, 2.5, 10**30, "", "x", [], [[]], ["x"], {}, {"array": 0}, {"array": 1}, {"array": 99},
    {"float": "nan"}, {"mapping": []}, {"mapping": [["x", "x"]]}, {"objects": [1, "a"]}, {"frame": [1, 2, 3]},
]  # fmt: skip


def with_damaged_content(raw, rng):
    """A sound archive, whose checksums do not give the damage away."""
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def places(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            yield from places(child) if isinstance(child, dict | list) else ()

    if rng.random() < 0.2:
        name = rng.choice(sorted(members))
        members[name] = with_damaged_bytes(members[name], rng)
    else:
        node, key = rng.choice(list(places(document := json.loads(members["model.json"]))))
        node[key] = rng.choice(ODD_VALUES)
        if rng.random() < 0.2:
            del node[key]
        members["model.json"] = json.dumps(document)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return result.getvalue()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("sound", sorted(MODELS.glob("*.crcmodel")), ids=lambda path: path.stem)
def test_damaged_bytes_never_change_a_prediction(sound, tmp_path):
    original, path, refused = crc.load_model(sound), tmp_path / "damaged.crcmodel", 0
    X = np.random.default_rng(0).normal(size=(5, original.n_features_in_))
    model = fitted_model(original)
    rows = Dataset(X, model.features, per_row=dict.fromkeys(model.spec.by_row, np.full(X.shape, 0.1)))
    expected = model.scores(rows)
    for seed in range(100):
        path.write_bytes(with_damaged_bytes(sound.read_bytes(), random.Random(seed)))
        try:
            damaged = crc.load_model(path)
        except crc.DataError:
            refused += 1
        else:
            assert np.array_equal(fitted_model(damaged).scores(rows), expected), seed
    assert 50 < refused < 100  # some damage is harmless, so that predictions are compared


def rows_for(model, folder):
    """A table that the sound model predicts for."""
    if layout := getattr(model, "layout_", None):
        return MODELS / ("rows.csv" if "site" in layout["features"] else "readings.csv")
    np.savetxt(folder / "rows.txt", np.random.default_rng(0).normal(size=(5, model.n_features_in_)))
    return folder / "rows.txt"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sound", sorted(MODELS.glob("*.crcmodel")), ids=lambda path: path.stem)
def test_a_model_with_damaged_content_predicts_or_is_refused(sound, tmp_path, monkeypatch):
    monkeypatch.setenv("CRC_TRACEBACK", "1")
    path, statuses = tmp_path / "damaged.crcmodel", []
    rows = rows_for(crc.load_model(sound), tmp_path)
    for seed in range(60):
        path.write_bytes(with_damaged_content(sound.read_bytes(), random.Random(seed)))
        with suppress(crc.DataError):
            crc.load_model(path)
            statuses.append(main(["predict", str(path), str(rows)]))
    assert set(statuses) <= {0, 1}
    assert 0 in statuses
    assert len(statuses) < 60
