import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import Plain, command, failure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ebm

QUICK = ("data=two_gaussians", "data.rows=200", "trainer.max_steps=50")


def through(name, run, frame, folder, *arguments):
    frame.to_csv(folder / "in.csv", index=False)
    command(
        name,
        f"checkpoint={run}",
        f"input={folder / 'in.csv'}",
        f"out={folder / 'out.csv'}",
        *arguments,
    )
    return pd.read_csv(folder / "out.csv")


@pytest.fixture
def rows(shop):
    return pd.read_csv(shop).query("kind != '=sack'").dropna()[:40].reset_index(drop=True)


def test_a_run_folder(shop_run):
    metrics = json.loads((shop_run / "metrics.json").read_text())
    assert {"ebm", "gmm", "kde", "gmm_transformed"} <= metrics["test_log_likelihood"].keys()
    assert metrics["log_z"]["failure"] is None and 0 < metrics["log_z"]["stderr"] < 0.05
    assert metrics["ebm_lead"]["kde"] > 0
    assert yaml.safe_load((shop_run / "config.yaml").read_text())["model"]["members"] == 2
    report = (shop_run / "report.html").read_text()
    assert "&lt;b&gt;$tip$" in report and "<b>" not in report and "http" not in report[:2000]
    events = EventAccumulator(str(shop_run)).Reload()
    scalars = {"loss/score", "loss/level", "train/gradient_norm", "train/rows_per_second"}
    scalars |= {f"validation/log_likelihood/{name}" for name in ("ebm", "gmm", "kde")}
    assert scalars <= set(events.Tags()["scalars"]) and "marginals" in events.Tags()["images"]
    assert events.PluginTagToContent("hparams")


def test_evaluate_repeats_the_runs_metrics(shop_run, tmp_path):
    command("evaluate", f"checkpoint={shop_run}", f"out={tmp_path}")
    assert (tmp_path / "metrics.json").read_text() == (shop_run / "metrics.json").read_text()


def test_samples_are_valid_rows(shop_run, tmp_path):
    command("sample", f"checkpoint={shop_run}", "n=2000", f"out={tmp_path / 's.parquet'}", "seed=0")
    drawn = pd.read_parquet(tmp_path / "s.parquet")
    assert list(drawn) == ["day", "kind", "size", "mass (kg)", "count", "<b>$tip$", "site"]
    assert set(drawn["kind"]) == {"crate", "tin", "=sack"} and set(drawn["site"]) == {7}
    assert drawn["count"].dtype == int and drawn["count"].min() == 0
    assert drawn["mass (kg)"].equals(drawn["mass (kg)"].round(1))
    assert drawn["<b>$tip$"].min() == 0 and (drawn["<b>$tip$"] == 0).mean() == pytest.approx(
        0.4, abs=0.08
    )
    assert drawn["size"].corr(drawn["mass (kg)"]) > 0.97


@pytest.mark.parametrize("sampler", ["ladder", "mala", "hmc", "langevin"])
def test_conditional_samples(shop_run, tmp_path, sampler):
    out, given = tmp_path / "s.csv", ["given.mass (kg)=33", "given.kind=Crate"]
    command(
        "sample",
        f"checkpoint={shop_run}",
        "n=200",
        f"out={out}",
        "seed=0",
        f"sampler={sampler}",
        *given,
    )
    drawn = pd.read_csv(out)
    assert set(drawn["kind"]) == {"crate"} and set(drawn["mass (kg)"]) == {33}
    assert drawn["size"].mean() == pytest.approx(16.45, abs=0.3)


def test_score(shop_run, rows, tmp_path):
    rows.loc[0, "mass (kg)"] += 12
    rows.loc[1, "kind"], rows.loc[2, "site"], rows.loc[3, "size"] = "barrel", 8, np.nan
    scored = through("score", shop_run, rows, tmp_path)
    pd.testing.assert_frame_equal(scored[rows.columns], rows)
    assert scored["is_outlier"][:3].all() and scored["is_outlier"][3:].mean() < 0.25
    assert "mass (kg)" in scored["responsible_columns"][0]
    assert scored["responsible_columns"][1:3].tolist() == ["kind", "site"]
    np.testing.assert_allclose(scored["log_density"], ebm.load(shop_run).log_prob(rows))

    few = rows.iloc[3:0:-1, ::-1].rename(columns=str.upper)
    columns = ["log_density", "outlier_score", "p_value"]
    alone = through("score", shop_run, few, tmp_path)[columns]
    np.testing.assert_allclose(alone, scored[columns][3:0:-1], rtol=1e-9)


def test_impute(shop_run, rows, tmp_path):
    gappy = rows.copy()
    gappy.loc[:19, "size"], gappy.loc[20:, "kind"] = np.nan, None
    filled = through("impute", shop_run, gappy, tmp_path)
    pd.testing.assert_frame_equal(filled[rows.columns].where(gappy.notna()), gappy)
    assert (filled["size"] - rows["size"]).std() < 0.4
    assert rows["size"].between(filled["size_lower"], filled["size_upper"])[:20].mean() >= 0.7
    assert (filled["kind"] == rows["kind"]).mean() > 0.85


def test_denoise(shop_run, rows, tmp_path):
    noisy = rows.assign(size=rows["size"] + np.random.default_rng(0).normal(size=len(rows)))
    clean = through("denoise", shop_run, noisy, tmp_path, "sigma.size=1")
    assert (clean["size"] - rows["size"]).std() < 0.4
    pd.testing.assert_frame_equal(clean.drop(columns="size"), rows.drop(columns="size"))


def test_mistakes_get_one_clear_line(shop, shop_run, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows.drop(columns="count").to_csv("short.csv", index=False)
    run = f"checkpoint={shop_run}"
    for arguments, cause in [
        (("train", "data=table", "data.path=absent.csv"), "no file absent.csv"),
        (("train", "data=table"), "data.path="),
        (("train", "data.path=a.csv"), "data=table"),
        (("train", "data=a.csv"), "data=table data.path=FILE"),
        (("train", "a.csv"), "data=table data.path=FILE"),
        (("train", "max_steps=5"), "trainer.max_steps"),
        (("score", run, "data.path=a.csv"), "input="),
        (("train", "loss=nope"), "dsm, exact, nce"),
        (("train", "colour=red"), "'colour'"),
        (("train", "loss.kind=odd"), "'odd'"),
        (("train", "optim.lr=fast"), "must be a number"),
        (("train", *QUICK, "model.width=0"), "width"),
        (("train", *QUICK, "trainer.accelerator=abacus"), "abacus"),
        (("train", "model._target_=absent.Net"), "Cannot import absent.Net"),
        (("train", f"out={shop_run}"), "already exists"),
        (("sample",), "checkpoint="),
        (("sample", "checkpoint=absent"), "no checkpoint"),
        (("sample", run, "given.kind=barrel"), "not a value of 'kind'"),
        (("sample", run, f"out={shop}"), "would overwrite"),
        (("score", run, "input=short.csv"), "No column named 'count'"),
        (("denoise", run, f"input={shop}", "sigma=-1"), "positive"),
    ]:
        assert cause in failure(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["short.csv"]


def test_a_setting_of_an_auto_loss_goes_to_the_loss_that_the_data_choose(tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(60, 3))
    pd.DataFrame(bits, columns=list("abc")).to_csv(tmp_path / "bits.csv", index=False)
    table = ("data=table", f"data.path={tmp_path / 'bits.csv'}", "trainer.max_steps=2")
    command("train", *table, "loss.contrast=0", f"out={tmp_path / 'run'}")
    saved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert saved["loss"] == {"_target_": "ebm.losses.RatioMatching", "contrast": 0}
    assert "'contrast'" in failure("train", *QUICK, "loss=auto", "loss.contrast=0")


def test_output_is_utf8_where_the_stream_is_cp1252(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    stored = Path(__file__).parent / "fixtures/format-1.ckpt"
    command("sample", f"checkpoint={stored}", "n=2", "seed=0", f"out={tmp_path / '样本.csv'}")
    assert "样本.csv" in stream.buffer.getvalue().decode("utf-8")


def test_a_diverging_run_fails(tmp_path):
    assert "diverged" in failure("train", *QUICK, "optim.lr=1e30", f"out={tmp_path}")


def test_changed_data_is_refused(shop, shop_run, tmp_path):
    pd.read_csv(shop)[1:].to_csv(tmp_path / "new.csv", index=False)
    run = shutil.copytree(shop_run, tmp_path / "run")
    for arguments in (("evaluate", f"checkpoint={run}"), ("train", f"resume={run}")):
        assert "changed" in failure(*arguments, f"data.path={tmp_path / 'new.csv'}")


def test_your_own_network_must_be_named_again(tmp_path, capsys):
    named = "model._target_=helpers.Plain"
    command("train", *QUICK, named, f"out={tmp_path}")
    assert "one sigma" in capsys.readouterr().out
    assert named in failure("sample", f"checkpoint={tmp_path}")
    assert named in failure("train", f"resume={tmp_path}")
    command("sample", f"checkpoint={tmp_path}", named, "n=5", "seed=0")
    expected = ebm.load(tmp_path, net=Plain(1)).sample(5, seed=0)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "samples.csv"), expected)
