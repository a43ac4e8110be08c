"""Dates, times of day and durations are modelled as seconds, and come back as they were."""

from datetime import date, time

import pandas as pd
import pytest
import torch
from helpers import command

import ebm
from ebm.data.describing import describe_columns
from ebm.data.interpreting import interpret
from ebm.io.format import Format

DAY = 86_400
STAMPS = pd.to_datetime(["1970-01-02 01:00:05", "2024-07-01 12:00:00"])


@pytest.mark.parametrize(
    ("cells", "kind", "seconds"),
    [
        (STAMPS, "datetime", DAY + 3605),
        (STAMPS.tz_localize("Europe/Berlin"), "datetime", DAY + 3605),
        ([date(1970, 1, 2), date(2024, 3, 1)], "date", DAY),
        ([time(1, 0, 5), time(23)], "time", 3605),
        (pd.to_timedelta(["90s", "2D"]), "duration", 90),
        (["1/2/1970", "12/25/2024"], "date", DAY),
        (["02.01.1970", "03.04.2024"], "date", DAY),
        (["1970-01-02T00:00:00.250Z", "2024-03-01T10:00:00.000Z"], "datetime", DAY + 0.25),
        (["1:05 PM", "11:30 AM"], "time", 47_100),
        (["26:00:05", "01:10:00"], "duration", DAY + 7205),
    ],
)
def test_cells_become_seconds_and_come_back(cells, kind, seconds):
    rows = pd.DataFrame({"when": cells})
    read = interpret(rows, Format(), {})
    schema = describe_columns(read.frame, {}, read.types)[0]
    values = schema.values(rows)
    assert (schema.temporal(0), values[0, 0]) == (kind, seconds)
    pd.testing.assert_frame_equal(schema.frame(values), rows)
    gap = torch.tensor([[True], [False]])
    pd.testing.assert_frame_equal(schema.written_into(rows.mask(gap.numpy()), values, gap), rows)


def test_an_ambiguous_date_needs_a_setting():
    rows = pd.DataFrame({"day": ["02/01/1970", "03/01/1970"]})
    with pytest.raises(ebm.EBMError, match="day_first"):
        interpret(rows, Format(), {})
    assert interpret(rows, Format(day_first=True), {}).frame["day"].tolist() == [DAY, 2 * DAY]


def test_commands_use_the_columns_own_spelling(tmp_path):
    days = pd.date_range("2024-01-01", periods=90).strftime("%d/%m/%Y")
    rows = pd.DataFrame({"day": days, "x": torch.randn(90).numpy()})
    model = ebm.DensityEstimator(transform_kind="whiten", max_steps=2, random_state=0).fit(rows)
    assert set(model.density_.sample(3, 0, given={"day": "02/03/2024"})["day"]) == {"02/03/2024"}
    ebm.save(saved := tmp_path / "m.ckpt", model.density_)
    (source := tmp_path / "in.csv").write_text("day,x\n01/02/2024,0.5\nNA,0.1\n")
    command("impute", f"checkpoint={saved}", f"input={source}")
    filled = pd.read_csv(tmp_path / "in-imputed.csv")
    ends = pd.to_datetime(filled.loc[1, ["day_lower", "day", "day_upper"]], format="%d/%m/%Y")
    assert filled["day"][0] == "01/02/2024" and ends.is_monotonic_increasing

    source.write_text("day,x\n1-2-2024,0.5\n,0.1\n")  # unlike training, and ambiguous
    command("impute", f"checkpoint={saved}", f"input={source}", "data.day_first=false")
    assert pd.read_csv(tmp_path / "in-imputed.csv")["day"].str.fullmatch(r"\d+-\d+-\d{4}").all()
