"""What `explain` says about `measured`."""

from __future__ import annotations

from crc_compiler.derivation.explain.document import Display, Section
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.symbolic.printing.steps import Step

_MEAN = Display("mᵢ = μ + T(T + Vᵢ)⁻¹(xᵢ − μ)", r"m_i = \mu + T (T + V_i)^{-1} (x_i - \mu)")
_COVARIANCE = Display("Sᵢ = T − T(T + Vᵢ)⁻¹T", r"S_i = T - T (T + V_i)^{-1} T")
_MU = Display("μ", r"\mu")
_LOSS = Display("Lᵢ(r) = L(r·σ/σᵢ)", r"L_i(r) = L(r \, \sigma / \sigma_i)")
_TYPICAL = Display("σ", r"\sigma")


def measurement_section(spec: CheckedSpec) -> Section:
    steps = []
    if "x" in spec.measured:
        steps += [
            Step("A row xᵢ is a true row plus an error whose covariance Vᵢ is {}.", (spec.measured["x"],))
            if spec.measured["x"] != 0
            else Step("The values of a row xᵢ are exact, so its errors' covariance Vᵢ is 0."),
            Step("A missing value is the limit of an infinite variance."),
            Step(
                "The true rows' mean {} and covariance T are estimated by expectation maximisation. The "
                "model is trained on, and applied to, each true row's mean, row.x",
                (_MU,),
                _MEAN,
            ),
            Step("What stays unknown of that row has the covariance row.cov", gives=_COVARIANCE),
        ]
    if spec.regression and spec.is_linear:
        steps += _scatter_steps(spec)
    return Section("measurement", "Measurement", steps)


def _scatter_steps(spec: CheckedSpec) -> list[Step]:
    text, latex, steps = "σᵢ² = τ²", r"\sigma_i^2 = \tau^2", []
    if spec.measured.get("y", 0) != 0:
        steps.append(Step("A target has an error whose variance vᵢ is {}.", (spec.measured["y"],)))
        text, latex = text + " + vᵢ", latex + " + v_i"
    if "x" in spec.measured:
        text, latex = text + " + w·Sᵢw", latex + r" + w^\top S_i w"
    return [
        *steps,
        Step(
            "With the scatter τ, which is estimated in turns with the fit, a residual has the variance",
            gives=Display(text, latex),
        ),
        Step("The loss takes each residual scaled to the median deviation {}", (_TYPICAL,), _LOSS),
    ]
