"""What the worst group gains on held-out rows, and what the mean pays.

    python benchmarks/worst_group.py [FOLDER]

FOLDER holds letter.csv.gz, with a last column `label`.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, row
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import crc_compiler as crc

SPLITS = 10
EXAMPLES = Path(__file__).parents[1] / "examples/data"


def tables():
    """Each one's name, features, target and groups."""
    for name in ("breast_cancer", "ionosphere", "sonar"):
        frame = pd.read_csv(EXAMPLES / f"{name}.csv")
        y = frame.iloc[:, -1]
        yield (
            f"{name.replace('_', ' ')}, by class",
            frame.iloc[:, :-1].to_numpy(float),
            (y == y[0]).to_numpy(),
            y.to_numpy(),
        )
    X, y = load_diabetes(return_X_y=True)
    yield "diabetes, by sex and half of age", X, y / y.std(), 2 * (X[:, 1] > 0) + (X[:, 0] > 0)
    for folder in sys.argv[1:]:
        letters = pd.read_csv(Path(folder) / "letter.csv.gz")
        label = letters.pop("label").to_numpy()
        yield "letters A–M against N–Z, by letter", letters.to_numpy(float), label <= "M", label
        yield "the letter Z against the rest, by class", letters.to_numpy(float), label == "Z", label == "Z"


def held_out(X, y, groups, seed):
    """For the plain model and then the worst group's: the worst group's mean loss, and that of all rows."""
    kept, held = train_test_split(np.arange(len(y)), test_size=0.3, stratify=groups, random_state=seed)
    loss, found = "classify logistic" if y.dtype == bool else "regress squared", []
    for risk, given in (("", {}), ("risk rho(X) = worst(X) over groups\n", {"groups": groups[kept]})):
        model = crc.compile(risk + loss).estimator(standardize=True, C=0.1).fit(X[kept], y[kept], **given)
        if y.dtype == bool:
            losses = np.logaddexp(0, (1 - 2 * y[held]) * model.decision_function(X[held]))
        else:
            losses = (y[held] - model.predict(X[held])) ** 2
        found.append([pd.Series(losses).groupby(groups[held]).mean().max(), losses.mean()])
    return found


if __name__ == "__main__":
    header("table", "worst group, plain", "change", "mean, plain", "change")
    for name, *table in tables():
        plain, worst = np.swapaxes([held_out(*table, seed) for seed in range(SPLITS)], 0, 1)
        changes = (worst - plain).mean(axis=0), (worst - plain).std(axis=0, ddof=1) / np.sqrt(SPLITS)
        cells = zip(plain.mean(axis=0), *changes, strict=True)
        row(
            name,
            *(
                text
                for base, change, error in cells
                for text in (f"{base:.3f}", f"{change:+.3f} ± {error:.3f}")
            ),
        )
