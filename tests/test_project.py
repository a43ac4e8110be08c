"""Contracts over configs/, the order of imports, and the installed package."""

import ast
import inspect
import os
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import scrambled
from PIL import Image
from torch.utils.data import TensorDataset

import ebm
from ebm import catalog
from ebm.cli import config, objects
from ebm.cli.help import help_text
from ebm.cli.main import COMMANDS
from ebm.losses import SlicedScoreMatching
from ebm.nets import MLP, make_network
from ebm.nets.inspection import check_network

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors", "catalog", "files", "frames", "tensors", "products", "parallel", "io", "arguments",
    "higher_order", "derivatives", "operations", "transforms", "distributions", "nets", "baselines",
    "samplers", "losses", "normalizer", "inference", "energy", "models", "data", "evaluation",
    "checkpoint", "training", "estimators", "regressor", "cli",
]  # fmt: skip
LIGHT = {"torch", "numpy", "ebm", *sys.stdlib_module_names}


def choices(*groups):
    return [
        (group, path.stem)
        for group in groups
        for path in sorted((ROOT / "configs" / group).iterdir())
        if path.stem != "auto"
    ]


def settings(group, name, *more):
    return config.single("sample" if group == "sampler" else "train", [f"{group}={name}", *more])


def check_section(section):
    """Each key is a parameter of the target, and repeats its default if it has one."""
    target, _ = objects.find(section)
    parameters = inspect.signature(target).parameters
    inspect.signature(target).bind_partial(**{k: v for k, v in section.items() if k != "_target_"})
    for key, value in section.items():
        if isinstance(value, dict) and "_target_" in value:
            check_section(value)
        elif value is not None and key in parameters:
            default = parameters[key].default
            if isinstance(default, int | float | str):
                assert value == default, key


@pytest.mark.parametrize(("group", "name"), choices("loss", "noise", "model", "data", "sampler"))
def test_configs_name_their_targets_and_repeat_the_defaults_of_python(group, name):
    section = settings(group, name)[group]
    if name == "hmc":  # each of its steps is several of MALA's, for which the default is meant
        assert section.pop("steps") < ebm.samplers.Markov().steps
    check_section(section)
    if group in catalog.TARGETS:
        assert objects.find(section)[0] is catalog.named(group, name)
    assert group == "sampler" or section["_target_"] in catalog.TRUSTED


@pytest.mark.parametrize("group", catalog.TARGETS)
def test_every_built_in_class_has_a_config(group):
    assert {name for _, name in choices(group)} == catalog.classes(group).keys()


def check_gradients(net):
    gradients = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
    assert gradients.isfinite().all() and gradients.any()


@pytest.mark.parametrize(("group", "name"), choices("loss", "model", "experiment"))
def test_every_choice_gives_finite_gradients(group, name):
    chosen, x = settings(group, name), torch.rand(4, 1, 4, 4)
    factory, arguments = objects.find(chosen["model"])
    net = make_network(factory or MLP, x.shape[1:], arguments)
    loss = objects.build(chosen["loss"]) or SlicedScoreMatching()
    check_network(net, x, loss.needs_curvature)
    loss(net, x).backward()
    check_gradients(net)


@pytest.mark.parametrize(("group", "name"), choices("noise"))
def test_every_noise_gives_finite_gradients(group, name):
    sizes = {"fixed": ["noise.sigma=0.1"], "ladder": ["noise.sigma_min=0.1", "noise.sigma_max=2"]}
    noise = objects.build(settings(group, name, *sizes.get(name, []))["noise"])
    net = scrambled(MLP(2, width=8))
    sum(noise.terms(SlicedScoreMatching(), net, torch.randn(8, 2)).values()).backward()
    check_gradients(net)


@pytest.mark.parametrize(("group", "name"), choices("sampler"))
def test_every_sampler_draws(group, name):
    kind = {"gibbs": "-binary", "flow": "-images"}.get(name, "")
    model = ebm.load(ROOT / f"tests/fixtures/format-1{kind}.ckpt")
    section = settings(group, name)["sampler"]
    short = {key: 3 for key in ("steps", "levels", "jumps") if key in section}
    drawn = model.sample(16, seed=0, sampler=objects.build(section | short))
    rows = pd.DataFrame(np.asarray(drawn).reshape(16, -1))
    assert rows.notna().all(axis=None) and len(rows.drop_duplicates()) > 1


@pytest.mark.parametrize(("group", "name"), choices("data"))
def test_every_data_set_gives_three_splits(group, name, tmp_path, monkeypatch):
    random, section = np.random.default_rng(0), settings(group, name)["data"]
    pixels = random.integers(256, size=(60, 8, 8), dtype=np.uint8)
    if name == "table":
        section["path"] = str(tmp_path / "rows.npy")
        np.save(section["path"], random.normal(size=(60, 2)))
    elif name == "images":
        section["path"] = str(tmp_path)
        for number, image in enumerate(pixels):
            Image.fromarray(image).save(tmp_path / f"{number}.png")
    elif "root" in section:  # in place of the download

        def download(root, train, download):
            part = TensorDataset(data := torch.tensor(pixels[:50] if train else pixels[50:]))
            part.data, part.targets = data, torch.arange(len(data)) % 2
            return part

        monkeypatch.setattr(f"torchvision.datasets.{section['name']}", download)
        section["root"] = str(tmp_path)
    splits = objects.build(section)
    assert len(splits.train) > len(splits.val) > 0 and len(splits.test) > 0
    assert splits.fingerprint() == objects.build(section).fingerprint()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_the_settings(name):
    assert "\nout: " in help_text(name)


def imports(source, package):
    """The dotted names that a module imports when it is loaded."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def misplaced(source, layer, package="ebm"):
    def is_allowed(top, inner=None, *_):
        if top == "ebm":  # a name that is no layer is one of the package's lazy exports
            return inner in LAYERS[: LAYERS.index(layer) + 1]
        if top in ("hydra", "omegaconf"):
            return layer == "cli"
        return top in LIGHT or layer == "io" or LAYERS.index(layer) > LAYERS.index("models")

    return [name for name in imports(source, package) if not is_allowed(*name.split("."))]


@pytest.mark.parametrize(
    "source",
    ["from ebm import cli", "from ebm import load", "import ebm.cli.main", "from . import cli"],
)
def test_the_check_of_imports_sees_every_spelling(source):
    assert misplaced(source, "tensors")


def test_imports_point_one_way():
    for path in (ROOT / "ebm").rglob("*.py"):
        parts = path.relative_to(ROOT).parts
        layer, source = parts[1].removesuffix(".py"), path.read_text(encoding="utf-8")
        if layer != "__init__":
            assert not misplaced(source, layer, ".".join(parts[:-1])), path


def test_the_wheel_trains_and_samples_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run(*arguments):
        paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        )

    assert run("-c", "from ebm.catalog import CONFIGS; print(CONFIGS)").startswith(str(site))
    assert "True density" in run(site / "bin/ebm", "train", "data.rows=200", "trainer.max_steps=20")
    (folder,) = (tmp_path / "runs").iterdir()
    run(site / "bin/ebm", "sample", f"checkpoint={folder}", "n=7", "out=s.csv")
    assert len((tmp_path / "s.csv").read_text().splitlines()) == 8
