"""`EnergyModule` under a user's own Trainer, context, and the examples."""

import runpy
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Plain, Quadratic, command, scrambled, small, splits_of
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ebm
from ebm.derivatives import axes, by_autograd, derivatives
from ebm.losses import DenoisingScoreMatching, ExactScoreMatching, SlicedScoreMatching
from ebm.nets import MLP, Conv
from ebm.training.plan import Plan, build

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"accelerator": "cpu", "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(**quiet | options)


def loader(*tensors, size=64):
    return DataLoader(TensorDataset(*tensors), size)


def test_the_example_learns_a_mixture_and_its_model_is_saved():
    found = runpy.run_path(str(EXAMPLES / "own_trainer.py"))
    assert found["nats"] > -3.4 - 0.05 and found["share"] == pytest.approx(0.75, abs=0.03)
    assert found["trainer"].global_step == 3000
    ebm.save("model.ckpt", found["model"])
    rows = found["rows"][:5]
    np.testing.assert_allclose(ebm.load("model.ckpt").log_prob(rows), found["model"].log_prob(rows))


def test_the_example_of_particles_keeps_their_symmetry():
    found = runpy.run_path(str(EXAMPLES / "particles.py"))
    model, rows = found["model"], found["rows"][:9]
    assert found["lengths"].mean() == pytest.approx(
        found["bonds"](found["rows"]).mean().item(), abs=0.06
    )
    assert found["lengths"].std() == pytest.approx(0.22, abs=0.07)
    turned = rows.flip(1) @ torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    np.testing.assert_allclose(model.energy(turned), model.energy(rows), atol=1e-3)
    assert model.as_energy().score(rows).shape == rows.shape


def test_the_example_of_an_inverse_problem_matches_quadrature():
    found = runpy.run_path(str(EXAMPLES / "inverse_problem.py"))
    grid = torch.cartesian_prod(*[torch.linspace(-2, 2, 401)] * 2)
    mass = (-found["posterior"](grid)).exp() * 0.01**2
    assert found["evidence"].value == pytest.approx(mass.sum().log().item(), abs=0.02)


def test_callbacks_see_the_losses_and_a_checkpoint_resumes_exactly():
    x = torch.randn(256, 2) * 50 + 1000

    def fitted(**options):
        torch.manual_seed(0)
        module, saver = (
            ebm.EnergyModule(MLP(2, 8, 2)),
            ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
        )
        run = trainer(
            max_epochs=3, accumulate_grad_batches=2, callbacks=[saver, EarlyStopping("val/loss")]
        )
        run.fit(module, loader(x), loader(x[:64]), **options)
        assert run.global_step == 6 and {"train/loss", "val/loss"} <= run.callback_metrics.keys()
        return module

    whole, resumed = fitted(), fitted(ckpt_path="saved/epoch=0.ckpt", weights_only=True)
    torch.testing.assert_close([*resumed.parameters()], [*whole.parameters()], rtol=0, atol=0)
    loaded = ebm.EnergyModule.load_from_checkpoint("saved/epoch=2.ckpt", net=MLP(2, 8, 2))
    assert trainer().validate(loaded, loader(x)) == trainer().validate(whole, loader(x))
    assert loaded.to_model(x, x + 1).sample(500, 0).mean() == pytest.approx(1000, abs=10)


def test_your_own_optimiser_and_network_work_in_the_datas_units():
    x = 2 * torch.randn(512, 1)
    module = ebm.EnergyModule(
        net := Quadratic(),
        ExactScoreMatching(),
        "none",
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.2),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )
    (run := trainer(max_steps=20)).fit(module, loader(x, torch.zeros(512), size=512))
    assert run.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.2 * 0.9**20)
    assert net.theta.item() == pytest.approx(1 / x.square().mean().item(), rel=1e-3)


def test_both_ways_of_training_give_the_same_gradient():
    fed = build(splits_of(torch.randn(200, 3)), Plan(Plain, noise=ebm.losses.FixedNoise(0.2)))
    own, rows = ebm.EnergyModule(fed.net, noise=fed.noise, seed=0), fed.problem.rows[:32]
    own.training_step(rows).backward()
    torch.manual_seed(hash((0, 0, 0, 0)))
    fed._terms, optimizer = fed.terms, fed.configure_optimizers()
    fed._differentiate(rows)
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in optimizer.parameters]
    torch.testing.assert_close(optimizer.gradient, nn.utils.parameters_to_vector(found))


def test_images_with_labels_train_as_they_come():
    x, module = torch.rand(32, 1, 8, 8), ebm.EnergyModule(Conv((1, 8, 8), [4], dense=4))
    trainer(max_steps=2).fit(module, loader(x, torch.arange(32), size=16))
    prior = module.to_model(x).as_energy()
    drawn = (prior + (lambda x: 1e4 * (x[:, 0, 0, 0] - 0.9) ** 2)).sample(4, seed=0)
    assert drawn.shape == (4, 1, 8, 8) and (drawn[:, 0, 0, 0] - 0.9).abs().max() < 0.05


def test_two_ranks_agree_under_ddp_with_an_output_bias():
    Path("ddp.py").write_text(
        "import sys, lightning, torch, ebm\n"
        f"sys.path.append({str(Path(__file__).parent)!r}); from helpers import Plain\n"
        "torch.manual_seed(0); module = ebm.EnergyModule(Plain(2))\n"
        "run = lightning.Trainer(accelerator='cpu', devices=2, strategy='ddp', max_steps=4)\n"
        "run.fit(module, torch.utils.data.DataLoader(torch.randn(64, 2), 8))\n"
        "torch.save([*module.net.parameters()], f'{run.global_rank}.pt'); run.strategy.barrier()\n"
    )
    subprocess.run([sys.executable, "ddp.py"], check=True, capture_output=True)
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)


def test_the_command_takes_lightnings_callbacks_and_loggers():
    saver = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:7}"
    stopper = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,"
    stopper += "patience:1,min_delta:9}"
    logger = "{_target_:lightning.pytorch.loggers.CSVLogger,save_dir:logs}"
    settings = "data=gaussian", "data.rows=50", "trainer.max_steps=200", "model.width=4", "out=run"
    command(
        "train", *settings, f"trainer.callbacks=[{saver},{stopper}]", f"trainer.logger={logger}"
    )
    (saved,) = Path("run/checkpoints").iterdir()
    assert torch.load(saved)["global_step"] == 49
    assert torch.load("run/last.ckpt")["progress"]["steps_done"] == 50
    logged = pd.read_csv(next(Path("logs").rglob("metrics.csv"))).dropna(subset="val/loss")
    assert logged.step.tolist() == [25, 50]


class Shifted(Quadratic):
    def forward(self, x, context):
        return super().forward(x - context)


@pytest.mark.parametrize("loss", [ExactScoreMatching, SlicedScoreMatching, DenoisingScoreMatching])
def test_a_context_is_never_taken_for_sigma(loss):
    x, context = torch.randn(8, 1), 5 * torch.randn(8, 1)
    torch.manual_seed(0)
    expected = loss()(Quadratic(), x, context=context)
    torch.manual_seed(0)
    torch.testing.assert_close(loss()(Shifted(), x + context, context=context), expected)
    with pytest.raises(ebm.EBMError, match="takes a context"):
        loss()(Shifted(), x)
    with pytest.raises(ebm.EBMError, match="argument 'label'"):
        loss()(lambda x, label: x.sum(1), x)


@pytest.mark.parametrize(
    "make", [lambda: MLP(16, 8, 2, 2, 3), lambda: Conv((1, 4, 4), [4], context=3)]
)
def test_sweeps_with_a_context_agree_with_autograd(make):
    net, x = scrambled(make(), 0.2).double(), torch.randn(4, 1, 4, 4).double()
    given = x, torch.rand(4).double() + 0.2, axes(x)[:3], isinstance(net, MLP), torch.arange(4) % 3
    found = [[p for p in path(net, *given) if p is not None] for path in (derivatives, by_autograd)]
    torch.testing.assert_close(*found)
    totals = [sum(part.square().sum() for part in parts) for parts in found]
    torch.testing.assert_close(*(torch.autograd.grad(t, [*net.parameters()]) for t in totals))


def test_a_conditional_network_trains_and_samples():
    context = torch.rand(2048, 1) * 4 - 2
    x, module = (
        context + 0.3 * torch.randn(2048, 1),
        ebm.EnergyModule(MLP(1, 32, 2, context=1), "dsm"),
    )
    trainer(max_steps=300).fit(module, loader(x, context, size=256))
    drawn = module.to_model(x, context=torch.tensor([1.0])).sample(1000, seed=0)
    assert (drawn.mean(), drawn.std()) == pytest.approx((1, 0.3), abs=0.1)
    chains = ebm.samplers.run_chains(Shifted(), x * 0, ebm.samplers.HMC(), 20, context=9 * context)
    assert (chains.draws[0] - 9 * context).std() == pytest.approx(1, abs=0.06)


def test_shaped_rows_from_an_npy_file_keep_their_shape():
    np.save("rows.npy", x := np.random.default_rng(0).normal(size=(100, 2, 2)) * [1, 5])
    tiny = ("trainer.max_steps=5", "model.width=8", "model.depth=1", "model.members=1")
    command("train", "data=table", "data.path=rows.npy", *tiny, "out=run")
    command("sample", "checkpoint=run", "n=3", "out=drawn.npy")
    assert np.load("drawn.npy").shape == (3, 2, 2)
    assert ebm.load("run").latent.transform.kind == "isotropic"
    fitted = ebm.DensityEstimator(small, max_steps=2, random_state=0).fit(x)
    assert fitted.sample(3).shape == (3, 2, 2) and fitted.score_samples(x).shape == (100,)
