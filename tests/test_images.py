import json
import math
import os

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command, failure, scrambled
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import ebm
from ebm.baselines.images import PixelKDE, PrincipalGMM
from ebm.cli import config, objects
from ebm.data import images
from ebm.evaluation.features import coverage, frechet_distance
from ebm.io import pictures
from ebm.losses import DenoisingScoreMatching, ExactScoreMatching, SlicedScoreMatching
from ebm.nets import Conv, make_network
from ebm.samplers import Flow
from ebm.training import fit, plan
from ebm.training.recipe import Optimization

TINY = ("model.widths=[16,16]", "model.dense=32", "optim.batch_size=32")
STD = torch.tensor([0.2, 0.5, 1.0, 2.0]).view(1, 2, 2)


class Exact(nn.Module):
    """The energy of independent Gaussian pixels, at every noise level."""

    def __init__(self):
        super().__init__()
        self.std = nn.Parameter(STD.clone())

    def forward(self, y, sigma):
        return (y**2 / (self.std**2 + sigma.view(-1, 1, 1, 1) ** 2)).sum((1, 2, 3)) / 2


@pytest.fixture
def exact():
    return ebm.ImageModel(Exact(), torch.full((1, 2, 2), 0.5), 0.05, (0.01, 60.0))


@pytest.mark.parametrize("flow", [Flow(), Flow(24, corrections=2)])
def test_the_flow_samples_a_known_density(exact, flow):
    x = exact.sample(8000, 0, flow)
    np.testing.assert_allclose(x.std(0), 0.05 * STD, rtol=0.05)


def test_the_flow_gives_a_known_likelihood(exact):
    truth = torch.distributions.Normal(0.5, 0.05 * (STD**2 + 0.01**2).sqrt())
    x = truth.sample((50,))
    np.testing.assert_allclose(exact.log_prob(x), truth.log_prob(x).sum((1, 2, 3)), atol=0.03)


def test_a_row_that_the_flow_loses_still_gets_a_density():
    class Explosive(Exact):
        def forward(self, y, sigma):
            return super().forward(y, sigma) + (y.abs() - 3).relu().pow(4).sum((1, 2, 3)) / sigma**4

    x, parts = torch.tensor([0.01, 0.39]).view(2, 1, 1).expand(2, 2, 2), (torch.zeros(1, 2, 2), 0.1)
    found = ebm.ImageModel(Explosive(), *parts, (0.01, 0.1)).log_prob(x)
    expected = 4 * torch.distributions.Normal(0, 0.1).log_prob(torch.tensor(0.39)) + math.log(1e-9)
    assert found[0] > 4 and found[1] == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("sigma", [1e-4, 0.05])
def test_denoising_is_the_posterior_mean(exact, sigma):
    y, variance = 0.5 + 0.05 * torch.randn(9, 1, 2, 2), (0.05 * STD) ** 2
    expected = 0.5 + (y - 0.5) * variance / (variance + sigma**2)
    np.testing.assert_allclose(exact.denoise(y, sigma), expected, atol=1e-5)


def test_clipped_noise_does_not_brighten_a_dark_image():
    model = ebm.ImageModel(Exact(), torch.full((1, 2, 2), 0.1), 0.05, (0.01, 60.0))
    noisy = 0.1 + 0.05 * STD * torch.randn(4000, 1, 2, 2) + 0.3 * torch.randn(4000, 1, 2, 2)
    clipped = noisy.clamp(0, 1)
    honest, naive = (model.denoise(y, 0.3)[:, 0, 1, 1].mean() for y in (clipped, clipped + 1e-4))
    assert abs(honest - 0.1) < abs(naive - 0.1) / 2


def test_the_convolutional_energy_rises_along_every_ray():
    net, ray = scrambled(Conv((1, 8, 8), (4,), dense=4), 0.2).double(), torch.randn(8, 1, 8, 8)
    far, sigma = 1e6 * ray.double(), torch.ones(8).double()
    assert (net(far, sigma) >= 1e-4 * far.square().sum((1, 2, 3))).all()


@pytest.mark.parametrize("loss", [DenoisingScoreMatching, SlicedScoreMatching, ExactScoreMatching])
def test_every_loss_teaches_the_convolutional_energy_to_denoise(loss):
    sizes, small = {"widths": [8], "dense": 16}, Optimization(batch_size=16)
    chosen = plan.Plan(Conv, sizes, loss(), optimization=small, max_steps=40)
    fit.run(module := plan.build(images.digits(), chosen))
    assert module.kept.value > module.history[0][1] + 0.05


def test_measures_have_their_closed_forms():
    a, b = torch.randn(2, 20000, 3).double()
    assert frechet_distance(a, 2 * b + 1) == pytest.approx(3 * (1 + 1), rel=0.05)
    assert coverage(a[:500], b[:500]) > 0.9 and coverage(a[:500] + 20, b[:500]) == 0


@pytest.mark.parametrize("kind", [PrincipalGMM, PixelKDE])
def test_baselines_denoise_by_their_own_score(kind):
    x = (torch.randn(400, 6) * torch.arange(1, 7)).double()
    model, y = kind().fit(x[:300], x[300:]), x[300:303]
    steps = 1e-3 * torch.eye(6).double()
    slopes = [(model.score_samples(y + h) - model.score_samples(y - h)) / 2e-3 for h in steps]
    moved = (model.denoise(y, 0.01) - y) / 0.01**2
    torch.testing.assert_close(moved, torch.stack(slopes, 1), rtol=0.02, atol=0.01)


def test_files_as_people_save_them_give_the_same_pixels(tmp_path):
    grey = np.add.outer(np.arange(12) * 12, np.arange(16) * 6).astype(np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    image.save(tmp_path / "plain.png")
    image.convert("RGB").save(tmp_path / "UPPER.BMP")
    image.convert("P").save(tmp_path / "palette.gif")
    image.convert("CMYK").save(tmp_path / "print.tif")
    image.convert("LA").save(tmp_path / "alpha.png")
    image.save(tmp_path / "misnamed.jpg", "PNG")
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "float.tif")
    for stray in ("._plain.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("no image")
    files = pictures.list_images(tmp_path)
    assert len(files) == 9
    for file in files:
        assert np.array_equal(pictures.to_pixels(pictures.open_image(file), (1, 12, 16))[0], grey)


def square(random, side):
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[:], (i, j) = (0, 0, 90), random.integers(0, 5, 2)
    pixels[i : i + 4, j : j + 4] = (random.integers(150, 256), random.integers(80), 0)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Red squares on blue, in two sizes and two subfolders, with one corrupt file."""
    folder, random = tmp_path_factory.mktemp("squares, (ä)"), np.random.default_rng(0)
    for number in range(400):
        file = folder / "ab"[number % 2] / f"{number}.png"
        pictures.write_png(file, square(random, 8 if number % 5 else 24))
    (folder / "a" / "cut.png").write_bytes(file.read_bytes()[:60])
    return folder


@pytest.fixture(scope="module")
def run(squares, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "squares"
    command(
        "train", "data=images", f"data.path={squares}", *TINY, "trainer.max_steps=300", f"out={out}"
    )
    return out


@pytest.fixture
def inputs(tmp_path):
    random = np.random.default_rng(1)
    for number in range(12):
        pictures.write_png(tmp_path / "in" / f"{number:02}.png", square(random, 8))
    return tmp_path / "in"


def read(folder):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(folder.iterdir())]) / 255


def test_an_image_run(run):
    metrics = json.loads((run / "metrics.json").read_text())
    for measure in ("frechet_distance", "precision", "recall", "bits_per_dimension"):
        assert all(math.isfinite(metrics[measure][name]) for name in ("ebm", "gmm", "kde"))
    assert metrics["denoising_psnr"]["ebm"] > 20
    assert "cut.png" in (run / "report.html").read_text()
    tags = EventAccumulator(str(run)).Reload().Tags()
    assert {"samples", "denoising", "nearest", "final/samples"} <= set(tags["images"])


def test_samples_go_to_a_grid_or_a_folder(run, tmp_path):
    command("sample", f"checkpoint={run}", "n=9", "seed=0", f"out={tmp_path / 'grid.png'}")
    command(
        "sample", f"checkpoint={run}", "n=40", "sampler.corrections=1", f"out={tmp_path / 'each'}"
    )
    assert Image.open(tmp_path / "grid.png").size == (30, 30)
    assert read(tmp_path / "each").mean((0, 1, 2)) == pytest.approx([0.2, 0.04, 0.26], abs=0.06)
    assert "already holds" in failure("sample", f"checkpoint={run}", f"out={tmp_path / 'each'}")


def test_score_flags_strangers_and_names_a_corrupt_file(run, inputs):
    Image.new("RGB", (50, 30), (0, 0, 90)).save(inputs / "=blank.jpg")
    for name in (b"bad.png", b"caf\xe9.png"):
        (inputs / os.fsdecode(name)).write_text("no image")
    command("score", f"checkpoint={run}", f"input={inputs}")
    scores = pd.read_csv(inputs.with_name("in-scores.csv"), index_col="file")
    assert scores["outlier_score"].idxmax() == "'=blank.jpg" and scores["is_outlier"][:12].sum() < 4
    assert "bad.png" in scores["error"]["bad.png"] and len(scores) == 15
    alone = ebm.load(run).log_prob(np.asarray(Image.open(inputs / "03.png")))
    assert scores["log_density"]["03.png"] == pytest.approx(alone[0], abs=0.05)


def test_denoise_a_folder(run, inputs, tmp_path):
    clean = read(inputs)
    for file, x in zip(sorted(inputs.iterdir()), clean, strict=True):
        noisy = np.clip(x + np.random.default_rng(int(file.stem)).normal(0, 0.2, x.shape), 0, 1)
        pictures.write_png(file, pictures.to_image(noisy.transpose(2, 0, 1)))
    command("denoise", f"checkpoint={run}", f"input={inputs}", "sigma=0.2")
    assert (read(tmp_path / "in-denoised") - clean).std() < (read(inputs) - clean).std() / 2.5
    arguments = ("denoise", f"checkpoint={run}", f"input={inputs}", "sigma=0.2")
    assert "overwrite" in failure(*arguments, f"out={inputs}")


def test_inpainting_keeps_the_known_pixels(run, inputs, tmp_path):
    clean, mask = read(inputs), np.zeros((8, 8), bool)
    mask[3] = True
    Image.fromarray(mask.astype(np.uint8)).save(tmp_path / "mask.png")
    for file, x in zip(sorted(inputs.iterdir()), clean, strict=True):
        pictures.write_png(file, pictures.to_image(np.where(mask, 1, x.transpose(2, 0, 1))))
    command("impute", f"checkpoint={run}", f"input={inputs}", f"mask={tmp_path / 'mask.png'}")
    filled = read(tmp_path / "in-imputed")
    assert np.array_equal(filled[:, ~mask], clean[:, ~mask])
    assert np.abs(filled - clean)[:, mask].mean() < 0.07


def test_mistakes_with_images(squares, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    for arguments, cause in [
        (("data=mnist", f"data.root={tmp_path}"), "downloading it failed"),
        (("data=images", f"data.path={tmp_path}"), "holds no images"),
        (("data=images", f"data.path={squares}", "data.size=5000"), "4 to 256"),
        (("data=images", f"data.path={squares}", "data.colour=grey"), "true or false"),
        (("data=table", f"data.path={squares}"), "data=images"),
        (("data=digits", "loss=nce"), "use loss=dsm"),
        (("data=digits", "noise=none"), "noise=ladder"),
        (("model=conv",), "needs images"),
    ]:
        assert cause in failure("train", *arguments, f"out={tmp_path / 'run'}")


def test_the_cifar_preset_takes_a_step():
    chosen = config.single("train", ["experiment=cifar10"])
    factory, arguments = objects.find(chosen["model"])
    net = make_network(factory, (3, 32, 32), arguments)
    noise = ebm.losses.NoiseLadder(0.02, 80, focus=1)
    noise.terms(objects.build(chosen["loss"]), net, torch.randn(2, 3, 32, 32))["score"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


def test_linked_folders_are_read_once(inputs, tmp_path):
    (top := tmp_path / "top").mkdir()
    (top / "linked").symlink_to(inputs)
    (inputs / "loop").symlink_to(top)
    assert len(pictures.list_images(top)) == 12


def test_twelve_bit_pixels_use_the_whole_range(tmp_path):
    for number in range(10):
        Image.fromarray(np.full((4, 4), 455 * number, np.uint16)).save(tmp_path / f"{number}.png")
    found = images.folder(tmp_path)
    assert (found.bits, found.pixels[1].max(), found.pixels.max()) == (12, 28, 255)
    assert images.folder(tmp_path, bits=16).pixels.max() == 16


def test_impute_keeps_the_bit_depth_or_refuses(run, tmp_path):
    (source := tmp_path / "in").mkdir()
    deep = np.random.default_rng(0).integers(0, 2**16, (8, 8), np.uint16)
    Image.fromarray(deep).save(source / "deep.png")
    page = Image.new("L", (8, 8))
    page.save(source / "pages.tif", save_all=True, append_images=[page])
    hole = np.eye(8, dtype=bool)
    Image.fromarray(hole).save(mask := tmp_path / "mask.png")
    out = tmp_path / "out"
    error = failure("impute", f"checkpoint={run}", f"input={source}", f"mask={mask}", f"out={out}")
    assert "2 pages" in error and [file.name for file in out.iterdir()] == ["deep.png"]
    filled = np.asarray(Image.open(out / "deep.png"))
    assert np.array_equal(filled == deep, ~hole) and filled[hole].max() > 255
