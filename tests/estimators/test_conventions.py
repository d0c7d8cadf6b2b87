"""What scikit-learn and pandas lead their users to expect."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import UNCHANGED
from sklearn.utils.validation import check_is_fitted

import crc_compiler as crc
from crc_compiler.analysis import influential_rows

BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)"
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(40, 2)), columns=["a", "b"])
Y = X.a + X.b + RANDOM.normal(size=40) > 0
SD = pd.DataFrame(RANDOM.uniform(0, [0.1, 0.6], (40, 2)), columns=["a error", "b error"])


@pytest.fixture(scope="module")
def objective():
    return pytest.approx(crc.CRCClassifier(BARS).fit(X.to_numpy(), Y, sd=SD.to_numpy()).objective_, rel=1e-5)


def test_a_request_can_be_left_alone_and_needs_routing():
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        crc.CRCClassifier(BARS).set_fit_request(sd="bars")
    with sklearn.config_context(enable_metadata_routing=True):
        model = crc.CRCClassifier(BARS).set_fit_request(sd="bars").set_fit_request(sd=UNCHANGED)
        assert model.get_metadata_routing().fit.requests["sd"] == "bars"


def test_a_random_state_picks_rows_that_an_analysis_finds_again(tmp_path):
    def fitted(seed):
        state = np.random.RandomState(seed)
        return crc.CRCClassifier("classify logistic\nkernel rbf", n_components=6, random_state=state).fit(
            X, Y
        )

    assert fitted(1).support_.tolist() == fitted(1).support_.tolist() != fitted(2).support_.tolist()
    (model := fitted(1)).save(tmp_path / "model")
    assert influential_rows(crc.load_model(tmp_path / "model"), X, Y).equals(influential_rows(model, X, Y))


def test_a_subclass_shows_its_own_name_and_arguments():
    class Mine(crc.CRCClassifier):
        def __init__(self, size, tol=1e-3):
            super().__init__(tol=tol)
            self.size = size

    assert repr(Mine(4)) == "Mine(size=4)"


def test_a_fit_that_failed_is_no_fit():
    model = crc.CRCClassifier(BARS)
    with pytest.raises(crc.DataError):
        model.fit(X, Y)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)


@pytest.mark.parametrize("names", [["a error", "b error"], ["a", "b"], ["sd(a)", "sd(b)"]])
def test_a_frame_of_bars_goes_by_name(objective, names):
    turned, module = SD.set_axis(names, axis=1).iloc[:, ::-1], {}
    exec(crc.compile(BARS).emit(), module)
    assert crc.CRCClassifier(BARS).fit(X, Y, sd=turned).objective_ == objective
    assert module["fit"](X, Y, sd=turned).objective == objective
    dd = pytest.importorskip("dask.dataframe")
    for bars in (turned, dd.from_pandas(turned, 3)):
        assert crc.CRCClassifier(BARS).fit(dd.from_pandas(X, 2), Y, sd=bars).objective_ == objective
