"""A number is bracketed, or it is an error."""

import sys
import threading
import time

import cvxpy as cp
import numpy as np
import pytest
import sympy
from scipy import optimize
from support import minimum

import crc_compiler as crc
from crc_compiler.language.syntax import limits
from crc_compiler.resources import until
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.calculus.budget import within_budget, within_time
from crc_compiler.symbolic.canonical import cutting_planes
from crc_compiler.symbolic.conjugate import rules
from crc_compiler.symbolic.evaluation import scalar_search
from crc_compiler.symbolic.evaluation.evaluator import Evaluator, Unbracketed, limited_work


def without_rules(monkeypatch, expression, **options):
    monkeypatch.setattr(rules, "RULES", [])
    g = crc.conjugate(f"{expression} # by definition", **options)
    assert not g.has_formula
    return g


@pytest.mark.parametrize(
    "expression, point, expected",
    [
        ("log(1 + sum(exp(d)))", [0.7, 0.7], np.inf),
        ("log(1 + sum(exp(d)))", [0.25, 0.25], -1.5 * np.log(2)),
        ("xlogx(d) - xlogx(1 + d)", -1, -np.log(1 - np.exp(-1))),
        ("infconv(abs(d), d^2)", 1.7, np.inf),
        ("d^2 if 1000 < d < 1000.001 else inf", 0, -1e6),
        ("(d - 1e9)^2", 2, 2e9 + 1),
        ("xlogx(d)", 40, np.exp(39)),
        ("d[0]^2 / (2 * d[1]) if d[1] > 0 else inf", [2, -1], np.inf),
        ("d[0]^2 / (2 * d[1]) if d[1] > 0 else inf", [1, -1], 0),
        # These have no cone form.
        ("sum(logsinhc(d))", [1.5, 0], np.inf),
        ("sqrt(1 + norm(d)^2 + sum(d^4) / (1 + norm(d)^2) / 9)", [3, 0], np.inf),
        ("sum(d^2 - d^3 / 2 + d^4 / 10) + indicator(sum(d) == 0)", [1, 1], 0),
    ],
)
def test_the_definition_alone(monkeypatch, expression, point, expected):
    assert without_rules(monkeypatch, expression)(point) == pytest.approx(expected, rel=1e-7, abs=1e-6)


def test_cutting_planes_meet_a_search_by_entry(monkeypatch):
    point = [0.3, -0.8, 0.5]
    expected = sum(
        -optimize.minimize_scalar(lambda d, s=s: np.log(np.sinh(d) / d) - s * d, (0.1, 0.2), tol=1e-12).fun
        for s in point
    )
    g = without_rules(monkeypatch, "sum(logsinhc(d))  ")
    assert g(point) == pytest.approx(expected, rel=1e-7)
    assert 1 / np.tanh(d := g.subgradient(point)) - 1 / d == pytest.approx(point, abs=1e-3)


def test_what_is_not_bracketed_is_an_error(monkeypatch):
    g = without_rules(monkeypatch, "sum(logsinhc(d)) + 0")
    monkeypatch.setattr(cutting_planes, "_ROUNDS", 0)
    monkeypatch.setattr(cutting_planes, "_smooth_minimum", lambda *_: None)
    with pytest.raises(crc.SolveError, match="could not be bracketed"):
        g([0.3, 0.1])


def test_a_growth_that_rounding_hides_is_found(monkeypatch):
    assert without_rules(monkeypatch, "xlogx(d) - xlogx(1 + d)")(0) == np.inf  # like a logarithm


@pytest.mark.parametrize("m, r", [(1e6, 1e-6), (1e6, 1), (1e4, 1e-4), (1e8, 1), (10, 0.1)])
@pytest.mark.parametrize("square", ["sum(pos(m + r*d)^2 - m^2)", "norm(m + r*d)^2 - norm(m)^2"])
def test_a_false_ray_gives_no_number(monkeypatch, square, m, r):
    g = without_rules(monkeypatch, f"({square}) / (2*r)", types={"m": "vector"})
    try:
        assert g([m + r**0.5, m], m=[m, m], r=r) == pytest.approx(0.5, rel=1e-4)
    except crc.SolveError as error:
        assert m > 1000 and "could not be bracketed" in str(error)


def test_a_search_that_finds_no_point_or_no_end_is_unsure():
    def nowhere(t):
        return np.full_like(t, np.nan), np.full_like(t, np.nan)

    def ever_slower(t):
        return t**-0.01, -0.01 * t**-1.01

    with np.errstate(all="ignore"):
        for probe in (nowhere, ever_slower):
            found = scalar_search.minimise(probe, True)
            assert found.unsure.all()
            assert not (found.empty | found.unbounded).any()


def test_a_constraint_gives_its_multiplier_to_the_subgradient():
    f = crc.conjugate("min(t^2 if t >= 2 * d else inf for t)").conjugate()
    assert (f(1.5), f.subgradient(1.5)) == pytest.approx((9, 12))


def at_most(left, right):
    return atoms.Indicator(atoms.Every(atoms.AtMost(left, right)))


@pytest.mark.parametrize(
    "expression, wrong, point, expected",
    [
        ("huber(d, 1)", lambda s: s**2 / 2, 2, np.inf),
        ("huber(d, 1)", lambda s: s**2 / 2 + at_most(atoms.Abs(s), 1.05), 1.02, np.inf),
        ("d^2 if d >= 0 else inf", lambda s: s**2 / 4 + at_most(0, s), -1, 0),
        ("indicator(d >= 0 and sum(d) == 1)", lambda s: atoms.total(s) / 3, [3, 0, 0], 3),
        ("max(d)", lambda s: at_most(0, s), [1, 1], np.inf),
        ("indicator(norm(d) <= 1)", lambda s: sympy.oo, [3, 4], 5),
    ],
)
def test_a_formula_with_the_wrong_domain_is_discarded(monkeypatch, expression, wrong, point, expected):
    monkeypatch.setattr(rules, "RULES", [lambda goal, log: wrong(goal.y)])
    g = crc.conjugate(f"{expression} # to be spoiled at {point}")
    assert not g.has_formula
    assert g(point) == pytest.approx(expected, abs=1e-6)


def test_a_formula_that_holds_only_at_the_trial_value_is_not_printed(monkeypatch):
    def frozen(goal, log):
        (a,) = (value for symbol, value in goal.assume.values.items() if symbol.name == "a")
        return goal.y**2 / (4 * float(a.item()))

    monkeypatch.setattr(rules, "RULES", [frozen])
    g = crc.conjugate("a * d^2 # frozen")
    assert not g.has_formula
    assert g(2, a=7) == pytest.approx(1 / 7)


def test_a_printed_condition_is_enforced_and_other_values_get_their_own_formula():
    g = crc.conjugate("d^p")
    assert str(g).endswith("for 2 < p < 3")
    assert [g(-2, p=p) for p in (2, 2.5)] == pytest.approx([1, 0])
    with pytest.raises(crc.DataError, match="is assumed"):
        crc.conjugate(str(g)).conjugate()(-2, p=2)


@pytest.mark.parametrize("expression", ["abs(d)^p", "abs(d)^p / p", "3 * abs(d)^p"])
def test_an_infinite_exponent_is_a_wall(expression):
    assert crc.conjugate(expression)(-2, p=np.inf) == 2


@pytest.mark.parametrize(
    "expression, point, values",
    [
        ("log(cosh(a * d)) / a", 0.5, {"a": np.inf}),
        ("sum(abs(d)^a)^(1 / a)", [0.2, 0.3], {"a": np.inf}),
        ("a * log(sum(exp(d / a)))", [0.5, 0.5], {"a": 0}),
    ],
)
def test_an_edge_value_that_is_not_the_limit_is_refused(expression, point, values):
    with pytest.raises(crc.DataError, match="no evident limit"):
        crc.conjugate(expression, types={"a": "nonnegative"})(point, **values)


def test_a_zero_entry_is_not_taken_for_a_limit():
    assert crc.conjugate("sum(exp(a * d))", types={"a": "vector"})([1, 0], a=[1, 0]) == pytest.approx(-2)
    assert crc.conjugate("indicator(dot(a, d) <= b)")([2, 0], a=[1, 0], b=3) == pytest.approx(6)
    assert crc.conjugate("dot(a, d)^2")([1, 2], a=[1e-5, 0]) == np.inf
    assert crc.conjugate("-geo_mean(a * d)", types={"a": "vector"})([-1, -1, -1], a=[1, 0, 2]) == np.inf
    assert crc.conjugate("rel_entr(a, d)", types={"a": "nonnegative"})(-1, a=0) == 0
    assert str(crc.conjugate("max(a * d)", types={"a": "vector"})).endswith("for a > 0")


def test_the_order_of_a_norm_is_no_infinite_factor():
    g = crc.conjugate("norm(h, inf) * abs(d)", types={"h": "vector"})
    assert str(g) == "indicator(abs(s) <= norm(h, inf))"
    assert [g(s, h=[1, 2]) for s in (1.9, 2.1)] == [0, np.inf]


def test_a_formula_has_its_limit_at_the_end_of_its_domain():
    g = crc.conjugate("lam * d / (mu - d) if d < mu else inf")
    assert crc.conjugate(str(g)).conjugate()(0, lam=3, mu=2) == pytest.approx(3)


def test_a_multiplier_may_be_zero():
    assert crc.conjugate("indicator(dot([1, -2], d) <= 1 and d >= 0)")([0, 0]) == pytest.approx(0)


@pytest.mark.parametrize("phi", ["xlogx(Q)", "Q - 1 - log(Q)", "(sqrt(Q) - 1)^2", "(Q - 1)^2 / Q"])
def test_a_ball_of_radius_zero_gives_the_mean(phi):
    assert crc.divergence(f"indicator(E[{phi}] <= r)")([0, 1, 5], r=0) == pytest.approx(2)


def test_a_dual_is_finite_at_its_risks_subgradient():
    rho, p = crc.risk("expectile(X, t)"), np.array([0.2, 0.4, 0.3, 0.1])
    density = rho.primal.subgradient([1, -2, 0.5, 3], probabilities=p, t=0.8) / p
    assert rho.dual(density, probabilities=p, t=0.8) == 0


def test_a_thin_set_that_is_not_convex_is_refused():
    with pytest.raises(crc.SpecError, match="not convex"):
        crc.divergence("indicator(E[abs(Q - 1)^0.5] <= 0.2)")


def test_an_equation_on_a_sum_does_not_bind_each_entry():
    outcomes, q = np.array([1.0, -2, 0.5, 3]), cp.Variable(4)
    distance = cp.sum(cp.rel_entr(q, (1 + q) / 2) + cp.rel_entr(1, (1 + q) / 2)) / 4
    expected = -minimum(-outcomes @ q / 4, [distance <= 0.1, cp.sum(q) == 4])
    rho = crc.divergence("indicator(E[xlogx(Q) - 2 * xlogx((1 + Q) / 2)] <= 0.1)")
    assert rho(outcomes) == pytest.approx(expected, rel=1e-6)
    assert rho.primal.has_formula


def test_a_maximum_of_many_lines():
    random = np.random.default_rng(0)
    table = random.normal(size=(200, 3)).round(2)
    lines = crc.conjugate(f"max({', '.join(f'{i} * d - {i * i}' for i in range(200))})")
    assert [lines(s) for s in (1.5, 199, 199.5)] == [2.5, 199**2, np.inf]
    assert lines.has_formula
    planes = crc.conjugate(f"max({', '.join(f'{a} * d[0] + {b} * d[1] + {c}' for a, b, c in table)})")
    d = cp.Variable(2)
    assert planes([0.1, 0.2]) == pytest.approx(
        -minimum(cp.max(table[:, :2] @ d + table[:, 2]) - d @ [0.1, 0.2])
    )


def endless(*_):
    while True:
        pass


def restless(goal, log):
    while True:
        goal.of(goal.f, log)


def test_a_derivation_that_runs_on_is_left_as_its_definition(monkeypatch):
    monkeypatch.setattr(rules, "RULES", [restless])
    assert crc.conjugate("d^2 # endless")(2) == pytest.approx(1)
    monkeypatch.setattr(rules, "RULES", [endless])
    monkeypatch.setattr(limits, "SECONDS_FOR_A_STATEMENT", 0.05)
    with pytest.raises(crc.SpecError, match="took more than"):
        crc.conjugate("d^2 # endless again")(1)


def test_a_pause_does_not_change_the_formula(monkeypatch):
    class HastyTimer(threading.Timer):
        """With it, a tenth of a second counts as 100."""

        def __init__(self, seconds, function):
            super().__init__(seconds / 1000, function)

    def pause(goal, log):
        time.sleep(0.1)

    monkeypatch.setattr(threading, "Timer", HastyTimer)
    monkeypatch.setattr(rules, "RULES", [pause, *rules.RULES])
    paused = "abs(d) + d^2/2 # paused"
    with pytest.raises(crc.SpecError, match="took more than"):
        str(crc.conjugate(paused))
    monkeypatch.setattr(limits, "SECONDS_FOR_A_STATEMENT", 1e6)
    assert str(crc.conjugate(paused)) == "pos(abs(s) - 1)^2/2"


def test_a_deadline_that_has_passed_does_not_change_the_formula():
    expression = "norm(d) + norm(d, inf)"  # the cone solver checks its conjugate
    with until(time.monotonic()):
        late = crc.conjugate(f"{expression} # late")
        assert str(late) == "infconv(indicator(norm(s) <= 1), indicator(norm(s, 1) <= 1))"


def test_a_value_past_the_limit_on_work_is_unbracketed():
    g = crc.conjugate("d^2 # checked")
    term, x = g._shown.function.term, g._shown.function.x
    with limited_work(2), pytest.raises(Unbracketed):
        Evaluator({}).value(term, {x: np.ones((1, 1))})
    assert Evaluator({}).value(term, {x: np.ones((1, 1))}) == 0.25


def test_an_inner_budget_never_outlasts_an_outer_one():
    def busy():
        while True:
            at_most(1, 2)

    assert within_budget(lambda: [within_budget(busy, 1000)], 10**9) == [None]
    assert within_budget(lambda: [within_budget(busy, 10**9)], 1000) is None


def test_the_time_limit_holds_in_any_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(within_time(endless, 0.05)))
    thread.start()
    thread.join()
    assert results == [None]


@pytest.mark.parametrize("fault", [NameError, ValueError, TypeError, ZeroDivisionError])
def test_the_budget_hides_no_fault_of_ours(fault):
    def work():
        raise fault

    with pytest.raises(fault):
        within_budget(work)
    assert within_budget(lambda: sympy.Poly(sympy.sin(sympy.Symbol("x")), sympy.Symbol("x"))) is None


def test_the_budget_leaves_a_debugger_its_calls():
    seen, before = [], sys.gettrace()
    sys.settrace(lambda frame, *_: seen.append(frame.f_code.co_name))
    try:
        within_budget(lambda: at_most(1, 2))
    finally:
        sys.settrace(before)
    assert "at_most" in seen


@pytest.mark.parametrize(
    ("expression", "s", "expected"),
    [
        ("-2*sqrt(d*(1 - d)) if 0 <= d <= 1 else inf", 1e9, 1e9),
        ("-2*sqrt(d*(1 - d)) if 0 <= d <= 1 else inf", -1e9, 1e-9),
        ("-sqrt(d*(3 - d)) if 0 <= d <= 3 else inf", 1e7, 3e7),
        ("-log(d) - log(1 - d) if 0 < d < 1 else inf", 1e9, 1e9 - 1 - np.log(1e9)),
        ("d^2/2 - log(d) if d > 0 else inf", -1e9, -1 - np.log(1e9)),
    ],
)
def test_a_root_beside_its_asymptote_keeps_its_digits(expression, s, expected):
    assert crc.conjugate(expression)(s) == pytest.approx(expected, rel=1e-12, abs=0)
