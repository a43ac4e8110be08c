"""Targets given other columns, and images given a label."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command, failure, scrambled, trained
from PIL import Image
from scipy import stats
from sklearn.utils.estimator_checks import check_estimator
from torch import distributions, nn

import ebm
from ebm.baselines.conditional import ConditionalGMM, ConditionalKDE
from ebm.data.images import folder
from ebm.errors import NormalizerError
from ebm.evaluation.calibration import coverage, crps, rank_shares
from ebm.models.conditional import ConditionalDensity
from ebm.models.features import Features
from ebm.models.targets import Targets
from ebm.nets import MixtureEnergy
from ebm.nets.mixtures import RowMixtures
from ebm.nets.row_energies import RowEnergies
from ebm.normalizer.rowwise import by_quadrature
from ebm.tensors import generator_for
from ebm.training.recipe import Optimization
from ebm.transforms.schema import Schema


def tiny(dim, context):
    return MixtureEnergy(dim, context, width=16, depth=2, components=3)


def quick(steps, **options):
    options = {"model": tiny, "optimization": Optimization(0.02, batch_size=128)} | options
    return ebm.Regressor(max_steps=steps, random_state=0, **options)


class Normal(nn.Module):
    """N(context, spread² I), unnormalised."""

    def __init__(self, spread):
        super().__init__()
        self.spread = nn.Parameter(torch.tensor(spread))

    def forward(self, y, context):
        return ((y - context) / self.spread).square().sum(1) / 2 + 7 * context[:, 0]


def exact_model(dim, spread):
    rows, given = torch.randn(500, 1).double(), Schema.continuous(["x"])
    schema = Schema.continuous([f"y{j}" for j in range(dim)])
    targets = Targets.fit(schema, rows.expand(-1, dim), "none")
    return ConditionalDensity(Normal(spread), Features.fit(given, rows), targets, 0.0)


def test_row_mixtures_are_the_gaussians_that_they_claim():
    shears = torch.randn(1, 3, 3, 2).double() * torch.ones(3, 3).tril(-1)[..., None]
    weights, means = torch.tensor([[0.3, 0.7]]).double(), torch.randn(1, 3, 2).double()
    mixtures = RowMixtures(weights.log(), means, torch.rand(1, 3, 2).double() + 0.2, shears)
    roots = (torch.eye(3) + shears[0].movedim(2, 0)).inverse() * mixtures.variances.mT[
        0, :, None
    ].sqrt()
    components = distributions.MultivariateNormal(means[0].T, scale_tril=roots.tril())
    truth = distributions.MixtureSameFamily(distributions.Categorical(weights[0]), components)
    draws = mixtures.sample(50_000, generator_for(0))
    torch.testing.assert_close(mixtures.log_prob(draws[:9]), truth.log_prob(draws[:9]))
    torch.testing.assert_close(draws.mean(0)[0], truth.mean, atol=0.04, rtol=0)
    torch.testing.assert_close(draws.var(0)[0], truth.variance, atol=0, rtol=0.04)


@torch.no_grad()
def test_quadrature_resolves_narrow_and_distant_modes():
    net = scrambled(MixtureEnergy(1, 2, width=8, depth=1, members=2, components=3), 1.0).eval()
    energies = RowEnergies(net.double(), torch.randn(6, 2).double(), 1, sigma=0.005)
    assert energies.proposal.variances.min() < 0.02**2
    grid = torch.linspace(-25, 25, 25_001).double()
    fine = (-energies(grid[:, None, None].expand(-1, 6, 1))).logsumexp(0) + math.log(0.002)
    found = by_quadrature(energies, 256).log_z
    torch.testing.assert_close(found, fine, atol=0.01, rtol=0)


@pytest.mark.parametrize(("dim", "tolerance"), [(1, 2e-3), (2, 0.1)])
def test_a_known_energy_gives_its_closed_forms(dim, tolerance):
    model, x = exact_model(dim, 0.5), np.array([[-1.0], [0.0], [0.7]])
    truth = stats.norm(model.features(torch.tensor(x)).numpy().repeat(dim, 1), 0.5)
    y = truth.mean() + 0.3
    np.testing.assert_allclose(model.log_prob(x, y), truth.logpdf(y).sum(1), atol=tolerance)
    np.testing.assert_allclose(model.predict(x), truth.mean(), atol=tolerance)
    np.testing.assert_allclose(model.quantiles(x, [0.9])[:, 0], truth.ppf(0.9), atol=tolerance)
    draws = model.sample(x, 1500, seed=0).transpose(1, 0, 2)
    assert stats.kstest(truth.cdf(draws).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(model.log_prob(x[1:], y[1:]), model.log_prob(x, y)[1:], atol=1e-5)


def test_a_normaliser_that_does_not_converge_is_refused():
    with pytest.raises(NormalizerError, match="1 of 1 rows"):
        exact_model(5, 0.02).log_prob([[0.0]], np.zeros((1, 5)))


def test_crps_and_coverage_of_a_gaussian_and_of_ties():
    samples, generator = torch.randn(4000, 20, 1).double(), generator_for(0)
    score = crps(samples, torch.zeros(4000, 1)).mean()
    assert score == pytest.approx((math.sqrt(2) - 1) / math.sqrt(math.pi), abs=0.005)
    shares = rank_shares(samples.round(), torch.randn(4000, 1).double().round(), generator)
    assert coverage(shares, 0.9) == pytest.approx(0.9, abs=0.015)


def test_the_baselines_find_a_gaussians_conditional():
    x, noise = torch.randn(3000, 1).double(), torch.randn(3000, 2).double()
    y = x + noise @ torch.tensor([[0.5, 0.3], [0.0, 0.4]]).double()
    truth = float(stats.norm.logpdf(noise[2500:]).sum(1).mean()) - math.log(0.5 * 0.4)
    parts = x[:2000], y[:2000], x[2000:2500], y[2000:2500]
    for baseline, slack in ((ConditionalGMM(*parts, 0), 0.02), (ConditionalKDE.fit(*parts), 0.15)):
        assert baseline.given(x[2500:]).log_prob(y[2500:]).mean() == pytest.approx(truth, abs=slack)


def test_two_modes_get_their_weights_and_the_density_is_normalised(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x, upper = random.uniform(-1, 1, (3000, 1)), random.random(3000) < 0.25
    y = 100 + 10 * x[:, 0] + 30 * upper + random.normal(0, 2, 3000)
    fitted = quick(400).fit(x, y)
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    grid = np.linspace(60, 170, 221)
    density = np.exp(fitted.log_prob(np.zeros((221, 1)), grid))
    truth = 0.75 * stats.norm(100, 2).pdf(grid) + 0.25 * stats.norm(130, 2).pdf(grid)
    assert density.sum() / 2 == pytest.approx(1, abs=2e-3)
    assert abs(density - truth).sum() / 2 < 0.15
    assert fitted.predict([[0.0]]) == pytest.approx([107.5], abs=1.5)
    assert fitted.predict_quantiles(x[:3], [0.05, 0.95]).shape == (3, 2)
    assert fitted.sample(x[:3], 7, random_state=0).shape == (3, 7)


def test_ties_earn_no_spike():
    x = np.random.default_rng(0).normal(size=(1000, 2))
    counts = quick(200).fit(x, x[:, 0] > 0)  # certain, and so at best a probability of 1
    assert (
        counts.log_prob(x, x[:, 0] > 0).mean() > -0.3
        and counts.log_prob(x, x[:, 0] > 0).max() < 0.05
    )
    heaped = quick(200).fit(x[:, :1], y := (x[:, 0] + x[:, 1] / 3).clip(0))
    width = heaped.density_.targets.schema.columns[0].atom_width / 2  # the half that is filled
    assert heaped.log_prob(x[:, :1], y)[y == 0].max() < 0.05 - math.log(width)
    assert width > y.std() / 5
    assert (heaped.sample([[-2.0]], 200, random_state=0) == 0).mean() > 0.9


def test_score_matching_alone_trains_the_plain_mlp():
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    model = lambda dim, context: ebm.nets.MLP(dim, 16, 2, context=context)  # noqa: E731
    fitted = quick(300, model=model, loss="ssm", contrastive=0).fit(x[:, None], x + noise / 2)
    found = fitted.log_prob(x[:200, None], (x + noise / 2)[:200]).mean()
    assert found == pytest.approx(stats.norm(0, 0.5).logpdf(noise[:200] / 2).mean(), abs=0.15)


def test_the_simulator_example_finds_both_crescents():
    example = runpy.run_path(Path(__file__).parents[1] / "examples/simulator.py")
    draws = example["main"](2000, 300)
    assert 0.3 < (draws.sum(1) > 0).mean() < 0.7 and np.median(abs(abs(draws.sum(1)) - 0.8)) < 0.15


def test_scikit_learns_checks():
    options = {"optimization": Optimization(0.05, batch_size=32), "noise": "none"}
    results = check_estimator(quick(12, loss="ssm", **options), on_fail=None, on_skip=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def train(shop, out, target, *more):
    data = "data=table", f"data.path={shop}", f"data.target={target}"
    small = "model.members=2", "model.width=16", "optim.lr=0.02", "trainer.max_steps=150"
    command("train", *data, f"out={out}", *small, *more)
    command("predict", f"checkpoint={out}", f"input={shop}", f"out={out / 'p.csv'}")
    cells, written = (pd.read_csv(f, dtype=str) for f in (shop, out / "p.csv"))
    # The writer guards a cell that a spreadsheet would run.
    pd.testing.assert_frame_equal(written[cells.columns].replace("'=sack", "=sack"), cells)
    return pd.read_csv(out / "p.csv"), json.loads((out / "metrics.json").read_text())


def test_numbers_are_predicted_from_a_messy_table(shop, tmp_path):
    found, metrics = train(shop, run := tmp_path / "run", "[mass (kg),size]")
    mass = found["mass (kg)"]
    assert 0.8 < mass.between(found["mass (kg)_lower"], found["mass (kg)_upper"]).mean() < 0.97
    assert (mass - found["mass (kg)_predicted"]).std() < 2.5 and found[
        "size_predicted"
    ].notna().all()
    assert metrics["test_log_likelihood"].keys() == metrics["crps"].keys() == {"ebm", "gmm", "kde"}
    given = "day=2020-03-01", "kind=crate", "count=4", "<b>$tip$=0", "site=7"
    out = f"out={tmp_path / 's.csv'}"
    command("sample", f"checkpoint={run}", out, "n=200", *(f"given.{each}" for each in given))
    assert pd.read_csv(tmp_path / "s.csv")["size"].mean() == pytest.approx(16, abs=1)
    assert "given.day" in failure("sample", f"checkpoint={run}", out)
    assert "ebm predict" in failure("score", f"checkpoint={run}", f"input={shop}")
    light = (
        "import sys, ebm; ebm.load(sys.argv[1]); assert not {'pandas', 'sklearn'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", light, run], check=True)


def test_a_category_is_predicted_and_evaluated_again(shop, tmp_path):
    found, metrics = train(shop, run := tmp_path / "run", "kind")
    assert ((found["kind"] == "crate") == (found["kind_predicted"] == "crate")).mean() > 0.97
    right = (found["kind"] == found["kind_predicted"]).mean()
    assert found["kind_probability"].mean() == pytest.approx(right, abs=0.06)
    command("evaluate", f"checkpoint={run}")
    assert json.loads((run / "metrics.json").read_text()) == metrics
    command("train", f"resume={run}")
    assert json.loads((run / "metrics.json").read_text()) == metrics


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (["data.target=weight"], "weight"),
        (["data.target=site"], "constant"),
        (["data.target=order id"], "identifier"),
        (["data.target=[kind,size]"], "only target"),
        (["data.target=kind", "loss=ssm"], "loss=cross_entropy"),
        (["data.target=size", "model=gaussian"], "no context"),
    ],
)
def test_a_bad_target_is_named(shop, tmp_path, setting, message):
    data = "data=table", f"data.path={shop}", f"out={tmp_path / 'run'}"
    assert message in failure("train", *data, *setting)


def test_images_follow_their_label_and_guidance_is_a_sum_of_energies(tmp_path):
    for name, level in (("dark", 60), ("light", 190)):
        (tmp_path / "in" / name).mkdir(parents=True)
        for i, pixels in enumerate(np.random.default_rng(0).normal(level, 10, (40, 4, 4))):
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "in" / name / f"{i}.png")
    splits = folder(str(tmp_path / "in"), conditional=True)
    ebm.save(saved := tmp_path / "m.ckpt", trained(splits, 250, widths=[16], dense=16))
    model = ebm.load(saved)
    assert 0.2 < (model.sample(100, seed=0).mean((1, 2, 3)) > 0.5).mean() < 0.8
    assert (model.sample(50, seed=0, given={"label": "dark"}).mean((1, 2, 3)) < 0.5).mean() > 0.9
    composed = 2 * model.with_label("light").as_energy() - model.as_energy()
    guided = model.sample(8, seed=0, given={"label": "light"}, guidance=2)
    np.testing.assert_allclose(composed.sample(8, seed=0), guided, atol=1e-4)
    assert np.isfinite(model.outlier_score(model.denoise(guided, 0.1))).all()
    command("sample", f"checkpoint={saved}", "n=4", "given.label=light", "guidance=2")
    assert np.asarray(Image.open(tmp_path / "samples.png")).mean() > 140
    assert "dark, light" in failure("sample", f"checkpoint={saved}", "given.label=grey")
    with pytest.raises(ebm.EBMError, match="two or more subfolders"):
        folder(str(tmp_path / "in" / "dark"), conditional=True)


def test_the_mixture_baseline_does_not_collapse_onto_categories():
    flags = (torch.rand(900, 5) < 0.4).double()
    x = torch.cat([flags, torch.randn(900, 3).double()], 1)
    y = x.sum(1, keepdim=True) + torch.randn(900, 1)
    gmm = ConditionalGMM(x[:260], y[:260], x[260:300], y[260:300], 0)
    truth = -0.5 * math.log(2 * math.pi * math.e)
    assert gmm.given(x[300:]).log_prob(y[300:]).mean() > truth - 0.15
