"""A cell leaves with the value and type that it came with, and a sample has its column's type."""

from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import command, failure
from hypothesis import given, settings
from hypothesis import strategies as st

import ebm
from ebm.io.writing import write_table
from ebm.training.recipe import Optimization

SIZES = ["low", "mid", "high"]


@pytest.fixture(scope="module")
def frame():
    random, n = np.random.default_rng(0), 200
    columns = {
        "x": random.normal(size=n),
        "single": random.normal(size=n).astype(np.float32),
        "small": pd.array(random.poisson(9, n), "UInt8"),
        "paid": pd.Series(random.random(n) < 0.4, dtype=object),
        "size": pd.Categorical(random.choice(SIZES, n), SIZES, ordered=True),
        "code": pd.Categorical(random.choice([10, 20, 35], n)),
        "band": pd.cut(random.random(n), [0, 0.5, 1]),
        "post": random.choice(["0311", "0042", "1200"], n),
        "account": 2**62 + random.integers(0, 4, n),
        "fee": [Decimal(f"{fee:.2f}") for fee in random.gamma(3, 2, n)],
        7: random.choice(["AA", "Aa", "aa"], n),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def saved(frame, tmp_path_factory):
    # With NumPy's scalars, as a parameter search gives them.
    sizes = {"max_steps": np.int64(2), "optimization": Optimization(lr=np.float32(0.01))}
    detector = ebm.OutlierDetector(transform_kind="whiten", noise="auto", random_state=0, **sizes)
    path = tmp_path_factory.mktemp("model") / "m.ckpt"
    ebm.save(path, detector.fit(frame).density_)
    return path


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model of two columns, for the tests of what passes by them."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=100), "n": random.poisson(20, 100)})
    fitted = ebm.DensityEstimator(transform_kind="whiten", max_steps=2, random_state=0).fit(rows)
    ebm.save(path := tmp_path_factory.mktemp("model") / "m.ckpt", fitted.density_)
    return path


def test_samples_have_the_types_of_the_training_columns(frame, saved):
    samples = ebm.load(saved).sample(40, seed=0, given={7: "Aa", "post": "0311"})
    assert samples.dtypes.to_dict() == frame.dtypes.to_dict()
    for name in ("paid", "post", "account", "fee"):
        assert set(map(type, samples[name])) == set(map(type, frame[name]))
    assert set(samples["account"]) <= set(frame["account"])
    assert (set(samples[7]), set(samples["post"])) == ({"Aa"}, {"0311"})


@settings(max_examples=15)
@given(gaps=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20)), max_size=30))
def test_filling_a_frame_changes_only_its_gaps(frame, saved, gaps):
    schema = ebm.load(saved).schema
    whole = frame[:6].astype({"account": "Int64"})
    rows = whole.copy()
    for row, column in gaps:
        rows.iloc[row, column % rows.shape[1]] = None
    filled = schema.written_into(rows, schema.values(whole), schema.values(rows).isnan())
    pd.testing.assert_frame_equal(filled, whole, check_exact=True)


@pytest.mark.parametrize("kind", [lambda table: table, pl.DataFrame], ids=["arrow", "polars"])
def test_other_tables_are_matched_by_name_and_come_back_as_they_were(frame, saved, kind):
    model, rows = ebm.load(saved), frame[:5].rename(columns=str).astype({"band": str})
    rows.loc[0, ["small", "paid", "size", "fee", "post"]] = None
    table = kind(pa.Table.from_pandas(rows[rows.columns[::-1]]))
    torch.testing.assert_close(*map(model.schema.values, (table, rows)), equal_nan=True)
    filled = model.impute(table)[0]
    assert type(filled) is type(table) and filled.schema == table.schema
    assert filled[1:].equals(table[1:]) and filled.to_pandas().notna().all(axis=None)


def test_a_repeated_name_is_refused(frame, saved):
    doubled = pd.concat([frame, frame[["x"]]], axis=1)
    for use in (ebm.load(saved).energy, ebm.DensityEstimator().fit):
        with pytest.raises(ebm.EBMError, match="more than one column named 'x'"):
            use(doubled)


def test_a_rate_that_is_no_number_is_refused(frame):
    with pytest.raises(ebm.EBMError, match="false_alarm_rate"):
        ebm.OutlierDetector(false_alarm_rate="auto").fit(frame)


def stored_cells(path):
    """Each column's cells as other programs read them."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    if path.suffix == ".xlsx":
        return {
            name: cells
            for name, *cells in openpyxl.load_workbook(path).active.iter_cols(values_only=True)
        }
    text = pd.read_csv(path, dtype=object, keep_default_na=False)
    return {name: [cell or None for cell in cells] for name, cells in text.items()}


def three(cells):
    return st.lists(st.none() | cells, min_size=3, max_size=3)


@pytest.mark.parametrize("source", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("target", ["csv", "parquet", "xlsx"])
@settings(max_examples=3)
@given(
    x=three(st.floats(-9, 9)),
    n=three(st.integers(0, 99)),
    long=three(st.integers(10**17, 2**63 - 1)),
    flag=three(st.booleans()),
    text=three(st.from_regex(r'0[0-9]{3}|NA|a[a-zé,;" ]{0,5}', fullmatch=True)),
)
def test_cells_pass_between_any_two_formats(pair, tmp_path_factory, source, target, **columns):
    folder = tmp_path_factory.mktemp("pair")
    before, after = folder / f"in.{source}", folder / f"out.{target}"
    known = {"x": 0.1 + 0.2, "n": 21, "long": 2**63 - 1, "flag": True, "text": "007"}
    columns = {name: [known[name], *cells, known[name]] for name, cells in columns.items()}
    write_table(before, [pd.DataFrame(columns, dtype=object)])
    command("impute", f"checkpoint={pair}", f"input={before}", f"out={after}")
    came, left = stored_cells(before), stored_cells(after)
    for name, cells in columns.items():
        modelled = name in ("x", "n")
        for cell, old, new in zip(cells, came[name], left[name], strict=True):
            if cell is None:
                assert (new is not None) == modelled
            elif target == "csv" or (target, name) == ("xlsx", "long"):
                assert new == str(cell)
            else:
                expected = cell if modelled else old
                assert (new, type(new)) == (expected, type(expected))


def test_parquet_keeps_its_schema_and_index_across_chunks(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("ebm.io.format.CHUNK_CELLS", 16)
    rows = pd.DataFrame(
        {"x": np.float32([0.1, np.nan, 1, 2]), "n": pd.array([1, 2, None, 4], "Int8")}
    )
    table = pa.Table.from_pandas(rows.set_axis(pd.RangeIndex(7, 11, name="customer")))
    more = {
        "fee": pa.array(map(Decimal, ["1.00", "2.50", "9.99", "1000.00"]), pa.decimal128(12, 2)),
        "day": pa.array([None, None, None, 19000], pa.date32()),
        "tags": pa.array([[], None, [("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int8())),
        "blob": pa.array([b"\xff\x00"] * 4),
        "nan": pa.array([np.nan, None, np.inf, 1.0]),
    }
    for name, cells in more.items():
        table = table.append_column(name, cells)
    pq.write_table(table, source := tmp_path / "in.parquet")
    command("impute", f"checkpoint={pair}", f"input={source}", f"out={tmp_path / 'out.parquet'}")
    written = pq.read_table(tmp_path / "out.parquet").select(table.column_names)
    assert written.schema.equals(pq.read_schema(source))
    assert repr(written.select(list(more)).to_pylist()) == repr(
        table.select(list(more)).to_pylist()
    )
    assert written["x"].null_count == written["n"].null_count == 0
    index = pd.read_parquet(tmp_path / "out.parquet").index
    assert (index.name, list(index)) == ("customer", [7, 8, 9, 10])


def test_a_late_fraction_widens_a_column_of_integers(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("ebm.io.format.CHUNK_CELLS", 4)
    (source := tmp_path / "in.csv").write_text("x;n\n0,5;20\n1,5;21\n0,25;20,5\n")
    for out in (tmp_path / "out.parquet", tmp_path / "out.csv"):
        command("impute", f"checkpoint={pair}", f"input={source}", f"out={out}")
        assert list(map(float, stored_cells(out)["n"])) == [20, 21, 20.5]


def test_a_workbook_takes_as_text_what_it_would_round_and_refuses_what_it_would_cut(tmp_path):
    write_table(path := tmp_path / "t.xlsx", [pd.DataFrame({"a": [10**16 + 1], "b": [-np.inf]})])
    assert stored_cells(path) == {"a": ["10000000000000001"], "b": ["-inf"]}
    with pytest.raises(ebm.EBMError, match="'note' has a text of 40000"):
        write_table(path, [pd.DataFrame({"note": ["x" * 40_000]})])


def test_an_array_refuses_what_floats_would_change(tmp_path):
    write_table(path := tmp_path / "t.npy", [pd.DataFrame({"a": [1, 2], "b": ["0.5", ""]})] * 2)
    np.testing.assert_array_equal(np.load(path), [[1, 0.5], [2, np.nan]] * 2)
    for cells in (["0311"], [2**62 + 1]):
        with pytest.raises(ebm.EBMError, match="'code'"):
            write_table(path, [pd.DataFrame({"code": cells})])


def test_out_destroys_nothing(pair, tmp_path):
    (locked := tmp_path / "locked.csv").write_text("old")
    locked.chmod(0o444)
    book = openpyxl.Workbook()
    book.create_sheet("notes")
    book.save(tmp_path / "book.xlsx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "read-only" in failure("sample", f"checkpoint={pair}", f"out={locked}")
    assert "notes" in failure("sample", f"checkpoint={pair}", f"out={tmp_path / 'book.xlsx'}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
