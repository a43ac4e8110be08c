"""Tables of numbers, categories, heaps, dates and gaps."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import small
from hypothesis import given
from hypothesis import strategies as st

import ebm
from ebm.data.arrays import make_splits
from ebm.data.preparing import split_frame
from ebm.distributions import binned_training, discrete_training
from ebm.evaluation import fidelity
from ebm.evaluation.baselines import Baselines
from ebm.inference.outliers import CellRule
from ebm.training import fit
from ebm.training.plan import Plan, build
from ebm.transforms import recognition
from ebm.transforms.bins import Bins

PRICES, STATES = np.linspace(10, 90, 12), np.arange(12) % 3


def fitted(rows, **settings):
    return (
        ebm.OutlierDetector(model=small, max_steps=60, random_state=0, **settings)
        .fit(rows)
        .density_
    )


@pytest.fixture(scope="module")
def sales():
    random, n = np.random.default_rng(0), 1500
    city, cash = random.integers(12, size=n), random.random(n) < 0.3
    rows = pd.DataFrame({"city": [f"c{k}" for k in city], "state": [f"s{k}" for k in STATES[city]]})
    rows["price"], rows["cash"] = random.normal(PRICES[city], 1.5), cash
    rows["guests"] = random.poisson(np.where(cash, 1, 4)).astype(float)
    return rows.assign(guests=rows.guests.mask(cash & (random.random(n) < 0.5)))


@pytest.fixture(scope="module")
def model(sales):
    return fitted(sales, transform_kind="fine")  # so small a network cannot learn twelve peaks


def test_samples_keep_categories_together_and_gaps_where_they_were(model, sales):
    drawn = model.sample(3000, seed=0, gaps=True)
    city = drawn.city.str[1:].astype(int)
    assert (drawn.state.str[1:].astype(int) == STATES[city]).all()
    assert (drawn.price - PRICES[city]).abs().median() < 2
    empty = drawn.guests.isna().groupby(drawn.cash).mean()
    assert empty[False] < 0.1 and empty[True] == pytest.approx(0.5, abs=0.12)
    assert model.sample(50, seed=0).notna().all(axis=None)


def test_the_discrete_term_sums_to_one_and_gaps_are_summed_out(model, sales):
    cells = itertools.product(sales.city.unique(), sales.state.unique(), [False, True], range(30))
    rows = pd.DataFrame(cells, columns=["city", "state", "cash", "guests"]).assign(price=40.0)
    chances, blank = (
        np.exp(model.log_prob(rows)),
        rows[:1].assign(city=None, state=None, guests=None),
    )
    assert chances.sum() == pytest.approx(
        np.exp(model.log_prob(blank.assign(cash=None)))[0], rel=0.01
    )
    assert chances[~rows.cash].sum() == pytest.approx(np.exp(model.log_prob(blank))[0], rel=0.05)
    np.testing.assert_allclose(
        -model.as_energy()(torch.tensor([[40.0]])), np.log(chances.sum()), atol=0.01
    )


def test_probabilities_follow_log_prob(model, sales):
    rows = sales.dropna()[:20]
    found = model.probabilities(rows.drop(columns="cash"), "cash")
    odds = model.log_prob(rows.assign(cash=True)) - model.log_prob(rows.assign(cash=False))
    np.testing.assert_allclose(np.log(found[True] / found[False]), odds, atol=1e-6)
    assert found.index.equals(rows.index)


def test_conditions_reach_numbers_and_categories_alike(model):
    drawn = model.sample(300, seed=0, given={"city": "c4"})
    assert (drawn.state == "s1").all() and drawn.price.is_unique
    assert drawn.price.median() == pytest.approx(PRICES[4], abs=1)
    wanted = pd.DataFrame({"city": ["c1", "c9"] * 50}, index=np.arange(100) + 7)
    each = model.sample(given=wanted, seed=0)
    assert each.city.equals(wanted.city) and each.price.is_unique
    np.testing.assert_allclose(each.groupby("city").price.median(), PRICES[[1, 9]], atol=1.5)
    assert (model.sample(given=wanted.assign(price=-1.0), seed=0).price == -1).all()
    with pytest.raises(ebm.EBMError, match="'c77' is not a value of 'city'"):
        model.sample(given=wanted.replace("c9", "c77"))


def test_imputing_denoising_and_blame_use_the_categories(model, sales):
    rows = sales.dropna()[:150]
    filled, lower, upper = model.impute(rows.assign(price=np.nan, state=None))
    assert filled.state.tolist() == rows.state.tolist() and (filled.price - rows.price).std() < 2.2
    assert rows.price.between(lower.price, upper.price).mean() > 0.85
    noise = np.random.default_rng(1).normal(size=(2, 150))
    noisy = rows.assign(price=rows.price + 10 * noise[0], guests=rows.guests + 2 * noise[1])
    clean = model.denoise(noisy, {"price": 10, "guests": 2})
    assert (clean.price - rows.price).std() < 2.5 and (clean.guests - rows.guests).std() < 1.6
    moved = rows.assign(price=(rows.price + 40) % 80 + 5)
    assert (model.p_value(moved) < 0.05).mean() > 0.9 > (model.p_value(rows) < 0.15).mean() + 0.6
    assert np.isin(model.blame(moved).argmax(1), [0, 2]).mean() > 0.9


def test_an_unseen_category_has_a_small_probability(model, sales):
    new, blank = sales[:1].assign(city="Atlantis"), sales[:1].assign(city=None)
    assert model.log_prob(new) - model.log_prob(blank) == pytest.approx(-np.log(1200), abs=0.2)
    assert model.p_value(new) < 0.01


def test_heaps_ties_and_ends_keep_their_shares():
    random, n = np.random.default_rng(0), 2000
    bill, how = random.lognormal(6, 1, n).round(), random.random(n)
    paid = np.select([how < 0.3, how < 0.5, how < 0.6], [bill, 0, 100], (bill * how).round())
    hours = np.where(random.random(n) < 0.3, 40, random.normal(38, 12, n).round())
    rows = pd.DataFrame(
        {"bill": bill, "paid": paid, "hours": hours, "day": random.integers(1, 32, n)}
    )
    drawn = pd.DataFrame(fitted(rows).sample(4000, seed=0), columns=rows.columns)
    for event in ("paid == bill", "paid == 0", "paid == 100", "hours == 40", "day == 31"):
        assert drawn.eval(event).mean() == pytest.approx(rows.eval(event).mean(), abs=0.035), event
    assert drawn.day.between(1, 31).all()


def test_times_keep_their_hours_weekdays_and_order_and_totals_their_fees():
    random, n = np.random.default_rng(0), 800
    days = random.choice(pd.bdate_range("2024-01-01", "2024-12-31"), n)
    start = days + pd.to_timedelta(random.integers(9 * 60, 17 * 60, n), "min")
    rows = pd.DataFrame(
        {"start": start, "end": start + pd.to_timedelta(random.integers(1, 90, n), "min")}
    )
    rows["fare"], fee = random.gamma(3, 8, n).round(2), random.choice([0.5, 3.3], n)
    model = fitted(rows := rows.assign(total=(rows.fare + fee).round(2)))
    drawn = model.sample(1000, seed=0)
    assert drawn.dtypes.equals(rows.dtypes) and (drawn.end > drawn.start).all()
    assert (drawn.start.dt.day_of_week < 5).all() and drawn.start.dt.hour.between(
        9, 16
    ).mean() > 0.98
    assert (drawn.start.dt.second == 0).all() and drawn.start.between(
        "2023-12-25", "2025-01-07"
    ).all()
    assert set((drawn.total - drawn.fare).round(2)) == {0.5, 3.3}
    filled = model.impute(rows[:20].assign(start=pd.NaT, fare=np.nan))[0]
    assert (filled.start - rows.start[:20]).abs().max() < pd.Timedelta(hours=2)
    assert (filled.total - filled.fare).round(2).between(0.5, 3.3).all()
    assert set(model.sample(50, seed=0, given={"total": 30}).fare) == {26.7, 29.5}


def test_a_table_of_categories_alone_is_normalised():
    random = np.random.default_rng(0)
    first = random.choice([*"abcd"], 600, p=[0.5, 0.05, 0.4, 0.05])
    rows = pd.DataFrame(
        {"first": first, "second": np.where(first == "b", "x", random.choice([*"xyz"], 600))}
    )
    every = pd.DataFrame(itertools.product("abcd", "xyz"), columns=rows.columns)
    chances = np.exp(fitted(rows).log_prob(every)).reshape(4, 3)
    np.testing.assert_allclose(
        chances.sum(1), rows["first"].value_counts(normalize=True).sort_index(), atol=0.05
    )
    assert chances.sum() == pytest.approx(1, abs=0.02) and chances[1, 1:].sum() < 0.01


@given(seed=st.integers(0, 999), zeros=st.floats(0, 0.9), decimals=st.sampled_from([0, 2, 15]))
def test_a_rank_map_is_invertible_with_its_stated_slope(seed, zeros, decimals):
    random = np.random.default_rng(seed)
    cells = torch.tensor(
        (random.lognormal(2, 1, 300) * (random.random(300) > zeros)).round(decimals)
    )
    bins = Bins.fit(recognition.numeric("a", cells, as_menu=False), cells, torch.ones(300).double())
    w = torch.linspace(-7, 7, 57).double().add(1e-3).requires_grad_()
    x = bins.from_normal(w)
    back, log_slope = bins.to_normal(x)
    torch.testing.assert_close(back, w, atol=1e-6, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(x.sum(), w)[0].log(), -log_slope, atol=1e-5, rtol=0
    )


def test_the_report_sees_impossible_pairs_and_copies(sales):
    splits = make_splits(sales)
    schema, train, test = splits.schema, splits.train.values, splits.test.values
    mixed = test.clone()
    mixed[:, 1] = (mixed[:, 1] + 1) % 3
    share, named = fidelity.unseen_pairs(schema, train, mixed)
    assert share == 1 and " with state = s" in named[0][0]
    assert fidelity.closeness(schema, train, test, train[:100]) > 0.95
    assert fidelity.closeness(schema, train, test, splits.val.values) == pytest.approx(
        0.5, abs=0.12
    )


def test_the_imputer_keeps_a_frames_cells_and_types(sales):
    imputer = ebm.Imputer(small, max_steps=2, random_state=0).set_output(transform="pandas")
    filled = imputer.fit_transform(rows := sales[:200])
    assert filled.notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.mask(rows.isna()), rows)


def test_rows_of_another_population_stand_out_though_their_cells_agree():
    random = np.random.default_rng(0)

    def patients(n, severity):
        level = np.clip(random.normal(severity, 1, (n, 1)) + random.normal(0, 1, (n, 6)), 1, 10)
        return (
            pd.DataFrame(level.round()).add_prefix("sign ").assign(ward=random.choice([*"AB"], n))
        )

    model = fitted(patients(400, 2))
    assert (model.p_value(patients(200, 8)) <= 0.05).mean() > 0.95


def test_one_leave_one_out_network_serves_a_whole_run(monkeypatch):
    random = np.random.default_rng(0)
    kinds = random.choice(["ash", "elm", "oak"], 300)
    frame = pd.DataFrame({"kind": kinds, "x": random.normal(size=300) + (kinds == "oak")})
    splits = split_frame(frame.mask(random.random(frame.shape) < 0.1), 0)
    fits, original = [], binned_training.fit_network
    monkeypatch.setattr(
        binned_training, "fit_network", lambda *given: fits.append(given[2]) or original(*given)
    )
    fit.run(module := build(splits, Plan(max_steps=2, transform="whiten")))
    Baselines.fit(splits, module.problem.preprocessing.transform, 0)
    assert isinstance(fit.finish(module).outliers, CellRule)
    assert sorted(fits) == [False, False, True]


def test_a_small_table_keeps_apart_the_categories_that_never_meet(monkeypatch):
    random = np.random.default_rng(0)
    species = random.choice(["a", "b", "c"], 300)
    anywhere = random.choice(["north", "south", "west"], 300)
    island = np.select([species == "b", species == "c"], ["north", "south"], anywhere)
    splits = split_frame(pd.DataFrame({"x": random.normal(size=300), "s": species, "i": island}), 0)
    monkeypatch.setattr(discrete_training, "RATE", 0.0)  # as if it had stopped before learning
    model = binned_training.fit_discrete_term(splits.examples, splits.examples, 0)
    blank = splits.train.values.repeat(10, 1).index_fill(1, torch.tensor([1, 2]), torch.nan)
    drawn = model.drawn(splits.schema, blank, torch.Generator().manual_seed(0))
    assert fidelity.unseen_pairs(splits.schema, splits.train.values, drawn)[0] < 0.015


@pytest.mark.parametrize(("fewest_rows", "finds_cells"), [(100, True), (5000, False)])
def test_a_large_table_of_numeric_codes_is_scored_by_its_cells(
    monkeypatch, fewest_rows, finds_cells
):
    monkeypatch.setattr("ebm.inference.outliers.MANY_ROWS", fewest_rows)
    random = np.random.default_rng(0)
    rows = np.c_[random.normal(size=300), random.integers(5, size=(300, 2))]
    detector = ebm.OutlierDetector(max_steps=2, transform_kind="whiten", random_state=0).fit(rows)
    assert isinstance(detector.density_.outliers, CellRule) == finds_cells
