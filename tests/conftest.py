import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A table with every kind of column, at a path that Hydra's grammar would not take."""
    random, n = np.random.default_rng(0), 700
    kind = random.choice(["crate", "tin", "=sack"], n, p=[0.5, 0.35, 0.15])
    size = random.normal(10, 1, n) + 6 * (kind == "crate")
    frame = pd.DataFrame(
        {
            "order id": random.permutation(10 * n)[:n],
            "day": pd.date_range("2020-01-01", periods=n).strftime("%Y-%m-%d"),
            "kind": kind,
            "size": size,
            "mass (kg)": (2 * size + random.normal(0, 0.5, n)).round(1),
            "count": random.poisson(4, n),
            "<b>$tip$": np.where(random.random(n) < 0.4, 0, random.gamma(3, 2, n).round(2)),
            "site": 7,
        }
    )
    frame.loc[random.random(n) < 0.05, "size"] = np.nan
    path = tmp_path_factory.mktemp("data") / "shop, [März] (2026).csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def shop_run(shop, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "shop, ä (1)"
    command(
        "train",
        "data=table",
        f"data.path={shop}",
        f"out={out}",
        "model.members=2",
        "model.depth=4",
        "trainer.max_steps=800",
        "anchor=true",
    )
    return out
