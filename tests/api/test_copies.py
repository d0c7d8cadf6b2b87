"""Copies and pickles of specs, functions, risks and cvxpy problems, here and in a fresh process."""

import copy
import pickle
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
from support import PAPER, blobs

import crc_compiler as crc

LOSSES = np.array([1.0, 2, 3, 4, 10])
POINT = np.array([0.3, -1.2, 0.5])
ENTROPIC = "noise ~ gaussian(0.25)\nrisk rho(X) = entropic(X, 1)"


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def twice(value):
    return copy.deepcopy(pickled(copy.deepcopy(value)))


def python(source, given=b""):
    done = subprocess.run([sys.executable, "-c", source], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize(
    ("make", "point", "expected"),
    [
        (lambda: crc.conjugate("d^2"), 2, 1),
        (lambda: crc.conjugate("d^2").conjugate(), 2, 4),
        (lambda: crc.conjugate("d^2").conjugate().conjugate(), 2, 1),
        (lambda: crc.risk("cvar(X, 0.2)"), LOSSES, 4.75),
        (lambda: crc.risk("cvar(X, 0.2)").primal, LOSSES, 4.75),
        (lambda: crc.risk("cvar(X, 0.2)").dual, [2, 0], np.inf),
        (lambda: crc.divergence("kl(Q)"), [0, 1], np.log((1 + np.e) / 2)),
        (lambda: crc.compile("discount f(d) = norm(d)^2").regularizer, [2, 4], 5),
        (lambda: crc.compile("discount f(d) = norm(d)^2").discount, [2, 4], 20),
        (lambda: crc.compile(ENTROPIC).risk_measure, [0, 1], np.log((1 + np.e) / 2)),
    ],
)
def test_functions_and_risks(make, point, expected, duplicate):
    original = make()
    assert duplicate(original)(point) == pytest.approx(expected)
    assert repr(duplicate(original)) == repr(original)


def test_a_copy_keeps_the_types_and_conditions_that_were_given():
    types = {"b": "real"}
    g = crc.conjugate("a*d^2/2 + b*d", types, assume=(condition for condition in ["a > 1"]))
    types.clear()
    assert pickled(g)(1, a=2, b=-1) == pytest.approx(1)
    with pytest.raises(crc.DataError, match="a > 1"):
        pickled(g)(1, a=0.5, b=-1)


def cvar(level):
    x = cp.Variable()
    value, constraints = crc.risk("cvar(X, p)").to_cvxpy(LOSSES * x, p=level)
    return value, [x == 1, *constraints]


def chi_squared_of_convex_losses(radius):
    x = cp.Variable()
    return crc.divergence("indicator(E[(Q - 1)^2] <= r)").to_cvxpy(cp.abs(LOSSES - x), r=radius)


def weighted(chance):
    chances = cp.hstack([chance, (1 - chance) / 2, (1 - chance) / 2])
    return crc.risk("entropic(X, 2)").to_cvxpy(POINT, probabilities=chances)


def ellipsoid(size):
    regularizer = crc.compile(PAPER).regularizer
    return regularizer.to_cvxpy(4 * POINT, alpha=size, Sigma=size * (np.eye(3) + 0.2))


def perspective_by_row(a):
    scale = cp.Variable(2)
    g = crc.conjugate("a * norm(d)^2 + indicator(norm(d, 1) <= 2)")
    value, constraints = g.perspective(np.array([POINT, 2 * POINT]), scale, a=a)
    return cp.sum(value + scale), constraints


def without_formula(a):
    return crc.conjugate("a * exp(d) + d^4 + abs(d - 1)").to_cvxpy(3, a=a)


def problem_of(form):
    return cp.Problem(cp.Minimize(form[0]), form[1])


FORMS = [cvar, chi_squared_of_convex_losses, weighted, ellipsoid, perspective_by_row, without_formula]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, twice])
@pytest.mark.parametrize("form", FORMS)
def test_a_copied_problem_follows_its_own_parameter(form, duplicate):
    parameter = cp.Parameter(pos=True, value=0.8)
    problem = problem_of(form(parameter))
    own_parameter, own = duplicate((parameter, problem))
    own_parameter.value, parameter.value = 0.2, 0.5
    assert own.solve("CLARABEL") == pytest.approx(problem_of(form(0.2)).solve("CLARABEL"), rel=1e-5)
    assert problem.solve("CLARABEL") == pytest.approx(problem_of(form(0.5)).solve("CLARABEL"), rel=1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copied_problem_checks_its_own_parameter(duplicate):
    level = cp.Parameter(pos=True, value=0.8)
    own_level, own = duplicate((level, problem_of(cvar(level))))
    own_level.value = 1.5
    with pytest.raises(crc.DataError, match="p must lie between 0 and 1"):
        own.solve("CLARABEL")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_training_program(duplicate):
    X, y = blobs(40, 3)
    spec = duplicate(crc.compile(PAPER))
    program, model = duplicate(spec.program(X, y)), spec.estimator().fit(X, y)
    assert program.problem.solve("CLARABEL") == pytest.approx(model.objective_, rel=1e-5)
    assert program.w.value == pytest.approx(model.coef_[0], abs=1e-2)


def test_problems_are_solved_in_a_fresh_process():
    parameter = cp.Parameter(pos=True, value=0.8)
    problems = [problem_of(form(parameter)) for form in FORMS]
    source = (
        "import pickle, sys\n"
        "parameter, problems = pickle.load(sys.stdin.buffer)\n"
        "parameter.value = 0.2\n"
        "print(*(problem.solve('CLARABEL') for problem in problems))"
    )
    found = [float(value) for value in python(source, pickle.dumps((parameter, problems))).split()]
    assert found == pytest.approx([problem_of(form(0.2)).solve("CLARABEL") for form in FORMS], rel=1e-5)


def test_two_fresh_processes_do_not_confuse_their_variables():
    """Both count cvxpy's ids from 1, so the second's new variables would take the ids of the first's."""
    made = python(
        "import pickle, sys, cvxpy as cp, crc_compiler as crc\n"
        "x = cp.Variable(3)\n"
        "value, constraints = crc.conjugate('indicator(norm(d, 1) <= 2)').to_cvxpy(x)\n"
        "problem = cp.Problem(cp.Minimize(value + 3 * cp.norm1(x - [1, -2, 3])), constraints)\n"
        "pickle.dump(problem, sys.stdout.buffer)"
    )
    solved = python("import pickle, sys; print(pickle.load(sys.stdin.buffer).solve('CLARABEL'))", made)
    assert float(solved) == pytest.approx(6)
