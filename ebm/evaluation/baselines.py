"""The baselines, tuned on the same splits as the energy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import call, itemgetter
from typing import Any

import torch
from torch import Tensor

from ebm.baselines import GMM, KDE, BernoulliMixture, Histogram
from ebm.data.splits import Rows, Splits, filled_values, log_rest
from ebm.distributions.binned import BinnedModel
from ebm.distributions.binned_training import fit_without_energy
from ebm.inference.completion import Joint
from ebm.parallel import side_by_side
from ebm.transforms.transform import Transform

MOST_ROWS = 50_000
MOST_BINNED_AXES = 64  # beyond this the binned network takes minutes, and bins lose far too much


@dataclass(frozen=True)
class Baseline:
    model: GMM | KDE | Histogram | BernoulliMixture
    transform: Transform

    def log_prob(self, x: Tensor) -> Tensor:
        y, log_det = self.transform.forward(x)
        return self.model.score_samples(y) + log_det

    def sample(self, n: int, seed: int) -> Tensor:
        return self.transform.inverse(self.model.sample(n, seed))

    @property
    def setting(self) -> str:
        if isinstance(self.model, GMM):
            return f"{self.model.n_components_} components, {self.model.covariance_}"
        if isinstance(self.model, KDE):
            return f"{self.model.kernel}, bandwidth {self.model.bandwidth_:.2g} sd"
        if isinstance(self.model, BernoulliMixture):
            size = self.model.n_components_
            return f"{size} components, " * (size > 1) + f"smoothing {self.model.smoothing_:g}"
        return f"{self.model.bins_} bins"


Fit = tuple[float, str, Baseline]  # with its validation score and its name


def _trials_on_axes(splits: Splits, transform: Transform, seed: int) -> list[Callable[[], Fit]]:
    """Each baseline on linearly scaled rows and, if that differs, behind the energy's transform."""
    train = splits.train.take(slice(MOST_ROWS))
    standardized, whitened = (Transform.fit(train.x, kind) for kind in ("standardize", "whiten"))

    def fit(name: str, model: GMM | KDE | Histogram, behind: Transform) -> Fit:
        fitted = model.fit(behind.forward(train.x)[0], behind.forward(splits.val.x)[0])
        baseline = Baseline(fitted, behind)
        return splits.val.mean(baseline.log_prob(splits.val.x)), name, baseline

    trials: list[tuple[str, GMM | KDE | Histogram, Transform]] = [
        # Full covariances do not mind a rotation; diagonal ones are meant for the columns as given.
        ("gmm", GMM(covariance="full", random_state=seed), whitened),
        ("gmm", GMM(covariance="diag", random_state=seed), standardized),
        ("kde", KDE(), whitened),
        ("kde", KDE(), standardized),
    ]
    if transform.dim <= 2:
        trials.append(("histogram", Histogram(), standardized))
    if transform.warp or transform.support:
        trials.insert(0, ("gmm_transformed", GMM(random_state=seed), transform))
        trials.append(("kde_transformed", KDE(), transform))
    return [partial(fit, *trial) for trial in trials]


def _best_of_each(fits: list[Fit]) -> dict[str, Baseline]:
    best = {name: each for _, name, each in sorted(fits, key=itemgetter(0))}
    plain = {name: best[name] for name in ("gmm", "kde", "histogram") if name in best}
    return plain | {
        f"{name}_transformed": best.get(f"{name}_transformed", best[name])
        for name in ("gmm", "kde")
    }


def _fit_on_bits(splits: Splits, seed: int) -> dict[str, Baseline]:
    train, same = splits.train.x[:MOST_ROWS], Transform.fit(splits.train.x, "none")
    return {
        name: Baseline(BernoulliMixture(size, random_state=seed).fit(train, splits.val.x), same)
        for name, size in (("bernoulli_mixture", None), ("independent", 1))
    }


@dataclass(frozen=True)
class Baselines:
    """Those `on_axes` stand in for the energy, beside the same discrete term. `binned` has none."""

    splits: Splits
    on_axes: dict[str, Baseline]
    binned: BinnedModel | None

    @classmethod
    def fit(cls, splits: Splits, transform: Transform, seed: int) -> "Baselines":
        if splits.kind == "binary":
            return cls(splits, _fit_on_bits(splits, seed), None)
        schema = splits.schema
        wanted = schema.discrete and len(schema.modelled) <= MOST_BINNED_AXES
        jobs: list[Callable[[], Any]] = [
            lambda: fit_without_energy(splits.examples, seed) if wanted else None,
            *_trials_on_axes(splits, transform, seed),
        ]
        binned, *fits = side_by_side(call, jobs)
        return cls(splits, _best_of_each(fits), binned)

    @property
    def distinct(self) -> dict[str, Baseline]:
        """Without the transformed baselines that are just the plain ones again."""
        return {
            name: baseline
            for name, baseline in self.on_axes.items()
            if name == (plain := name.removesuffix("_transformed"))
            or baseline is not self.on_axes[plain]
        }

    @property
    def settings(self) -> dict[str, str]:
        settings = {name: baseline.setting for name, baseline in self.distinct.items()}
        return settings | ({"binned": "no energy"} if self.binned else {})

    def binned_rows(self, rows: Rows) -> dict[str, Tensor]:
        if self.binned is None:
            return {}
        schema = self.splits.schema
        return {"binned": self.binned.log_prob(schema, filled_values(schema, rows))}

    def mean_log_probs(self, rows: Rows, discrete: BinnedModel | None) -> dict[str, float]:
        rest = log_rest(self.splits.schema, discrete, rows)
        found = {name: each.log_prob(rows.x) + rest for name, each in self.distinct.items()}
        return {name: rows.mean(each) for name, each in (found | self.binned_rows(rows)).items()}

    def samples(self, joint: Joint, n: int, generator: torch.Generator) -> dict[str, Tensor]:
        schema, seed = joint.schema, generator.initial_seed()
        blank = torch.full((n, len(schema.variables)), math.nan, dtype=torch.float64)
        found = {
            name: joint.finished(blank, baseline.sample(n, seed), generator)
            for name, baseline in self.distinct.items()
        }
        if self.binned:
            found["binned"] = schema.with_derived(self.binned.drawn(schema, blank, generator))
        return found
