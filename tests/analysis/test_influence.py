"""Influence against refits at a small ε."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

import crc_compiler as crc
from crc_compiler.analysis import influence, influential_rows
from crc_compiler.errors import CRCError, CRCWarning, DataError, SolveError

# Refits ask for more digits than a certificate can always show.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROWS = 31
BALL, RBF = "discount f(d) = indicator(norm(d) <= 0.1)", "kernel rbf(0.3)"
BOUNDED = ["regress eps_insensitive(0.2)", "regress pinball(0.7)", "regress huber(0.5)", "regress logistic"]
LOSSES = [*BOUNDED, "regress squared", "classify hinge", "classify squared_hinge", "classify logistic"]
SD = "param sd: vector per row\n"
AT = np.random.default_rng(9).normal(size=(6, 3))


def rows(text, seed=0):
    """Training rows, and then one that goes against their trend."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(ROWS + 1, 3))
    trend = X @ [1, -0.5, 0.2]
    y = np.append((trend + 0.6 * random.normal(size=ROWS + 1))[:-1], -3 * np.sign(trend[-1]))
    own = {"sd": random.uniform(0.05, 0.4, X.shape)} if SD in text else {}
    return X, y if "regress" in text else (y > 0) * 1, own


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def assert_is_slope(found, refit, measure=lambda slope: slope):
    """A step must be too short to reach the next kink, and long enough to outweigh the solver's error."""
    start, errors = refit(0), []
    for step in (1e-4, 1e-3, 1e-5, 1e-6):
        slope = measure((4 * refit(step) - refit(2 * step) - 3 * start) / (2 * step))
        errors.append(np.abs(slope - found).max() / np.abs(slope).max())
        if errors[-1] < 1e-3:
            return
    raise AssertionError(f"relative errors {errors}")


def refitter(text, X, y, base, direction, own=None, at=AT, **options):
    estimator = crc.compile(text).estimator(tol=1e-9, method="direct", **options)
    return lambda step: scores(estimator.fit(X, y, base + step * direction, **own or {}), at)


def check_toward_last(text, X, y, own=None, **options):
    own, count = own or {}, len(y) - 1
    training, last = ({name: value[part] for name, value in own.items()} for part in (slice(-1), [-1]))
    model = crc.compile(text).estimator(**options).fit(X[:-1], y[:-1], **training)
    found = influence(model, X[:-1], y[:-1], toward=(X[-1], y[-1], last), at=AT, **training)
    assert np.abs(found).max() > 1e-2
    base, direction = np.append(np.ones(count), 0), np.append(-np.ones(count), count)
    assert_is_slope(found, refitter(text, X, y, base, direction, own, **options))


@pytest.mark.parametrize("discount", ["", BALL], ids=["plain", "discount"])
@pytest.mark.parametrize("kernel", ["", RBF], ids=["linear", "rbf"])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_agrees_with_refits(loss, kernel, discount):
    check_toward_last(
        f"{loss}\n{kernel}\n{discount}", *rows(loss), C=1 if kernel else 0.13 if "hinge" in loss else 0.047
    )


@pytest.mark.parametrize(
    "text",
    [
        "discount f(d) = 0.6 * norm(d)\nclassify logistic",  # w is on the edge of g's domain
        "discount f(d) = 0.9 * norm(d) if norm(d) <= 1 else inf\nclassify logistic",  # and on a kink of g
        "discount f(d) = indicator(norm(d, inf) <= 0.3)\nregress huber(1)",
        "discount f(d) = indicator(norm(d, 3) <= 0.2)\nregress huber(1)",
        "penalty r(w) = 6 * norm(w, 1)\nintercept false\nregress huber(1)",
        "penalty r(w, b) = indicator(w >= 0) + b^2\nregress squared",
        "risk rho(X) = entropic(X, 1)\nnoise ~ uniform(0.5)\nclassify logistic",  # no cone form
        "risk rho(X) = entropic(X, 2)\nnoise ~ samples([[1, 2, 0], [-1, -2, 0]] / 9)\nregress squared",
        SD + "discount f(d) = indicator(abs(d) <= sd)\nclassify logistic",
        SD + "discount f(d) = 0.4 * norm(d / sd) if norm(d / sd) <= 1 else inf\nclassify squared_hinge",
    ],
)
def test_kinks_and_walls_of_other_parts_agree_with_refits(text):
    check_toward_last(text, *rows(text))


def test_three_weighted_classes_with_repeated_rows():
    X = rows("regress")[0]
    X, labels = np.vstack([X[:12], X]), np.append(X[:12].argmax(axis=1), X.argmax(axis=1))
    labels[-1] = (labels[-1] + 1) % 3
    check_toward_last("penalty r(w, b) = norm(w)^2 + b^2", X, labels, class_weight={0: 2.5, 2: 0.7}, C=0.3)


def test_a_new_row_on_its_own_kink():
    text, X = "regress absolute\nintercept false", np.array([[1.0, 0], [0, 1], [1, 1]])
    model = crc.compile(text).estimator().fit(X[:2], [5, 5])  # w = (1, 1), so the new row's residual is 0
    found = influence(model, X[:2], [5, 5], toward=(X[2], 2), at=np.eye(2))
    assert found == pytest.approx([0, 0], abs=1e-6)  # it stays there, where either slope would move w
    found = influence(model, X[:2], [5, 5], toward=([0.1, 0.1], 0.2), at=np.eye(2))
    assert found == pytest.approx([-0.8, -0.8], abs=1e-6)  # too weak to stay


def test_a_multiplier_at_its_bound_binds_in_one_direction():
    X, y = [[1.0], [2.0]], [3, 5]
    model = crc.compile("regress absolute\nintercept false").estimator().fit(X[:1], y[:1], 3)
    # w = min(weight, 3): more weight leaves it, and less lowers it.
    assert influential_rows(model, X[:1], y[:1], sample_weight=3)["influence"][0] == pytest.approx(3)
    assert influence(model, X[:1], y[:1], ([4.0], 50), sample_weight=3) == pytest.approx([0], abs=1e-6)
    assert influence(model, X[:1], y[:1], ([4.0], -50), sample_weight=3) == pytest.approx([-15])


@pytest.mark.parametrize("loss", [*BOUNDED, "regress squared"])
def test_an_outlier_has_bounded_influence_unless_the_loss_is_squared(loss):
    X, y, _ = rows(loss)
    model = crc.compile(f"{loss}\n{RBF}").estimator().fit(X, y)
    near, far = (np.abs(influence(model, X, y, toward=(AT[0], target))).max() for target in (1e3, 1e6))
    assert far / near == pytest.approx(1e3 if "squared" in loss else 1, rel=1e-2)


@pytest.mark.parametrize("text", [f"regress huber(0.5)\n{BALL}", f"classify hinge\n{RBF}"])
def test_ranking_is_the_slope_of_lowering_a_weight_after_loading(text, tmp_path):
    X, y, _ = rows(text)
    weights = np.append([0, 2.5], np.ones(len(y) - 2))
    crc.compile(text).estimator().fit(X, y, weights).save(tmp_path / "m.crcmodel")
    model, ids = crc.load_model(tmp_path / "m.crcmodel"), pd.Series([f"p{i}" for i in range(len(y))])
    table = influential_rows(model, X, y, ids=ids, sample_weight=weights)
    assert list(table) == ["row", "id", "influence"] and table["influence"].is_monotonic_decreasing
    assert list(table["id"]) == list(ids[table["row"]])
    assert table.set_index("row")["influence"][0] == 0
    for row, _, size in table.head(2).itertuples(index=False):
        refit = refitter(text, X, y, weights, -weights * (np.arange(len(y)) == row), at=X)
        assert_is_slope(size, refit, lambda slope: np.sqrt(np.average(slope**2, weights=weights)))


def test_other_forms_of_the_same_problem_rank_alike():
    X, y, _ = rows("regress")

    def ranking(text, X, y):
        model = crc.compile(text).estimator().fit(X, y)
        return influential_rows(model, X, y).sort_values("row")["influence"].to_numpy()

    huber, free = "regress huber(0.5)\n", "regress pinball(0.7)\npenalty r(w) = 3 * norm(w)^2 / {}"
    given = ranking(huber + "kernel precomputed", rbf_kernel(X, gamma=0.3), y)
    assert given == pytest.approx(ranking(huber + RBF, X, y), abs=1e-6)
    assert ranking(huber, sparse.csr_array(X), y) == pytest.approx(ranking(huber, X + 1e6, y), abs=1e-6)
    large = ranking(free.format("1e6"), X, 1e6 * y)
    assert large.any() and large / 1e6 == pytest.approx(ranking(free.format(1), X, y), abs=1e-6)


def test_where_there_is_no_derivative_it_says_so():
    X, y, _ = rows("regress")
    twins = np.hstack([X, X[:, :1]])
    model = crc.compile("regress squared\npenalty r(w) = 0").estimator().fit(twins, y)
    with pytest.raises(SolveError, match="not unique"):
        influential_rows(model, twins, y)
    model = crc.compile("regress absolute").estimator(C=1e-3).fit(X, y)  # the median of an even count
    with pytest.raises(SolveError, match="not unique"):
        influence(model, X, y, toward=(X[0], 9))
    model = crc.compile(SD + "discount f(d) = norm(d / sd)\nregress squared").estimator().fit(X, y, sd=0.1)
    with pytest.raises(SolveError, match="jump"):
        influence(model, X, y, toward=(X[0], 9, {"sd": 50}), sd=0.1)
    model = crc.compile("regress absolute\npenalty r(w) = 0").estimator().fit(X[:, :1], 2 * X[:, 0])
    with pytest.warns(CRCWarning, match="no row has any influence"):
        influential_rows(model, X[:, :1], 2 * X[:, 0])


def test_bad_input_is_refused():
    X, y, own = rows(SD)
    estimator = crc.compile(SD + "discount f(d) = indicator(abs(d) <= sd)").estimator()
    with pytest.raises(DataError, match="not fitted"):
        influential_rows(estimator, X, y, **own)
    model = estimator.fit(X, y, **own)
    for call, message in (
        (lambda: influential_rows(model, X + 0.1, y, **own), "not the rows"),
        (lambda: influential_rows(model, X, y, ids=[1, 2], **own), "one entry for each"),
        (lambda: influential_rows(model, X, y, sdd=1), "did you mean 'sd'"),
        (lambda: influence(model, X, y, toward=X, **own), "toward must be"),
        (lambda: influence(model, X, y, toward=(X[0], 1), **own), "their own 'sd'"),
        (lambda: influence(model, X, y, toward=(X[0], 7, {"sd": 1}), **own), "classes are"),
    ):
        with pytest.raises(CRCError, match=message):
            call()
