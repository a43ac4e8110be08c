import math

import pytest
import torch
from helpers import Quadratic
from torch.distributions import StudentT

from ebm.distributions.fitting import fit_transformed_mixture
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.normalizer import annealing, estimate_log_z, guided_log_z
from ebm.normalizer.choice import transformed
from ebm.normalizer.importance import UNSEEN_MASS, by_importance, pareto_k
from ebm.tensors import generator_for
from ebm.transforms.transform import Transform


def unit_gaussian(d):
    return Mixture(torch.ones(1).double(), torch.zeros(1, d).double(), torch.eye(d).double()[None])


def gaussian(theta):
    """Its energy, exact samples and log Z."""
    precision = torch.tensor(theta)
    samples = torch.randn(3000, len(theta)) / precision.sqrt()
    return Quadratic(theta), samples, float((2 * math.pi / precision).log().sum() / 2)


@pytest.mark.parametrize("theta", [[0.3], [400.0, 0.1]])
def test_quadrature(theta):
    energy, samples, truth = gaussian(theta)
    found = guided_log_z(energy, unit_gaussian(len(theta)), lambda: samples, 0)
    assert (found.method, found.converged) == ("quadrature", True)
    assert found.value == pytest.approx(truth, abs=1e-3)


def test_importance_sampling_states_its_own_error():
    energy, samples, truth = gaussian([0.7, 1.0, 2.0, 3.0])
    found = [guided_log_z(energy, unit_gaussian(4), lambda: samples, seed) for seed in range(30)]
    spreads = [math.sqrt(each.stderr**2 - UNSEEN_MASS**2) for each in found]
    errors = torch.tensor([each.value - truth for each in found]) / torch.tensor(spreads)
    assert {each.method for each in found} == {"importance"}
    assert abs(errors.mean()) < 0.6 and 0.6 < errors.std() < 1.4


def test_a_mode_that_the_guide_misses_is_patched_in():
    def energy(x):
        modes = torch.stack([(x**2).sum(1), ((x - 4) ** 2).sum(1)])
        return 1.5 * math.log(2 * math.pi) - (-modes / 2).logsumexp(0)

    found = guided_log_z(energy, unit_gaussian(3), lambda: torch.randn(100, 3), 0)
    assert (found.method, found.converged) == ("importance", True)
    assert found.value == pytest.approx(math.log(2), abs=0.02)


def test_annealing_takes_over_when_importance_sampling_fails(monkeypatch):
    monkeypatch.setattr("ebm.normalizer.choice.patched", lambda energy, proposal, _: proposal)
    energy, samples, truth = gaussian([12.0, 0.4] * 6)
    found = guided_log_z(energy, unit_gaussian(12), lambda: samples, 0)
    assert (found.method, found.converged) == ("annealing", True)
    assert found.interval[0] < truth < found.interval[1]
    assert found.stderr < 0.05 and found.diagnostics["effective_size"] < 4000


def test_bennetts_ratio_and_its_error():
    """Gaussian log weights of variance s² have means log Z − s²/2 and −log Z − s²/2."""
    found = [
        annealing.bennett(1 + 2 * torch.randn(500), -5 + 2 * torch.randn(500)) for _ in range(200)
    ]
    errors = torch.tensor([(value - 3) / stderr for value, stderr in found])
    assert abs(errors.mean()) < 0.25 and 0.8 < errors.std() < 1.2


def test_heavy_tails_are_tamed_by_the_warp():
    law = StudentT(3.0)
    found = estimate_log_z(lambda x: 5 - law.log_prob(x).sum(1), law.sample((5000, 8)))
    assert found.converged and found.value == pytest.approx(-5, abs=0.02)


def test_the_transformed_gradient():
    energy, transform = (
        Quadratic([1.0, 2.0]),
        Transform.fit(torch.randn(200, 2).double().exp(), "warp"),
    )
    pulled, y, h = transformed(energy, transform), torch.randn(5, 2).double() / 2, 1e-2
    slope = (pulled(y + torch.tensor([h, 0])) - pulled(y - torch.tensor([h, 0]))) / (2 * h)
    torch.testing.assert_close(pulled.sweep(y).gradient[:, 0], slope, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("d", [1, 3])
def test_an_improper_energy_gets_no_normaliser(d, monkeypatch):
    monkeypatch.setattr(annealing, "TEMPERATURES", (8, 16, 32))
    found = guided_log_z(
        lambda x: x.tanh().sum(1), unit_gaussian(d), lambda: torch.randn(500, d), 0
    )
    assert not found.converged


@pytest.mark.parametrize("k", [0.3, 0.9])
def test_pareto_k_recovers_the_tail(k):
    assert pareto_k(-k * torch.rand(400_000).double().log()) == pytest.approx(k, abs=0.12)


def test_samples_that_outweigh_every_draw_widen_the_interval():
    centres = torch.tensor([[0.0, 0, 0], [9, 9, 9]]).double()
    spreads = torch.eye(3).double() * torch.tensor([1, 1e-4]).view(2, 1, 1)
    truth = Mixture(torch.tensor([0.95, 0.05]).double(), centres, spreads)
    blind = HeavyTailed(Mixture(truth.weights[:1] / 0.95, centres[:1], spreads[:1]))

    def interval(witnesses):
        energy, generator = lambda x: -truth.log_prob(x), generator_for(0)
        return by_importance(energy, blind, generator, witnesses=witnesses).interval

    assert interval(None)[1] < 0 < interval(truth.sample(2000, generator_for(1)))[1]


def test_rows_that_differ_only_in_scale_get_a_close_proposal():
    scales = (1.5 * torch.randn(3500, 1).double()).exp()
    x = scales * torch.randn(3500, 40).double()
    transform, mixture = fit_transformed_mixture(x[:3000], x[3000:], ["standardize"], 0)
    y, log_det = transform.forward(x[3000:])
    knowing_the_scale = torch.distributions.Normal(0, scales).log_prob(x).sum(1)[3000:]
    assert (knowing_the_scale - mixture.log_prob(y) - log_det).median() < 4


def test_bounded_weights_are_trusted_at_a_smaller_effective_size():
    one = torch.ones(1).double()
    proposal = HeavyTailed(Mixture(one, 0 * one[None], one[None, None]), 1e-9)
    share = 0.004  # of the proposal, which is kept as it is; the rest is all but removed

    def energy(x):
        return proposal(x) + 30.0 * (torch.special.ndtr(x[:, 0]) > share)

    found = by_importance(energy, proposal, generator_for(0), bounded=True)
    assert found.converged and found.diagnostics["effective_size"] < 4000
    assert found.value == pytest.approx(math.log(share), abs=3 * found.stderr)
