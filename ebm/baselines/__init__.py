"""Classical density estimators, each with `fit`, `score_samples` and `sample`."""

from ebm.baselines.histogram import Histogram
from ebm.baselines.kde import KDE
from ebm.distributions.bernoulli import BernoulliMixture
from ebm.distributions.gmm import GMM

__all__ = ["GMM", "KDE", "BernoulliMixture", "Histogram"]
