"""A classifier on a simulated table with error bars and gaps, beside the same model without `measured`."""

from pathlib import Path

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import crc_compiler as crc

here = Path(__file__).parent
table = pd.read_csv(here / "data/sources.csv")
X, y = table.drop(columns="kind"), table["kind"]

# The error bars are columns of X, so scikit-learn's tools carry them along.
measured = crc.load(here / "measured.crc").estimator(C=10)
plain = make_pipeline(SimpleImputer(), crc.CRCClassifier("classify logistic", C=10))

for name, model, columns in [("measured", measured, X), ("plain", plain, X[["u", "g", "r", "i"]])]:
    loss = -cross_val_score(model, columns, y, scoring="neg_log_loss").mean()
    print(f"{name:9} cross-validated log loss {loss:.3f}")
