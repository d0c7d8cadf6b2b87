"""A line through points with error bars on both axes. The table is simulated, with a slope of 4."""

import sys
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import crc_compiler as crc
from crc_compiler.analysis import coefficients, plot_fit

here = Path(__file__).parent
table = pd.read_csv(here / "data/galaxies.csv")
X, y = table.drop(columns="mass"), table["mass"]  # the error bars stay in X

model = crc.load(here / "measured_line.crc").estimator().fit(X, y)
plain = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit(table[["speed"]], y)
print(coefficients(model, X, y, draws=50).round(2))
print(f"scatter {model.scatter_:.2f}; least squares gives the slope {plain.coef_[0]:.2f}")

if len(sys.argv) > 1:
    ax = plot_fit(model, X, y, target_name="mass")
    ax.axline((0, plain.intercept_), slope=plain.coef_[0], color="black", ls="--", label="least squares")
    ax.legend(frameon=False)
    pyplot.savefig(sys.argv[1], dpi=110)
    pyplot.close()
