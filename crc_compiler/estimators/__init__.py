"""scikit-learn estimators that hold a spec's text, and their files."""

from crc_compiler.estimators.loading import load_model
from crc_compiler.estimators.models import CRCClassifier, CRCRegressor

__all__ = ["CRCClassifier", "CRCRegressor", "load_model"]
