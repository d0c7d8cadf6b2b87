"""Frames and series: their order and their types, against fits on plain arrays."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.api.evidence import write_report

BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)"
SHARED = "param S: covariance\ndiscount f(d) = indicator(mahalanobis(d, S) <= 1)"
NAMES = ["age", "mass", "size"]
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(60, 3)), columns=NAMES)
Y = X @ [1, 2, 3] + RANDOM.normal(size=60) > 0
SD = pd.DataFrame(RANDOM.uniform(0.5, 1, (60, 3)) * [0.05, 0.2, 0.6], columns=NAMES)
WEIGHTS = pd.Series(RANDOM.uniform(1, 2, 60))
COVARIANCE = np.array([[0.01, 0.01, 0], [0.01, 0.09, 0.05], [0, 0.05, 0.25]])
TURN = [2, 0, 1]


def shuffled(values):
    return values.sample(frac=1, random_state=0)


def objective(spec, rows=X, **values):
    return crc.CRCClassifier(spec, **values).fit(rows, Y).objective_


def emitted(spec):
    module = {}
    exec(crc.compile(spec).emit(), module)
    return module["fit"]


@pytest.fixture(scope="module")
def model():
    return crc.CRCClassifier(BARS).fit(X, Y.to_numpy(), sd=SD.to_numpy())


@pytest.mark.parametrize(
    ("features", "bars"),
    [
        (NAMES, ["age_err", "mass_err", "size_error"]),
        (NAMES, ["AgeErr", "sd(MASS)", "sizeerror"]),
        (["x1", "x10", "x11"], ["x1_err", "x10_sd", "e x11"]),
        (["mass", "mass ratio", "age"], ["mass err", "mass ratio sd", "age unc"]),
        (["mean radius", "mean area", "mean texture"], ["radius error", "area error", "texture error"]),
        (["age (y)", "mass (kg)", "size [m]"], ["age_err", "mass error (kg)", "size_err"]),
        ([0, 1, 2], [0, 1, 2]),
    ],
)
def test_bars_go_by_the_features_that_they_name(model, features, bars):
    rows, sd = X.set_axis(features, axis=1), SD.set_axis(bars, axis=1).iloc[:, TURN]
    expected = pytest.approx(model.objective_, rel=1e-5)
    assert crc.CRCClassifier(BARS).fit(rows, Y, sd=sd).objective_ == expected
    assert objective(BARS, rows, sd=sd) == expected
    assert crc.compile(BARS).program(rows, Y, sd=sd).problem.solve("CLARABEL") == expected
    if isinstance(features[0], str):
        assert emitted(BARS)(rows, Y, sd=sd).objective == expected


def test_bars_that_name_some_features_must_agree_with_their_places(model):
    for names in (["e1", "e2", "e3"], ["u", "mass_err", "v"]):
        assert objective(BARS, sd=SD.set_axis(names, axis=1)) == pytest.approx(model.objective_)
    with pytest.raises(crc.DataError, match="'mass_err' in the place of the feature 'age'"):
        objective(BARS, sd=SD.set_axis(["mass_err", "u", "v"], axis=1))


@pytest.mark.parametrize(
    ("features", "labels"), [(NAMES, NAMES), (NAMES, ["age_v", "v mass", "size_v"]), (range(3),) * 2]
)
def test_shared_values_go_by_their_labels(features, labels):
    rows, S = X.set_axis(features, axis=1), pd.DataFrame(COVARIANCE, labels, labels)
    for frame in (S.iloc[TURN, TURN], S.iloc[TURN], S.iloc[:, TURN]):
        assert objective(SHARED, rows, S=frame) == pytest.approx(objective(SHARED, S=COVARIANCE))
    diagonal = pd.Series(np.diag(COVARIANCE), labels).iloc[TURN]
    assert objective(SHARED, rows, S=diagonal) == pytest.approx(objective(SHARED, S=np.diag(COVARIANCE)))
    plain = crc.CRCClassifier().fit(rows, Y)
    w, bounds = plain.coef_[0], analysis.guarantee(plain, rows, noise=S.iloc[TURN, TURN])
    assert bounds.deviation == pytest.approx(np.sqrt(w @ COVARIANCE @ w))


def test_a_covariance_with_names_on_one_axis_is_refused():
    with pytest.raises(crc.DataError, match="name the columns too"):
        objective(SHARED, S=pd.DataFrame(COVARIANCE, NAMES[::-1]))


def test_samples_and_their_probabilities_must_agree():
    spec = "param D: matrix\nparam p: vector\nnoise ~ samples(D, p)\nrisk rho(X) = cvar(X, 0.5)"
    D, p = 0.1 * X.head(4), pd.Series([0.1, 0.2, 0.3, 0.4])
    with pytest.raises(crc.DataError, match="p has the index of D in another order"):
        objective(spec, D=D, p=p[::-1])


def test_numbered_columns_keep_their_order(tmp_path):
    rows = X.set_axis(range(3), axis=1)
    crc.CRCClassifier().fit(rows, Y).save(tmp_path / "model")
    with pytest.raises(crc.DataError, match="another order"):
        crc.load_model(tmp_path / "model").predict(rows[TURN])


@pytest.mark.parametrize(
    "call",
    [
        lambda m: clone(m).fit(X, shuffled(Y), sd=SD),
        lambda m: clone(m).fit(shuffled(X), Y, sd=0.1),
        lambda m: clone(m).fit(X, Y, shuffled(WEIGHTS), sd=SD),
        lambda m: clone(m).fit(X.to_numpy(), Y, sd=shuffled(SD)),
        lambda m: clone(m).fit(X, Y, sd={name: shuffled(SD[name]) for name in NAMES}),
        lambda m: clone(m).path(X, shuffled(Y), "C", [1], sd=SD),
        lambda m: crc.compile(BARS).program(X, Y, sd=shuffled(SD)),
        lambda m: m.predict(X, sd=shuffled(SD)),
        lambda m: m.score(X, shuffled(Y)),
        lambda m: analysis.stress(m, X, shuffled(Y), sd=SD),
        lambda m: analysis.guarantee(m, X, Y, shuffled(WEIGHTS), sd=SD),
        lambda m: analysis.coefficients(m, X, Y, groups=shuffled(WEIGHTS), sd=SD),
        lambda m: analysis.influential_rows(m, X, Y, shuffled(WEIGHTS), sd=SD),
        lambda m: analysis.influence(m, X, Y, (X, shuffled(Y), {"sd": SD}), sd=SD),
    ],
)
def test_rows_in_another_order_are_refused(model, call):
    with pytest.raises(crc.DataError, match=r"in another order.*\.loc\["):
        call(model)


def test_an_emitted_module_refuses_another_order():
    with pytest.raises(ValueError, match="different orders"):
        emitted(BARS)(X, shuffled(Y), sd=SD)
    with pytest.raises(ValueError, match="'size_v' in the place of 'age'"):
        emitted(SHARED)(X, Y, S=X.var().add_suffix("_v")[::-1])


def test_a_fold_of_misordered_names_is_refused_but_not_a_lag():
    ids = [f"row {k}" for k in range(60)]
    with pytest.raises(crc.DataError, match="another order"):
        cross_val_score(crc.CRCClassifier(), X.set_axis(ids), shuffled(Y.set_axis(ids)), error_score="raise")
    days = pd.date_range("2020-01-01", periods=60)
    lagged = crc.CRCRegressor().fit(X.set_axis(days)[:-1], X.age.set_axis(days)[1:])
    assert lagged.objective_ == crc.CRCRegressor().fit(X[:-1], X.age[1:].to_numpy()).objective_


def test_a_report_takes_shuffled_rows_that_agree(tmp_path):
    rows, y, sd = shuffled(X), shuffled(Y), shuffled(SD)
    write_report(
        crc.CRCClassifier(BARS).fit(rows, y, sd=sd), rows, y, tmp_path / "page", y.astype(str), sd=sd
    )
    page = (tmp_path / "page").read_text(encoding="utf-8")
    assert "Cross-validated" in page and "Not shown" not in page


def test_a_reset_index_goes_by_position_through_folds_and_pipelines():
    rows, _, y, _ = train_test_split(X, Y, random_state=0)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), crc.CRCClassifier())
    for cv in (3, ShuffleSplit(3, random_state=0)):
        expected = cross_val_score(pipeline, rows, y.to_numpy(), cv=cv).tolist()
        assert cross_val_score(pipeline, rows.reset_index(drop=True), y, cv=cv).tolist() == expected
        assert cross_val_score(pipeline, rows, y.reset_index(drop=True), cv=cv).tolist() == expected


def test_dask_s_sorting_of_one_frame_is_seen():
    dd = pytest.importorskip("dask.dataframe")
    rows, y = shuffled(X), shuffled(Y)
    for target in (y, dd.from_pandas(y, 2, sort=False)):
        with pytest.raises(crc.DataError, match="another order"):
            crc.CRCClassifier().fit(dd.from_pandas(rows, 3), target)
    found = crc.CRCClassifier().fit(dd.from_pandas(rows, 3), dd.from_pandas(y, 2)).objective_
    assert found == pytest.approx(objective(""), rel=1e-5)


DAYS = pd.Series(pd.date_range("2020-01-01", periods=60))


@pytest.mark.parametrize(
    "column",
    [DAYS, DAYS.dt.tz_localize("UTC"), DAYS - DAYS[0], DAYS.dt.to_period("D"), DAYS.dt.date,
     DAYS.astype("category"), DAYS.dt.day_name(), DAYS.dt.day_name().astype("category")],
)  # fmt: skip
def test_a_column_that_holds_no_numbers_is_named(model, column):
    with pytest.raises(crc.DataError, match="column 'mass' of X"):
        objective("", X.assign(mass=column))
    with pytest.raises(crc.DataError, match="column 'mass' of X"):
        model.predict(X.assign(mass=column))
    with pytest.raises(crc.DataError, match="column 'mass' of 'sd'"):
        objective(BARS, sd=SD.assign(mass=column))
    with pytest.raises(crc.DataError, match=r"^y "):
        crc.CRCRegressor().fit(X, column)
    with pytest.raises(crc.DataError, match=r"^sample_weight "):
        crc.CRCClassifier().fit(X, Y, column)


def test_times_are_refused_in_arrays_polars_and_dask():
    with pytest.raises(crc.DataError, match="X holds dates or durations"):
        objective("", np.arange(60).astype("timedelta64[s]")[:, None])
    pl, dd = pytest.importorskip("polars"), pytest.importorskip("dask.dataframe")
    for column in (DAYS, DAYS - DAYS[0], DAYS.dt.date, DAYS.dt.day_name().astype("category")):
        with pytest.raises(crc.DataError, match="column 'mass' of X"):
            objective("", pl.from_pandas(X.assign(mass=column)))
    with pytest.raises(crc.DataError, match="column 'mass' of X"):
        objective("", dd.from_pandas(X.assign(mass=DAYS), 2))


def test_categories_and_flags_that_are_numbers_are_read_as_those():
    rows = X.assign(age=X.age.round(), mass=X.mass > 0).set_axis([0] * 60)
    typed = rows.astype({"age": "category", "mass": "boolean", "size": object})
    assert objective("", typed) == objective("", rows.to_numpy(float))
    assert typed.age.dtype == "category"


def test_gaps_in_nullable_columns_pass_through_dask():
    dd = pytest.importorskip("dask.dataframe")
    spec, y = "param sd: vector per row\nmeasured x ~ gaussian(sd^2)\nregress squared", X.age - X.mass
    rows, sd = X.mask(X > 1), SD.mask(X > 1)
    expected = crc.CRCRegressor(spec).fit(rows.to_numpy(), y, sd=sd.to_numpy())
    lazy, lazy_y, lazy_sd = (dd.from_pandas(part.astype("Float64"), 3) for part in (rows, y, sd))
    model = crc.CRCRegressor(spec).fit(lazy, lazy_y, sd=lazy_sd)
    predicted = expected.predict(rows.to_numpy(), sd=sd.to_numpy())
    assert model.predict(lazy, sd=lazy_sd).compute() == pytest.approx(predicted, abs=1e-3)
    with pytest.raises(crc.DataError, match="X is empty"):
        crc.CRCRegressor().fit(lazy, lazy_y)


def test_bars_are_routed_to_score_and_predict_under_any_name():
    model, sd = crc.CRCClassifier("param sd: vector per row\nmeasured x ~ gaussian(sd^2)"), SD
    folds = [(np.arange(30), np.arange(30, 60))]
    fitted = clone(model).fit(X[:30], Y[:30], sd=sd[:30])
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(sd="bars").set_score_request(sd="bars", sample_weight=False)
        model.set_predict_request(sd="bars").set_decision_function_request(sd="bars")
        scores = cross_val_score(model, X, Y, cv=folds, params={"bars": sd})
        pipeline = make_pipeline(clone(model)).fit(X[:30], Y[:30], bars=sd[:30])
        assert pipeline.decision_function(X, bars=sd) == pytest.approx(fitted.decision_function(X, sd=sd))
        assert (pipeline.predict(X, bars=sd) == fitted.predict(X, sd=sd)).all()
        with pytest.raises(TypeError, match="predict takes sd, not 'se'"):
            model.set_predict_request(se=True)
    assert scores.tolist() == [fitted.score(X[30:], Y[30:], sd=sd[30:])]
