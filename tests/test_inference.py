"""Against the closed forms of a correlated Gaussian, whose energy is set rather than trained."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Quadratic, splits_of, trained
from scipy import stats

from ebm.distributions.mixture import Mixture
from ebm.errors import NormalizerError
from ebm.inference.conformal import Conformal
from ebm.inference.groups import distance_to_groups, microaggregate
from ebm.inference.latent import Latent
from ebm.models.density import Density
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.normalizer import LogZ
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform

MEAN = np.array([10.0, -3.0, 0.0])
COVARIANCE = np.array([[4.0, 1.6, 0.0], [1.6, 1.0, 0.3], [0.0, 0.3, 1.0]])
LAW = stats.multivariate_normal(MEAN, COVARIANCE)
# b given a = 12, and nothing about c
CONDITIONAL_MEAN, CONDITIONAL_STD = -3 + 0.4 * 2, 0.6


@pytest.fixture(scope="module")
def density():
    ones, matrix = (
        torch.ones(3).double(),
        torch.tensor(np.linalg.cholesky(np.linalg.inv(COVARIANCE))),
    )
    transform = Transform("whiten", torch.tensor(MEAN), ones, None, None, 0 * ones, matrix)
    level = NetworkEnergy(
        Quadratic([1.0] * 3), 0.0, False, Wall(0 * ones.float(), ones.float(), 50.0)
    )
    # A mixture that is off, so that the importance weights have work to do.
    mixture = Mixture(ones[:1], 0.3 * ones[None], 1.5 * torch.eye(3).double()[None])
    return Density(Schema.continuous("abc"), Latent(transform, level, mixture, None), 1000)


def test_log_prob_and_marginals(density):
    x = LAW.rvs(20, random_state=0)
    np.testing.assert_allclose(density.log_prob(x), LAW.logpdf(x), atol=0.01)
    x[:, 1] = np.nan
    marginal = stats.multivariate_normal(MEAN[::2], COVARIANCE[::2, ::2])
    np.testing.assert_allclose(density.log_prob(x), marginal.logpdf(x[:, ::2]), atol=0.03)
    assert density.log_prob([math.nan] * 3) == pytest.approx(0, abs=0.08)


def test_imputation(density):
    filled, lower, upper = (each[0] for each in density.impute([[12, math.nan, math.nan]]))
    assert filled[0] == lower[0] == upper[0] == 12
    expected = CONDITIONAL_MEAN + CONDITIONAL_STD * np.array([0, -1.645, 1.645])
    np.testing.assert_allclose([filled[1], lower[1], upper[1]], expected, atol=0.1)


def test_conditional_samples(density):
    draws = density.sample(4000, seed=0, given={"a": 12})
    assert (draws[:, 0] == 12).all()
    assert (
        stats.kstest(draws[:, 1], stats.norm(CONDITIONAL_MEAN, CONDITIONAL_STD).cdf).pvalue > 0.01
    )


def test_denoising_gives_the_posterior_mean(density):
    sigma, noisy = np.array([2.0, 0.5, 0.0]), LAW.rvs(20, random_state=0)
    expected = MEAN + (noisy - MEAN) @ np.linalg.solve(COVARIANCE + np.diag(sigma**2), COVARIANCE)
    np.testing.assert_allclose(density.denoise(noisy, sigma), expected, atol=0.06)


def test_p_values_are_uniform_and_blame_finds_the_cell(density):
    ordinary, calibration, fresh = torch.tensor(LAW.rvs(6000, random_state=1)).chunk(3)
    density.calibrate(ordinary, calibration)
    assert stats.ks_2samp(density.p_value(fresh), np.linspace(0, 1, 2000)).pvalue > 0.01
    strange = MEAN + np.array([0, 0, 8])
    assert density.p_value(strange) == 1 / 2001
    assert density.blame(strange).argmax() == 2


def test_equal_scores_tie_whatever_their_rounding():
    rule = Conformal(torch.tensor([0.0, 1.0, 1.0, 1.0]).double())
    scores = 1 + torch.tensor([-1e-12, 0, 1e-12, 1e-3], dtype=torch.float64)
    assert rule.p_values(scores).tolist() == [0.8, 0.8, 0.8, 0.2]
    assert (scores > rule.threshold(0.2)).tolist() == [False, False, False, True]


def test_without_a_normaliser_only_the_energy_is_given(density):
    unsure = replace(density, normalizer=LogZ(0.0, 3.0, "annealing", "the runs disagree"))
    with pytest.raises(NormalizerError, match="the runs disagree"):
        unsure.log_prob(MEAN)
    assert np.isfinite(unsure.energy(MEAN))


@pytest.mark.parametrize("n", [3, 5, 9, 64])
def test_groups_give_the_distance_to_their_rows_without_holding_one(n):
    rows, point = torch.randn(n, 3).double(), torch.randn(1, 3).double()
    means, scatters = microaggregate(rows)
    assert len(means) == max(1, n // 5) and torch.cdist(means, rows).min() > 1e-3
    sizes = torch.tensor([5] * (len(means) - 1) + [n - 5 * (len(means) - 1)])
    squares = (point - means).square().sum(1) + scatters
    assert float(squares @ sizes.double()) == pytest.approx(float((point - rows).square().sum()))
    found = distance_to_groups(point, means, scatters, 2)
    assert float(found) == pytest.approx(float(squares.sort().values[:2].sqrt().mean()))


def test_a_flag_column_does_not_hide_rows_of_another_population():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(700, 1)) + 0.4 * random.normal(size=(700, 4)), np.zeros(700)]
    x[::3, 4] = 1
    model = trained(splits_of(x[:500]), 30)
    strange = x[600:] + np.array([5, 5, 5, 5, 0])
    usual = np.quantile(model.outlier_score(x[500:600]), 0.95)
    assert np.mean(model.outlier_score(strange) > usual) > 0.9


def test_a_slice_of_the_energy_is_the_conditional_times_the_marginal(density):
    rest = density.as_energy().given({"a": 12.0})
    assert rest.log_z().value == pytest.approx(stats.norm(10, 2).logpdf(12), abs=0.02)
    b = rest.sample(4000, seed=0)[:, 0]
    assert (b.mean(), b.std()) == pytest.approx((CONDITIONAL_MEAN, CONDITIONAL_STD), abs=0.04)


@pytest.mark.parametrize(("a", "is_far"), [(15.0, False), (120.0, True)])
def test_a_condition_far_beyond_the_data_is_named(density, caplog, a, is_far):
    density.sample(2, seed=0, given={"a": a})
    assert ("The given a is far beyond" in caplog.text) == is_far
