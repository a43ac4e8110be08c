"""Rows pass through score, impute and denoise whole, whatever their types."""

import numpy as np
import pandas as pd
import pytest
from helpers import command

import ebm


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    x, w = random.normal(10, 1, 300), random.normal(3, 1, 300)
    columns = {
        "x": x,
        "w": w,
        "total": x + w,
        "count": random.poisson(5, 300),
        "on": random.random(300) < 0.5,
        "region": random.choice(["EU", "NA", "AS"], 300),
        "year": pd.Categorical(random.choice([2007, 2008], 300)),
    }
    return pd.DataFrame(columns, index=np.arange(300) + 50)


@pytest.fixture(scope="module")
def detector(frame):
    return ebm.OutlierDetector(max_steps=20, random_state=0).fit(frame)


@pytest.fixture(scope="module")
def saved(detector, tmp_path_factory):
    ebm.save(path := tmp_path_factory.mktemp("model") / "m.ckpt", detector.density_)
    return path


def test_categories_match_however_pandas_typed_them(frame, detector):
    retyped = frame.astype({"year": float, "on": int})
    np.testing.assert_array_equal(detector.score_samples(retyped), detector.score_samples(frame))
    assert detector.score_samples(frame).min() > -100  # NA is a region here, not a gap


def test_impute_changes_only_the_gaps_and_honours_a_total(frame, detector):
    rows = frame[:3].assign(region=["Mars", None, "EU"], note="kept")
    rows.loc[50, "x"] = rows.loc[51, ["x", "w"]] = np.nan
    filled = detector.density_.impute(rows)[0]
    assert filled.loc[50, "x"] == pytest.approx(frame.loc[50, "x"])
    np.testing.assert_allclose(filled["x"] + filled["w"], rows["total"])
    assert filled.loc[51, "region"] in ("EU", "NA", "AS")
    pd.testing.assert_frame_equal(filled.where(rows.notna()), rows)


def test_denoise_changes_only_the_noisy_columns(frame, detector):
    rows = frame[:3].assign(region=["Mars", None, "EU"], total=99.0)
    clean = detector.density_.denoise(rows, pd.Series({"w": 1.0}))
    pd.testing.assert_frame_equal(clean.drop(columns="w"), rows.drop(columns="w"))
    assert (clean["w"] != rows["w"]).all()


@pytest.mark.parametrize("source", ["parquet", "xlsx", "csv"])
@pytest.mark.parametrize("target", ["parquet", "xlsx"])
def test_typed_files_keep_their_types(frame, saved, tmp_path, source, target):
    rows = frame[:6].astype({"on": "boolean", "count": "Int64", "region": "category"})
    rows.loc[50, "on"] = rows.loc[51, "count"] = rows.loc[52, "region"] = None
    before, after = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    {"parquet": rows.to_parquet, "xlsx": rows.to_excel, "csv": rows.to_csv}[source](
        before, index=False
    )
    command("impute", f"checkpoint={saved}", f"input={before}", f"out={after}")
    filled = (
        pd.read_parquet(after)
        if target == "parquet"
        else pd.read_excel(after, dtype=object, na_filter=False)
    )
    assert filled[rows.columns].notna().all(axis=None)
    assert filled["x"].tolist() == pytest.approx(rows["x"].tolist())
    assert filled["count"][2:].tolist() == rows["count"][2:].tolist()
    assert source == "csv" or filled["on"][1:].tolist() == rows["on"][1:].tolist()
