"""Ranking all rows of a 1,000-row fit, against a refit for each row.

python benchmarks/influence.py [--refits 10]

Refits are timed on the most influential rows and scaled to all; `--refits 1000` runs every one.
"""

import argparse
import time

import numpy as np

import crc_compiler as crc
from crc_compiler.analysis import influential_rows

ROWS, FEATURES = 1000, 20
DISCOUNT = "discount f(d) = 0.2 * norm(d) if norm(d) <= 0.1 else inf"
CASES = {
    "hinge, linear, discount": f"classify hinge\n{DISCOUNT}",
    "Huber, linear, discount": f"regress huber(1)\n{DISCOUNT}",
    "hinge, RBF": "classify hinge\nkernel rbf(0.05)",
    "logistic, RBF": "classify logistic\nkernel rbf(0.05)",
    "pinball, RBF, discount": f"regress pinball(0.7)\nkernel rbf(0.05)\n{DISCOUNT}",
}


def timed(work, *arguments):
    """Processor time, which other programs on the machine do not inflate."""
    started = time.process_time()
    return work(*arguments), time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--refits", type=int, default=10)
    refits = parser.parse_args().refits
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, FEATURES))
    target = X @ random.normal(size=FEATURES) / 3 + random.normal(size=ROWS)
    print("| model | ranking | 1,000 refits | ratio | estimate ÷ deletion, median |\n|---|---|---|---|---|")
    for name, text in CASES.items():
        spec, y = crc.compile(text), target if "regress" in text else target > 0
        scores = "predict" if "regress" in text else "decision_function"
        model = spec.estimator().fit(X, y)
        table, ranking = timed(influential_rows, model, X, y)
        seconds, agreement = [], []
        for row, estimate in table.head(refits).itertuples(index=False):
            refit, took = timed(spec.estimator().fit, X, y, np.arange(ROWS) != row)
            change = getattr(refit, scores)(X) - getattr(model, scores)(X)
            seconds.append(took)
            agreement += [estimate / np.sqrt(np.mean(change**2))] if estimate else []
        all_refits = np.mean(seconds) * ROWS
        cells = (
            f"{ranking:.2f} s | {all_refits:.0f} s | {all_refits / ranking:.0f} | {np.median(agreement):.2f}"
        )
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
