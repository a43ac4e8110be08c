"""Energies in the data's units, against quadrature, closed forms and finite differences."""

import math

import numpy as np
import pytest
import torch
from helpers import splits_of, trained

import ebm
from ebm.data.toys import toy
from ebm.losses import NonNegativeScoreMatching

AXIS = torch.linspace(-4, 4, 401)
GRID = torch.cartesian_prod(AXIS, AXIS)


@pytest.fixture(scope="module")
def moons():
    return trained(toy("moons", 3000), 600, kind="whiten", width=32, depth=3).as_energy()


def upper(x):
    """Which moon a point is nearer to."""
    centres = torch.tensor([[-0.5, -0.25], [0.5, 0.25]])
    gaps = (torch.cdist(x, centres) - 1).abs() + 9 * (
        (x[:, 1:] - centres[:, 1]) * centres[:, 0] > 0
    )
    return gaps.argmin(1) == 0


def assert_matches_quadrature(energy):
    log_mass = -energy(GRID).double()
    assert energy.log_z().value == pytest.approx(
        log_mass.logsumexp(0).item() + 2 * math.log(0.02), abs=0.02
    )
    share = log_mass.softmax(0)[upper(GRID)].sum().item()
    assert 0.1 < share < 0.9
    assert upper(energy.sample(8000, seed=0)).float().mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("kind", ["none", "standardize", "whiten", "warp", "fine", "support"])
def test_a_models_energy_is_its_log_prob_and_has_its_gradient(kind):
    z = np.random.default_rng(0).normal(size=(400, 2))
    x = np.c_[np.exp(z[:, 0]) * 10, (3 * z.sum(1)).round() + 20 + z[:, 1] / 50]
    chosen = {"loss": NonNegativeScoreMatching()} if kind == "support" else {"kind": kind}
    model = trained(splits_of(x), 30, width=8, depth=2, **chosen)
    prior, rows = model.as_energy(), torch.tensor(x[:20])
    np.testing.assert_allclose(-prior(rows), model.log_prob(rows), atol=1e-6)
    assert torch.autograd.gradcheck(prior, rows.requires_grad_(), eps=1e-7, atol=1e-4)
    torch.testing.assert_close(prior.score(rows), -torch.autograd.grad(prior(rows).sum(), rows)[0])
    assert prior.score(rows).requires_grad and prior(rows.float()).dtype == torch.float32
    assert prior(rows.to("meta")).is_meta


def test_a_posterior_keeps_the_weights_of_its_modes(moons):
    assert_matches_quadrature(moons + (lambda x: ((x[:, 0] - 0.2) / 0.25) ** 2 / 2))


def test_a_product_of_models_and_a_tempered_one(moons):
    other = trained(toy("eight_gaussians", 500), 20, kind="warp", width=8, depth=1).as_energy()
    assert_matches_quadrature(moons + other)
    assert_matches_quadrature(0.5 * moons)


def test_fixed_columns(moons):
    tilted = moons + (lambda x: x.sum(1))
    line, log_mass = tilted.given({"x": 0.1}), -tilted(torch.stack([AXIS * 0 + 0.1, AXIS], 1))
    torch.testing.assert_close(-line(AXIS[:, None]), log_mass)
    assert line.columns == ["y"]
    assert line.log_z().value == pytest.approx(
        log_mass.logsumexp(0).item() + math.log(0.02), abs=0.01
    )
    assert line.sample(4000, seed=0).mean() == pytest.approx(
        float(log_mass.softmax(0) @ AXIS), abs=0.04
    )


def test_an_energy_of_your_own_with_far_modes_and_shaped_rows():
    def function(x):
        squares = torch.stack([(x - 20).square(), (x + 15).square()]).sum((2, 3))
        return -(torch.tensor([[0.75], [0.25]]).log() - squares / 2).logsumexp(0)

    energy = ebm.Energy(function, shape=(2, 2))
    assert energy.log_z().value == pytest.approx(2 * math.log(2 * math.pi), abs=0.02)
    assert (energy.sample(4000, seed=0)[:, 0, 0] > 0).float().mean() == pytest.approx(
        0.75, abs=0.025
    )


def test_nothing_is_silently_detached(moons):
    broken = moons + (lambda x: torch.tensor(x.detach().numpy().sum(1)))
    for call in (lambda: broken.score(GRID[:2]), broken.sample):
        with pytest.raises(ebm.EBMError, match="no gradient"):
            call()
    with pytest.raises(ebm.EBMError, match="Expected a tensor"):
        moons(GRID.numpy())
