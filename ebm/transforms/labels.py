"""Matching the names of columns and categories, however they are spelt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ebm.errors import EBMError

Key = Callable[[Any], Hashable]


def cased_key(label: object) -> str:
    """The same for labels that differ only in spacing and Unicode form."""
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").split())


def label_key(label: object) -> str:
    """Names and categories match whatever their letter case, spacing and Unicode form."""
    text = cased_key(label).casefold()
    # One empty cell is enough for pandas to turn the code 7 into 7.0, or True into 1.
    return {"true": "1", "false": "0"}.get(text) or re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def code_key(label: object) -> Hashable:
    """The same for a code and the number that pandas or a spreadsheet makes of it."""
    text = label_key(label)
    if re.fullmatch(r"-?\d+", text) and not isinstance(label, float):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return text


KEYS: tuple[Key, ...] = (str, cased_key, label_key)


def find_labels(
    wanted: Iterable[Any], known: Sequence[Any], keys: Sequence[Key] = KEYS
) -> list[int]:
    """The position of each label in `known`, or −1, by the strictest key that singles one out."""
    labels = list(wanted)
    found = [-1] * len(labels)
    for key in keys:
        if -1 not in found:
            break
        keyed = list(map(key, known))
        counts = Counter(keyed)
        index = {each: j for j, each in enumerate(keyed) if counts[each] == 1}
        pairs = zip(found, labels, strict=True)
        found = [j if j >= 0 else index.get(key(label), -1) for j, label in pairs]
    return found


def check_distinct(names: Iterable[object]) -> None:
    if repeated := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise EBMError(f"There is more than one column named {repeated[0]!r}; rename or drop one.")


def find_columns(wanted: Sequence[Any], present: Sequence[object]) -> list[int]:
    """The position of each wanted name; an exact match wins over a loose one."""
    asked = set(map(str, wanted))
    check_distinct(name for name in present if str(name) in asked)
    found = find_labels(wanted, present)
    uses = Counter(found)
    absent = [
        repr(name)
        for name, j in zip(wanted, found, strict=True)
        # Asked for both x and X, a lone x must not stand in for the other.
        if j < 0 or (uses[j] > 1 and str(present[j]) != str(name))
    ]
    if absent:
        raise EBMError(
            f"No column named {', '.join(absent)}. The columns are: {', '.join(map(str, present))}."
        )
    return found
