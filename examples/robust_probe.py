"""A linear probe on scikit-learn's digits that holds up when every pixel may change a little.

Give a file name to save the picture:  python examples/robust_probe.py probe.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import crc_compiler as crc
from crc_compiler.analysis import certify

TRAINED, RADII = 0.1, np.linspace(0, 0.2, 11)  # pixels run from 0 to 1
SPEC = """
param radius: nonnegative
discount f(d) = indicator(norm(d, inf) <= radius)
classify logistic
"""

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, test_size=0.4, stratify=y, random_state=0)

figure = Figure(figsize=(5.2, 3.6), layout="constrained")
axes = figure.subplots()
for name, radius in (("plain", 0), (f"trained at {TRAINED}", TRAINED)):
    model = crc.CRCClassifier(SPEC, radius=radius).fit(X, y)
    shares = [
        certify(model, X_test, y_test, discount=f"indicator(norm(d, inf) <= {r})").mean() for r in RADII
    ]
    print(f"{name}: accuracy {shares[0]:.1%}, certified at {TRAINED} {np.interp(TRAINED, RADII, shares):.1%}")
    axes.plot(RADII, shares, marker="o", markersize=3, label=name)
axes.set(
    xlabel="radius: the largest change in a pixel", ylabel="certified accuracy on test rows", ylim=(0, 1)
)
axes.set_xticks(RADII[::2])
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=110)
