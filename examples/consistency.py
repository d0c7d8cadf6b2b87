"""As the rows grow and λ falls, a kernel regression's risk approaches the Bayes risk.

    python examples/consistency.py [PICTURE]

The target is sin(2x) plus Gaussian noise, so both risks are integrals, and no test sample is needed.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import optimize, stats

import crc_compiler as crc

NOISE, SIZES, SEEDS = 0.5, (30, 100, 300, 1000, 3000), 5
LOSSES = {
    "eps_insensitive(0.1)": lambda r: np.maximum(abs(r) - 0.1, 0),
    "huber(0.5)": lambda r: np.where(abs(r) <= 0.5, r**2 / 2, 0.5 * (abs(r) - 0.25)),
    "logistic": lambda r: 2 * np.log(np.cosh(r / 2)),
    "pinball(0.8)": lambda r: np.maximum(0.8 * r, -0.2 * r),
}
GRID = (np.arange(300)[:, None] + 0.5) / 300 * 6 - 3
ERRORS = NOISE * stats.norm.ppf((np.arange(2000) + 0.5) / 2000)


def excess_risk(loss, rows, seed):
    """Relative to the Bayes risk, which a constant shift of the true curve attains."""
    random = np.random.default_rng(seed)
    X = random.uniform(-3, 3, (rows, 1))
    y = random.normal(np.sin(2 * X[:, 0]), NOISE)
    lam = 0.02 * rows**-0.45  # so that λ → 0 and λ²·rows → ∞
    model = crc.CRCRegressor(f"regress {loss}\nkernel rbf(1)", C=1 / (2 * lam * rows)).fit(X, y)
    risk = LOSSES[loss](np.sin(2 * GRID) + ERRORS - model.predict(GRID)[:, None]).mean()
    bayes = optimize.minimize_scalar(lambda shift: LOSSES[loss](ERRORS - shift).mean()).fun
    return risk / bayes - 1


if __name__ == "__main__":
    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for loss in LOSSES:
        means = [np.mean([excess_risk(loss, rows, seed) for seed in range(SEEDS)]) for rows in SIZES]
        print(f"| `{loss}` |", " | ".join(f"{mean:.1%}" for mean in means), "|")
        axes.loglog(SIZES, means, marker="o", markersize=3, label=loss)
    axes.set(xlabel="training rows", ylabel="risk / Bayes risk − 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1], dpi=110)
