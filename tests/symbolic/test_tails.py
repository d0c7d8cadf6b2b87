"""The cvar of independent noise, against closed forms, enumeration and convolution on a grid."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, signal, stats
from support import blobs, fit

import crc_compiler as crc

CELLS = 40_001
LAWS = {"laplace": (stats.laplace(), 40), "uniform": (stats.uniform(-1, 2), 1)}  # each with its reach


def cvar(law, level, s):
    spec = crc.compile(f"param p: probability\nnoise ~ {law}(1)\nrisk rho(X) = cvar(X, p)")
    return spec.regularizer(s, p=level)


def tail_mean(outcomes, chances, level):
    order = np.argsort(-outcomes)
    taken = np.diff(np.minimum(np.cumsum(chances[order]), 1 - level), prepend=0)
    return taken @ outcomes[order] / (1 - level)


def convolved(law, s):
    distribution, reach = LAWS[law]
    edges = np.linspace(-1, 1, CELLS + 1) * reach * np.abs(s).max()
    chances = np.ones(1)
    for entry in np.abs(s):
        chances = signal.fftconvolve(chances, np.diff(distribution.cdf(edges / entry)))
    return (np.arange(len(chances)) - (len(chances) - 1) / 2) * (edges[1] - edges[0]), chances


@pytest.mark.parametrize("level", [0.5, 0.99, 1 - 1e-9])
def test_one_feature(level):
    assert cvar("laplace", level, [2]) == pytest.approx(2 - 2 * np.log(2 * (1 - level)), rel=1e-5)
    assert cvar("uniform", level, [2]) == pytest.approx(2 * level, rel=1e-4)
    assert cvar("rademacher", level, [2]) == pytest.approx(2)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from(list(LAWS)), st.integers(2, 9), st.sampled_from([0.1, 0.8, 0.99, 0.99999]))
def test_a_sum_against_convolution(law, features, level):
    s = np.random.default_rng(features).lognormal(size=features) * (-1) ** np.arange(features)
    assert cvar(law, level, s) == pytest.approx(tail_mean(*convolved(law, s), level), rel=1e-4)


@pytest.mark.parametrize("level", [0.3, 0.95, 0.9999])
def test_signs_against_enumeration(level):
    s = np.random.default_rng(0).normal(size=17)
    for width in (5, 17):
        outcomes = np.array(list(product([-1, 1], repeat=width))) @ s[:width]
        expected = tail_mean(outcomes, np.full(len(outcomes), 0.5**width), level)
        assert cvar("rademacher", level, s[:width]) == pytest.approx(expected, rel=1e-3)
    heads = np.arange(61)
    expected = tail_mean(2.0 * heads - 60, stats.binom(60, 0.5).pmf(heads), level)
    assert cvar("rademacher", level, np.ones(60)) == pytest.approx(expected, rel=1e-3)


def test_a_fit_has_the_stated_model_s_optimum():
    X, y = blobs(200, 1, apart=2)
    stated = fit("noise ~ laplace(0.1)\nrisk rho(X) = cvar(X, 0.99)", X, y)
    by_hand = fit("regularizer g(s) = 0.1 * (1 - log(0.02)) * norm(s)", X, y)
    assert stated.objective_ == pytest.approx(by_hand.objective_, rel=1e-5)


def test_a_sampled_risk_is_accurate_or_refused():
    def spec(level):
        return crc.compile(f"noise ~ laplace(1)\nrisk rho(X) = expectile(X, {level})")

    # At the expectile e, E[pos(X − e)] = exp(−e)/2 and E[pos(e − X)] is e more.
    expected = optimize.brentq(lambda e: (2 * 0.9 - 1) * np.exp(-e) / 2 - (1 - 0.9) * e, 0, 10)
    assert spec(0.9).regularizer([1]) == pytest.approx(expected, rel=0.01)
    with pytest.raises(crc.SolveError, match="more than 1%"):
        spec(0.999999).regularizer([1])
    extreme = crc.compile("noise ~ laplace(0.05)\nrisk rho(X) = min(t + 1e4 * E[pos(X - t)^2]^0.5 for t)")
    with pytest.raises(crc.SolveError, match="more than 1%"):
        extreme.estimator().fit(*blobs(60, 2, apart=3))
