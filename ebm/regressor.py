"""p(y | x) for scikit-learn."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import check_array, check_consistent_length

from ebm.data.preparing import split_frame
from ebm.data.targets import TargetSplits, with_targets
from ebm.errors import EBMError
from ebm.estimators import EnergyEstimator, interpreted, seed_of
from ebm.training.recipe import Optimization


class Regressor(RegressorMixin, EnergyEstimator):
    """A normalised density p(y | x) of any shape, for y of shape (n,) or (n, k).

    `X` may be a DataFrame with categories, dates and gaps. Results have a last axis of k only if
    `y` had one.

    Parameters
    ----------
    model : "auto", "mlp", an `nn.Module` that takes a `context`, or a function that builds one
    loss, noise, transform_kind, max_steps, optimization : as for `DensityEstimator`
    contrastive : the weight of the terms that are added to score matching; 0 turns them off

    Attributes
    ----------
    density_ : the fitted `ebm.ConditionalDensity`, which `ebm.save` takes
    left_out_ : the columns that were not used, each with the reason
    notes_ : a line for each set of spellings taken for one category, and for wild cells
    """

    def __init__(
        self,
        model: Any = "auto",
        loss: Any = "auto",
        noise: Any = "auto",
        transform_kind: str = "auto",
        max_steps: int | None = None,
        optimization: Optimization | None = None,
        contrastive: float = 1.0,
        accelerator: str = "auto",
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.model, self.loss, self.noise, self.transform_kind = model, loss, noise, transform_kind
        self.max_steps, self.optimization, self.contrastive = max_steps, optimization, contrastive
        self.accelerator, self.verbose, self.random_state = accelerator, verbose, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _splits(self, X: Any, y: np.ndarray, seed: int) -> TargetSplits:
        if X.ndim != 2:
            raise EBMError(f"X must have shape (rows, columns), not {X.shape}.")
        read, named = interpreted(X), isinstance(X, pd.DataFrame)
        stem = "y"
        while any(str(name).startswith(stem) for name in read.frame.columns):
            stem = f"_{stem}"
        targets = {f"{stem}{j + 1}": cells for j, cells in enumerate(y.reshape(len(y), -1).T)}
        kinds = dict.fromkeys(targets, "rounded")  # numbers, however few their values
        table = split_frame(
            read.frame.assign(**targets), seed, kinds, test_rows=0, types=read.types
        )
        self._account_for(X, read, table)
        splits = with_targets(table, list(targets), kinds)
        given, described = replace(splits.given, named=named), replace(splits.targets, named=False)
        return replace(splits, given=given, targets=described)

    def fit(self, X: Any, y: Any) -> Self:
        """A tenth of the rows choose the step to keep, and the noise level to read it at."""
        if y is None:
            raise EBMError("Regressor requires y to be passed, but the target y is None.")
        X = self._checked(X, reset=True)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        check_consistent_length(X, y)
        self.seed_, self.target_shape_ = seed_of(self.random_state), y.shape[1:]
        self.density_ = self._trained(self._splits(X, y, self.seed_))
        return self

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values if self.target_shape_ else values[..., 0]

    def predict(self, X: Any) -> np.ndarray:
        """The mean of p(y | x): (n,) or (n, k)."""
        rows = self._rows(X)
        return self._shaped(self.density_.predict(rows))

    def predict_quantiles(self, X: Any, quantiles: Any) -> np.ndarray:
        """At Q levels between 0 and 1, for each target on its own: (n, Q) or (n, Q, k)."""
        rows = self._rows(X)
        return self._shaped(self.density_.quantiles(rows, quantiles))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """log p(y | x) of each row, in nats and the units of y: (n,)."""
        rows = self._rows(X)
        return self.density_.log_prob(rows, np.asarray(y))

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """(n, n_samples) or (n, n_samples, k). Without a `random_state`, calls differ."""
        rows = self._rows(X)
        return self._shaped(self.density_.sample(rows, n_samples, seed_of(random_state)))
