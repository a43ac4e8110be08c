import math

import pytest
import torch
from helpers import Quadratic, scrambled
from torch import nn

from ebm import catalog
from ebm.losses import (
    DenoisingScoreMatching,
    ExactScoreMatching,
    FixedNoise,
    NoiseLadder,
    SlicedScoreMatching,
)
from ebm.nets import MLP

LOSSES = {name: loss for name, loss in catalog.classes("loss").items() if loss.takes_noise}
THETAS = {"flat": [0.5, 1.0, 4.0], "image": [[[0.5, 1.0], [2.0, 4.0]]]}


def assert_unbiased(draw, expected, repeats=200):
    values = torch.stack([draw().detach() for _ in range(repeats)])
    assert abs(values.mean() - expected) < 4 * values.std() / math.sqrt(repeats) + 1e-5


@pytest.mark.parametrize("shape", THETAS)
def test_each_loss_on_an_anisotropic_gaussian(shape):
    net = Quadratic(THETAS[shape])
    theta, x = net.theta.detach(), torch.randn(64, *net.theta.shape)
    squared = ((theta * x) ** 2).sum() / (2 * len(x))
    for loss in (ExactScoreMatching(), SlicedScoreMatching()):  # ±1 projections are exact here
        torch.testing.assert_close(loss(net, x), squared - theta.sum())
    expected = squared + ((theta * 0.5 - 1 / 0.5) ** 2).sum() / 2
    assert_unbiased(lambda: DenoisingScoreMatching(0.5)(net, x), expected)


@pytest.mark.parametrize("kind", ["rademacher", "gaussian", "sphere"])
@pytest.mark.parametrize(("projections", "reduced"), [(1, True), (3, False)])
def test_sliced_is_unbiased_for_exact(kind, projections, reduced):
    net, x = scrambled(MLP(4, 8, 2), 0.3), torch.randn(64, 4)
    loss = SlicedScoreMatching(projections, kind, reduced)
    assert_unbiased(lambda: loss(net, x), ExactScoreMatching()(net, x).item())


@pytest.mark.parametrize("name", LOSSES)
def test_under_noise_all_losses_estimate_one_value(name):
    net, sigma = Quadratic(THETAS["flat"]), 0.3
    expected = (net.theta**2 * (1 + sigma**2) / 2 - net.theta).sum().item()
    noise, loss = FixedNoise(sigma), LOSSES[name]()
    assert_unbiased(lambda: noise.terms(loss, net, torch.randn(256, 3))["score"], expected)


class Blurred(nn.Module):
    """−log N(0, (v + σ²) I), with a factor on the part that only the level term can see."""

    def __init__(self, variance, factor):
        super().__init__()
        self.knobs = nn.Parameter(torch.tensor([variance, factor]))

    def forward(self, y, sigma):
        variance = self.knobs[0] + sigma**2
        return (y**2).sum(1) / (2 * variance) + self.knobs[1] * y.shape[1] / 2 * variance.log()


@pytest.mark.parametrize("name", LOSSES)
def test_the_true_ladder_is_a_stationary_point(name):
    def gradient(net):
        terms = NoiseLadder(0.05, 5, 0.5, 5).terms(LOSSES[name](), net, 2 * torch.randn(512, 3))
        return torch.autograd.grad(sum(terms.values()), net.knobs)[0]

    for knob in (0, 1):
        assert_unbiased(lambda knob=knob: gradient(Blurred(4.0, 1.0))[knob], 0.0)
    assert torch.stack([gradient(Blurred(4.0, 2.0)) for _ in range(20)]).mean(0)[1] > 1


@pytest.mark.parametrize("width", [8, 256])
def test_the_sweeps_can_be_traced_by_the_compiler(width):
    net, x = scrambled(MLP(3, width, 2), 1 / width), torch.randn(256, 3)
    losses = (ExactScoreMatching(), torch.compile(ExactScoreMatching(), backend="aot_eager"))
    eager, traced = (torch.autograd.grad(each(net, x), list(net.parameters())) for each in losses)
    torch.testing.assert_close(traced, eager, rtol=1e-4, atol=1e-4)
