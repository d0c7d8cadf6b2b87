"""Write docs/discounts.md from the compiler's own derivations."""

from pathlib import Path

import crc_compiler as crc

PARAMETERS = """
param a: positive = 0.5
param c: positive = 2
param q: positive = 3
param h: vector = 1
param Sigma: covariance = 1
param D: matrix
param gamma: positive = 1
param p: probability = 0.9
"""
DISCOUNTS = {
    "Sets": [
        "indicator(norm(d) <= c)",
        "indicator(mahalanobis(d, Sigma) <= c)",
        "indicator(abs(d) <= h)",
        "indicator(norm(d, 1) <= c)",
        "indicator(-a <= d <= c)",
        "indicator(norm(d, inf) <= a and norm(d, 1) <= c)",
    ],
    "Profiles of a norm": [
        "a * norm(d)",
        "a * norm(d)^2",
        "a * pos(norm(d) - c)",
        "a * pos(norm(d) - c)^2",
        "a * norm(d) if norm(d) <= c else inf",
        "mahalanobis(d, Sigma)^2 / 2",
        "norm(d, 1)^2 / 2",
        "norm(d)^q / q",
        "huber(norm(d), c)",
        "sqrt(1 + norm(d)^2) - 1",
        "exp(norm(d)) - norm(d) - 1",
        "cosh(norm(d)) - 1",
        "norm(d) - log(1 + norm(d))",
    ],
    "By entry, and combinations": [
        "sum(huber(d, c))",
        "sum(exp(d) - d - 1)",
        "sum(max(a * d, -c * d))",
        "a * norm(d, 1) + c * norm(d)^2",
        "a * norm(d, 1) + indicator(norm(d) <= c)",
        "infconv(norm(d)^2 / 2, a * norm(d))",
        "norm(d)^2 + exp(norm(d)) - norm(d) - 1",
    ],
}
RISKS = [
    ("gaussian(Sigma)", "entropic(X, gamma)"),
    ("gaussian(Sigma)", "quantile(X, p)"),
    ("gaussian(Sigma)", "cvar(X, p)"),
    ("gaussian(Sigma)", "evar(X, p)"),
    ("moments(Sigma)", "cvar(X, p)"),
    ("ellipsoid(Sigma)", "worst(X)"),
    ("uniform(h)", "worst(X)"),
    ("uniform(h)", "entropic(X, gamma)"),
    ("rademacher(h)", "entropic(X, gamma)"),
    ("laplace(h)", "entropic(X, gamma)"),
    ("samples(D)", "cvar(X, p)"),
    ("samples(D)", "entropic(X, gamma)"),
]
INTRODUCTION = """# Discounts and regularizers

The compiler derived every regularizer here; `python docs/make_discounts.py` writes the page.

`a`, `c`, `gamma` and the vector `h` are positive, `q > 1`, and `0.5 < p < 1`. Conjugation works both ways, so
a formula for `g`, taken as a discount, has `f` as its regularizer. The last column is the
[way to the program](mathematics.md#conjugates).
"""


def row(statements: str, *stated: str) -> str:
    spec = crc.compile(PARAMETERS + statements)
    formulas = " | ".join(f"`{formula}`" for formula in (*stated, spec.regularizer))
    return f"| {formulas} | {spec.explain().facts['route']} |"


def page() -> str:
    lines = [INTRODUCTION]
    for title, discounts in DISCOUNTS.items():
        lines += [f"## {title}\n", "| discount `f(d)` | regularizer `g(s)` | way |", "|---|---|---|"]
        lines += [*(row(f"discount f(d) = {f}", f) for f in discounts), ""]
    lines += ["## Risk measures\n", "| noise | risk | regularizer `g(s)` | way |", "|---|---|---|---|"]
    lines += [row(f"noise ~ {law}\nrisk rho(X) = {risk}", law, risk) for law, risk in RISKS]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("discounts.md").write_text(page(), encoding="utf-8")
