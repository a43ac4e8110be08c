import math
from unittest.mock import Mock

import pytest
import torch
from helpers import Quadratic

from ebm.data.toys import TOYS
from ebm.derivatives import by_autograd
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.samplers import (
    HMC,
    MALA,
    Guided,
    Ladder,
    Langevin,
    Markov,
    effective_sample_size,
    r_hat,
    run_chains,
    strategies,
)
from ebm.samplers.chains import resample
from ebm.samplers.rejection import Rejection
from ebm.samplers.strategies import Target
from ebm.tensors import generator_for


@pytest.mark.parametrize("kernel", [Langevin(), MALA(), HMC()])
@pytest.mark.parametrize("scale", [0.02, 30.0])
def test_kernels_tune_their_step_and_keep_a_gaussian(kernel, scale):
    theta, chains = torch.tensor([1.0, 4.0]) / scale**2, 4000
    found = run_chains(Quadratic(theta.tolist()), torch.zeros(chains, 2), kernel, 120, 40, seed=0)
    bias = 0.08 if isinstance(kernel, Langevin) else 0.0
    assert (found.draws[-1].var(0) * theta - 1).abs().max() < 4 * math.sqrt(2 / chains) + bias
    assert found.acceptance == pytest.approx(kernel.target_acceptance, abs=0.05)


@pytest.mark.parametrize("kernel", [Langevin(), MALA(), HMC()])
def test_chains_never_enter_where_the_energy_is_not_finite(kernel):
    draws = run_chains(
        lambda x: (x - x.log()).sum(1), torch.ones(200, 1), kernel, 50, 20, seed=0
    ).draws
    assert (draws > 0).all()


@pytest.mark.parametrize("sampler", [Ladder(), Markov(steps=30)])
def test_samplers_correct_a_proposal_with_the_wrong_weights(sampler):
    truth = TOYS["separated"]()
    wrong = HeavyTailed(Mixture(truth.weights.flip(0), truth.means, truth.covariances))
    target = Target(lambda x: -truth.log_prob(x.double()).float(), wrong)
    draws = sampler.draw(target, 6000, generator_for(0))
    assert float((draws[:, 0] < 0).float().mean()) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("shift", "descents"), [(0.0, 1), (3.0, 4)])
def test_later_crowds_skip_the_ladder_only_if_jumps_renew_them(monkeypatch, shift, descents):
    counted = Mock(wraps=strategies.anneal)
    monkeypatch.setattr(strategies, "anneal", counted)
    monkeypatch.setattr(strategies, "MOST_PARTICLES", 2000)
    mixture = Mixture(*(torch.tensor(part).double() for part in ([1.0], [[shift]], [[[1.0]]])))
    crowds = (
        Ladder().draw(Target(Quadratic(), HeavyTailed(mixture)), 8000, generator_for(0)).view(4, -1)
    )
    assert counted.call_count == descents and crowds.mean(1).abs().max() < 0.1
    torch.testing.assert_close(crowds.cov(), torch.eye(4), atol=0.13, rtol=0)


def test_the_proposal_is_normalised_and_its_gradient_is_right():
    truth = TOYS["eight_gaussians"]()
    proposal = HeavyTailed(truth)
    x = proposal.sample(50_000, generator_for(0))
    assert float((truth.log_prob(x.double()) + proposal(x)).exp().mean()) == pytest.approx(
        1, abs=0.01
    )
    expected = by_autograd(proposal, x[:50], None, None, False)
    torch.testing.assert_close(proposal.sweep(x[:50])[:2], expected[:2], atol=1e-4, rtol=1e-4)


def test_systematic_resampling_is_exact_to_one_copy():
    weights = torch.rand(20).softmax(0)
    counts = resample(weights.log(), 1000, generator_for(0)).bincount(minlength=20)
    assert (counts - 1000 * weights).abs().max() < 1


def test_diagnostics_of_an_autoregressive_chain():
    rho, draws = 0.8, torch.randn(2000, 16, 1)
    for t in range(1, len(draws)):
        draws[t] = rho * draws[t - 1] + math.sqrt(1 - rho**2) * draws[t]
    expected = draws.numel() * (1 - rho) / (1 + rho)
    assert float(effective_sample_size(draws)) == pytest.approx(expected, rel=0.15)
    assert r_hat(draws) < 1.01
    assert r_hat(draws * torch.logspace(-1, 1, 16)[:, None]) > 1.1
    draws[:, 0] += 3
    assert r_hat(draws) > 1.1


def test_guided_chains_find_the_weights_of_modes_that_the_proposal_has_wrong():
    def two_modes(left):
        parts = ([left, 1 - left], [[-9.0], [9.0]], [[[1.0]]] * 2)
        return Mixture(*(torch.tensor(part).double() for part in parts))

    truth, start = two_modes(0.8), torch.full((500, 1), 9.0).double()
    kernel = Guided(HeavyTailed(two_modes(0.4)))
    draws = run_chains(lambda x: -truth.log_prob(x), start, kernel, 10, 20, seed=0).draws
    assert (draws < 0).double().mean() == pytest.approx(0.8, abs=0.02)


def two_modes(weight):
    weights, means = torch.tensor([weight, 1 - weight]), torch.tensor([[-4.0, 0.0], [4.0, 0.0]])
    return Mixture(weights.double(), means.double(), torch.eye(2).double().repeat(2, 1, 1))


def test_rejection_corrects_its_proposal_without_a_chain(monkeypatch):
    monkeypatch.setattr(Ladder, "draw", Mock(side_effect=AssertionError))
    target = Target(lambda x: -two_modes(0.8).log_prob(x.double()), HeavyTailed(two_modes(0.4)))
    x = Rejection(log_z=0.0).draw(target, 20_000, generator_for(0))
    assert len(x.unique(dim=0)) == 20_000
    assert float((x[:, 0] < 0).float().mean()) == pytest.approx(0.8, abs=0.02)
    assert float(x[:, 1].var()) == pytest.approx(1, abs=0.05)


def test_rejection_gives_way_when_its_proposal_misses_mass(monkeypatch):
    monkeypatch.setattr(Ladder, "draw", ladder := Mock())
    target = Target(lambda x: -two_modes(0.8).log_prob(x.double()), HeavyTailed(two_modes(0.8)))
    assert Rejection(log_z=0.3).draw(target, 10, generator_for(0)) is ladder.return_value
