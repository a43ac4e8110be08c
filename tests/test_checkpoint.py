import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command

import ebm

FIXTURES = Path(__file__).parent / "fixtures"


def test_format_1_still_opens_whole():
    model, rows = ebm.load(FIXTURES / "format-1.ckpt"), pd.read_csv(FIXTURES / "format-1.csv")
    np.testing.assert_allclose(model.log_prob(rows), rows["log_density"], atol=1e-4)
    np.testing.assert_allclose(model.outlier_score(rows), rows["outlier_score"], atol=1e-4)
    np.testing.assert_allclose(model.p_value(rows), rows["p_value"])
    assert list(model.sample(3, seed=0)) == model.columns


@pytest.mark.parametrize("kind", ["binary", "images"])
def test_the_other_kinds_of_format_1_still_open_whole(kind):
    model, known = (
        ebm.load(FIXTURES / f"format-1-{kind}.ckpt"),
        np.load(FIXTURES / f"format-1-{kind}.npz"),
    )
    np.testing.assert_allclose(model.outlier_score(known["x"]), known["outlier_score"], rtol=1e-3)
    np.testing.assert_allclose(model.p_value(known["x"]), known["p_value"], atol=0.02)
    np.testing.assert_allclose(model.log_prob(known["x"]), known["log_prob"], rtol=1e-3)
    assert model.sample(2, seed=0).shape[1:] == known["x"].shape[1:]


@pytest.mark.parametrize("name", ["format-1-run", "format-1-table-run"])
def test_a_run_folder_of_format_1_still_resumes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(run := shutil.copytree(FIXTURES / name, tmp_path / "run"))
    command("train", f"resume={run}")
    command("evaluate", f"checkpoint={run}")
    found = torch.load(run / "last.ckpt")["progress"]
    expected = torch.load(FIXTURES / f"{name}-ending.pt")
    assert found["steps_done"] == 30
    # The table's gaps are filled by fresh draws.
    torch.testing.assert_close(
        found["weights"], expected, atol=1e-4 if name == "format-1-run" else 2e-3, rtol=0
    )


def test_loading_needs_nothing_heavy(shop_run):
    script = (
        "import sys, ebm; ebm.load(sys.argv[1]).log_z;"
        "print({'lightning', 'hydra', 'pandas', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, shop_run], text=True) == "set()\n"


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
def test_a_checkpoint_holds_no_training_rows(shop, shop_run, name):
    stored, sizes = (
        (shop_run / name).read_bytes(),
        pd.read_csv(shop)["size"].dropna(),
    )
    assert sum(np.float64(size).tobytes() in stored for size in sizes) <= 1  # the median


def test_bad_files_are_named(shop_run, tmp_path):
    whole = (shop_run / "best.ckpt").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty").touch()
    weight = ebm.load(shop_run).latent.network.net.first.detach().numpy().tobytes()[:16]
    (tmp_path / "flipped").write_bytes(whole.replace(weight, weight[::-1]))
    torch.save({"weights": torch.ones(1)}, tmp_path / "foreign")
    torch.save({"format": "ebm", "version": 1, "density": Path("any object")}, tmp_path / "code")
    torch.save({"format": "ebm", "version": 99}, tmp_path / "newer")
    for path in tmp_path.iterdir():
        with pytest.raises(
            ebm.EBMError, match="newer ebm" if path.name == "newer" else "not an ebm"
        ):
            ebm.load(path)


def test_a_name_in_a_checkpoint_is_never_imported(shop_run, tmp_path):
    stored = torch.load(shop_run / "best.ckpt", weights_only=True)
    stored["config"]["data"] = {"_target_": "os.mkdir", "path": str(tmp_path / "made")}
    torch.save(stored, tmp_path / "best.ckpt")
    with pytest.raises(SystemExit, match="never imports code"):
        command("evaluate", f"checkpoint={tmp_path}")
    assert not (tmp_path / "made").exists()
