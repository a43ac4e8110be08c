import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook

from ebm.data.interpreting import interpret
from ebm.errors import EBMError
from ebm.io.format import Format
from ebm.io.reading import read_chunks, read_table
from ebm.io.writing import write_table

CLEAN = "größe,price,kind\n1.5,1200.25,a\n-2.25,3.5,b\n,7,a\n4,1000000,b\n"
EXPECTED = {"größe": [1.5, -2.25, np.nan, 4], "price": [1200.25, 3.5, 7, 1e6], "kind": list("abab")}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(path, **form):
    frame = interpret(read_table(path, Format(**form)), Format(**form), {})[0]
    return frame.dropna(how="all")


def read_text(folder, text, encoding="utf-8", **form):
    (path := folder / "t.csv").write_bytes(text.encode(encoding))
    return read(path, **form)


def assert_expected(frame):
    np.testing.assert_equal({name: cells.tolist() for name, cells in frame.items()}, EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n-2", "\n\n   \n,,\n-2"),
        CLEAN.replace("\n,7", "\nNA,7"),
        CLEAN.replace("\n4,", "\ngröße,price,kind\n4,"),
        CLEAN.replace("-2.25", "\u22122.25").replace("1000000", "1E+06"),
        CLEAN.replace("-2.25", "(2.25)").replace("1200.25", '"$1,200.25"'),
        CLEAN.replace("\n,7", "\n?,7").replace(",", "   "),
        "Sales report\n\n" + CLEAN,
        "Sales report,,\n,,\n" + CLEAN,
        "# exported on Monday\n" + CLEAN,
        GERMAN,
        "sep=;\n" + GERMAN,
        GERMAN.replace("1200,25", "1.200,25").replace("1000000", "1 000 000"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert_expected(read_text(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert_expected(read_text(tmp_path, CLEAN, encoding))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "xlsx"])
def test_formats_round_trip(tmp_path, suffix):
    frame = pd.DataFrame(EXPECTED)
    write_table(path := tmp_path / f"t.{suffix}", [frame[:2], frame[2:]])
    assert_expected(read(path))


def test_arrays_and_files_without_a_header(tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 2))
    np.save(tmp_path / "a.npy", x)
    np.savez(tmp_path / "a.npz", X=x, y=x[:, 0])
    np.savetxt(tmp_path / "a.txt", x)
    pd.DataFrame(x).to_csv(tmp_path / "numbered.csv", index=False)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read(path), x)


def test_a_lone_column_with_decimal_commas(tmp_path):
    assert read_text(tmp_path, "x\n1,5\n2,25\n3,5\n")["x"].tolist() == [1.5, 2.25, 3.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n3,4\n", "more than one column is named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "3 cells"),
        ("a,b\n1,2\n3,oops\n5,6\n", "'b' holds numbers, but data row 2 has 'oops'"),
        ("a,b\nkg,m\n1,2\n3,4\n5,6\n", "data row 1 has 'kg'"),
        ("a;b\n3.750;1\n4.100;2\n", "decimals or thousands"),
        ("a;b\n1,234;1\n2,500;2\n", "decimals or thousands"),
        ('a,b\n1,x\n2,x\n3,x\n4,"x\n5,x\n', "Cannot read"),
    ],
)
def test_ambiguous_or_broken_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(EBMError, match=message):
        read_text(tmp_path, text)


def test_the_format_can_be_stated(tmp_path):
    frame = read_text(tmp_path, "a;b\n1,234;-999\n2,500;2\n", decimal=",", missing=["-999"])
    np.testing.assert_equal(frame.to_numpy(), [[1.234, np.nan], [2.5, 2]])


def test_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", "-1.5e-3", "-"]
    frame = pd.DataFrame({"=name": texts})
    write_table(tmp_path / "t.csv", [frame])
    write_table(tmp_path / "t.xlsx", [frame])
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines == ["'=name", "'=1+1", "'@SUM(A1)", "'+cmd|x", "'-2+3", "-1.5e-3", "-"]
    assert {cell.data_type for (cell,) in load_workbook(tmp_path / "t.xlsx").active} == {"s"}
    assert read(tmp_path / "t.csv").to_dict("list") == {"=name": texts}


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def frames():
        yield pd.DataFrame({"a": [1]})
        raise OSError("disk full")

    (path := tmp_path / "t.csv").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_table(path, frames())
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("tin,,,\ntin,1,2,3\nbox,4,5,6\n", (3, 4)),
        ("id,a\n#1,2.1\n#2,2.2,\n#3,2.3\n", (3, 2)),
        ("a\n2.1\n\n2.2\nNA\n\n", (4, 1)),
        ("a\n2,1\n2,2\nNA\n2,3\n", (4, 1)),
        ("2.1,50\n", (1, 2)),
        ("a,b\n,\n", (1, 2)),
        ("NA,NA\n1,2\n3,4\n", (3, 2)),
    ],
)
def test_no_row_is_lost(tmp_path, text, shape):
    (path := tmp_path / "t.csv").write_text(text)
    assert read_table(path, Format()).shape == shape


def test_compressed_text_and_parquet_folders(tmp_path):
    frame = pd.DataFrame(EXPECTED)
    for suffix in ("gz", "bz2", "xz", "zip"):
        frame.to_csv(path := tmp_path / f"t.csv.{suffix}", index=False)
        assert_expected(read(path))
    frame.assign(blob=b"\xff").to_parquet(tmp_path / "parts", partition_cols=["kind"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    assert_expected(read(tmp_path / "parts").iloc[[0, 2, 1, 3]])


def test_an_error_cell_is_a_gap_and_a_formula_without_a_value_is_refused(tmp_path):
    book = Workbook()
    for row in (["a", "b"], [1.5, 2.5], [2.5, "#REF!"], [3.5, 1.125]):
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    np.testing.assert_equal(read(path)["b"].tolist(), [2.5, np.nan, 1.125])
    book.active["A3"] = "=A2+1"
    book.save(path)
    with pytest.raises(EBMError, match="A3 holds a formula"):
        read(path)


@pytest.mark.parametrize("row", ["5,6,7", "5,oops", '5,"6', "a note"])
def test_an_error_gives_its_line(tmp_path, row):
    with pytest.raises(EBMError, match=r"line 8\b"):
        read_text(tmp_path, f"Title\n\na,b\n1,2\n\n3,4\n7,8\n{row}\n8,9\n" + "1,2\n" * 300)


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_multiple_choice_column_sets_no_decimal_mark(tmp_path, separator):
    rows = pd.DataFrame({"picks": ["1", "1,2", "3,2", "2"] * 6, "density": "2.512"})
    frame = read_text(tmp_path, rows.to_csv(sep=separator, index=False))
    assert (set(frame["density"]), set(frame["picks"])) == ({2.512}, set(rows["picks"]))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "npy"])
def test_chunks_are_bounded_in_cells(tmp_path, monkeypatch, suffix):
    write_table(path := tmp_path / f"t.{suffix}", [pd.DataFrame(np.eye(10)).add_prefix("c")])
    monkeypatch.setattr("ebm.io.format.CHUNK_CELLS", 45)
    assert [len(chunk) for chunk in read_chunks(path, Format())] == [4, 4, 2]
