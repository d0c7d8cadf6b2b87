"""scikit-learn estimators that hold a spec's text, and their files."""

from crc_compiler.estimators.models import CRCClassifier, CRCRegressor
from crc_compiler.estimators.storage import load_model

__all__ = ["CRCClassifier", "CRCRegressor", "load_model"]
