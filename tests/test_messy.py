"""Wild cells, formulas, repeats and leaks: what a messy table must not do to a model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import small, splits_of
from hypothesis import given
from hypothesis import strategies as st

import ebm
from ebm.data.preparing import split_frame
from ebm.data.tables import table
from ebm.distributions.fitting import fit_bit_mixture, fit_transformed_mixture
from ebm.inference.conformal import Conformal, without_outliers
from ebm.transforms import recognition
from ebm.transforms.relief import Relief
from ebm.transforms.robust import fences, tame_std


@pytest.fixture
def random():
    return np.random.default_rng(0)


def formulas(frame):
    columns = split_frame(frame.astype(float), 0).schema.columns
    return {column.name: column.formula for column in columns if column.formula}


@given(typos=st.lists(st.sampled_from([-1e9, -999, 80, 1e3, 1e7]), min_size=1, max_size=4))
def test_fences_part_typos_from_the_rest(typos):
    cells = torch.randn(300, generator=torch.Generator().manual_seed(len(typos))).double()
    low, high = fences(torch.cat([cells, cells.new_tensor(typos)]), 4)
    assert low <= cells.min() and cells.max() <= high
    assert not any(low <= typo <= high for typo in typos)


@pytest.mark.parametrize("law", ["lognormal", "standard_cauchy", "exponential"])
def test_a_heavy_tail_is_not_wild(random, law):
    columns = torch.tensor(getattr(random, law)(size=(200, 500)))
    assert np.mean([np.isfinite(fences(cells, 5)).any() for cells in columns]) < 0.04


def test_a_scale_ignores_a_code_for_no_value():
    cells = torch.cat([torch.randn(900), torch.full((100,), -999.0)])
    assert tame_std(cells) == pytest.approx(1, abs=0.06)


def test_a_typo_is_named_and_its_column_is_still_watched_and_imputed(random):
    a = random.normal(50, 5, 400)
    clean = pd.DataFrame({"a": a, "b": 2 * a + random.normal(size=400)}).round(2)
    typed = clean.copy()
    typed.loc[7, "b"] = 101_500
    assert "101500 in data row 8" in split_frame(typed, 0).summary()
    detector = ebm.OutlierDetector(model=small, max_steps=30, random_state=0).fit(typed)
    assert (detector.predict(clean.assign(b=200.0)) < 0).all()
    assert (detector.density_.impute(clean.assign(b=np.nan))[0].b - clean.b).std() < 1.3


def test_true_formulas_are_found_in_any_order_and_to_their_rounding(random):
    net, tip = random.lognormal(3, 1, 400).round(2), random.gamma(2, 2, 400).round(2)
    toll, exact = random.choice([0, 5.76], 400), random.normal(size=(400, 2))
    bills = pd.DataFrame(
        {"total": (net + tip + toll).round(2), "net": net, "tip": tip, "toll": toll}
    )
    assert formulas(bills) == {"total": {"net": 1, "tip": 1, "toll": 1}}
    assert formulas(bills[["net"]].assign(gross=(1.19 * net).round(2))) == {"gross": {"net": 1.19}}
    rounded = pd.DataFrame(np.c_[exact, exact.sum(1)].round(5), columns=[*"abc"])
    assert formulas(rounded) == {"c": {"a": 1, "b": 1}}
    single = pd.DataFrame(np.c_[exact, exact.sum(1)].astype("float32"), columns=[*"abc"])
    assert formulas(single) == {"c": {"a": 1, "b": 1}}


def test_false_formulas_are_not(random):
    start = random.integers(1_600_000_000, 1_700_000_000, 400)
    assert not formulas(pd.DataFrame({"start": start, "end": start + random.integers(0, 3, 400)}))
    billed = random.lognormal(4, 1, 400).round(2)
    cut = np.arange(400) == 17
    rows = {"billed": billed, "paid": billed - cut, "tip": np.where(cut, np.nan, billed**0.5)}
    assert not formulas(pd.DataFrame(rows))


def test_samples_keep_both_a_formula_and_its_range(random):
    shares = random.multinomial(1000, random.dirichlet([0.8] * 3, 400)) / 10
    fitted = ebm.DensityEstimator(small, max_steps=5, random_state=0).fit(shares)
    drawn = fitted.sample(1000, 0)
    assert drawn.min() >= 0 and np.abs(drawn.sum(1) - 100).max() < 1e-9


def test_rows_of_dependent_columns_repeat_by_chance(random):
    item, shop = random.integers(0, 60, 1500), random.integers(0, 5, 1500)
    splits = splits_of(np.c_[item, random.random((60, 3))[item], shop, random.random(5)[shop]])
    assert len(splits.train.values[:, 0].unique()) == 60 and "copies" not in splits.summary()


def test_a_test_file_may_have_a_rare_new_label_but_not_another_spelling(random, tmp_path):
    rows = pd.DataFrame({"x": random.normal(size=200), "band": random.choice(["low", "high"], 200)})
    rows.to_csv(train := tmp_path / "train.csv", index=False)
    rows.assign(band=["middle", *rows.band[1:]]).to_csv(test := tmp_path / "test.csv", index=False)
    assert len(table(train, test_path=test).test) == 200
    rows.assign(band=rows.band + ".").to_csv(test, index=False)
    with pytest.raises(ebm.EBMError, match=r"validation file.*'band'.*'high\.'"):
        table(train, val_path=test)


@pytest.mark.parametrize(("rows", "strange"), [(19, 1), (99, 8)])
def test_strange_calibration_rows_do_not_blind_the_p_values(rows, strange):
    scores = torch.cat([torch.randn(rows - strange), 1000 + torch.rand(strange)]).double()
    assert Conformal(without_outliers(scores)).p_values(torch.tensor([9.0]).double()) <= 0.05


@pytest.mark.parametrize("codes", [[200, 404, 500], [10, 20, 30, 40, 51], [0.5, 1, 1.5, 2.02]])
def test_few_values_come_back_as_themselves(random, codes):
    values = torch.tensor(random.choice(codes, 400)).double()
    column = recognition.numeric("code", values)
    assert column.categories == codes or torch.equal(column.snap(values), values)


def test_no_component_of_a_proposal_sits_on_a_few_rows():
    x = torch.randn(600, 3).double()
    x[:3] += torch.tensor([[9.0, 0, 0], [0, -9, 0], [0, 0, 9]])
    transform, mixture = fit_transformed_mixture(x, torch.cat([x[:3], x[300:]]), ["whiten"], 0)
    assert mixture.weights.min() * 600 >= 5
    assert torch.cdist(transform.inverse(mixture.means), x[:3]).min() > 1
    bits = (torch.rand(300, 40) < 0.1).double()
    bits[0] = 1
    assert fit_bit_mixture(bits, bits, 0).logits.sigmoid().mean(1).max() < 0.6


def test_no_bound_or_knot_shows_one_row(random):
    values = torch.tensor(random.lognormal(size=500))
    assert recognition.numeric("a", values).low in 10.0 ** -np.arange(4)
    assert not recognition.numeric("a", torch.tensor([0.0] * 99 + [81234.5]).double()).categories
    comb = ((8 * torch.randn(3000, 1)).round() / 8).clamp(-2, 2) + torch.rand(3000, 1) / 100
    comb[0] = 3.5
    slopes = Relief.fit(comb.double()).forward(torch.linspace(3.3, 3.7, 81).double()[:, None])[1]
    assert slopes.diff(dim=0).abs().max() < 0.1


def test_the_foot_of_a_slope_is_no_bound_but_the_end_of_a_range_is(random):
    foot = np.r_[np.linspace(1.6, 1.76, 11), np.linspace(1.78, 2.3, 90), random.uniform(3, 5, 170)]
    assert recognition.numeric("a", torch.tensor(foot.round(2))).low < 1
    days = torch.tensor(random.integers(1, 366, 600)).double()
    assert recognition.numeric("a", days).high == days.max()


def test_two_heaps_make_no_grid():
    others = (
        [2.64] * 7 + [11.52] * 4 + [12.5, 5.54, 6.12] * 2 + [8.4, 16.26, 9.5, 24.02, 18.9, 4.75]
    )
    tolls = torch.tensor([0.0] * 6000 + [5.76] * 330 + others, dtype=torch.float64)
    assert torch.equal(recognition.numeric("tolls", tolls).settled(tolls), tolls)
