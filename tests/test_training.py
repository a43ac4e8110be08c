import math

import numpy as np
import pytest
import torch
from helpers import Conditioned, Plain, Quadratic, splits_of, trained

import ebm
from ebm import catalog
from ebm.data.images import digits
from ebm.data.toys import toy
from ebm.errors import EBMError
from ebm.losses import ExactScoreMatching, FixedNoise, NoiseLadder, NoNoise
from ebm.training import fit
from ebm.training.optimizer import Optimizer
from ebm.training.plan import Plan, build


def kl_from_truth(density, splits):
    x = splits.test.x[:4000]
    return float(splits.truth.log_prob(x).mean()) - density.log_prob(x).mean()


def test_the_textbook_estimator_has_its_closed_form():
    splits = toy("gaussian")
    density = trained(splits, 1000, Quadratic(), ExactScoreMatching(), NoNoise(), "none")
    expected = 1 / float(splits.train.x.square().mean())
    assert density.latent.energy.net.theta.item() == pytest.approx(expected, rel=0.02)
    assert density.log_z.value == pytest.approx(math.log(2 * math.pi / expected) / 2, abs=0.01)


def test_separated_modes_keep_their_weights():
    density = trained(toy("separated"), 2500)
    axis = np.linspace(-10, 10, 201)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    mass = np.exp(density.log_prob(grid)) * 0.1**2
    assert mass.sum() == pytest.approx(1, abs=0.005)
    assert mass[grid.sum(1) < 0].sum() == pytest.approx(0.8, abs=0.02)
    assert (density.sample(8000, seed=0).sum(1) < 0).mean() == pytest.approx(0.8, abs=0.02)
    labels, modes = density.cluster(toy("separated").test.x[:200])
    np.testing.assert_allclose(modes, [[-4, -4], [4, 4]], atol=0.4)
    assert np.array_equal(labels, toy("separated").test.x[:200].sum(1) > 0)


@pytest.mark.parametrize("noise", [NoiseLadder(), FixedNoise(0.1), NoNoise()])
@pytest.mark.parametrize("loss", ["exact", "ssm", "dsm"])
def test_every_loss_learns_under_every_noise(loss, noise):
    splits = toy("two_gaussians", 3000)
    density = trained(
        splits,
        350,
        loss=catalog.named("loss", loss)(),
        noise=noise,
        kind="whiten",
        width=32,
        depth=2,
    )
    assert kl_from_truth(density, splits) < 0.05  # a single Gaussian is 0.33 away


@pytest.mark.parametrize("model", [Plain, Conditioned])
def test_a_plain_module_finds_both_peaks(model):
    splits = toy("two_gaussians", 3000)
    density = trained(splits, 800, model)
    left, valley, right = density.log_prob([0.0, 2.3, 5.0])
    assert valley + 1 < left < right
    assert (density.sample(3000, seed=0) < 2.3).mean() == pytest.approx(0.3, abs=0.06)


def test_a_network_that_loses_to_a_mixture_is_blended_with_it(tmp_path):
    splits = toy("eight_gaussians", 2000)
    assert kl_from_truth(trained(splits, 16), splits) > 0.5
    ebm.save(tmp_path / "model.ckpt", trained(splits, 16, anchor=True))
    assert kl_from_truth(ebm.load(tmp_path / "model.ckpt"), splits) < 0.05


def test_clusters_survive_a_warp_that_hides_them():
    x = toy("two_gaussians", 3000).train.x.round(decimals=1)
    labels, modes = trained(splits_of(x), 100, kind="fine").cluster(x)
    np.testing.assert_allclose(modes, [[5], [0]], atol=0.5)
    assert labels.mean() == pytest.approx(0.3, abs=0.03)


def test_units_change_the_likelihood_only_by_the_jacobian():
    z = np.random.default_rng(0).normal(size=(600, 2))
    x = np.c_[z[:, 0], z[:, 1] + z[:, 0] ** 2]
    moved = x * [1e6, 1] + [0, 1e9]
    plain, scaled = (trained(splits_of(each), 150).log_prob(each) for each in (x, moved))
    assert np.mean(scaled - plain) == pytest.approx(-math.log(1e6), abs=0.02)


def test_a_seed_repeats_and_leaves_the_global_stream_alone():
    splits, state = toy("moons", 300), torch.get_rng_state()
    first, again, other = (trained(splits, 30, seed=seed).sample(5, seed=0) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["exact", "ssm", "dsm", "nonnegative", "images"])
def test_an_update_never_reads_a_value_back_from_its_device(name, monkeypatch):
    """Meta tensors hold no values and do not mix with the CPU's, so this needs no GPU."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: False)  # it rejects "meta"
    loss = None if name == "images" else catalog.named("loss", name)()
    module = build(splits_of(torch.rand(100, 3)) if loss else digits(), Plan(loss=loss)).to("meta")
    optimizer = Optimizer(module.net, module.loss, 0.1, 0.1)
    rows = module.problem.feed(optimizer.gradient, 0, module.processes).draw(0, 16)
    optimizer.differentiate(sum(module.noise.terms(module.loss, module.net, rows).values()))
    optimizer.update()
    assert rows.is_meta and optimizer.norm.is_meta


def test_divergence_is_an_error():
    class Exploding(Plain):
        def forward(self, x):
            return super().forward(x).sqrt()

    with pytest.raises(EBMError, match="diverged"):
        trained(toy("moons", 300), 30, Exploding, noise=NoNoise())


def test_a_misspelt_trainer_setting_is_named():
    with pytest.raises(EBMError, match=r"trainer\.max_step\. Did you mean trainer\.max_steps"):
        fit.make_trainer(max_step=3)
