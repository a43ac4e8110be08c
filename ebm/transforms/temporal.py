"""Dates, times of day and durations as float64 seconds, and back.

Dates count wall-clock seconds since 1970-01-01, and times of day seconds since midnight.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ebm.errors import EBMError
from ebm.transforms.celltypes import CellType

DAY = 86_400
UNITS = (DAY, 60, 1, 1e-3, 1e-6)
KINDS = {"datetime64": "datetime", "timedelta64": "duration", "timedelta": "duration"}
KINDS |= {kind: kind for kind in ("date", "datetime", "time")}
DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")
MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")
DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", *DAY_FIRST, *MONTH_FIRST),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
)
CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
DURATIONS = {
    "H:M": r"-?\d+:[0-5]\d",
    "H:M:S": r"-?\d+:[0-5]\d:[0-5]\d(\.\d+)?",
    "days": r"-?\d+ days?,? \+?\d+:\d\d:\d\d(\.\d+)?",
    "ISO": r"P(\d+D|(\d+D)?T(\d+[HM]|\d+(\.\d+)?S)+)",
}
OFFSET = r"(:\d\d(?:\.\d+)?)( ?(?:Z|UTC|[+-]\d\d:?\d\d))$"
SAMPLE_CELLS = 30


def typed_kind(series: Any) -> str | None:
    """What a column holds, if that is pandas' or Python's own dates, times or durations."""
    import pandas as pd

    return KINDS.get(pd.api.types.infer_dtype(series))


def typed_seconds(series: Any, zone: str = "") -> np.ndarray:
    """Times that carry a zone are read on the clocks of `zone`, or else of their own."""
    import pandas as pd

    kind = typed_kind(series)
    if kind == "time":
        series = series.map(lambda cell: str(cell.replace(tzinfo=None)), na_action="ignore")
    if kind in ("time", "duration"):
        return pd.to_timedelta(series).to_numpy() / np.timedelta64(1, "s")
    if series.dtype == object:
        cells = [
            None if pd.isna(cell) else _wall_clock(pd.Timestamp(cell), zone) for cell in series
        ]
        stamps = np.array(cells, "datetime64[us]")
    else:
        stamps = _wall_clock(pd.DatetimeIndex(series), zone).to_numpy("datetime64[us]")
    return (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _wall_clock(stamps: Any, zone: str) -> Any:
    return (stamps.tz_convert(zone) if zone and stamps.tz else stamps).tz_localize(None)


def parsed(text: Any, spelling: str) -> np.ndarray:
    """Seconds, or NaN for a cell that is not spelt so."""
    import pandas as pd

    if spelling in DURATIONS:
        text = text.where(text.str.fullmatch(DURATIONS[spelling]).fillna(False))
        text = text + ":00" if spelling == "H:M" else text
        return pd.to_timedelta(text, errors="coerce").to_numpy() / np.timedelta64(1, "s")
    text = text.str.replace(OFFSET, r"\1", regex=True)
    if spelling.endswith("%f"):  # Python leaves out a fraction of zero
        text = text.str.replace(r"(:\d\d:\d\d)$", r"\1.0", regex=True)
    if spelling == "%d.%m.%y":  # 1.2.10 is a version
        text = text.where(text.str.len().fillna(0) == len("01.02.10"))
    seconds = typed_seconds(pd.to_datetime(text, format=spelling, errors="coerce"))
    return (seconds % DAY).round(6) if spelling in CLOCKS else seconds


def find_spelling(text: Any, day_first: bool | None) -> str | None:
    """The spelling of most of a column's cells, if they are dates, times or durations."""
    distinct = text.dropna().drop_duplicates()
    sample = distinct.iloc[:: len(distinct) // SAMPLE_CELLS + 1]
    if not len(sample) or sample.str.contains(r"\d:\d\d|\d[-/., ].+[-/., ]\d|^PT?\d").mean() <= 0.5:
        return None
    ruled_out = {True: MONTH_FIRST, False: DAY_FIRST, None: ()}[day_first]
    spellings = [date for date in DATES if date not in ruled_out]
    if sample.str.contains(":").any() or sample.str.startswith("P").any():
        joints = " T" if sample.str.contains(r"\dT\d").any() else " "
        stamps = [
            date + joint + clock for date in spellings for joint in joints for clock in CLOCKS
        ]
        spellings = [*CLOCKS, *DURATIONS, *stamps]
    likely = [each for each in spellings if np.isfinite(parsed(sample, each)).mean() > 0.5]
    readings = {each: parsed(distinct, each) for each in likely}
    counts = {each: np.isfinite(seconds).sum() for each, seconds in readings.items()}
    best = [each for each in likely if counts[each] == max(counts.values())]
    for other in best[1:]:
        if (differ := np.abs(readings[other] - readings[best[0]]) >= DAY).any():
            raise EBMError(
                f"In column {text.name!r}, {distinct[differ].iloc[0]!r} could have the day or the "
                "month first. Say which with data.day_first=true or false, or in Python convert "
                "the column with pandas.to_datetime."
            )
    return best[0] if best else None


def day_first_in(spelling: str) -> bool | None:
    return spelling.startswith("%d") if spelling.startswith(DAY_FIRST + MONTH_FIRST) else None


def spelling_for(text: Any, trained: CellType, day_first: bool | None = None) -> str | None:
    """New cells are taken to be spelt as in training, unless they cannot be."""
    known, seen = trained.spelling, text.dropna()
    as_stated = day_first is None or day_first_in(known) in (None, day_first)
    if known and as_stated and np.isfinite(parsed(seen, known)).all():
        return known
    return find_spelling(seen, day_first)


def described(series: Any, spelling: str | None) -> tuple[CellType, np.ndarray]:
    """The type and the seconds of a typed column, or of text with that `spelling`."""
    if spelling is None:
        zone = str(getattr(series.dtype, "tz", None) or "")
        kind = replace(CellType.of(series), temporal=typed_kind(series), zone=zone)
        seconds = typed_seconds(series)
    else:
        seen, seconds = series.dropna(), parsed(series, spelling)
        offsets = seen.str.extract(OFFSET)[1].mode()
        kind = CellType(
            temporal="time"
            if spelling in CLOCKS
            else "datetime"
            if "%" in spelling
            else "duration",
            spelling=spelling,
            offset=str(offsets.iloc[0]) if len(offsets) else "",
            places=int(seen.str.extract(r":\d\d\.(\d+)")[0].str.len().fillna(0).max()),
            padded=not seen.str.contains(r"^\d\b|[-/]\d\b| \d[,:]").any(),
        )
    known = seconds[np.isfinite(seconds)]
    is_stamp = kind.temporal in ("date", "datetime")
    units = UNITS if is_stamp else UNITS[1:]
    fitting = (u for u in units if np.allclose(known, (known / u).round() * u, rtol=0, atol=5e-7))
    unit = next(fitting, UNITS[-1])
    if is_stamp:
        kind = replace(kind, temporal="date" if unit == DAY else "datetime")
    return replace(kind, unit=unit), seconds


def to_seconds(series: Any, trained: CellType) -> np.ndarray:
    """From typed cells, from text, or from numbers, which are seconds already."""
    import pandas as pd

    if series.dtype == "category":
        series = series.astype(object)
    if series.isna().all():
        return np.full(len(series), np.nan)
    if pd.api.types.infer_dtype(series) in ("floating", "integer"):
        return series.to_numpy(np.float64, na_value=np.nan)
    if kind := typed_kind(series):
        seconds, spelling = typed_seconds(series, trained.zone), kind
    else:
        text = series.astype("string").str.strip().replace("", None)
        series, spelling = text, spelling_for(text, trained) or DATES[0]
        seconds = parsed(text, spelling)
    wrong = series.notna().to_numpy() & (np.isnan(seconds) | (not suits(spelling, trained)))
    if wrong.any():
        raise EBMError(f"{series[wrong].iloc[0]!r} is not a {trained.temporal}.")
    return seconds


def suits(spelling: str, trained: CellType) -> bool:
    """Whether cells of that spelling or kind count their seconds as the training column did."""
    is_stamp = spelling in ("date", "datetime") or "%d" in spelling
    return is_stamp == (trained.temporal in ("date", "datetime"))


def from_seconds(seconds: np.ndarray, kind: CellType) -> Any:
    """A Series of that type and spelling, at the column's own resolution."""
    import pandas as pd

    if kind.temporal == "time":
        seconds = seconds.clip(0, DAY - kind.unit)
    micro = (seconds / kind.unit).round().astype(np.int64) * round(kind.unit * 1e6)
    if kind.temporal == "duration":
        cells = pd.Series(micro.astype("timedelta64[us]"))
        if kind.spelling:
            return cells.map(lambda span: _spelt_duration(span, kind))
    else:
        cells = pd.Series(micro.astype("datetime64[us]"))
        if kind.spelling:
            return _spelt(cells, kind)
        if kind.holds in ("date", "time"):
            cells = cells.dt.date if kind.holds == "date" else cells.dt.time
        elif kind.zone:
            summer = np.ones(len(cells), bool)  # for the hour that clocks repeat
            cells = cells.dt.tz_localize(kind.zone, ambiguous=summer, nonexistent="shift_forward")
    # A zone's name does not survive in the name of its type, so only the unit is taken from that.
    if kind.zone and (unit := re.search(r"\[(\w+),", kind.dtype)):
        return cells.dt.as_unit(unit[1])
    return cells.astype(kind.dtype or cells.dtype)


def _spelt(stamps: Any, kind: CellType) -> Any:
    text = stamps.dt.strftime(kind.spelling)
    if kind.spelling.endswith("%f") and 0 < kind.places < 6:
        text = text.str[: kind.places - 6]
    if not kind.padded:
        text = text.str.replace(r"(^|[-/ ])0(\d)([-/., :])", r"\1\2\3", regex=True)
        text = text.str.replace(r"([-/.])0(\d)([-/.])", r"\1\2\3", regex=True)
    return text + kind.offset


def _spelt_duration(span: Any, kind: CellType) -> str:
    if kind.spelling in ("days", "ISO"):
        return span.isoformat() if kind.spelling == "ISO" else str(span)
    parts, sign = abs(span).components, "-" if span.days < 0 else ""
    text = f"{sign}{24 * parts.days + parts.hours:0{2 if kind.padded else 1}}:{parts.minutes:02}"
    if kind.spelling == "H:M":
        return text
    return f"{text}:{parts.seconds:02}" + f".{abs(span).microseconds:06}"[: kind.places + 1].rstrip(
        "."
    )


def type_like(series: Any, trained: CellType) -> CellType:
    """How new cells must be made to go among those of `series`."""
    if typed_kind(series):
        zone = str(getattr(series.dtype, "tz", None) or "")
        own = CellType.of(series)
        return replace(
            own, temporal=trained.temporal, unit=trained.unit, zone=zone and (trained.zone or zone)
        )
    text = series.astype("string").str.strip()
    text = text[text.str.contains(r"\d").fillna(False)]
    if spelling := len(text) and spelling_for(text, trained):
        if spelling == trained.spelling:
            return trained
        return replace(described(text, spelling)[0], unit=trained.unit)
    return trained
