"""An RBF classifier that holds up when each point may move within a disc (Theorem 6).

Give a file name to save the picture:  python examples/kernel_classifier.py kernel.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from sklearn.datasets import make_moons

import crc_compiler as crc

RADIUS = 0.08
PLAIN = "kernel rbf(2)\nparam C = 100\n"
ROBUST = PLAIN + f"discount f(d) = indicator(norm(d) <= {RADIUS})"

X, y = make_moons(120, noise=0.25, random_state=0)
X_test, y_test = make_moons(4000, noise=0.25, random_state=1)
grid = np.stack(np.meshgrid(np.linspace(-1.8, 2.8, 150), np.linspace(-1.4, 1.9, 110)), axis=-1)

figure = Figure(figsize=(9, 3.6), layout="constrained")
for axes, spec, radius in zip(figure.subplots(1, 2), [PLAIN, ROBUST], [0, RADIUS], strict=True):
    model = crc.compile(spec).estimator().fit(X, y)
    title = f"radius {radius}: test accuracy {model.score(X_test, y_test):.1%}"
    print(title)
    scores = model.decision_function(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    axes.contourf(grid[..., 0], grid[..., 1], scores > 0, [-1, 0.5, 2], colors=["#e3edf7", "#fdebdc"])
    axes.contour(grid[..., 0], grid[..., 1], scores, [0], colors="0.2")
    colours = np.array(["tab:blue", "tab:orange"])[y]
    axes.scatter(*X.T, c=colours, s=10)
    for point, colour in zip(X, colours, strict=True):
        axes.add_patch(Circle(point, radius, color=colour, alpha=0.25, linewidth=0))
    axes.set(title=title, aspect="equal", xticks=[], yticks=[])

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=110)
