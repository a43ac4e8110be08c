from dataclasses import replace

import pytest
import torch
from helpers import splits_for, splits_of

from ebm import catalog
from ebm.data.images import digits
from ebm.training import fit
from ebm.training.plan import Plan, build

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("sizes", [{"width": 2}, {"width": 16}, {"depth": 1}])
def test_a_replayed_run_follows_the_plain_one(sizes):
    def weights(replay):
        loss, x = (
            catalog.named("loss", "exact")(),
            torch.linspace(0, 99, 900).view(-1, 3).sin() ** 3,
        )
        module = build(splits_of(x), Plan(None, sizes, loss, max_steps=20, device="cuda"))
        assert module.path.replay
        module.path = replace(module.path, replay=replay)
        fit.run(module, accelerator="gpu")
        return module.net.state_dict()

    torch.testing.assert_close(weights(True), weights(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", [*catalog.classes("loss"), "images"])
def test_a_step_never_waits_for_the_device(name):
    loss, x = None if name == "images" else catalog.named("loss", name)(), torch.rand(300, 3)
    splits = splits_for(loss, x) if loss else digits()
    module = build(splits, Plan(loss=loss, max_steps=20, device="cuda"))

    def step(number, take=module.step):
        torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")
        try:
            take(number)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    module.step = step
    fit.run(module, accelerator="gpu")
    assert module.steps_done == 20 and module.last_terms["score"].is_cuda


def test_an_aided_run_is_replayed_and_learns():
    x = torch.randn(10_000, 3).exp()
    module = build(
        splits_of(x), Plan(transform="whiten", max_steps=100, anchor=True, device="cuda")
    )
    fit.run(module, accelerator="gpu")
    assert module.path.replay and module.last_terms["contrastive"].is_cuda
    assert module.history[-1][1] > module.history[0][1] + 0.3
