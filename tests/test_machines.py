"""Clusters, accelerators, signals and threads, by mocks and environment variables."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import command, failure, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ebm
from ebm.training import fit
from ebm.training.validation import LikelihoodValidator

QUICK = ("data=gaussian", "data.rows=50", "trainer.max_steps=3", "model.width=4")
X = np.random.default_rng(0).normal(size=(80, 1))


def fitted(seed=0, **options):
    options = {"model": small, "max_steps": 12, "transform_kind": "whiten"} | options
    return ebm.DensityEstimator(random_state=seed, **options).fit(X)


@pytest.fixture
def allocation(monkeypatch):
    names = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in names.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_one_process_trains_in_an_allocation_and_ignores_other_runs(request, tmp_path, monkeypatch):
    expected = fitted().score(X)
    request.getfixturevalue("allocation")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another run's")
    assert fitted().score(X) == expected


def test_slurms_ranks_count_only_under_srun(allocation, monkeypatch):
    options = {"strategy": "ddp", "accelerator": "cpu"}
    launches = fit.make_trainer(devices=3, **options)
    assert launches.world_size == 3
    assert not launches.strategy.cluster_environment.creates_processes_externally
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    launched = fit.make_trainer(**options)
    assert launched.world_size == 4 and not launched.strategy.cluster_environment.auto_requeue


def test_auto_is_never_mps(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.accelerators.MPSAccelerator.is_available", lambda: True)
    assert fit.make_trainer(accelerator="auto").strategy.root_device.type in ("cpu", "cuda")


def test_ctrl_c_in_the_first_validation_leaves_the_handler(monkeypatch):
    before = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(
        LikelihoodValidator, "__call__", lambda *_: os.kill(os.getpid(), signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        fitted()
    assert signal.getsignal(signal.SIGINT) == before


def test_fits_in_threads_keep_their_seeds():
    with ThreadPoolExecutor(3) as pool:
        together = [each.score(X) for each in pool.map(fitted, range(3))]
    assert together == [fitted(seed).score(X) for seed in range(3)]


def test_numpy_scalars_are_settings_like_any_other(tmp_path):
    net, noise = ebm.nets.MLP(1, np.int64(4)), ebm.losses.NoiseLadder(*np.array([0.05, 3.0]))
    loss = ebm.losses.SlicedScoreMatching(np.int32(2))
    model = fitted(model=net, noise=noise, loss=loss, max_steps=np.int64(3)).density_
    ebm.save(tmp_path / "model.ckpt", model)
    np.testing.assert_array_equal(ebm.load(tmp_path / "model.ckpt").log_prob(X), model.log_prob(X))


def test_odd_trainer_settings_and_a_sweeps_columns(tmp_path):
    assert "min_steps" in failure("train", *QUICK, "trainer.min_steps=9", f"out={tmp_path}")
    command("train", *QUICK, "trainer.log_every_n_steps=0", f"out={tmp_path}")
    tags = EventAccumulator(str(tmp_path)).Reload().PluginTagToContent("hparams")
    assert "_hparams_/session_start_info" in tags and "_hparams_/experiment" not in tags


def test_a_fit_that_warns_prints_nothing():
    script = (
        "import ebm, numpy; settings = ebm.training.recipe.Optimization(lr=0.03);"
        "ebm.DensityEstimator(loss='ssm', max_steps=1, optimization=settings, random_state=0)"
        ".fit(numpy.random.default_rng(0).normal(size=(200, 1)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")
