import numpy as np
import pandas as pd
import pytest
import torch
from helpers import splits_of

from ebm.data.tables import table
from ebm.errors import EBMError


def rows_of(part):
    return set(map(tuple, part.values.tolist()))


def test_each_column_is_understood(shop):
    splits = table(shop)
    kinds = {column.name: column.kind for column in splits.schema.columns}
    assert list(kinds.values()) == [
        "derived",
        "categorical",
        "continuous",
        "rounded",
        "integer",
        "rounded",
        "derived",
    ]
    assert splits.left_out == {"order id": "an identifier"}
    assert splits.schema.temporal(0) == "date"
    assert [part.name.split(": ")[1] for part in splits.schema.parts][:2] == ["week", "weekday"]
    assert "heaped at 0" in splits.summary()
    assert all(len(cells.unique()) == len(cells) for cells in splits.train.x.T)  # no tie remains


def test_choices_can_be_overridden(shop):
    splits = table(
        shop, exclude=["Mass (KG)"], types={"count": "categorical", "order id": "integer"}
    )
    kinds = {column.name: column.kind for column in splits.schema.columns}
    assert (kinds["count"], kinds["order id"]) == ("categorical", "integer")
    assert splits.left_out["mass (kg)"] == "excluded"
    with pytest.raises(EBMError, match="No column named 'colour'"):
        table(shop, exclude=["colour"])


def test_copies_never_straddle_a_split():
    x = np.random.default_rng(0).normal(size=(300, 4)).round(2)
    splits = splits_of(np.vstack([x, x[:150], x[:50]]))
    train, val, test = map(rows_of, (splits.train, splits.val, splits.test))
    assert not (train & val or train & test or val & test)
    assert len(splits.train) + len(splits.val) + len(splits.test) == 500


def test_rows_that_repeat_by_chance_are_split_by_row():
    random = np.random.default_rng(0)
    discrete = splits_of(random.integers(0, 2, (1000, 3)))
    assert rows_of(discrete.test) == rows_of(discrete.train)
    heaped = splits_of(random.normal(size=(1000, 12)) * (random.random((1000, 1)) < 0.7))
    for part in (heaped.train, heaped.val, heaped.test):
        assert 0.15 < (part.values == 0).all(1).double().mean() < 0.45


def test_groups_stay_together_and_given_files_are_used_whole(tmp_path):
    random = np.random.default_rng(0)
    who = np.arange(400) // 10
    frame = pd.DataFrame({"who": who, "a": who + random.random(400), "b": random.random(400)})
    frame.to_csv(path := tmp_path / "all.csv", index=False)
    splits = table(path, group="who")
    people = [
        set(part.values[:, 0].floor().tolist()) for part in (splits.train, splits.val, splits.test)
    ]
    assert sum(map(len, people)) == 40

    (frame[:30] * 1000)[["b", "a"]].to_csv(other := tmp_path / "other.csv", index=False)
    given = table(path, val_path=other, test_path=other, exclude=["who"])
    assert len(given.train) == 400
    np.testing.assert_allclose(given.test.values, frame[:30][["a", "b"]] * 1000)


def test_gaps_are_filled_with_the_right_spread():
    random = np.random.default_rng(0)
    x = random.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 3000)
    x[random.random(x.shape) < 0.25] = np.nan
    train = splits_of(x).train
    assert train.x.T.corrcoef()[0, 1] == pytest.approx(0.9, abs=0.02)
    assert torch.equal(train.x[~train.values.isnan()], train.values[~train.values.isnan()])


def test_a_sum_of_other_columns_is_computed_rather_than_modelled():
    x = np.random.default_rng(0).normal(size=(200, 2))
    schema = splits_of(np.c_[x, x.sum(1) + 3, x[:, 0]]).schema
    assert schema.modelled == [0, 1]
    assert schema.decode(torch.tensor([[1.0, 2.0]]).double())[0].tolist() == pytest.approx(
        [1, 2, 6, 1]
    )


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((30, 2)), "No column varies"),
        (np.eye(3), "at least 5 rows"),
        (np.r_[np.arange(30.0), np.inf][:, None], "infinite"),
        (np.arange(10 * 1001).reshape(10, 1001), "the limit is 1000"),
    ],
)
def test_tables_that_cannot_be_modelled(x, message):
    with pytest.raises(EBMError, match=message):
        splits_of(x)


def test_spellings_of_a_category_merge_and_a_row_of_totals_is_left_out(tmp_path):
    labels = ["Café", "CAFÉ ", "Cafe\u0301", "Café", "tea"] * 10
    rows = [f"{label},{i / 7}" for i, label in enumerate(labels)]
    (path := tmp_path / "t.csv").write_text("\n".join(["drink,size", *rows, "Total,175"]), "utf-8")
    splits = table(path)
    assert splits.schema.columns[0].categories == ["Café", "tea"]
    assert len(splits.train) + len(splits.val) + len(splits.test) == 50
    assert all(repr(label) in splits.summary() for label in labels[:3])


@pytest.mark.parametrize(
    "footer",
    ["Total,175\nSource: the till,", "Total,175\nMean,3.5\n,\nProvisional,", "\nSource: the till"],
)
def test_totals_and_footnotes_are_left_out(tmp_path, footer):
    rows = [f"{label},{i / 7}" for i, label in enumerate(["Yes", "YES"] * 25)]
    (path := tmp_path / "t.csv").write_text("\n".join(["answer,size", *rows, footer]))
    splits = table(path)
    assert splits.schema.columns[0].categories == ["YES", "Yes"]  # merging would erase the column
    assert len(splits.train) + len(splits.val) + len(splits.test) == 50
