"""The scikit-learn face. It trains by the same code and defaults as the command line."""

import numbers
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import (
    BaseEstimator,
    DensityMixin,
    OneToOneFeatureMixin,
    OutlierMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ebm import catalog
from ebm.data.interpreting import Interpreted, conform, interpret
from ebm.data.preparing import split_frame
from ebm.data.spelling import Speller
from ebm.data.splits import Splits, calibration_rows
from ebm.errors import EBMError
from ebm.frames import as_frame, in_native_types, is_foreign_table
from ebm.io.format import Format
from ebm.training.recipe import Optimization
from ebm.transforms.conversion import needs_frame, positions
from ebm.transforms.labels import check_distinct
from ebm.transforms.schema import Schema

CALIBRATION_SHARE, MOST_CALIBRATION_ROWS = 0.15, 1999


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def interpreted(X: Any) -> Interpreted:
    """A DataFrame, or an array of floats whose rows are flattened."""
    if isinstance(X, pd.DataFrame):
        return interpret(X.reset_index(drop=True), Format(), {})
    frame = pd.DataFrame(X.reshape(len(X), -1), columns=Schema.of_shape(X.shape[1:]).names)
    return Interpreted(frame, {}, {}, [])


def _resolved(group: str, value: Any) -> Any:
    """A name as on the command line, or else the caller's own object."""
    if not isinstance(value, str):
        return value
    if value == "auto":
        return None
    return catalog.named(group, value) if group == "model" else catalog.named(group, value)()


class EnergyEstimator(BaseEstimator):
    def __init__(
        self,
        model: Any = "mlp",
        loss: Any = "auto",
        noise: Any = "auto",
        transform_kind: str = "auto",
        max_steps: int | None = None,
        optimization: Optimization | None = None,
        accelerator: str = "auto",
        verbose: bool = False,
        random_state: Any = None,
        contrastive: float = 1.0,
        anchor: bool | None = None,
    ) -> None:
        self.model, self.loss, self.noise, self.transform_kind = model, loss, noise, transform_kind
        self.max_steps, self.optimization, self.accelerator = max_steps, optimization, accelerator
        self.verbose, self.random_state = verbose, random_state
        self.contrastive, self.anchor = contrastive, anchor

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checked(self, X: Any, reset: bool) -> Any:
        """A float array; or a DataFrame, which may hold categories."""
        if is_foreign_table(X):
            X = in_native_types(as_frame(X))
        if isinstance(X, pd.DataFrame):
            if reset:
                check_distinct(X.columns)
                # scikit-learn takes names that are all strings, or none.
                named = all(isinstance(name, str) for name in X.columns)
                validate_data(
                    self, X if named else np.empty((0, X.shape[1])), skip_check_array=True
                )
            return X
        if not reset and needs_frame(self.density_.schema):
            return X
        X = X.detach().cpu() if isinstance(X, torch.Tensor) else X
        options = {"dtype": np.float64, "ensure_all_finite": "allow-nan", "allow_nd": True}
        return validate_data(self, X, reset=reset, **options)

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        X, schema = self._checked(X, reset=False), self.density_.schema
        if isinstance(X, pd.DataFrame) and schema.named:
            X = (
                X.iloc[:, positions(schema, X)]
                .set_axis(schema.names, axis=1)
                .reset_index(drop=True)
            )
            return conform(X, schema, Speller(X, Format()))
        return X

    def _trained(self, splits: Any, **settings: Any) -> Any:
        """The model of `splits`, by this estimator's parameters and further `Plan` settings."""
        from ebm.training import fit, plan  # Lightning takes seconds to import

        chosen = plan.Plan(
            model=_resolved("model", self.model),
            loss=_resolved("loss", self.loss),
            noise=_resolved("noise", self.noise),
            transform=self.transform_kind,
            optimization=self.optimization or Optimization(),
            seed=self.seed_,
            max_steps=self.max_steps,
            contrastive=self.contrastive,
            device=fit.make_trainer(accelerator=self.accelerator).strategy.root_device.type,
            **settings,
        )
        module = plan.build(splits, chosen)
        fit.run(module, accelerator=self.accelerator, enable_progress_bar=self.verbose)
        return fit.finish(module)

    def _account_for(self, X: Any, read: Interpreted, splits: Splits) -> None:
        """An array's columns match by position, so none of them may be left out."""
        if splits.left_out and not isinstance(X, pd.DataFrame):
            raise EBMError(f"These columns hold too few values: {', '.join(splits.left_out)}.")
        self.left_out_ = read.left_out | splits.left_out
        self.notes_ = [*read.notes, *splits.notes]

    def _fit(self, X: Any, sample_weight: Any, calibration_share: float = 0.0) -> None:
        read = interpreted(X := self._checked(X, reset=True))
        weights = _check_sample_weight(
            sample_weight, read.frame, dtype=np.float64, ensure_non_negative=True
        )
        self.seed_: int = seed_of(self.random_state)
        held = (
            calibration_rows(int((weights > 0).sum()), calibration_share)
            if calibration_share
            else 0
        )
        splits = split_frame(
            read.frame,
            self.seed_,
            weights=torch.tensor(weights),
            test_rows=min(held, MOST_CALIBRATION_ROWS),
            types=read.types,
            schema=Schema.of_shape(X.shape[1:]) if X.ndim > 2 else None,
        )
        self._account_for(X, read, splits)
        self.density_ = self._trained(splits, anchor=self.anchor, rough=bool(calibration_share))
        self.density_.schema = replace(splits.schema, named=isinstance(X, pd.DataFrame))


class DensityEstimator(DensityMixin, EnergyEstimator):
    """A normalised density: a neural energy trained by score matching.

    Parameters
    ----------
    model : "mlp", "gaussian", an `nn.Module` (copied, never changed), or a function that builds one
    loss : a name as on the command line, such as "ssm", or an object from `ebm.losses`
    noise : "auto", "ladder", "fixed", "none", or an object from `ebm.losses`
    transform_kind : "auto", "fine", "warp", "whiten", "standardize" or "none"
    max_steps, optimization : omitted, they follow from the data
    contrastive : scales the term that aids score matching on a large table; 0 turns it off
    anchor : whether to blend the energy with mixtures; by default, unless `max_steps` is set

    Attributes
    ----------
    density_ : the fitted `ebm.Density`, which also imputes, denoises and clusters
    left_out_ : the DataFrame columns that were not modelled, each with the reason
    notes_ : a line for each set of spellings taken for one category, and for wild cells
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._fit(X, sample_weight)
        self.density_.normalize(self.seed_)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """log p of each row, in nats."""
        rows = self._rows(X)
        return self.density_.log_prob(rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None, gaps: bool = False) -> Any:
        """An array, or a DataFrame if fitted on one. Without a `random_state`, calls differ."""
        check_is_fitted(self)
        seed = int(check_random_state(random_state).randint(2**31))
        schema, values = (
            self.density_.schema,
            self.density_.sample_values(n_samples, seed, gaps=gaps),
        )
        return schema.frame(values) if schema.named else schema.array(values)


class OutlierDetector(OutlierMixin, EnergyEstimator):
    """Flags rows unlike those that it was fitted on, at a chosen rate of false alarms.

    About 15% of the rows serve only to calibrate the p-values. Signs are scikit-learn's: low scores
    are strange, and `predict` gives −1 for an outlier. Other parameters are `DensityEstimator`'s.
    """

    def __init__(
        self,
        false_alarm_rate: float = 0.05,
        model: Any = "mlp",
        loss: Any = "auto",
        max_steps: int | None = None,
        accelerator: str = "auto",
        verbose: bool = False,
        random_state: Any = None,
        noise: Any = "auto",
        transform_kind: str = "auto",
        optimization: Optimization | None = None,
        contrastive: float = 1.0,
        anchor: bool | None = None,
    ) -> None:
        super().__init__(
            model=model,
            loss=loss,
            noise=noise,
            transform_kind=transform_kind,
            max_steps=max_steps,
            optimization=optimization,
            accelerator=accelerator,
            verbose=verbose,
            random_state=random_state,
            contrastive=contrastive,
            anchor=anchor,
        )
        self.false_alarm_rate = false_alarm_rate

    def fit(self, X: Any, y: Any = None) -> Self:
        """`X` should hold ordinary rows, or mostly so."""
        rate = self.false_alarm_rate
        if not isinstance(rate, numbers.Real) or not 0 < rate < 1:
            raise EBMError(f"false_alarm_rate must be a number between 0 and 1, not {rate!r}.")
        self._fit(X, None, CALIBRATION_SHARE)
        self.offset_: float = -self.density_.outlier_rule.threshold(float(rate))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return -self.density_.outlier_score(rows)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)

    def p_values(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.density_.p_value(rows)


class Imputer(OneToOneFeatureMixin, TransformerMixin, EnergyEstimator):
    """Fills each empty cell with its conditional mean, or its likeliest category.

    Observed cells come back untouched, and a DataFrame as a DataFrame. Parameters and attributes
    are `DensityEstimator`'s.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """`X` may have gaps itself."""
        self._fit(X, None)
        return self

    def transform(self, X: Any) -> Any:
        rows = self._rows(X)
        values = self.density_.schema.values(rows)
        filled = self.density_.impute_values(values, 0.9).values
        source = X if hasattr(as_frame(X), "columns") and self.density_.schema.named else rows
        return self.density_.schema.written_into(source, filled, values.isnan())
