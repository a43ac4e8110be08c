import math

import numpy as np
import pytest
import torch
from helpers import scrambled, splits_of, trained

from ebm.distributions.ensemble import MixtureEnsemble
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed, log_ratio
from ebm.nets import MLP
from ebm.nets.blend import Blend
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.tensors import generator_for


def test_a_blend_has_the_gradient_and_weights_of_its_definition():
    y = torch.randn(50, 3)
    network = NetworkEnergy(scrambled(MLP(3, 8, 2), 0.3), 0.1, True, Wall.around(y))
    mixture = Mixture(
        torch.ones(2).double() / 2, y[:2].double(), torch.eye(3).double().repeat(2, 1, 1)
    )
    blend = Blend(network, HeavyTailed(mixture), 0.3)
    torch.testing.assert_close(blend(y), 0.7 * network(y) + 0.3 * blend.proposal(y))
    torch.testing.assert_close(log_ratio(blend, blend.proposal, y), blend.proposal(y) - blend(y))
    direct = -blend(y.double()) - mixture.log_prob(y.double())
    torch.testing.assert_close(blend.log_gaussian_weights(y.double()), direct, atol=1e-5, rtol=1e-5)
    (expected,) = torch.autograd.grad(blend(rows := y.clone().requires_grad_()).sum(), rows)
    torch.testing.assert_close(blend.sweep(y).gradient, expected, atol=1e-4, rtol=1e-4)


def bent(n, seed):
    z = np.random.default_rng(seed).normal(size=(n, 3))
    x = np.c_[z[:, 0], z[:, 0] ** 2 + 0.05 * z[:, 1], np.sin(2 * z[:, 0]) + 0.2 * z[:, 2]]
    return torch.tensor(x)


def test_an_ensemble_is_ahead_of_all_its_members():
    train, held, test = bent(600, 0), bent(150, 1), bent(3000, 2)
    tuned = GMM(random_state=0, restarts=1).fit(train, held).mixture_
    weights = torch.ones(600).double()
    ensemble = MixtureEnsemble.fit(tuned, train, weights, held, generator_for(0))
    assert float(ensemble.mixture.weights.sum()) == pytest.approx(1)
    best = max(member.log_prob(test).mean() for member in ensemble.members)
    assert ensemble.mixture.log_prob(test).mean() > best


def test_a_blended_model_gains_on_thin_structure_and_is_normalised():
    splits, test = splits_of(bent(1000, 0)), bent(2000, 2)
    blended = trained(splits, 30, anchor=True)
    assert blended.latent.share > 0.5
    x = test.numpy()
    z = np.c_[x[:, 0], (x[:, 1] - x[:, 0] ** 2) / 0.05, (x[:, 2] - np.sin(2 * x[:, 0])) / 0.2]
    truth = -(z**2).sum(1) / 2 - math.log((2 * math.pi) ** 1.5 * 0.05 * 0.2)
    assert np.mean(truth - blended.log_prob(test)) < 0.3
    # Under the true density p, the mean of q/p is the mass that q puts where p can reach.
    assert 0.85 < np.exp(blended.log_prob(test) - truth).mean() < 1.05


def test_the_heavy_tails_of_a_blend_yield_no_astronomical_samples():
    x = np.random.default_rng(0).lognormal(size=(150, 12)).round(2)
    x[::3, :4] = 0
    model = trained(splits_of(x), 2, kind="warp", anchor=True)
    assert model.latent.share > 0
    model.normalize()
    for given in (None, {"5": 1.0}):
        assert model.sample(3000, seed=0, given=given).max() < 100 * x.max()
