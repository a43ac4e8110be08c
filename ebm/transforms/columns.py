"""One column of a table, and how its values become a continuous coordinate.

A density cannot hold a tie. So each recorded value owns a cell on a continuous axis: a rounded
value the interval that rounds to it, a category a unit interval, and an atom (a cap, a heap of
zeros) a gap opened in the axis for it. Training places each value at random in its cell.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ebm.transforms.schema import Schema

UNSEEN = -1.0  # the code of a category that training never met


@dataclass(frozen=True)
class Part:
    """⌊(Σ slope · column) / divisor⌋ mod modulus, where a zero skips that step."""

    terms: dict[str, float]  # the column that this is a part of comes first
    decimals: int | None
    divisor: float = 0.0
    modulus: float = 0.0

    def of(self, values: Tensor, schema: "Schema") -> Tensor:
        cells = values[:, [schema.names.index(name) for name in self.terms]]
        cells = cells @ cells.new_tensor([*self.terms.values()])
        cells = (cells / self.divisor).floor() if self.divisor else cells
        cells = cells % self.modulus if self.modulus else cells
        return cells if self.decimals is None else cells.round(decimals=self.decimals) + 0.0


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # continuous, rounded, integer, categorical, or derived (constants among them)
    step: float = 0.0  # spacing of the grid of valid values; zero if there is none
    origin: float = 0.0  # a point of that grid
    decimals: int | None = None
    low: float = -math.inf
    high: float = math.inf
    atoms: list[float] = field(default_factory=list)  # ascending
    atom_width: float = 0.0
    categories: list[str | float | bool] = field(
        default_factory=list
    )  # a value is an index into these
    # A derived column is `origin` plus these multiples of other columns, to within `tolerance`.
    formula: dict[str, float] = field(default_factory=dict)
    tolerance: float = 0.0
    # Format 1 fills only this middle share of an atom's cell; the rest catches what blurs out.
    atom_fill: float = 1.0
    is_sharp: bool = False  # has heaps or hard ends, which only a map through its ranks can keep
    is_split: bool = False  # derived from parts that were taken from it, such as its weekday
    part: Part | None = None  # set for such a part
    ties: list[int] = field(default_factory=list)  # variables that this one often equals

    @property
    def is_text(self) -> bool:
        return any(isinstance(category, str | bool) for category in self.categories)

    def numbers(self, values: Tensor) -> Tensor:
        """The numbers that values stand for, which for a category of numbers are not its index."""
        if not self.categories or self.is_text:
            return values
        table = values.new_tensor([*self.categories, math.nan])
        return table[values.nan_to_num(UNSEEN).long()]

    def at_atom(self, values: Tensor) -> Tensor:
        return torch.isin(values, values.new_tensor(self.atoms))

    def encode(self, values: Tensor, position: Tensor | float) -> Tensor:
        """The point at `position`, in (−½, ½), of each value's cell."""
        if self.atoms:
            position = position * (1 - (1 - self.atom_fill) * self.at_atom(values).double())
        x = values + self.step * position
        if not self.atoms:
            return x
        atoms, cells = values.new_tensor(self.atoms), values.detach().contiguous()
        passed = torch.searchsorted(atoms, cells) + torch.searchsorted(atoms, cells, right=True)
        gaps = (passed - len(atoms)) / 2 + self.at_atom(values).double() * position
        return x + (self.atom_width - self.step) * gaps

    def log_stretch(self, values: Tensor) -> Tensor:
        """What turns a density on the axis into the column's own: at an atom, a probability."""
        width = self.atom_width * self.atom_fill
        stretch = math.log(width / (self.step or 1.0)) if self.atoms else 0.0
        return self.at_atom(values).double() * stretch

    def decode(self, x: Tensor, valid: bool = True) -> Tensor:
        """The value whose cell holds x. Unless `valid`, it is left between grid points."""
        if not self.atoms:
            return self.snap(x) if valid else x.clamp(self.low, self.high)
        atoms, gap = x.new_tensor(self.atoms), self.atom_width - self.step
        centres = self.encode(atoms, 0.0)
        nearest = torch.searchsorted((centres[1:] + centres[:-1]) / 2, x.detach().contiguous())
        offset = x - centres[nearest]
        values = atoms[nearest] + offset - offset.clamp(-gap / 2, gap / 2)
        values = self.snap(values) if valid else values.clamp(self.low, self.high)
        return torch.where(offset.abs() <= self.atom_width / 2, atoms[nearest], values)

    def snap(self, values: Tensor) -> Tensor:
        """The nearest valid value."""
        if self.step:
            values = self.origin + ((values - self.origin) / self.step).round() * self.step
        if self.decimals is not None:
            values = values.round(decimals=self.decimals)
        if not self.formula:  # a bound must not break a formula
            values = values.clamp(self.low, self.high)
        return values + 0.0  # no negative zero

    def settled(self, values: Tensor) -> Tensor:
        """The same, but an atom stays where it is, on the grid or not."""
        return torch.where(self.at_atom(values), values, self.snap(values))

    def allows(self, values: Tensor) -> Tensor:
        whole = values == values.round() if self.kind == "integer" else True
        return (self.is_split | ((values >= self.low) & (values <= self.high))) & whole

    def describe(self) -> str:
        if self.kind == "derived":
            return f"computed from {', '.join(self.formula)}" if self.formula else "constant"
        if self.kind == "categorical":
            return "binary" if len(self.categories) == 2 else f"{len(self.categories)} categories"
        parts = [f"rounded to {self.step:.3g}" if self.kind == "rounded" else self.kind]
        positive = 0 < self.low <= self.step or (self.low > 0 and not self.step and not self.atoms)
        if math.isfinite(self.low):
            parts.append("positive" if positive else f"at least {self.low:.6g}")
        if math.isfinite(self.high):
            parts.append(f"at most {self.high:.6g}")
        if len(self.atoms) > 3:
            return ", ".join([*parts, f"with {len(self.atoms)} heaps"])
        return ", ".join(parts + [f"heaped at {atom:.6g}" for atom in self.atoms])
