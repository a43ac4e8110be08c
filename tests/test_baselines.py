import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity

from ebm.baselines import GMM, KDE, Histogram
from ebm.baselines.kernels import LOG_KERNELS
from ebm.data.toys import TOYS
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.tensors import generator_for


def integral(log_prob, dim, reach, nodes=301):
    axis = torch.linspace(-reach, reach, nodes, dtype=torch.float64)
    grid = torch.cartesian_prod(*[axis] * dim).reshape(-1, dim)
    return float(log_prob(grid).exp().sum() * (axis[1] - axis[0]) ** dim)


def blobs(n=1500):
    centres = torch.tensor([[0.0, 0.0], [6.0, 1.0], [1.0, 7.0]]).repeat(n // 3, 1)
    return (centres + torch.randn(n, 2) @ torch.tensor([[1.0, 0.5], [0.0, 0.7]])).double()


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_gmm_finds_the_maximum_that_scikit_learn_finds(covariance):
    x = blobs()
    ours = GMM(3, covariance, tol=1e-8).fit(x)
    theirs = GaussianMixture(3, covariance_type=covariance, tol=1e-8, random_state=0).fit(x)
    np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x), atol=5e-3)
    posteriors = ours.predict_proba(x).numpy(), theirs.predict_proba(x)
    np.testing.assert_allclose(*(np.sort(each) for each in posteriors), atol=5e-3)


def test_gmm_tunes_its_size_and_ignores_units():
    x = blobs()
    plain, scaled = GMM().fit(x), GMM().fit(x * 1e6 + 1e9)
    assert (plain.n_components_, plain.covariance_) == (3, "full")
    moved = scaled.score_samples(x * 1e6 + 1e9) + 2 * math.log(1e6)
    torch.testing.assert_close(moved, plain.score_samples(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [None, 2])
def test_the_ridge_is_small_beside_a_cluster(size):
    x = torch.randn(1000, 1).double() + 1e5 * (torch.arange(1000) % 2)[:, None]
    assert GMM(size).fit(x).score_samples(x).mean() == pytest.approx(-2.112, abs=0.06)


def test_no_ridge_means_none():
    x = blobs()
    torch.testing.assert_close(
        GMM(1, ridge=0).fit(x).covariances_[0], x.T.cov(correction=0), rtol=1e-10, atol=0
    )
    with pytest.raises(EBMError, match="ridge"):
        GMM(1, ridge=0).fit(x * torch.tensor([1, 0]))


def test_gmm_weights_count_as_repeats():
    x = torch.randn(50, 2).double()
    weights = torch.arange(50) % 3
    weighted, repeated = (
        GMM(1).fit(x, sample_weight=weights),
        GMM(1).fit(x.repeat_interleave(weights, 0)),
    )
    torch.testing.assert_close(weighted.covariances_, repeated.covariances_, atol=1e-5, rtol=0)


def test_gmm_samples_are_shuffled_fresh_and_right():
    gmm = GMM(3).fit(blobs())
    draws, (mean, covariance) = gmm.sample(40_000, seed=1), gmm.mixture_.moments()
    assert len(gmm.predict_proba(draws[:30]).argmax(1).unique()) == 3
    assert not torch.equal(gmm.sample(5), gmm.sample(5))
    torch.testing.assert_close(draws.mean(0), mean, atol=0.07, rtol=0)
    torch.testing.assert_close(draws.T.cov(), covariance, atol=0.2, rtol=0)


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("dim", [1, 2])
def test_kde_integrates_to_one(kernel, dim):
    kde = KDE(kernel, 0.75).fit(torch.randn(10, dim))
    assert integral(kde.score_samples, dim, 12, 4001 if dim == 1 else 401) == pytest.approx(
        1, abs=5e-3
    )


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("dim", [1, 10])
def test_kde_agrees_with_scikit_learn_where_that_is_right(kernel, dim):
    x, bandwidth = np.random.default_rng(0).normal(size=(200, dim)), 1.5 * dim**0.5
    ours = KDE(kernel, bandwidth).fit(x).score_samples(x[:20] + 0.1)
    theirs = KernelDensity(kernel=kernel, bandwidth=bandwidth, leaf_size=200).fit(x)
    gap = ours.numpy() - theirs.score_samples(x[:20] + 0.1)
    if kernel == "cosine" and dim > 1:  # scikit-learn's normaliser is wrong there
        gap -= gap[0]
    reached = ours.isfinite().numpy()  # a compact kernel gives −∞ beyond its reach
    assert reached.sum() >= 15 and (np.abs(gap[reached]) < 1e-4).all()


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("dim", [1, 4, 30])
def test_kde_samples_follow_its_density(kernel, dim):
    """Under p, the mean of q/p is one for a q that stays inside p's support."""
    kde, origin = KDE(kernel, 1.0), torch.zeros(1, dim)
    draws = kde.fit(origin).sample(40_000, seed=0)
    inner = KDE("tophat", float(draws.norm(dim=1).median())).fit(origin)
    ratios = (inner.score_samples(draws) - kde.score_samples(draws)).exp()
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 200


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_kde_bandwidth_is_best_on_held_out_rows_in_any_units(kernel):
    x, held = torch.randn(500, 2) * 1000, torch.randn(200, 2) * 1000
    tuned = KDE(kernel).fit(x, held)
    for factor in (0.8, 1.25):
        other = KDE(kernel, tuned.bandwidth_ * factor).fit(x)
        assert other.score_samples(held).mean() < tuned.score_samples(held).mean()


def test_histogram_is_normalised_and_matches_numpy():
    x = torch.randn(2000, 1).double()
    histogram, (heights, edges) = Histogram(12).fit(x), np.histogram(x, 12, density=True)
    ours = histogram.score_samples((edges[1:] + edges[:-1]) / 2).exp()
    np.testing.assert_allclose(ours, heights, atol=1e-3)
    assert integral(histogram.score_samples, 1, 40, 200_001) == pytest.approx(1, abs=2e-3)
    assert stats.kstest(Histogram().fit(x).sample(500, seed=0)[:, 0], "norm").pvalue > 0.01


@pytest.mark.parametrize("name", TOYS)
def test_toy_densities_are_normalised_and_match_their_samples(name):
    truth = TOYS[name]()
    assert integral(truth.log_prob, truth.dim, 11, 221) == pytest.approx(1, abs=1e-3)
    draws = truth.sample(20_000, generator_for(0))
    spread = integral(lambda x: truth.log_prob(x) + (x**2).sum(1).log(), truth.dim, 11, 221)
    assert float((draws**2).sum(1).mean()) == pytest.approx(spread, rel=0.04)


@pytest.mark.parametrize("model", [GMM(2), KDE(), Histogram()])
def test_baselines_refuse_nan(model):
    with pytest.raises(EBMError, match="NaN"):
        model.fit([[0.0], [1.0], [math.nan]])


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("diagonal", [False, True])
def test_every_path_of_a_mixture_has_the_right_density_and_moments(d, diagonal):
    roots = torch.randn(3, d, d).double() * (torch.eye(d) if diagonal else d**-0.5)
    covariances = roots @ roots.mT + 0.1 * torch.eye(d)
    mixture = Mixture(
        torch.tensor([0.5, 0.3, 0.2]).double(), torch.randn(3, d).double(), covariances
    )
    x = mixture.sample(40_000, generator_for(0))
    parts = torch.distributions.MultivariateNormal(mixture.means, covariances).log_prob(
        x[:99, None]
    )
    torch.testing.assert_close(mixture.log_joint(x[:99]), parts + mixture.weights.log())
    torch.testing.assert_close((x.mean(0), x.T.cov()), mixture.moments(), atol=0.1, rtol=0.05)
    proposal = HeavyTailed(mixture)
    draws, bounds = proposal.sample_with_bounds(1000, generator_for(0))
    assert (proposal(draws) <= bounds + 1e-3).all()
