"""The baselines, tuned on the same splits as the energy."""

from dataclasses import dataclass

from torch import Tensor

from ebm.baselines import GMM, KDE, BernoulliMixture, Histogram
from ebm.data.splits import Rows, Splits
from ebm.transforms.transform import Transform

MOST_ROWS = 50_000


@dataclass(frozen=True)
class Baseline:
    model: GMM | KDE | Histogram | BernoulliMixture
    transform: Transform

    def log_prob(self, x: Tensor) -> Tensor:
        y, log_det = self.transform.forward(x)
        return self.model.score_samples(y) + log_det

    def sample(self, n: int, seed: int) -> Tensor:
        return self.transform.inverse(self.model.sample(n, seed))

    def mean_log_prob(self, splits: Splits, rows: Rows) -> float:
        return rows.mean(self.log_prob(rows.x) + splits.schema.log_stretch(rows.values))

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


def fit_baselines(splits: Splits, transform: Transform, seed: int) -> dict[str, Baseline]:
    """Each baseline on linearly scaled rows and, if that differs, behind the energy's transform."""
    train = splits.train.take(slice(MOST_ROWS))
    standardized, whitened = (Transform.fit(train.x, kind) for kind in ("standardize", "whiten"))

    def fit(model: GMM | KDE | Histogram, behind: Transform) -> Baseline:
        return Baseline(
            model.fit(behind.forward(train.x)[0], behind.forward(splits.val.x)[0]), behind
        )

    def better(*baselines: Baseline) -> Baseline:
        return max(baselines, key=lambda baseline: baseline.mean_log_prob(splits, splits.val))

    baselines = {
        # Full covariances do not mind a rotation; diagonal ones are meant for the columns as given.
        "gmm": better(
            fit(GMM(covariance="full", random_state=seed), whitened),
            fit(GMM(covariance="diag", random_state=seed), standardized),
        ),
        "kde": better(fit(KDE(), whitened), fit(KDE(), standardized)),
    }
    if transform.dim <= 2:
        baselines["histogram"] = fit(Histogram(), standardized)
    for name, model in (("gmm", GMM(random_state=seed)), ("kde", KDE())):
        baselines[f"{name}_transformed"] = (
            fit(model, transform) if transform.warp or transform.support else baselines[name]
        )
    return baselines


def fit_binary_baselines(splits: Splits, seed: int) -> dict[str, Baseline]:
    train, same = splits.train.x[:MOST_ROWS], Transform.fit(splits.train.x, "none")
    return {
        name: Baseline(BernoulliMixture(size, random_state=seed).fit(train, splits.val.x), same)
        for name, size in (("bernoulli_mixture", None), ("independent", 1))
    }


def distinct(baselines: dict[str, Baseline]) -> dict[str, Baseline]:
    """Without the transformed baselines that are just the plain ones again."""
    return {
        name: baseline
        for name, baseline in baselines.items()
        if name == (plain := name.removesuffix("_transformed")) or baseline is not baselines[plain]
    }
