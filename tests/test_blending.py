import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import scrambled, splits_of, trained

from ebm.distributions.ensemble import MixtureEnsemble
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed, log_ratio
from ebm.nets import MLP
from ebm.nets.blend import SPAN, Blend
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.normalizer import LogZ
from ebm.samplers.rejection import Rejection
from ebm.samplers.strategies import Ladder, Target
from ebm.tensors import generator_for
from ebm.training.balancing import balanced
from ebm.training.blending import blended


def blend_of(ceiling, share=0.3):
    y = torch.randn(200, 3)
    network = NetworkEnergy(scrambled(MLP(3, 8, 2), 0.3), 0.1, True, Wall.around(y))
    mixture = Mixture(
        torch.ones(2).double() / 2, y[:2].double(), torch.eye(3).double().repeat(2, 1, 1)
    )
    proposal = HeavyTailed(mixture)
    middle = float(((1 - share) * (proposal(y) - network(y))).median())
    return Blend(network, proposal, share, middle + ceiling + 1e-3), torch.cat([y, 5 * y])


@pytest.mark.parametrize("ceiling", [0.0, math.inf])
def test_a_blend_has_the_gradient_and_weights_of_its_definition(ceiling):
    blend, y = blend_of(ceiling)
    free = 0.7 * (blend.proposal(y) - blend.network(y))
    bounded = free.clamp(blend.ceiling - SPAN, blend.ceiling) if ceiling == 0 else free
    assert ceiling or ((free > bounded).any() and (free < bounded).any())
    torch.testing.assert_close(blend(y), blend.proposal(y) - bounded)
    torch.testing.assert_close(log_ratio(blend, blend.proposal, y), bounded)
    direct = -blend(y.double()) - blend.proposal.mixture.log_prob(y.double())
    torch.testing.assert_close(blend.log_gaussian_weights(y.double()), direct, atol=1e-4, rtol=1e-5)
    (expected,) = torch.autograd.grad(blend(rows := y.clone().requires_grad_()).sum(), rows)
    torch.testing.assert_close(blend.sweep(y).gradient, expected, atol=1e-4, rtol=1e-4)


def test_a_blend_is_sampled_exactly(monkeypatch):
    monkeypatch.setattr(Ladder, "draw", Mock(side_effect=AssertionError))
    blend, generator = blend_of(1.0)[0], generator_for(0)
    draws = blend.proposal.sample(200_000, generator)
    log_weights = blend.log_weights(draws).double()
    # Even a wrong log Z changes nothing, since the bound is the blend's own.
    sampler = Rejection(float(log_weights.exp().mean().log()) + 0.5)
    x = sampler.draw(Target(blend, blend.proposal), 40_000, generator).double().tanh()
    expected = log_weights.softmax(0) @ draws.double().tanh()
    assert (x.mean(0) - expected).abs().max() < 0.015


def test_a_patch_finds_the_sheet_that_an_energy_points_to():
    y = torch.randn(3000, 3).double()
    y[:450, 2] = 0.01 * y[:450, 2] + y[:450, 0] / 2

    def energy(y):
        sheet = math.log(15) - ((y[:, 2] - y[:, 0] / 2) / 0.01) ** 2 / 2
        return (y[:, :2] ** 2).sum(1) / 2 - sheet.logaddexp(math.log(0.85) - y[:, 2] ** 2 / 2)

    coarse = MixtureEnsemble([GMM(2, restarts=1, max_iter=2).fit(y).mixture_], 1e-6)
    patched = coarse.patched(energy, y, torch.ones(3000).double(), generator_for(0))
    assert patched.mixture.log_prob(y).mean() > coarse.mixture.log_prob(y).mean() + 0.1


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
    assert model.latent.ceiling is not None
    model.normalize()
    for given in (None, {"5": 1.0}):
        assert model.sample(3000, seed=0, given=given).max() < 100 * x.max()


def test_balancing_gives_separate_modes_the_mass_that_the_rows_have():
    centres = torch.tensor([[-3.0, 0, 0], [3, 0, 0]]).double()
    even = Mixture(torch.ones(2).double() / 2, centres, torch.eye(3).double().repeat(2, 1, 1) / 4)
    y = replace(even, weights=torch.tensor([0.7, 0.3]).double()).sample(8000, generator_for(0))
    network = NetworkEnergy(MLP(3, 8, 2).eval(), 0.1, True, Wall.around(y))
    blend = Blend(network, HeavyTailed(even), 0.6, 3.0)
    mixture = balanced(blend, y, torch.ones(8000), generator_for(0))
    x = replace(blend, proposal=HeavyTailed(mixture)).accepted_draws(400_000, generator_for(1))
    assert len(x) > 3000 and float((x[:, 0] < 0).float().mean()) == pytest.approx(0.7, abs=0.03)


def test_a_network_whose_log_z_fails_is_never_left_alone(monkeypatch):
    splits = splits_of(bent(300, 0))
    latent = trained(splits, 2, kind="whiten").latent
    failed = LogZ(-99.0, 0.2, "annealing", "it did not settle")
    for log_z, is_alone in ((failed, False), (replace(failed, failure=None), True)):
        monkeypatch.setattr(type(latent), "estimate_log_z", Mock(return_value=log_z))
        found = blended(latent, [latent.network], [latent.network.sigma], splits, 99.0, 0)
        assert (found is latent) == is_alone
