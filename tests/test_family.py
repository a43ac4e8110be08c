"""The losses beyond plain score matching: each recovers known parameters at the rate 1/√n."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Quadratic, command, failure, scrambled, splits_of, trained
from torch import nn

import ebm
from ebm.baselines import BernoulliMixture
from ebm.data.toys import toy
from ebm.derivatives import by_autograd
from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.mixture import Mixture
from ebm.losses import (
    ContrastiveDivergence,
    NoiseContrastive,
    NonNegativeScoreMatching,
    RatioMatching,
    SlicedScoreMatching,
    solve_linear,
)
from ebm.nets import MLP, Gaussian
from ebm.normalizer import binary
from ebm.samplers import Gibbs, GibbsFlip, InformedFlip, WithPairs, run_chains
from ebm.samplers.strategies import Target
from ebm.tensors import generator_for

PRECISION = torch.tensor([[2.0, -1.2], [-1.2, 1.5]])
COUPLINGS = torch.tensor([[0.3, 1.0, 0, -0.8], [0, -0.5, 0.7, 0], [0, 0, 0.2, 1.0], [0, 0, 0, -1]])


def correlated(n):
    return torch.randn(n, 2) @ torch.linalg.cholesky(PRECISION.inverse()).T


def truncated(n):
    x = correlated(5 * n)
    return x[(x > 0).all(1)][:n]


def all_rows(d):
    return (torch.arange(2**d)[:, None] >> torch.arange(d) & 1).float()


class Ising(nn.Module):
    def __init__(self, couplings):
        super().__init__()
        self.couplings = nn.Parameter(couplings.clone())

    def forward(self, x):
        return -((x @ self.couplings.triu()) * x).sum(1)


class Gamma(nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.ones(2))  # shape and rate

    def forward(self, x):
        return (self.theta[1] * x - (self.theta[0] - 1) * x.log())[:, 0]


def minimised(net, loss, x):
    """With the same projections or noise at every evaluation."""
    parameters = [*net.parameters(), *loss.parameters()]
    optimizer = torch.optim.LBFGS(parameters, max_iter=40, line_search_fn="strong_wolfe")
    seed = int(torch.randint(2**31, ()))

    def closure():
        optimizer.zero_grad()
        torch.manual_seed(seed)
        (value := loss(net, x)).backward()
        return value

    optimizer.step(closure)
    return net


def nce(generator="logistic"):
    wide = Mixture(
        torch.ones(1).double(), torch.zeros(1, 2).double(), 2 * torch.eye(2).double()[None]
    )
    return NoiseContrastive(generator, noise=wide)


def ising_error(n):
    rows = all_rows(4)
    x = rows[torch.multinomial((-Ising(COUPLINGS)(rows)).softmax(0), n, True)]
    return minimised(Ising(0 * COUPLINGS), RatioMatching(), x).couplings - COUPLINGS


def truncated_error(weight):
    loss = NonNegativeScoreMatching(weight)
    return lambda n: solve_linear(Gaussian(2), truncated(n), loss).precision - PRECISION


def gamma_error(n):
    x = torch.distributions.Gamma(3.0, 2.0).sample((n, 1))
    return solve_linear(Gamma(), x, NonNegativeScoreMatching("square")).theta - torch.tensor([3, 2])


ERRORS = {
    "exact": lambda n: solve_linear(Gaussian(2), correlated(n)).precision - PRECISION,
    "sliced": lambda n: (
        minimised(Gaussian(2), SlicedScoreMatching(), correlated(n)).precision - PRECISION
    ),
    "nce": lambda n: minimised(Gaussian(2), nce(), correlated(n)).precision - PRECISION,
    "truncated, square": truncated_error("square"),
    "truncated, capped": truncated_error("capped"),
    "truncated, box": truncated_error("box"),
    "gamma": gamma_error,
    "ising": ising_error,
}


@pytest.mark.parametrize("case", ERRORS)
def test_the_error_falls_as_the_root_of_n(case):
    def error(n):
        return torch.stack([ERRORS[case](n).detach() for _ in range(10)]).square().mean().sqrt()

    small, large = error(500), error(12500)
    assert math.log(large / small) / math.log(25) == pytest.approx(-0.5, abs=0.16)
    assert large < 0.15


def test_the_plain_loss_fails_at_an_edge():
    assert (solve_linear(Gaussian(2), truncated(20000)).precision - PRECISION).abs().max() > 1


def test_the_solver_gives_the_sample_moments_and_refuses_a_network():
    x = (correlated(300) * torch.tensor([1e3, 1e-2]) + torch.tensor([5e3, 0])).double()
    net = solve_linear(Gaussian(2).double(), x)
    torch.testing.assert_close(net.mean, x.mean(0), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(net.precision.inverse(), x.T.cov(correction=0), rtol=1e-5, atol=0)
    with pytest.raises(ebm.EBMError, match="not linear"):
        solve_linear(MLP(2, 4, 1), x)


def test_a_box_recovers_a_gaussian_cut_on_both_sides():
    x = torch.randn(60000, 1)
    loss = NonNegativeScoreMatching("box", low=-0.5, high=1.5)
    net = solve_linear(Quadratic(), x[(x[:, 0] - 0.5).abs() < 1], loss)
    assert net.theta.item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("generator", ["logistic", "kl", "hellinger"])
def test_each_generator_learns_the_normaliser(generator):
    net = minimised(Gaussian(2), loss := nce(generator), correlated(10000))
    torch.testing.assert_close(net.precision, PRECISION, atol=0.12, rtol=0)
    expected = math.log(2 * math.pi) - PRECISION.logdet().item() / 2
    assert loss.log_z.item() == pytest.approx(expected, abs=0.05)


def test_contrastive_divergence_has_the_gradient_of_the_likelihood():
    net, loss, x = Quadratic([2.0]), ContrastiveDivergence(), torch.randn(4000, 1)
    gradients = torch.cat([torch.autograd.grad(loss(net, x), net.theta)[0] for _ in range(60)])
    assert gradients[20:].mean() == pytest.approx((x.square().mean().item() - 1 / 2) / 2, abs=0.01)


@pytest.mark.parametrize("loss", [NoiseContrastive, ContrastiveDivergence])
def test_contrastive_losses_keep_the_weights_of_modes(loss):
    splits = toy("two_gaussians", 3000)
    model = trained(splits, 400, loss=loss(), kind="whiten", width=32, depth=2)
    x = splits.test.x[:4000]
    assert float(splits.truth.log_prob(x).mean()) - model.log_prob(x).mean() < 0.03


def test_the_gaussian_model_fits_a_gaussian():
    x = correlated(2000).numpy() + 3
    estimator = ebm.DensityEstimator(model="gaussian", max_steps=200, random_state=0).fit(x)
    entropy = 1 + math.log(2 * math.pi) - PRECISION.logdet().item() / 2
    assert estimator.score(x) == pytest.approx(-entropy, abs=0.06)


@pytest.mark.parametrize("high", [math.inf, 3.0])
def test_samplers_and_the_normaliser_keep_to_the_support(high, tmp_path):
    x = np.random.default_rng(0).exponential(size=(4000, 1))
    loss = NonNegativeScoreMatching(high=high)
    model = trained(splits_of(x[x[:, 0] < high]), 300, loss=loss, width=16, depth=2)
    ebm.save(tmp_path / "model.ckpt", model)
    model, grid = ebm.load(tmp_path / "model.ckpt"), (np.arange(-100, 3000) + 0.5) / 100
    density = np.exp(model.log_prob(grid))
    assert density.sum() / 100 == pytest.approx(1, abs=0.01)
    assert not density[(grid < 0) | (grid > high)].any()
    assert density[150] == pytest.approx(math.exp(-0.5) / (1 - math.exp(-high)), rel=0.12)
    assert model.log_prob([0.0])[0] == pytest.approx(model.log_prob([1e-4])[0], abs=0.01)
    assert model.p_value([0.0])[0] > 0.05 > model.p_value([-1.0])[0]
    for sampler in (None, ebm.samplers.Markov(ebm.samplers.HMC(), 8)):
        drawn = model.sample(3000, 0, sampler=sampler)
        assert drawn.min() > 0 and drawn.max() < high
        assert drawn.mean() == pytest.approx(density @ grid / 100, abs=0.06)
    level, y = model.latent.energy.precise(), torch.randn(5, 1).double()
    slopes = (level(y + 1e-6) - level(y - 1e-6)) / 2e-6
    torch.testing.assert_close(level.sweep(y).gradient[:, 0], slopes, atol=1e-5, rtol=1e-5)


def test_a_heavy_tail_is_compressed_without_changing_the_mass():
    x = np.random.default_rng(0).lognormal(sigma=1.5, size=(4000, 1))
    model = trained(splits_of(x), 400, loss=NonNegativeScoreMatching(), width=16, depth=2)
    grid = np.exp(np.linspace(-14, 12, 2601))
    assert np.exp(model.log_prob(grid)) @ grid / 100 == pytest.approx(1, abs=0.01)
    assert model.log_prob(x).mean() == pytest.approx(-math.log(1.5) - 1.419, abs=0.12)
    level, y = model.latent.energy.precise(), torch.randn(5, 1).double()
    slopes = (level(y + 1e-6) - level(y - 1e-6)) / 2e-6
    torch.testing.assert_close(level.sweep(y).gradient[:, 0], slopes, atol=1e-5, rtol=1e-5)


def test_a_few_flips_are_unbiased_for_all():
    net, x = scrambled(MLP(7, 8, 2), 0.3), torch.rand(4000, 7).round()
    assert RatioMatching(3)(net, x).item() == pytest.approx(
        RatioMatching()(net, x).item(), rel=0.02
    )


def test_the_chains_of_ratio_matching_raise_a_well_that_flips_and_the_guide_miss():
    class Well(torch.nn.Module):
        """Independent bits, which slope down to a deep well at the row of all ones."""

        depth = torch.tensor(30.0, requires_grad=True)

        def forward(self, x):
            return -2 * x.sum(1) - self.depth * x.bool().all(1)

    mixture, x = BitMixture(torch.zeros(1), torch.full((1, 16), -3.0)), torch.zeros(32, 16)
    loss, net = RatioMatching(), Well()
    assert torch.autograd.grad(loss(net, x), net.depth)[0] == 0
    loss.prepare(mixture, 32)
    slopes = [torch.autograd.grad(loss(net, x), net.depth)[0] for _ in range(20)]
    assert slopes[0] == 0 and slopes[-1] == pytest.approx(1, abs=0.05)


def total_variation(x, energy):
    counts = (x @ 2.0 ** torch.arange(4)).long().flatten().bincount(minlength=16)
    return float((counts / counts.sum() - (-energy(all_rows(4))).softmax(0)).abs().sum() / 2)


@pytest.mark.parametrize("kernel", [GibbsFlip(), InformedFlip(), WithPairs()])
def test_bit_samplers_leave_the_distribution_unchanged(kernel):
    energy = Ising(2 * COUPLINGS).requires_grad_(False)
    draws = run_chains(energy, torch.zeros(1000, 4), kernel, 60, 40, seed=0, thin=2).draws
    assert total_variation(draws, energy) < 0.02
    mixture, sampler = (
        BitMixture(torch.zeros(1), torch.zeros(1, 4)),
        Gibbs(2, kernel == InformedFlip()),
    )
    assert (
        total_variation(sampler.draw(Target(energy, mixture), 10000, generator_for(0)), energy)
        < 0.03
    )


@pytest.mark.parametrize("method", ["importance", "annealing"])
def test_log_z_of_bits_agrees_with_enumeration(monkeypatch, method):
    energy = Ising(0.5 * torch.randn(14, 14)).requires_grad_(False)
    mixture = BitMixture(torch.zeros(1), torch.zeros(1, 14))
    exact = binary.binary_log_z(energy, mixture)
    assert exact.value == pytest.approx(float((-energy(all_rows(14))).logsumexp(0)), abs=1e-4)
    monkeypatch.setattr(binary, "MOST_ENUMERATED_BITS", 0)
    if method == "annealing":
        monkeypatch.setattr("ebm.normalizer.importance.SMALLEST_EFFECTIVE_SIZE", 10**9)
    found = binary.binary_log_z(energy, mixture)
    assert found.method == method and found.converged
    assert found.interval[0] < exact.value < found.interval[1]


def test_the_bernoulli_mixture_finds_its_components_through_gaps():
    truth = BitMixture(torch.tensor([0.7, 0.3]).log(), 2 * torch.randn(2, 8))
    x = truth.sample(6000, generator_for(0))
    fitted = BernoulliMixture().fit(x.masked_fill(torch.rand_like(x) < 0.1, math.nan))
    assert fitted.score_samples(all_rows(8)).logsumexp(0) == pytest.approx(0, abs=1e-5)
    assert fitted.score_samples(x).mean() > truth.log_prob(x).mean() - 0.02
    expected = by_autograd(truth, x[:5], None, None, False)
    torch.testing.assert_close(truth.sweep(x[:5])[:2], expected[:2])


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Answers of yes and no, in which the last mostly repeats the first."""
    folder, random = tmp_path_factory.mktemp("survey"), np.random.default_rng(0)
    bits = random.random((3000, 5)) < 0.4
    bits[:, 4] = bits[:, 0] ^ (random.random(3000) < 0.05)
    frame = pd.DataFrame(np.where(bits, "yes", "no"), columns=list("abcde")).assign(year=2020)
    frame.to_csv(folder / "all.csv", index=False)
    command(
        "train",
        "data=table",
        f"data.path={folder / 'all.csv'}",
        "trainer.max_steps=400",
        f"out={folder / 'run'}",
    )
    return folder


def test_a_binary_table_from_end_to_end(survey):
    metrics, model = json.loads((survey / "run/metrics.json").read_text()), ebm.load(survey / "run")
    assert metrics["log_z"]["method"] == "enumeration" and metrics["ebm_lead"]["independent"] > 0.3
    every = pd.DataFrame(np.where(all_rows(5), "yes", "no"), columns=list("abcde")).assign(
        year=2020
    )
    chances = np.exp(model.log_prob(every))
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    gappy = every[1:2].assign(b=None, e=None)
    kept = (every[["a", "c", "d"]] == gappy[["a", "c", "d"]].iloc[0]).all(axis=1)
    assert np.exp(model.log_prob(gappy))[0] == pytest.approx(chances[kept].sum(), rel=0.02)
    assert model.impute(gappy)[0]["e"].item() == "yes"
    assert (model.sample(2000, 0, {"a": "yes"})["e"] == "yes").mean() == pytest.approx(
        0.95, abs=0.03
    )
    assert model.p_value(every[1:2])[0] < 0.1 < model.p_value(every[:1])[0]
    for name in ("sample", "score", "impute"):
        given = [f"input={survey / 'all.csv'}"] * (name != "sample")
        command(name, f"checkpoint={survey / 'run'}", *given, f"out={survey / 'out.csv'}")
        assert set(pd.read_csv(survey / "out.csv")["e"]) == {"yes", "no"}


def test_a_loss_that_does_not_suit_names_the_one_that_does(survey, tmp_path):
    bits = ("data=table", f"data.path={survey / 'all.csv'}")
    for arguments, cause in [
        *(((*bits, f"loss={name}"), "use loss=ratio") for name in ("ssm", "nce", "nonnegative")),
        (("loss=ratio",), "use loss=ssm"),
        (("loss=nonnegative",), "use loss=ssm"),
        (("loss=nonnegative", "noise=ladder"), "use noise=none"),
        (("loss=nonnegative", "transform=whiten"), "move the edge"),
    ]:
        assert cause in failure("train", *arguments, f"out={tmp_path}")
