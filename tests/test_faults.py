"""Signals, full disks, bad batches, several processes, and files larger than memory."""

import errno
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Conditioned, command, failure

import ebm
from ebm import catalog
from ebm.cli import folders
from ebm.data import streaming
from ebm.data.tables import table
from ebm.data.toys import toy
from ebm.training import fit
from ebm.training.plan import Plan, build
from ebm.training.run import RunModule

TRAIN = [sys.executable, Path(__file__).parents[1] / "scripts/train.py"]
SMALL = ("data=two_gaussians", "data.rows=200", "model.width=16", "model.depth=2")


def weights(run):
    return torch.load(run / "last.ckpt")["progress"]["weights"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def signal_at(patch, when, number):
    def step(self, step, take=RunModule.step):
        if step == when:
            os.kill(os.getpid(), number)
        take(self, step)

    patch.setattr(RunModule, "step", step)


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        (signal.SIGUSR1, (*SMALL, "loss=cd")),
        (signal.SIGINT, (*SMALL, "loss=nce")),
        (signal.SIGTERM, ("data=digits", "model.widths=[4]", "model.dense=4")),
    ],
)
def test_a_signal_saves_its_step_and_the_run_resumes_exactly(
    tmp_path, monkeypatch, number, settings
):
    monkeypatch.setattr("ebm.evaluation.features.MOST_STEPS", 1)
    settings, before = (
        (*settings, "trainer.max_steps=40", "trainer.accelerator=cpu"),
        signal.getsignal(number),
    )
    command("train", *settings, f"out={tmp_path / 'whole'}")
    with monkeypatch.context() as patch:
        signal_at(patch, 32, number)
        assert "step 33" in failure("train", *settings, f"out={tmp_path / 'broken'}")
    assert signal.getsignal(number) == before
    assert torch.load(tmp_path / "broken/last.ckpt")["progress"]["steps_done"] == 33
    command("train", f"resume={tmp_path / 'broken'}")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_a_full_disk_spoils_nothing_and_a_run_without_checkpoints_starts_again(
    tmp_path, monkeypatch
):
    room = [4]

    def write_bytes(path, data, write=Path.write_bytes):
        room[0] -= 1
        write(path, data if room[0] >= 0 else data[:100])
        if room[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = (*SMALL, "trainer.max_steps=60")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        for name in ("late", "early"):
            assert "No space" in failure("train", *settings, f"out={tmp_path / name}")
    assert np.isfinite(ebm.load(tmp_path / "late/last.ckpt").log_prob([0.0]))
    assert not list((tmp_path / "early").glob("*ckpt"))
    for name in ("late", "early"):
        command("train", f"resume={tmp_path / name}")
    assert_same_weights(tmp_path / "late", tmp_path / "early")


def test_two_runs_cannot_share_a_folder(shop_run, tmp_path):
    with ExitStack() as held:
        folders.hold(shop_run, held)
        folders.hold(tmp_path, held)
        assert "Another run" in failure("train", f"resume={shop_run}")
        assert "Another run" in failure("train", *SMALL, f"out={tmp_path}")


def spoilt_at(steps, spoil):
    module = build(toy("two_gaussians", 1000), Plan(Conditioned, max_steps=200, transform="whiten"))

    def step(number, take=module.step):
        saved = module.feed.rows.clone()
        if number in steps:
            spoil(module)
        take(number)
        module.feed.rows.copy_(saved)

    module.step = step
    fit.run(module)
    return module


def test_a_bad_batch_costs_one_step(caplog):
    module = spoilt_at({60}, lambda module: module.feed.rows.fill_(math.nan))
    assert module.rollbacks == 0 and module.best_step > 60 and "Skipped 1" in caplog.text


def test_divergence_rolls_back_and_in_the_end_stops():
    def explode(module):
        next(module.net.parameters()).data.fill_(math.inf)

    module = spoilt_at({60}, explode)
    assert module.rollbacks == 1 and module.best_step > 75
    with pytest.raises(ebm.EBMError, match=r"diverged.*NaN or infinite"):
        spoilt_at(range(60, 200), explode)


def test_a_broken_model_gives_an_error_rather_than_samples(shop_run):
    model = ebm.load(shop_run)
    model.latent.network.net.first.data.fill_(math.nan)
    with pytest.raises(ebm.EBMError, match="not finite"):
        model.sample(5)


def test_two_processes_resume_after_one_is_killed(tmp_path):
    settings = [
        *SMALL,
        "loss=cd",
        "trainer=ddp",
        "trainer.accelerator=cpu",
        "trainer.max_steps=300",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    subprocess.run([*TRAIN, *settings, f"out={tmp_path / 'whole'}"], check=True, **quiet)
    last = tmp_path / "broken/last.ckpt"
    with subprocess.Popen([*TRAIN, *settings, f"out={last.parent}"], **quiet) as process:
        while not last.exists() or not torch.load(last)["progress"]["steps_done"]:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert torch.load(last)["progress"]["steps_done"] < 300
    subprocess.run([*TRAIN, f"resume={last.parent}"], check=True, **quiet)
    assert_same_weights(tmp_path / "whole", last.parent)
    first, second = torch.load(last)["progress"]["losses"]
    assert not torch.equal(first["chains"], second["chains"])
    writers = {path.name.split(".")[-2] for path in (tmp_path / "whole").glob("events*")}
    assert len(writers) == 1  # the process id


def test_ranks_hold_identical_weights_under_every_loss(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, "--local-addr=127.0.0.1", script, tmp_path], check=True)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first.keys() == catalog.classes("loss").keys()
    for name, (state, term) in first.items():
        torch.testing.assert_close(state, second[name][0], rtol=0, atol=0)
        assert term != second[name][1]  # each rank has rows and noise of its own


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A sorted table with groups and gaps, and limits low enough that it counts as large."""
    for name, value in (("MOST_CELLS_IN_MEMORY", 0), ("FEWEST_STREAMED_ROWS", 0)):
        monkeypatch.setattr(streaming, name, value)
    monkeypatch.setattr(streaming, "MOST_SUBSAMPLE_ROWS", 1000)
    monkeypatch.setattr(streaming, "MOST_POOL_ROWS", 5000)
    random = np.random.default_rng(0)
    x = np.sort(random.normal(size=60_000))
    y = np.where(random.random(len(x)) < 0.02, np.nan, x + random.normal(size=len(x)))
    frame = pd.DataFrame({"x": x, "y": y, "site": random.integers(50, size=len(x))})
    frame.to_parquet(tmp_path / "large.parquet")
    np.save(tmp_path / "large.npy", frame[["x", "y"]].to_numpy())
    return frame


def test_pools_are_sharded_and_never_hold_a_held_out_group(large, tmp_path):
    splits = table(str(tmp_path / "large.parquet"), group="site")
    pools = [splits.pools.values(0, 0, rank, 2)[:, 0].numpy() for rank in (0, 1)]
    site = large.set_index("x")["site"]
    held = set(site[torch.cat([splits.val.values, splits.test.values])[:, 0].numpy()])
    assert not set(pools[0]) & set(pools[1]) and not held & set(site[np.concatenate(pools)])
    assert abs(pools[0].mean()) < 0.05 and "subsample of 1000" in splits.summary()


def test_a_large_file_trains_resumes_and_is_watched_for_changes(large, tmp_path, monkeypatch):
    path = tmp_path / "large.npy"
    settings = ("data=table", f"data.path={path}", *SMALL[2:], "trainer.max_steps=70")
    command("train", *settings, f"out={tmp_path / 'whole'}")
    with monkeypatch.context() as patch:
        signal_at(patch, 30, signal.SIGTERM)
        failure("train", *settings, f"out={tmp_path / 'broken'}")
    command("train", f"resume={tmp_path / 'broken'}")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    likelihood = ebm.load(tmp_path / "whole").log_prob(large[["x", "y"]].dropna()[::20].to_numpy())
    assert likelihood.mean() == pytest.approx(-1 - math.log(2 * math.pi), abs=0.06)
    np.load(path, mmap_mode="r+")[12345, 0] += 1e-9
    assert "changed" in failure("train", f"resume={tmp_path / 'whole'}")
