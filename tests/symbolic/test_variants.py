"""The rules fit kinds of functions: neither other names nor other scales may lose or change a formula.

A sample of the cases runs by default. With CRC_ALL_VARIANTS=1 all do, which takes about ten minutes.
"""

import os
import re

import numpy as np
import pytest
from definitions import supremum
from support import cases

import crc_compiler as crc
from crc_compiler.symbolic import atoms, printing
from crc_compiler.symbolic.atoms.symbols import Literal, Var, variables

EVERY_CASE = [
    case
    for name in ("conjugates", "published", "fresh", "literature")
    for case in cases(name)
    if not case.get("refuse")
]
# sympy's order of the arguments differs between their names, or a scale hides their form.
SENSITIVE_TO_NAMES = {"clt_set", "posynomial", "skglm_slope3"}
SENSITIVE_TO_SCALES = {"fair", "ball_and_box", "matrix_linf", "group_norms", "beck_power", "geomean"}
SLOW = {"rf_rlvar", "cgf_lazy_walk", "ball_cressie_read"}  # left to the full run
GAIN, RATE = 2, 0.25  # powers of 2, so that a point on a domain's boundary stays there


def sample(sensitive):
    if os.environ.get("CRC_ALL_VARIANTS"):
        return EVERY_CASE
    chosen = ({case["id"] for case in EVERY_CASE[::17]} | sensitive) - SLOW
    return [case for case in EVERY_CASE if case["id"] in chosen]


def close(expected):
    return pytest.approx(float(expected), rel=2e-6, abs=2e-6)


def values_of(case):
    return {name: float(value) if value == "inf" else value for name, value in case.get("params", {}).items()}


def derived(case):
    if "f" in case:
        return crc.conjugate(case["f"], types=case.get("types"))
    spec = crc.compile(case["spec"])
    if case["kind"] == "regularizer":
        return spec.regularizer
    return spec.risk_measure.primal if "divergence " in case["spec"] else spec.risk_measure.dual


def replaced(text, names):
    return re.sub(r"(?<![\w.])\w+\b(?!\()", lambda word: names.get(word[0], word[0]), text)


def renamed(case, initial):
    """The case with long names in the reverse of their order, and the table of those names."""
    old = sorted(case.get("params", ()), reverse=True)
    names = {name: f"{initial}{position}name" for position, name in enumerate(old)}
    if "spec" in case:
        names |= {"d": "delta", "X": "outcome", "Q": "density"}
        return case | {"spec": replaced(case["spec"], names)}, names
    names["d"] = "s"
    types = {names[name]: kind for name, kind in case.get("types", {}).items()}
    return case | {"f": replaced(case["f"], names), "types": types}, names


def written_with(function, names, variable):
    """The text of a function's formula, with these names for its parameters and this for its variable."""
    term = function._shown.function.term
    (x,) = variables(term) or [None]

    def symbol(old):
        if isinstance(old, Literal) or not isinstance(old, Var):
            return old
        name = variable if old == x else replaced(old.name, names)
        dims = tuple(map(symbol, old.dims))
        return Var(name, dims, old.serial, bool(old.is_positive), bool(old.is_negative))

    return printing.text(term.xreplace({old: symbol(old) for old in term.atoms(Var)}))


def optimisations(function):
    return len(function._shown.function.term.atoms(atoms.Binder))


@pytest.mark.parametrize("initial", "Az")
@pytest.mark.parametrize("case", sample(SENSITIVE_TO_NAMES), ids=lambda case: case["id"])
def test_other_names_give_the_same_formula(case, initial):
    other, names = renamed(case, initial)
    function, back = derived(other), {new: old for old, new in names.items()}
    assert written_with(function, back, "point") == written_with(derived(case), {}, "point")
    values = {names[name]: value for name, value in values_of(case).items()}
    point, expected = case["points"][-1]
    if case.get("kind") == "risk":
        function = crc.compile(other["spec"]).risk_measure
    assert function(point, **values) == close(expected)


@pytest.mark.parametrize(
    "case", [case for case in sample(SENSITIVE_TO_SCALES) if "f" in case], ids=lambda case: case["id"]
)
def test_other_scales_keep_the_formula(case):
    """a·f(b·d) has the conjugate a·g(s / (a·b))."""
    function = derived(case | {"f": f"gain * ({replaced(case['f'], {'d': '(rate * d)'})})"})
    assert function.has_formula >= derived(case).has_formula
    assert optimisations(function) <= optimisations(derived(case))
    for point, expected in case["points"]:
        found = function(GAIN * RATE * np.array(point), gain=GAIN, rate=RATE, **values_of(case))
        assert found == close(GAIN * float(expected))


@pytest.mark.parametrize(
    "expression, definition, formula",
    [
        ("2*max(d) - min(d)", "2*max(d) + max(-d)", "indicator(norm(s, 1) <= 3 and sum(s) == 1)"),
        (
            "max(3*d - 1) - min(d/2) - 2",
            "max(3*d - 1) + max(-d/2) - 2",
            "3 if norm(s, 1) <= 3.5 and sum(s) == 2.5 else inf",
        ),
        ("norm(pos(2*abs(d) - 1))", "norm(pos(2*abs(d) - 1))", "norm(s, 1)/2 if norm(s) <= 2 else inf"),
    ],
)
def test_any_weights_have_a_formula(expression, definition, formula):
    g = crc.conjugate(expression)
    assert str(g) == formula
    for point in ([1.5, 0.25, -0.75], [2.5, 0.25, -0.25], [3, -1, -1], [0.5, 1, 1]):
        assert g(point) == pytest.approx(supremum(definition, point), abs=1e-5)


def test_a_multiple_of_a_cvar_has_its_closed_form():
    risks = ("E[X]/2 + min(t/2 + 2*E[pos(X - t)] for t)", "E[X]/2 + cvar(X, 0.75)/2")
    first, second = (crc.compile(f"noise ~ gaussian(1)\nrisk rho(X) = {risk}").regularizer for risk in risks)
    assert str(first) == str(second)


@pytest.mark.parametrize("d", ["d", "sw", "delta"])
def test_an_infimal_convolution_prints_in_any_variable(d):
    expression = f"infconv(norm({d}), norm({d}, 1)^2)"
    assert str(crc.compile(f"discount f({d}) = {expression}").discount) == expression
