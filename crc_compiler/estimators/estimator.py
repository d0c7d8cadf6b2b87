"""What the classifier and the regressor share: scikit-learn's face of `fit` and of a `FittedModel`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from crc_compiler.arrays import Array
from crc_compiler.data import inputs
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.per_row import require_rows_in_order
from crc_compiler.errors import DataError
from crc_compiler.estimators.attributes import attributes_of, model_of
from crc_compiler.estimators.saving import save_model
from crc_compiler.estimators.spec_parameters import SpecParameters
from crc_compiler.files import StrPath
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit import fit, fit_path
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.worst_case import worst_case_weights

E = TypeVar("E", bound="CRCEstimator")
_OPTIONS = [option.name for option in fields(FitOptions) if option.name != "values"]


def fitted_model(model: Any) -> FittedModel:
    """What an estimator has fitted, under its present parameters. A `FittedModel` is returned as it is."""
    if isinstance(model, FittedModel):
        return model
    if not isinstance(model, CRCEstimator):
        raise DataError(
            f"the model must be a CRCClassifier or a CRCRegressor, but is a {type(model).__name__}; "
            "of a search, pass best_estimator_"
        )
    if not model.__sklearn_is_fitted__():
        raise DataError("the model is not fitted yet; call fit first")
    return model._fitted()


def arguments_of_fit(
    estimator: CRCEstimator, X: Any, y: Any, weights: Any, per_row: dict[str, Any]
) -> tuple[CheckedSpec, Dataset, FitOptions]:
    """A call of the estimator's `fit`, as the arguments of `training.fit`."""
    spec, options = estimator._spec, estimator._options.checked()
    if spec.regression != estimator._regression:
        raise DataError(
            f"this spec is for {'CRCRegressor' if spec.regression else 'CRCClassifier'}; "
            "spec.estimator() picks the right one"
        )
    require_rows_in_order(spec, options.values, {"X": X, "y": y, "sample_weight": weights} | per_row)
    return spec, Dataset.read(spec, options.values, X, y, weights, per_row), options


def adopt(estimator: E, model: FittedModel) -> E:
    """Give an unfitted estimator the attributes of this model."""
    private = {"_gram": model.gram, "_measurement": model.measurement, "_fits": model.fits}
    estimator.__dict__.update(attributes_of(model), **private, _seed=model.options.random_state)
    return estimator


class CRCEstimator(SpecParameters):
    _seed: int | None  # the one that the fit used

    @property
    def _options(self) -> FitOptions:
        return FitOptions(
            **{name: vars(self)[name] for name in _OPTIONS if name in vars(self)}, values=self._values
        )

    def _fitted(self) -> FittedModel:
        """It is made from the attributes, since users may set `coef_` as they do in scikit-learn."""
        check_is_fitted(self, "objective_")
        return model_of(self._spec, replace(self._options, random_state=self._seed), vars(self))

    # Fitting

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **per_row: Any) -> Self:
        """Train the model.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            Labels, or a regression's targets.
        sample_weight : array of shape (n_samples,), optional
            A weight equals that many repeats of the row.
        **per_row
            Each `per row` parameter of the spec, with one value a row, unless its `from` finds it among
            the columns of X. Likewise `groups`, a label for each row, for a risk `over groups`.

        Returns
        -------
        self

        Raises
        ------
        SpecError
            For a fault in the spec.
        DataError
            For a fault in the data, an option or a parameter's value.
        SolveError
            If the program has no optimum, or none was found.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier(C=10).fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
        >>> model.coef_.round(2).tolist()
        [[-1.0]]
        """
        last = self._fitted() if self.warm_start and self.__sklearn_is_fitted__() else None
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        return adopt(self, fit(*arguments_of_fit(self, X, y, sample_weight, per_row), last))

    def path(
        self, X: Any, y: Any, name: str, values: Sequence[Any], sample_weight: Any = None, **per_row: Any
    ) -> list[Self]:
        """Fit a model for each value of one parameter. Along a spec's parameter, each starts from the last.

        Parameters
        ----------
        X, y, sample_weight, **per_row
            As for `fit`.
        name : str
            The parameter.
        values : sequence
            Its values, best in rising or falling order.

        Returns
        -------
        list of estimators
            This one is left as it is.

        Raises
        ------
        DataError, SolveError
            As `fit` does, or for an unknown `name`.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> models = crc.CRCRegressor().path([[-1], [1]], [-1, 1], "C", [0.25, 1])
        >>> [round(float(model.coef_[0]), 2) for model in models]
        [0.5, 0.8]
        """
        values, declared = list(values), self._spec.parameters.get(name)
        estimators = [type(self)(**self.get_params()).set_params(**{name: value}) for value in values]
        if not values or declared is None or declared.per == "row":  # then no work can be shared
            return [estimator.fit(X, y, sample_weight, **per_row) for estimator in estimators]
        models = fit_path(*arguments_of_fit(estimators[0], X, y, sample_weight, per_row), name, values)
        return list(map(adopt, estimators, models))

    # Using a fitted model

    def true_values(self, X: Any, **per_row: Any) -> Array:
        """Estimate each true row from its readings, for a spec with `measured x`.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            NaN marks a missing value.
        **per_row
            The rows' error bars, unless they are columns of X.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Each true row's mean. Exact values come back as they are.

        Raises
        ------
        DataError
            If the spec has no `measured x`, or error bars that the fit had are lacking.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> X = [[0, 0], [1, 1], [3, 3], [4, 4]]
        >>> model = crc.CRCClassifier("measured x").fit(X, ["low", "low", "high", "high"])
        >>> model.true_values([[2, float("nan")]]).round(2).tolist()
        [[2.0, 2.0]]
        """
        if "x" not in self._spec.measured:
            raise DataError("this spec takes the features as they are; add a line 'measured x ~ …', and fit")
        model, dataset = self._read(X, per_row)
        return model.by_rows(dataset, lambda rows: rows.means, model.features.count)

    def _read(self, X: Any, per_row: dict[str, Any]) -> tuple[FittedModel, Dataset]:
        model = self._fitted()
        return model, model.read(X, per_row=per_row)

    def _scored(self, metric: Callable[..., float], X: Any, y: Any, weights: Any, per_row: Any) -> float:
        require_same_rows({"X": X, "y": y, "sample_weight": weights} | per_row)
        predicted, y = self.predict(X, **per_row), inputs.in_memory(y)
        y = inputs.read_target(y, self._regression) if np.ma.is_masked(y) else y
        return metric(y, predicted, sample_weight=inputs.unmasked(inputs.in_memory(weights)))

    def worst_case_weights(self, **values: Any) -> Array:
        """The probabilities on the noise samples that the model guards against.

        Parameters
        ----------
        **values
            One row's value of each per-row parameter.

        Returns
        -------
        ndarray of shape (2, n_draws)
            Row 0 is for scores pushed down, by g(w), and row 1 for scores pushed up, by g(−w). Classes that
            are each set against the rest add a leading axis. A joint model has the shape (n_classes,
            n_classes, n_draws), where [y, k] is for g(w_y − w_k).

        Raises
        ------
        DataError
            If the spec has no risk or divergence over noise samples.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> spec = "noise ~ samples([[-0.5], [0.5]])\\nrisk rho(X) = cvar(X, 0.2)\\nregress squared"
        >>> crc.CRCRegressor(spec).fit([[0], [2], [4]], [0, 2, 4]).worst_case_weights().round(3).tolist()
        [[0.375, 0.625], [0.625, 0.375]]
        """
        check_is_fitted(self, "coef_")
        return worst_case_weights(self._fitted(), values)

    def save(self, path: StrPath) -> None:
        """Write the fitted model to one file, atomically; `load_model` reads it.

        Parameters
        ----------
        path : str or path

        Raises
        ------
        DataError
            If the file cannot be written.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.CRCClassifier().fit([[0], [1], [3], [4]], ["low", "low", "high", "high"]).save("m.crcmodel")
        >>> crc.load_model("m.crcmodel").predict([[5]]).tolist()
        ['high']
        """
        save_model(self._fitted(), path)
