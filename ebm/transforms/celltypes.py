"""The type that a column's cells came in, and how to make new cells of that type."""

import contextlib
import re
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any

import numpy as np

from ebm.frames import is_arrow, native
from ebm.transforms.labels import KEYS, code_key, find_labels, label_key

MOST_MIXED_LABELS = 1000


@dataclass(frozen=True)
class CellType:
    """Plain values only, since a checkpoint stores them. The default is "as the model has it"."""

    dtype: str = ""  # pandas' name for it
    holds: str = ""  # what the cells are, in the words of pandas' `infer_dtype`
    label: Any = None  # the column's name, if that is not a string
    categories: list[Any] | None = None  # of a Categorical, or the labels of a mixed column
    categories_dtype: str = ""
    ordered: bool = False
    places: int = 0  # of Decimals, or of seconds in text
    is_code: bool = False  # digits that name a category
    width: int = 0  # of numbers that are padded with zeros
    temporal: str | None = None  # date, datetime, time or duration; the model then sees seconds
    unit: float = 1.0  # their resolution, in seconds
    zone: str = ""
    spelling: str = ""  # as text: a format for strftime, or a key of `temporal.DURATIONS`
    offset: str = ""  # what ends such text, such as Z or +01:00
    padded: bool = True  # 01/02 rather than 1/2

    @classmethod
    def of(cls, series: Any) -> "CellType":
        import pandas as pd

        dtype = str(series.dtype)
        if is_arrow(series) and dtype == "string[pyarrow]":  # pandas gives two types this name
            dtype = "utf8[pyarrow]"
        series = native(series)
        if isinstance(series.dtype, pd.CategoricalDtype):
            categories = series.cat.categories
            return cls(
                "category",
                categories=list(map(_plain, categories)),
                categories_dtype=str(categories.dtype),
                ordered=bool(series.cat.ordered),
            )
        seen = series.dropna()
        holds = pd.api.types.infer_dtype(seen)
        if holds == "decimal":
            places = max(
                (-cell.as_tuple().exponent for cell in seen if cell.is_finite()), default=0
            )
            return cls(dtype, holds, places=max(0, places))
        if holds in ("mixed", "mixed-integer"):
            labels = seen[~seen.map(repr).duplicated()][:MOST_MIXED_LABELS]
            return cls(dtype, "mixed", categories=list(map(_plain, labels)))
        return cls(dtype, holds)

    def stored(self) -> dict[str, Any]:
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in pairs if value != field.default}

    def clip(self, numbers: np.ndarray) -> np.ndarray:
        """Within what an integer type can hold."""
        if not (limits := self._limits()):
            return numbers
        # The largest 64-bit integers round up as floats, and would overflow on the way back.
        top = float(limits.max) if limits.bits < 64 else np.nextafter(float(limits.max), 0)
        return numbers.round().clip(float(limits.min), top)

    def _limits(self) -> Any:
        found = re.match(r"u?int\d+", self.dtype.lower())
        return found and np.iinfo(found[0])

    def cast(self, labels: np.ndarray) -> Any:
        """Numbers or labels as a Series of this type; or of their own, if it cannot hold them."""
        import pandas as pd

        if self.dtype == "category":
            return as_categorical(labels, pd.CategoricalDtype(self._categories(), self.ordered))
        try:
            cells = self._cells(labels)
        except (ValueError, ArithmeticError):
            return pd.Series(labels)
        # pandas cannot parse the names of all types, such as Arrow's decimals.
        with contextlib.suppress(TypeError, NotImplementedError):
            return pd.Series(cells, dtype=self.dtype or None)
        return pd.Series(cells)

    def _categories(self) -> Any:
        import pandas as pd

        categories = self.categories or []
        if self.categories_dtype.startswith("interval"):
            ends = [(left, right) for left, right, _ in categories]
            return pd.IntervalIndex.from_tuples(ends, closed=categories[0][2])
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            return pd.Index(categories, dtype=self.categories_dtype)
        return pd.Index(categories)

    def _cells(self, labels: np.ndarray) -> Any:
        if self.width and labels.dtype.kind in "if":
            return [f"{number:0{self.width}.0f}" for number in labels.tolist()]
        match self.holds:
            case "boolean":
                return [bool(("0", "1").index(label_key(label))) for label in labels.tolist()]
            case "integer":
                return self._integers(labels)
            case "floating" | "mixed-integer-float":
                return labels.astype(np.float64)
            case "decimal":
                return [Decimal(f"{Decimal(str(x)):.{self.places}f}") for x in labels.tolist()]
            case "string":
                return [str(label) for label in labels.tolist()]
            case "bytes":
                return [str(label).encode() for label in labels.tolist()]
            case "mixed" if labels.dtype.kind == "U":
                known = self.categories or []
                pairs = zip(find_labels(labels, known), labels.tolist(), strict=True)
                return [known[j] if j >= 0 else label for j, label in pairs]
        if self.dtype not in ("", "object"):
            raise ValueError(f"{self.dtype} holds no such cells")
        return labels

    def _integers(self, labels: np.ndarray) -> list[int]:
        if labels.dtype.kind == "f" and (labels != labels.round()).any():
            raise ValueError("not whole")
        integers = [int(label_key(x) if isinstance(x, str) else x) for x in labels.tolist()]
        limits = self._limits()
        if limits and integers and not limits.min <= min(integers) <= max(integers) <= limits.max:
            raise ValueError("out of range")
        return integers


def _plain(label: Any) -> Any:
    if hasattr(label, "closed"):  # an interval, from `pandas.cut`
        return [_plain(label.left), _plain(label.right), label.closed]
    label = label.item() if isinstance(label, np.generic) else label
    return label if type(label) in (str, int, float, bool) else str(label)


def plain_label(name: Any) -> Any:
    """What `CellType.label` keeps of a column's name."""
    if isinstance(name, tuple):
        return list(map(_plain, name))
    return None if isinstance(name := _plain(name), str) else name


def as_categorical(labels: np.ndarray, dtype: Any) -> Any:
    """A Series with the categories of `dtype`, in their order, and after them any that it lacks."""
    import pandas as pd

    codes, distinct = pd.factorize(labels)
    categories = dtype.categories
    # As a column's cells become text, which for dates is not what `str` gives.
    known = categories.astype(str) if categories.dtype.kind == "M" else list(categories)
    found = np.array(find_labels(distinct.tolist(), known, (*KEYS, code_key)), dtype=np.int64)
    if (new := found < 0).any():
        added = CellType.of(categories.to_series()).cast(distinct[new])
        found[new] = len(categories) + np.arange(new.sum())
        dtype = pd.CategoricalDtype(categories.append(pd.Index(added)), dtype.ordered)
    return pd.Series(pd.Categorical.from_codes(found[codes], dtype=dtype))
