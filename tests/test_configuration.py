"""Hydra's options, sweeps and plugins, and the examples in docs/configuration.md."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import command, failure

from ebm import checkpoint
from ebm.cli import config, objects, train
from ebm.data.arrays import make_splits
from ebm.errors import EBMError

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
RELEASED = ("--config-path", ROOT / "tests/fixtures/format-1-run", "--config-name", "config")
STORED = f"checkpoint={ROOT / 'tests/fixtures/format-1.ckpt'}"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def trained(monkeypatch):
    """The settings that reach training, which is replaced by a score that peaks at lr = 0.01."""
    seen = []

    def run(settings):
        seen.append(settings)
        Path(settings["out"]).mkdir(exist_ok=True)
        Path(settings["out"], "config.yaml").touch()
        return -abs((settings["optim"]["lr"] or 0) - 0.01)

    monkeypatch.setattr(train, "run", run)
    return seen


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def read(name):
    return yaml.safe_load(Path(name).read_text(encoding="utf-8"))


def test_cfg_prints_and_runs_nothing(capsys):
    def shown(*arguments):
        command("train", "data=table", "data.types.ä (b)=integer", "seed=3", *arguments)
        return yaml.safe_load(capsys.readouterr().out)

    assert shown("--cfg", "job")["data"]["seed"] == "${seed}"
    data = shown("--cfg", "job", "--resolve", "--package", "data")
    assert (data["seed"], data["types"]) == (3, {"ä (b)": "integer"})
    assert shown("--cfg", "all").keys() == {*shown("--cfg", "job"), "hydra"}
    assert not list(Path().iterdir())


@pytest.mark.parametrize("text", ["~/a=b, (ä) ${x}.csv", "2026_01_01", "a\\${b}\\", "it's [1]"])
def test_values_are_taken_as_typed(text):
    typed = [f"data.path={text}", f"out={text}", "data.types.a.b=integer"]
    typed += ["data.exclude=[Jitter(%), free text,'a,b',x[1]]", f"+data.target={text}"]
    settings = config.single("train", ["data=table", *typed])
    assert settings["data"]["path"] == settings["out"] == settings["data"]["target"] == text
    assert settings["data"]["exclude"] == ["Jitter(%)", "free text", "a,b", "x[1]"]
    assert settings["data"]["types"] == {"a.b": "integer"}


def test_a_setting_that_nothing_would_read_is_refused(trained):
    parallel = "# @package _global_\ndefaults: [{override /hydra/launcher: joblib}]"
    write("conf/experiment/parallel.yaml", parallel)
    write("conf/experiment/typo.yaml", "# @package _global_\nsede: 1")
    write("conf/experiment/open.yaml", "# @package _global_\nloss:\n  weight: ???")
    write("conf/loss/broken.yaml", "a: [")
    write("same/loss/ssm.yaml", "projections: 2")
    for arguments, cause in [
        ("train hydra/launcher=joblib", "launcher applies only to a sweep"),
        ("train -cd conf experiment=parallel", "launcher applies only to a sweep"),
        ("train -cd conf experiment=typo", "'sede'"),
        ("train -m +sede=1,2", "'sede'"),
        ("train -cd conf experiment=open", "Add loss.weight="),
        ("train -cd conf loss=broken", "broken.yaml"),
        ("train -cd same", "built-in"),
        ("train -cd absent", "absent"),
        ("train -cp conf", "--config-name"),
        ("train -m hydra/launcher=absent", "absent"),
        ("train -m hydra.job.chdir=true", "hydra.job.chdir"),
        ("train -m hydra/launcher=joblib hydra.launcher.n_jobs=1 trainer=ddp", "trainer=ddp"),
        ("train hydra.sweep.dir=a", "without -m"),
        ("train hydra.run.dir=a out=b", "only one"),
        ("train +colour=red", "'colour'"),
        ("train given.a=1", "'given'"),
        ("train seed=1,2", "add -m"),
        ("train --resolve", "--cfg"),
        ("train --fast", "--fast"),
        ("sample model.width=3", "model.width"),
        ("sample -m seed=1,2", "Add out="),
        ("sample -m hydra/sweeper=optuna", "score to optimise"),
        ("denoise sigma=1 sigma.a=2", "not both"),
    ]:
        assert cause in failure(*arguments.split()), arguments


def test_sweep_folders_show_what_varied(trained):
    sweep = ("-m", "data=table", "data.path=in/ä=1.csv,'b,c.csv'", "loss=exact,dsm", "out=r, [1]")
    command("train", *sweep)
    assert [each["data"]["path"] for each in trained] == ["in/ä=1.csv"] * 2 + ["b,c.csv"] * 2
    folders = [Path(each["out"]) for each in trained]
    assert folders[0] == Path("r, [1]/0_data.path-in-ä-1.csv_loss-exact")
    assert folders[3] == Path("r, [1]/3_data.path-b-c.csv_loss-dsm")
    assert all(Path(f"r, [1]/{n}").samefile(folder) for n, folder in enumerate(folders))
    assert "already exists" in failure("train", *sweep)


def test_a_sweep_keeps_an_existing_path_whole_and_takes_hydras_folders(trained):
    write("a,b.csv", "")
    folders = ("hydra.sweep.dir=s", "hydra.sweep.subdir=seed${seed}", "hydra.mode=MULTIRUN")
    command("train", "data=table", "data.path=a,b.csv", "seed=1,2", *folders)
    command("train", "hydra.run.dir=one")
    assert [Path(each["out"]).name for each in trained] == ["seed1", "seed2", "one"]
    assert [(each["data"]["path"], each["data"]["seed"]) for each in trained[:2]] == [
        ("a,b.csv", 1),
        ("a,b.csv", 2),
    ]


@pytest.mark.parametrize(("cause", "started"), [(None, [1, 2]), (KeyboardInterrupt(), [1])])
def test_a_sweep_outlives_a_failure_but_not_an_interrupt(monkeypatch, cause, started):
    seeds = []

    def run(settings):
        seeds.append(settings["seed"])
        raise EBMError("Stopped") from cause

    monkeypatch.setattr(train, "run", run)
    assert "Stopped" in failure("train", "-m", "seed=1,2")
    assert seeds == started


def test_a_sweep_of_samples_numbers_its_files():
    command("sample", "-m", STORED, "n=2,3", "seed=0", "out=s.csv")
    assert {path.name: len(pd.read_csv(path)) for path in Path().iterdir()} == {
        "s-0.csv": 2,
        "s-1.csv": 3,
    }


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_optuna_seeks_the_highest_score(trained, direction):
    options = [f"hydra.sweeper.{each}" for each in (f"direction={direction}", "sampler.seed=0")]
    space = ("optim.lr=interval(0.001,0.1)", "hydra.sweeper.n_trials=3")
    command("train", "-m", "hydra/sweeper=optuna", *options, *space, "out=search")
    rates = [each["optim"]["lr"] for each in trained]
    best = read("search/optimization_results.yaml")["best_params"]
    assert len(set(rates)) == 3 and best["optim.lr"] == min(rates, key=lambda lr: abs(lr - 0.01))


def test_joblib_trains_in_workers_and_optuna_gets_the_validation_score():
    plugins = "hydra/launcher=joblib hydra.launcher.n_jobs=2 hydra/sweeper=optuna"
    search = (
        "hydra.sweeper.n_trials=1 hydra.sweeper.direction=maximize hydra.sweeper.sampler.seed=0"
    )
    settings = "optim.lr=interval(0.001,0.01) trainer.max_steps=2 out=search"
    arguments = [*RELEASED, "-m", *f"{plugins} {search} {settings}".split()]
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/train.py", *arguments])
    assert b"Joblib.Parallel" in printed and b"Report: " in printed
    results = read("search/optimization_results.yaml")
    assert read("search/0/config.yaml")["optim"]["lr"] == results["best_params"]["optim.lr"]
    validation = max(value for _, value in checkpoint.read(Path("search/0/best.ckpt"))["history"])
    test = json.loads(Path("search/0/metrics.json").read_text())["test_log_likelihood"]["ebm"]
    assert results["best_value"] == pytest.approx(validation, abs=0.05)
    assert results["best_value"] != test


def test_a_saved_config_repeats_its_run_in_a_new_folder():
    tiny = ("data.rows=50", "trainer.max_steps=3", "model.width=4", "model.members=1")
    command("train", "data=gaussian", *tiny, "out=first")
    command("train", "--config-path", "first", "--config-name", "config")
    (second,) = Path("runs").iterdir()
    assert read(second / "config.yaml") == read("first/config.yaml") | {"out": str(second)}
    assert (second / "metrics.json").read_text() == Path("first/metrics.json").read_text()


def test_a_released_config_takes_overrides():
    settings = config.single("train", [*map(str, RELEASED), "seed=4", "noise=none"])
    assert settings["out"] is None and settings["model"]["width"] == 4
    assert settings["data"]["seed"] == 4 and settings["noise"] == {"_target_": "ebm.losses.NoNoise"}
    assert "resumed run keeps" in failure("train", *RELEASED, "resume=run")


def test_the_pages_examples_of_your_own_yaml_and_code(capsys):
    own = PAGE[PAGE.index("## Your own YAML") :]
    for name, text in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", own, re.S):
        write(name, text)
    for line in re.findall(r"(?m)^ebm (.*)", own):
        short = ["trainer.max_steps=3"] if line.startswith("train") else []
        command(*shlex.split(line), *short)
    printed = capsys.readouterr().out
    assert "name: two_gaussians" in printed and "Net with Penalised" in printed
    assert printed.count("Report: ") == 2
    drawn = pd.read_csv("runs/mine/samples.csv")
    assert drawn.shape == (100, 1) and np.isfinite(drawn).all(axis=None)
    named = ("checkpoint=runs/mine", "model._target_=my_net.Net")
    assert "data._target_=my_data.skewed" in failure("evaluate", *named)


def test_splits_from_a_frame():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=200), "kind": random.choice([*"abc"], 200)})
    splits = make_splits(frame.set_axis(range(500, 700)), seed=1)
    assert [column.name for column in splits.schema.columns] == ["size", "kind"]
    assert len(splits.train) + len(splits.val) + len(splits.test) == 200
    with pytest.raises(EBMError, match="'colour'"):
        make_splits(frame, types={"colour": "integer"})


def test_nested_targets_are_built_but_never_taken_from_a_checkpoint():
    layer = {"_target_": "torch.nn.Softplus", "beta": 2}
    section = {"_target_": "torch.nn.ModuleDict", "modules": {"a": layer}}
    assert objects.build(section)["a"].beta == 2
    (built,) = objects.build({"_target_": "torch.nn.ModuleList", "modules": [layer]})
    assert isinstance(built, torch.nn.Softplus)

    stored = {"trainer": {"callbacks": [layer], "logger": layer}}
    callbacks = "trainer.callbacks=[{_target_:torch.nn.Tanh}]"
    logger = "trainer.logger._target_=torch.nn.Softplus"

    def resumed(*typed):
        return objects.stored_section(stored, config.single("train", list(typed)), "trainer")

    with pytest.raises(EBMError, match=r"again: trainer\.callbacks="):
        resumed(logger)
    with pytest.raises(EBMError, match=r"again: trainer\.logger\._target_="):
        resumed(callbacks)
    assert resumed(callbacks, logger) == {
        "callbacks": [{"_target_": "torch.nn.Tanh"}],
        "logger": layer,
    }
