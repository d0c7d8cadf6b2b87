"""Time and memory. What holds by the clock is measured in benchmarks/limits.py."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import psutil
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from support import PAPER, blobs, fit

import crc_compiler as crc
from crc_compiler import resources
from crc_compiler.conic import backends

BARS = "param sd: vector per row = 0.1 * abs(row.x)\n"
BALL = "discount f(d) = indicator(norm(d) <= 0.05)\n"
ELLIPSOIDS = "discount f(d) = indicator(norm(d / sd) <= 1)\n"
random = np.random.default_rng(0)
THIN = sparse.random_array((700, 400), density=0.02, rng=random).tocsr()
LABELS = np.sign(THIN @ random.normal(size=400) + 0.3 * random.normal(size=700) + 1e-9)
PLACES = np.sort(random.choice(2**20, 400, replace=False))
HASHED = sparse.csr_array((THIN.data, PLACES[THIN.indices], THIN.indptr), (700, 2**20))


@pytest.mark.parametrize("grace", [0, 0.4])
@pytest.mark.parametrize(
    "spec, options",
    [
        (PAPER, {"method": "direct"}),
        (PAPER, {"method": "newton"}),
        (PAPER, {"method": "screened"}),
        (PAPER, {"solver": "SCS"}),
        ("kernel rbf(1)", {}),
        ("kernel rbf(1)", {"n_components": 20}),
    ],
)
def test_every_route_stops_with_an_honest_gap(monkeypatch, spec, options, grace):
    X, y = blobs(3500 if options.get("method") == "screened" else 300, 3)
    optimum = fit(spec, X, y, n_components=options.get("n_components")).objective_
    monkeypatch.setattr(resources, "GRACE", grace)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        hurried = crc.compile(spec).estimator(max_time=1e-9, **options).fit(X, y)
    assert hurried.objective_ * (1 - hurried.gap_) <= optimum <= hurried.objective_
    assert hurried.predict(X).shape == y.shape


def test_a_cone_solve_in_its_own_process_gives_the_same(monkeypatch):
    X, y = blobs(80, 3)
    at_home = fit(PAPER, X, y, method="direct")
    monkeypatch.setattr(backends, "_MOST_AT_HOME", 0)
    assert fit(PAPER, X, y, method="direct").coef_ == pytest.approx(at_home.coef_)


@pytest.mark.parametrize("solver, penalty", [("HIGHS", "norm(w)^2 / 2"), ("SCIPY", "norm(w, 1)")])
def test_tol_reaches_highs(monkeypatch, solver, penalty):
    solve, seen = cp.Problem.solve, []

    def spy(problem, **options):
        seen.append(options.get("scipy_options", options)["primal_feasibility_tolerance"])
        return solve(problem, **options)

    monkeypatch.setattr(cp.Problem, "solve", spy)
    spec = f"discount f(d) = indicator(norm(d, 1) <= 0.1)\npenalty r(w) = {penalty}"
    X, y = blobs(60, 3)
    fit(spec, X, y, solver=solver, tol=1e-3)
    tight = fit(spec, X, y, solver=solver, tol=1e-9)
    assert seen[0] > 1e-9 > seen[-1]
    assert tight.objective_ == pytest.approx(fit(spec, X, y, tol=1e-9).objective_, rel=2e-9)


@pytest.mark.parametrize(
    "spec",
    [
        BALL + "kernel rbf(1)",
        "kernel linear",
        BALL + "penalty r(w) = norm(w, 1)",
        BARS + ELLIPSOIDS,
        BARS + "discount f(d) = indicator(abs(d) <= sd)",
        BARS + "risk rho(X) = cvar(X, 0.9)\nnoise ~ gaussian(sd^2)",
        BALL + "noise ~ gaussian(0.01)  # not data.cov",
    ],
    ids=lambda spec: spec.splitlines()[-1],
)
def test_a_million_hashed_columns_give_the_model_of_the_dense_table(spec):
    hashed, dense = fit(spec, HASHED, LABELS), fit(spec, THIN.toarray(), LABELS)
    assert hashed.objective_ == pytest.approx(dense.objective_, rel=2e-6)
    assert hashed.decision_function(HASHED) == pytest.approx(dense.decision_function(THIN), abs=0.02)


@pytest.mark.parametrize(
    "spec",
    [
        "discount f(d) = indicator(norm(d) <= 100 / data.features)",
        "param c: vector = 1\ndiscount f(d) = indicator(norm(d) <= sum(c) / 50000)",
        "penalty r(w) = norm(w - 0.1)^2",
        "penalty r(w) = sum(pos(0.1 - w)) + norm(w)^2",
    ],
)
def test_empty_columns_stay_where_they_count(spec):
    X = sparse.hstack([THIN[:40], sparse.csr_array((40, 1600))], format="csr")
    expected = fit(spec, X.toarray(), LABELS[:40]).objective_
    assert fit(spec, X, LABELS[:40]).objective_ == pytest.approx(expected, rel=2e-6)


def test_sparse_error_bars_may_be_given_and_are_checked():
    spec, sd = "param sd: vector per row\n" + ELLIPSOIDS, 0.1 * HASHED
    expected = fit(BARS + ELLIPSOIDS, THIN, LABELS).objective_
    assert fit(spec, HASHED, LABELS, {"sd": sd}).objective_ == pytest.approx(expected, rel=2e-6)
    sd.data[sd.indptr[5]] = np.nan
    with pytest.raises(crc.DataError, match=r"'sd' must be a number.* in row 5"):
        fit(spec, HASHED, LABELS, {"sd": sd})


@pytest.mark.parametrize(
    "spec, remedy",
    [
        ("discount f(d) = indicator(mahalanobis(d, data.cov) <= 1)", r"data\.std"),
        (BARS.replace("x)", "x) + 0.01") + ELLIPSOIDS, "0 where the table is"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(monkeypatch, spec, remedy):
    monkeypatch.setattr(resources, "usable_memory", lambda: 4e9)
    with pytest.raises(crc.DataError, match=rf"about [\d,]+ GB, and the limit here is 4 GB.*{remedy}"):
        fit(spec, HASHED, LABELS)


@pytest.mark.parametrize(
    "own, limits",
    [
        ("0::/", {"memory.max": "2000000"}),
        ("0::/slurm/job", {"slurm/memory.max": "2000000", "slurm/job/memory.max": "max"}),
        ("4:cpu:/other\n3:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "2000000"}),
        ("3:memory:/docker/1f", {"memory/memory.limit_in_bytes": "2000000"}),
    ],
)
def test_a_cgroup_limits_the_memory(tmp_path, monkeypatch, own, limits):
    for name, content in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_physical_limit", resources._physical_limit.__wrapped__)
    with pytest.raises(crc.DataError, match="about 5 MB, and the limit here is 1 MB"):
        resources.require_memory(5e6, "this", "use less")


def test_without_cgroups_or_ulimit_the_limit_is_half_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "absent")
    monkeypatch.setattr(resources, "_physical_limit", resources._physical_limit.__wrapped__)
    monkeypatch.setattr(sys, "platform", "win32")
    assert resources.usable_memory() == psutil.virtual_memory().total / 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_ulimit_limits_the_memory(kind):
    source = (
        "import resource; from crc_compiler.resources import usable_memory\n"
        f"resource.setrlimit(resource.{kind}, (10**9, 10**9)); print(usable_memory())"
    )
    assert 0 < float(subprocess.check_output([sys.executable, "-c", source])) < 5e8


@pytest.mark.parametrize(
    "spec, kept",
    [
        ("noise ~ gaussian(0.1)\n# data.cov\nlet unused = data.cov", []),
        ("param S: covariance = half\nlet half = data.cov / 2\nnoise ~ gaussian(S)", ["data.cov"]),
    ],
)
def test_a_statistic_is_kept_only_if_the_noise_uses_it(spec, kept):
    assert crc.compile(BALL + spec).compiled.noise_statistics == kept
