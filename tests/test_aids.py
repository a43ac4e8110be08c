"""SOAP and the contrastive term, which a large table's default run adds to score matching."""

import copy
import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Quadratic, splits_of
from torch import nn

from ebm.checkpoint import plain
from ebm.distributions.mixture import Mixture
from ebm.losses.ranking import Ranking
from ebm.tensors import generator_for, seeded
from ebm.training import fit
from ebm.training.optimizer import Optimizer
from ebm.training.plan import Plan, build


def test_soap_solves_a_badly_conditioned_problem_that_adam_does_not():
    mixing = torch.linalg.qr(torch.randn(12, 12)).Q * torch.logspace(0, -2.5, 12)
    x, start = torch.randn(200, 12) @ mixing.T, nn.Linear(12, 4, bias=False)
    whitened = torch.linalg.qr(x).Q[:, -4:] * math.sqrt(200)
    target, errors = 0.003 * whitened, {}
    for soap in (False, True):
        net = copy.deepcopy(start)
        optimizer = Optimizer(net, nn.Identity(), 0.03, 0.0, soap=soap)
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 300)
            optimizer.differentiate(loss := (net(x) - target).square().mean() * 1000)
            optimizer.update()
        errors[soap] = loss.item()
    assert errors[True] < errors[False] / 10


def test_the_ranking_term_is_stationary_at_the_true_density():
    guide = Mixture(
        *(each.double() for each in (torch.ones(1), torch.zeros(1, 2))), torch.eye(2).double()[None]
    )
    ranking, x = (
        Ranking(guide, 0.0, generator_for(0)),
        torch.randn(100_000, 2) / torch.tensor([2.0, 1.5]),
    )

    def slope(theta):
        net = Quadratic(theta)
        return torch.autograd.grad(ranking(net, x, ranking.picks(x), members=1000), net.theta)[0]

    assert slope((4.0, 2.25)).abs().max() < 0.004
    assert (slope((2.0, 4.0)) * torch.tensor([-1, 1])).min() > 0.04


@pytest.fixture(scope="module")
def large():
    z = np.random.default_rng(0).normal(size=(10_100, 3))
    splits = splits_of(np.c_[z[:, 0], z[:, 1] + z[:, 0] ** 2, z[:, 2]])
    plan = Plan(arguments={"width": 8, "depth": 2}, transform="whiten", max_steps=50, anchor=True)
    return splits, plan, build(splits, plan).problem.preprocessing


def test_an_aided_run_resumes_exactly(large):
    whole, halted, resumed = (build(*large) for _ in range(3))
    fit.run(whole)
    halted.validate = lambda original=halted.validate: (
        original(),
        setattr(halted, "asked_to_stop", halted.steps_done > 0),
    )
    with pytest.raises(KeyboardInterrupt):
        fit.run(halted)
    assert halted.steps_done < 50 and halted.optimizer.bases
    resumed.restore(plain(halted.progress()))
    fit.run(resumed)
    assert "contrastive" in whole.last_terms
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("off", [{"contrastive": 0.0}, {"anchor": False}, {"anchor": None}])
def test_score_matching_can_be_had_alone(large, off):
    splits, plan, preprocessing = large
    module = build(splits, replace(plan, max_steps=2, **off), preprocessing)
    fit.run(module)
    assert set(module.last_terms) == {"score", "level"}


def test_a_second_thread_changes_nothing_and_is_given_back(large):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            fit.run(module := build(large[0], replace(large[1], max_steps=5), large[2]))
            assert torch.get_num_threads() == threads
            found.append(module.net.state_dict())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found)


def test_the_terms_have_the_same_gradient_apart_and_together(large):
    fit.run(module := build(large[0], replace(large[1], max_steps=2), large[2]))
    rows, found = module.problem.rows[:64], []
    for threads in (nullcontext(), module.threads(torch.device("cpu"))):
        with threads, seeded(0):
            found.append((module._differentiate(rows), module.optimizer.gradient.clone()))
    torch.testing.assert_close(*found)
