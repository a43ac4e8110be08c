"""Work out from training values what kind of column they come from."""

import math

import torch
from torch import Tensor

from ebm.transforms.columns import Column
from ebm.transforms.robust import FEWEST_POOLED, pooled_quantile, significant

FEW_LEVELS = 12
SIGNIFICANT_DIGITS = 12
ON_GRID_SHARE, GRID_TOLERANCE, STRAY_SHARE = 0.9, 0.06, 0.02
ATOM_ROWS, ATOM_SHARE, MOST_ATOMS = 8, 3e-4, 120
ATOM_CONTRAST, FEWEST_ON_ATOMS = 2.5, 0.005  # to the grid points nearby; a share of all rows


def categorical(name: str, categories: list[str | float | bool]) -> Column:
    kind = "categorical" if len(categories) > 1 else "derived"
    return Column(name, kind, step=1.0, low=0.0, high=len(categories) - 1.0, categories=categories)


def numeric(name: str, values: Tensor, kind: str | None = None, as_menu: bool = True) -> Column:
    """Describe a column from its observed values; `kind` overrides the choice."""
    distinct, counts = values.unique(return_counts=True)
    low, high = float(distinct[0]), float(distinct[-1])
    decimals = _decimals(distinct)
    if high - low <= 1e-14 * abs(high):
        return Column(name, "derived", origin=low, decimals=decimals, tolerance=1e-9 * abs(low))
    if kind == "continuous":
        return Column(name, kind)
    grid = _grid(distinct, counts)
    few = len(distinct) <= FEW_LEVELS and len(values) >= 5 * len(distinct)
    if few and grid:  # a grid that would move one of so few values is no grid
        offsets, slack = (distinct - low) / grid, 10.0**-decimals / grid if decimals else 1e-6
        grid = grid if ((offsets - offsets.round()).abs() <= slack).all() else None
    # A few well-used values off any close grid are a menu (doses, codes) rather than a scale.
    dense = grid is not None and round((high - low) / grid) <= 2 * len(distinct)
    shared = counts >= FEWEST_POOLED
    # A rare value may be listed only if it is a short code, not one person's figure.
    listable = bool((shared | ((distinct == distinct.round()) & (distinct.abs() < 1000))).all())
    menu = listable and (len(distinct) == 2 or not dense)
    if kind is None and as_menu and few and menu:
        return categorical(name, distinct.tolist())
    if kind == "integer":
        grid, decimals = 1.0, 0
    step = grid or (0.0 if decimals is None else 10.0**-decimals)
    origin = float(distinct[counts.argmax()])
    if step and not shared.any():  # any point of the grid will do, so not a row's own
        origin += step * round((float(values.mean()) - origin) / step)
    if decimals is not None:
        printed = round(step, decimals)  # seconds written as minutes are on no decimal grid
        step, origin = (
            printed if abs(printed - step) < step / 200 else step,
            round(origin, decimals),
        )
    atoms = [] if few and step else _atoms(distinct, counts, step)
    # An end that many rows share is where the range stops: no day 32.
    stops_low, stops_high = (bool(shared[end] and (step or atoms)) for end in (0, -1))
    if step:
        stops_low |= _fills_its_end(values - low, step)
        stops_high |= _fills_its_end(high - values, step)
    floor, ceiling = _natural_bounds(low, high, step, len(values))
    return Column(
        name,
        "integer" if decimals == 0 else "rounded" if step else "continuous",
        step,
        origin if step else 0.0,
        decimals,
        low if stops_low else floor,
        high if stops_high else ceiling,
        atoms,
        _atom_width(values, step) if atoms else 0.0,
        is_sharp=bool(atoms) or stops_low or stops_high,
    )


def _decimals(distinct: Tensor) -> int | None:
    """The fewest decimal places that spell every value, unless that takes nearly every digit."""
    largest = float(distinct.abs().max())
    if torch.equal(distinct, distinct.round()) and largest < 2**53:
        return 0
    single = torch.equal(distinct, distinct.float().double())
    digits, precision = (6, 1e-7) if single else (SIGNIFICANT_DIGITS, 1e-15)
    for decimals in range(1, min(digits - math.ceil(math.log10(largest)), 22) + 1):
        if (
            (distinct.round(decimals=decimals) - distinct).abs() <= precision * distinct.abs()
        ).all():
            return decimals
    return None


def _grid(distinct: Tensor, counts: Tensor) -> float | None:
    """The spacing of a grid that holds most rows, found from ties so that units do not matter."""
    ranked = counts.argsort(descending=True, stable=True)
    repeated = ranked[counts[ranked] > 1][1:]  # the commonest value may be an atom off the grid
    rows = int(counts.sum() - counts[ranked[0]])
    if len(repeated) < 2 or counts[repeated].sum() < 0.2 * rows:
        return None
    usual = max(2, int((counts[repeated].cumsum(0) < 0.8 * rows).sum()) + 1)
    common = distinct[torch.cat([ranked[:1], repeated[:usual]])].sort().values
    gaps, anchor = common.diff(), distinct[repeated[0]]
    small = gaps.sort().values[len(gaps) // 10]
    rough = float(gaps[(gaps / small - 1).abs() < 0.1].mean())
    for divisor in range(1, 11):
        # A single gap may be off by the last printed digit, so the whole span sets the step.
        step = rough / divisor
        step = float(gaps.sum() / (gaps / step).round().sum())
        offsets = (distinct[ranked[1:]] - anchor) / step
        on_grid = (offsets - offsets.round()).abs() < GRID_TOLERANCE
        # A value that many rows share is no stray: snapping would turn it into another.
        strays = counts[ranked[1:]][~on_grid]
        holds = strays.sum() <= (1 - ON_GRID_SHARE) * rows and (strays <= STRAY_SHARE * rows).all()
        # Some grid runs through any few heaps, so with only a few, most values must be on it.
        if holds and (on_grid.sum() >= FEW_LEVELS or on_grid.double().mean() > 0.5):
            return step
    return None


def _atoms(distinct: Tensor, counts: Tensor, step: float) -> list[float]:
    """Values that are far commoner than the points of the grid around them."""
    rows = int(counts.sum())
    heaped = counts >= max(ATOM_SHARE * rows, ATOM_ROWS)
    if step and heaped.any():
        near = distinct[heaped, None] + step * torch.tensor([-5, -4, -3, -2, -1, 1, 2, 3, 4, 5])
        found = torch.searchsorted(distinct, near - step / 4).clamp(max=len(distinct) - 1)
        neighbours = (counts[found] * ((distinct[found] - near).abs() < step / 4)).double()
        inside = (near > distinct[0] - step / 2) & (near < distinct[-1] + step / 2)
        usual = neighbours.masked_fill(~inside, math.nan).nanquantile(0.7, dim=1).nan_to_num()
        heaped[heaped.clone()] = counts[heaped] > ATOM_CONTRAST * usual + 4 * (usual + 1).sqrt()
    chosen = counts.masked_fill(~heaped, 0).topk(min(MOST_ATOMS, int(heaped.sum()))).indices
    return (
        sorted(distinct[chosen].tolist()) if counts[chosen].sum() >= FEWEST_ON_ATOMS * rows else []
    )


def _fills_its_end(distances: Tensor, step: float) -> bool:
    """Whether a short grid, such as the days of a year, is as full at this end as anywhere."""
    span = float(distances.max())
    near, behind = (int((distances <= share * span).sum()) for share in (0.05, 0.1))
    is_full = near >= max(2 * FEWEST_POOLED, len(distances) / 30)
    return span < 1000 * step and is_full and near >= behind / 3  # not the foot of a steep slope


def _atom_width(values: Tensor, step: float) -> float:
    distinct = values.unique()
    spread = float(pooled_quantile(distinct, 0.75) - pooled_quantile(distinct, 0.25))
    return max(step, significant((spread or float(distinct.std())) / 4, 2))


def _natural_bounds(low: float, high: float, step: float, rows: int) -> tuple[float, float]:
    """Zero, and 1 or 100 for shares, where enough values keep within them."""
    if rows < 20:
        return -math.inf, math.inf
    if low >= 0:
        # A positive column stays positive. A power of ten says little about its least value.
        floor = low and min(10.0 ** math.floor(math.log10(low)), step or math.inf)
        floor = step if step and low >= step else floor
        top = next((top for top in (1.0, 100.0) if 0.98 * top <= high <= top), math.inf)
        return floor, top
    return -math.inf, 0.0 if high <= 0 else math.inf
