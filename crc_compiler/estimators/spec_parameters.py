"""An estimator's options and its spec's parameters, as scikit-learn's tools see them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from inspect import signature
from typing import Any, Self

from numpy.random import RandomState
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import UNCHANGED, MetadataRequest

from crc_compiler.derivation.compiler import compile_spec
from crc_compiler.errors import CRCError, DataError, did_you_mean
from crc_compiler.language.checked import CheckedSpec

_PREDICTING = ("predict", "predict_proba", "predict_log_proba", "decision_function", "score")


def _request_setter(method: str) -> Callable[..., Any]:
    def setter(self: SpecParameters, **requests: Any) -> SpecParameters:
        """Say under which names a meta-estimator passes this method's weights and per-row parameters.

        Parameters
        ----------
        **requests : bool, str, None or UNCHANGED
            As in scikit-learn. By default a method requests the per-row parameters that it needs, under
            their own names.

        Returns
        -------
        self

        Raises
        ------
        RuntimeError
            If metadata routing is off.
        TypeError
            For a name that the method does not take.

        Examples
        --------
        >>> import sklearn, crc_compiler as crc
        >>> with sklearn.config_context(enable_metadata_routing=True):
        ...     model = crc.CRCClassifier("param sd: vector per row").set_fit_request(sd="bars")
        >>> model.get_metadata_routing().fit.requests["sd"]
        'bars'
        """
        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                f"set_{method}_request is only available when metadata routing is enabled; call "
                "sklearn.set_config(enable_metadata_routing=True)"
            )
        trial = getattr(self.get_metadata_routing(), method)
        known = list(dict.fromkeys([*trial.requests, *self._by_row()]))
        if unknown := [name for name in requests if name not in known]:
            raise TypeError(f"{method} takes {', '.join(known) or 'no metadata'}, not {unknown[0]!r}")
        changed = {(method, name): alias for name, alias in requests.items() if alias is not UNCHANGED}
        for (_, name), alias in changed.items():
            trial.add_request(param=name, alias=alias)  # refuses what is no alias
        self._requests = {**self._requests, **changed}
        return self

    setter.__name__ = setter.__qualname__ = f"set_{method}_request"
    return setter


class SpecParameters(BaseEstimator):
    """Names that come from the spec live in a mapping, because scikit-learn finds names by reading
    signatures.
    """

    _regression: bool
    spec: Any
    tol: float
    method: str
    solver: str
    standardize: bool
    n_components: int | None
    max_time: float | None
    verbose: bool | None
    warm_start: bool
    random_state: int | RandomState | None
    _values: dict[str, Any]
    _requests: Mapping[tuple[str, str], Any] = {}  # each alias, by method and parameter

    @property
    def _spec(self) -> CheckedSpec:
        text = getattr(self.spec, "text", self.spec)
        if not isinstance(text, str | None):
            raise DataError(
                f"spec must be a spec's text or a Spec, but is {self.spec!r}; to read a file, "
                "use crc.load(path)"
            )
        return compile_spec(
            ("regress squared" if self._regression else "") if text is None else text,
            getattr(self.spec, "file", "<spec>"),
        )

    def _declared(self) -> Sequence[str]:
        """The spec's parameter names. A faulty spec is reported by `fit`, as scikit-learn expects."""
        try:
            return list(self._spec.parameters)
        except CRCError:
            return ["C"]

    def _by_row(self) -> list[str]:
        try:
            return self._spec.by_row
        except CRCError:
            return []

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The estimator's options and the spec's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Has no effect, since no parameter is an estimator.

        Returns
        -------
        dict
            None stands for the default in the spec.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.CRCClassifier(C=10).get_params()["C"]
        10
        """
        return super().get_params(deep=False) | dict.fromkeys(self._declared()) | self._values

    def set_params(self, **params: Any) -> Self:
        """Change options, or the spec's parameters. Values are checked by `fit`.

        Parameters
        ----------
        **params
            By name, as `get_params` lists them.

        Returns
        -------
        self

        Raises
        ------
        DataError
            For an unknown name.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.CRCClassifier().set_params(C=10, standardize=True)
        CRCClassifier(standardize=True, C=10)
        """
        options = super().get_params(deep=False)
        for name in sorted(params, key=lambda name: name != "spec"):
            if name in options:
                setattr(self, name, params[name])
            elif name in self._declared() or name in self._values:
                self._values = self._values | {name: params[name]}
            else:
                known = [*self._declared(), *options]
                raise DataError(
                    f"Invalid parameter {name!r}"
                    + (did_you_mean(name, known) or f"; choose from {', '.join(known)}")
                )
        return self

    def __getattr__(self, name: str) -> Any:
        if (
            not name.startswith("_")
            and not name.endswith("_")
            and "_values" in self.__dict__
            and name in (*self._values, *self._declared())
        ):
            return self._values.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = (
            name.startswith("_")
            or name.endswith("_")
            or name in self.__dict__
            or "_values" not in self.__dict__
        )
        if own or name not in self._declared():
            super().__setattr__(name, value)
        else:
            self._values = self._values | {name: value}

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        defaults = {name: own.default for name, own in signature(type(self).__init__).parameters.items()}
        changed = {
            k: v for k, v in self.get_params().items() if v is not None and repr(v) != repr(defaults.get(k))
        }
        shown = (
            f"{name}={text if len(text := repr(value)) < 70 else text[:66] + '…' + text[-1]}"
            for name, value in changed.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def get_metadata_routing(self) -> MetadataRequest:
        """What this estimator asks of a meta-estimator: its per-row parameters too.

        Returns
        -------
        MetadataRequest

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.CRCClassifier("param sd: vector per row").get_metadata_routing().fit.requests
        {'sample_weight': None, 'sd': True}
        """
        request = deepcopy(super().get_metadata_routing())
        for name in self._by_row():
            for method in ("fit", *_PREDICTING) if name in self._spec.error_names.get("x", ()) else ("fit",):
                getattr(request, method).add_request(param=name, alias=True)
        for (method, name), alias in self._requests.items():
            getattr(request, method).add_request(param=name, alias=alias)
        return request

    def __sklearn_clone__(self) -> Self:
        other = super().__sklearn_clone__()
        if self._requests:
            other._requests = self._requests
        return other

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # scikit-learn's own setters know only the names in a method's signature.
        for method in ("fit", *_PREDICTING):
            if hasattr(cls, method):
                setattr(cls, f"set_{method}_request", _request_setter(method))

    def __sklearn_is_fitted__(self) -> bool:
        return "objective_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        with suppress(CRCError):
            tags.input_tags.allow_nan = "x" in self._spec.measured
            tags.input_tags.pairwise = self._spec.is_precomputed
        return tags
