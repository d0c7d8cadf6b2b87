"""Per-row error bars on real data: scikit-learn's breast cancer table gives each mean its standard error."""

from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV

import crc_compiler as crc

X, y = load_breast_cancer(return_X_y=True)
means, errors = X[:, :10], X[:, 10:20]

spec = crc.load(Path(__file__).with_name("error_bars.crc"))
# `standardize` scales the error bars with the features, and the search splits them with the folds.
search = GridSearchCV(spec.estimator(standardize=True), {"k": [0, 0.25, 1]}, cv=3)
search.fit(means, y, sd=errors)

print("g(s) =", spec.regularizer)
for k, accuracy in zip(search.cv_results_["param_k"], search.cv_results_["mean_test_score"], strict=True):
    print(f"k = {k:<4g}  cross-validated accuracy {accuracy:.3f}")
