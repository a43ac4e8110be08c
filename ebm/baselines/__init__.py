"""Classical density estimators, each with `fit`, `score_samples` and `sample`."""

from ebm.baselines.bernoulli import BernoulliMixture
from ebm.baselines.gmm import GMM
from ebm.baselines.histogram import Histogram
from ebm.baselines.kde import KDE

__all__ = ["GMM", "KDE", "BernoulliMixture", "Histogram"]
