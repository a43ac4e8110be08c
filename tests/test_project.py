"""Contracts over configs/, the order of imports, and the installed package."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ebm.cli import config, objects
from ebm.cli.help import help_text
from ebm.cli.main import COMMANDS
from ebm.losses import SlicedScoreMatching
from ebm.nets import MLP, make_network
from ebm.nets.inspection import check_network

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors", "catalog", "files", "tensors", "derivatives", "transforms", "nets", "baselines",
    "samplers", "losses", "normalizer", "inference", "tabular", "binary", "images", "density",
    "data", "evaluation", "checkpoint", "training", "estimators", "cli",
]  # fmt: skip
LIGHT = {"torch", "numpy", "ebm", *sys.stdlib_module_names}


def choices(*groups):
    return [
        (group, path.stem)
        for group in groups
        for path in sorted((ROOT / "configs" / group).iterdir())
        if path.stem != "auto"
    ]


def settings(group, name):
    return config.single("sample" if group == "sampler" else "train", [f"{group}={name}"])


@pytest.mark.parametrize(("group", "name"), choices("loss", "noise", "model", "data", "sampler"))
def test_configs_repeat_the_defaults_of_python(group, name):
    target, arguments = objects.find(settings(group, name)[group])
    for key, value in arguments.items():
        parameter = inspect.signature(target).parameters.get(key)
        if parameter and isinstance(parameter.default, int | float | str) and name != "hmc":
            assert parameter.default == value, key


@pytest.mark.parametrize(("group", "name"), choices("loss", "model", "experiment"))
def test_every_choice_gives_finite_gradients(group, name):
    chosen, x = settings(group, name), torch.rand(4, 1, 4, 4)
    factory, arguments = objects.find(chosen["model"])
    net = make_network(factory or MLP, x.shape[1:], arguments)
    loss = objects.build(chosen["loss"]) or SlicedScoreMatching()
    check_network(net, x, loss.needs_curvature)
    loss(net, x).backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_the_settings(name):
    assert "\nout: " in help_text(name)


def test_imports_point_one_way():
    for path in (ROOT / "ebm").rglob("*.py"):
        layer = path.relative_to(ROOT / "ebm").parts[0].removesuffix(".py")
        for node in ast.parse(path.read_text()).body if layer != "__init__" else ():
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, *inner in (name.split(".") for name in names):
                if top == "ebm" and inner:
                    assert LAYERS.index(inner[0]) <= LAYERS.index(layer), path
                assert top in LIGHT or LAYERS.index(layer) > LAYERS.index("density"), path
                assert top != "hydra" or layer == "cli", path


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
