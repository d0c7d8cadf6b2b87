"""Quantile regression of simulated spending on income, where each income has its own error bar.

Give a file name to save the picture:  python examples/quantile_regression.py quantiles.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import crc_compiler as crc

spec = crc.compile("""
param tau: probability = 0.5
param sd: vector per row
discount f(d) = indicator(abs(d) <= sd)
regress pinball(tau)
penalty r(w) = 0
""")

random = np.random.default_rng(0)
income = random.uniform(10, 100, (150, 1))
spending = 5 + income[:, 0] * random.normal(0.45, 0.08, 150)
bars = income * random.uniform(0.02, 0.15, income.shape)
observed = income + bars * random.uniform(-1, 1, income.shape)

figure = Figure(figsize=(7, 4.4), layout="constrained")
axes = figure.subplots()
axes.errorbar(observed[:, 0], spending, xerr=bars[:, 0], fmt=".", color="0.45", ecolor="0.8", zorder=0)
ends = np.array([[5.0], [115.0]])
for tau, colour in [(0.9, "tab:red"), (0.5, "tab:green"), (0.1, "tab:blue")]:
    for name, sd, style in [("with error bars", bars, "-"), ("without", 0 * bars, "--")]:
        model = spec.estimator(tau=tau).fit(observed, spending, sd=sd)
        below = np.mean(spending <= model.predict(observed) + 1e-6)
        label = f"τ = {tau}, {name}: {below:.0%} of rows below"
        axes.plot(ends, model.predict(ends), style, color=colour, label=label)
        print(f"tau = {tau}, {name}: slope {model.coef_[0]:.3f}, {below:.0%} of rows below")

axes.set(xlabel="income, as observed", ylabel="spending", title="Error bars move the outer quantiles outward")
axes.legend(fontsize="small", frameon=False)
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=110)
