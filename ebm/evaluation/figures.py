"""Pictures of a density, its score and its samples, all in the data's own units."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from ebm.data.splits import Splits
from ebm.evaluation import fidelity
from ebm.evaluation.metrics import score_and_laplacian
from ebm.evaluation.summary import LABELS
from ebm.transforms.columns import Column

COLOURS = {
    "ebm": "#d55e00",
    "gmm": "#0072b2",
    "kde": "#009e73",
    "histogram": "#cc79a7",
    "binned": "#e69f00",
    "bernoulli_mixture": "#0072b2",
    "independent": "#009e73",
    "truth": "k",
}
DATA_COLOUR = "#8a8f98"
PIXELS, ARROWS, POINTS, MOST_MARGINALS, MOST_PAIRS = 120, 23, 2000, 24, 4
BINS, MOST_PAIRED_BITS, MOST_CATEGORIES = 36, 100, 12

LogProb = Callable[[Tensor], Tensor]


def panel_grid(count: int, across: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure((across * width, down * height), dpi=90, layout="constrained")
    return figure, [figure.add_subplot(down, across, i + 1) for i in range(count)]


def style_of(name: str) -> dict[str, Any]:
    dashed = name == "truth" or name.endswith("_transformed")
    colour = COLOURS[name.removesuffix("_transformed")]
    return {"color": colour, "label": LABELS[name], "linestyle": "--" if dashed else "-"}


def plain_text(name: object) -> str:
    """Users' names are cut to fit, and a dollar sign must not start a formula."""
    text = str(name)
    return (text if len(text) <= 30 else text[:29] + "…").replace("$", r"\$")


def _span(cells: Tensor, margin: float = 0.12) -> tuple[float, float]:
    low, high = cells[:100_000].nanquantile(cells.new_tensor([0.002, 0.998])).tolist()
    pad = margin * (high - low) or 0.5
    return low - pad, high + pad


def _grid(splits: Splits, size: int) -> Tensor:
    axes = [torch.linspace(*_span(cells), size, dtype=torch.float64) for cells in splits.train.x.T]
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def _label(panel: Any, columns: Sequence[Column], cells: Tensor, title: str = "") -> None:
    panel.set(xlabel=plain_text(columns[0].name), xlim=_span(cells[:, 0]), title=title)
    if len(columns) > 1:
        panel.set(ylabel=plain_text(columns[1].name), ylim=_span(cells[:, 1]))


def has_plain_axes(splits: Splits) -> bool:
    """Whether the density can be drawn: one or two columns whose coordinates are their values."""
    axes = splits.schema.axes
    plain = not any(column.categories or column.atoms or column.part for column in axes)
    return plain and len(axes) <= 2 and not splits.schema.discrete


def densities(splits: Splits, log_probs: Mapping[str, LogProb]) -> Figure:
    columns, x = splits.schema.axes, splits.train.x
    if len(columns) == 1:
        figure, (panel,) = panel_grid(1, 1, 7, 3.5)
        grid = _grid(splits, 600)
        panel.hist(x[:, 0], 60, range=_span(x[:, 0]), density=True, color=DATA_COLOUR, alpha=0.4)
        for name, log_prob in log_probs.items():
            panel.plot(grid, log_prob(grid).exp(), **style_of(name))
        _label(panel, columns, x, "Density over the training rows")
        panel.legend()
        return figure
    figure, panels = panel_grid(len(log_probs), 4, 3.3, 3.2)
    grid = _grid(splits, PIXELS)
    images = {name: each(grid).exp().view(PIXELS, PIXELS).T for name, each in log_probs.items()}
    brightest = float(torch.stack([image.max() for image in images.values()]).median())
    extent = (*_span(x[:, 0]), *_span(x[:, 1]))
    for panel, (name, image) in zip(panels, images.items(), strict=True):
        shown = panel.imshow(image, "magma", None, aspect="auto", origin="lower", extent=extent)
        shown.set_clim(0, brightest)
        _label(panel, columns, x, LABELS[name])
    figure.colorbar(shown, ax=panels, label="density")
    return figure


def score_field(splits: Splits, log_prob: LogProb) -> Figure:
    columns, x = splits.schema.axes, splits.train.x
    figure, (panel,) = panel_grid(1, 1, 5.5, 5 if len(columns) == 2 else 3.5)
    grid, spread = _grid(splits, ARROWS if len(columns) == 2 else 300), x.std(0)
    score = score_and_laplacian(log_prob, grid, spread / 100)[0]
    if len(columns) == 1:
        panel.axhline(0, color=DATA_COLOUR)
        panel.plot(grid, score, color=COLOURS["ebm"])
        _label(panel, columns, x, "Score: d log p / dx")
        return figure
    # Far from the data the score is huge, so arrows show its direction alone.
    arrows = torch.nn.functional.normalize(score * spread) * (grid[-1] - grid[0]) / (1.3 * ARROWS)
    panel.scatter(*x[:POINTS].T, s=3, color=DATA_COLOUR, linewidths=0)
    panel.quiver(*grid.T, *arrows.T, color=COLOURS["ebm"], angles="xy", scale_units="xy", scale=1)
    _label(panel, columns, x, "Direction of the score ∇ log p")
    return figure


def _varying(splits: Splits) -> list[int]:
    return [j for j, c in enumerate(splits.schema.columns) if c.kind != "derived" or c.is_split]


def _clock(panel: Any, kind: str | None, axis: str = "x") -> None:
    """Label seconds as dates, or as hours."""

    def tick(seconds: float, _: int) -> str:
        if kind in ("date", "datetime"):
            return str(np.datetime64(int(seconds), "s").astype("datetime64[D]"))
        return f"{seconds / 3600:.3g} h"

    if kind:
        getattr(panel, f"{axis}axis").set_major_formatter(tick)
        panel.locator_params(axis, nbins=2)


def _bins(column: Column, cells: Tensor) -> tuple[int, tuple[float, float]]:
    """On a grid, every bin holds the same number of grid points, or the bars would comb."""
    low, high = _span(cells, 0.03)
    if not column.step:
        return BINS, (low, high)
    low, high = column.snap(cells.new_tensor([low, high])).tolist()
    points = round((high - low) / column.step) + 1
    each, start = math.ceil(points / BINS), low - column.step / 2
    bins = math.ceil(points / each)
    return bins, (start, start + bins * each * column.step)


def marginals(splits: Splits, samples: Mapping[str, Tensor]) -> Figure:
    schema, shown = splits.schema, _varying(splits)[:MOST_MARGINALS]
    figure, panels = panel_grid(len(shown), 4, 3.1 if len(shown) > 1 else 7, 2.5)
    for panel, j in zip(panels, shown, strict=True):
        column, real = schema.columns[j], splits.train.values[:, j]
        real, drawn = real[real.isfinite()], {name: rows[:, j] for name, rows in samples.items()}
        if column.categories:  # commonest first, and the rare ones together
            places = real.long().bincount(minlength=len(column.categories)).argsort(descending=True)
            ranks = places.argsort().clamp(max=MOST_CATEGORIES)
            real, drawn = ranks[real.long()], {n: ranks[cells.long()] for n, cells in drawn.items()}
            names = [
                plain_text(column.categories[k])[:18] for k in places[:MOST_CATEGORIES].tolist()
            ]
            names += ["others"] if len(places) > MOST_CATEGORIES else []
            bins, span = len(names), (-0.5, len(names) - 0.5)
            panel.set_xticks(range(bins), names, rotation=90 if bins > 3 else 0, fontsize=8)
        else:
            bins, span = _bins(column, real)
            panel.locator_params("x", nbins=4, integer=column.kind == "integer")
            _clock(panel, schema.temporal(j))
        shape = {"bins": bins, "range": span, "density": True}
        panel.hist(real.numpy(), color=DATA_COLOUR, alpha=0.45, label="Training rows", **shape)
        for name, cells in drawn.items():
            panel.hist(cells.numpy(), histtype="step", linewidth=1.4, **shape, **style_of(name))
        panel.set(xlabel=plain_text(column.name), yticks=[])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _most_related(related: Mapping[tuple[int, int], float], count: int) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for pair in sorted(related, key=lambda pair: -related[pair]):
        if len(pairs) < count and not any(set(pair) & set(other) for other in pairs):
            pairs.append(pair)
    return pairs


def scatter(splits: Splits, samples: Mapping[str, Tensor]) -> Figure | None:
    """Rows and samples side by side, for the pairs of numeric columns that are most related."""
    schema, real = splits.schema, splits.train.values[:POINTS]
    codes = fidelity.categorical(schema, real)
    numeric = [j for j in _varying(splits) if not schema.columns[j].categories and j not in codes]
    related = torch.atleast_2d(real.argsort(0).argsort(0).T.double().corrcoef()).abs().tolist()
    pairs = _most_related(
        {(i, j): related[i][j] for i, j in itertools.combinations(numeric, 2)}, MOST_PAIRS
    )
    if not pairs:
        return None
    clouds = {"Training rows": (real, DATA_COLOUR)}
    for name, rows in samples.items():
        clouds[LABELS[name]] = (rows[: max(len(real), 500)], style_of(name)["color"])
    figure, panels = panel_grid(len(pairs) * len(clouds), len(clouds), 3.1, 3)
    for panel, ((i, j), title) in zip(panels, itertools.product(pairs, clouds), strict=True):
        rows, colour = clouds[title]
        panel.scatter(rows[:, i], rows[:, j], s=4, color=colour, alpha=0.6, linewidths=0)
        _label(panel, [schema.columns[i], schema.columns[j]], real[:, [i, j]], title)
        panel.locator_params(nbins=4)
        _clock(panel, schema.temporal(i))
        _clock(panel, schema.temporal(j), "y")
    return figure


def category_pairs(splits: Splits, samples: Tensor) -> Figure | None:
    """How often the commonest values of two columns meet, for the pairs that are most related."""
    schema, real, common = splits.schema, splits.train.values[: 10 * POINTS], {}
    for j in fidelity.categorical(schema, real):
        values, counts = real[:, j][real[:, j].isfinite()].unique(return_counts=True)
        common[j] = values[counts.argsort(descending=True)[:MOST_CATEGORIES]].sort().values

    def shares(rows: Tensor, i: int, j: int) -> Tensor:
        first, second = ((rows[:, k, None] == common[k]).double() for k in (i, j))
        return first.T @ second / len(rows)

    def information(table: Tensor) -> float:
        table = table / table.sum()
        return float(table.xlogy(table / table.sum(0) / table.sum(1, keepdim=True)).nansum())

    related = {pair: information(shares(real, *pair)) for pair in itertools.combinations(common, 2)}
    if not (pairs := _most_related(related, 3)):
        return None
    figure, panels = panel_grid(2 * len(pairs), 2, 5.6, 4.2)
    sets = {"Training rows": real, "EBM": samples}
    for panel, ((i, j), title) in zip(panels, itertools.product(pairs, sets), strict=True):
        table = shares(sets[title], i, j).numpy()
        scale = LogNorm(1 / POINTS / 2, float(shares(real, i, j).max()))
        image = panel.imshow(np.where(table > 0, table, np.nan), "Blues", scale, aspect="auto")
        down, across = (
            [plain_text(fidelity.label(schema, k, v))[:24] for v in common[k].tolist()]
            for k in (i, j)
        )
        panel.set_yticks(range(len(down)), down, fontsize=8)
        panel.set_xticks(range(len(across)), across, rotation=40, ha="right", fontsize=8)
        panel.set(
            title=title, xlabel=plain_text(schema.names[j]), ylabel=plain_text(schema.names[i])
        )
        if title == "EBM":
            figure.colorbar(image, label="share of rows")
    return figure


def frequencies(splits: Splits, samples: Mapping[str, Tensor]) -> Figure:
    """Each binary column's mean and each pair's covariance, in samples against rows."""

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x[:, :MOST_PAIRED_BITS].double()
        i, j = torch.triu_indices(x.shape[1], x.shape[1], 1)
        return x.mean(0), torch.atleast_2d(x.T.cov())[i, j]

    figure, panels = panel_grid(2, 2, 4.4, 4.2)
    titles, real = ("Mean of each column", "Covariance of each pair"), moments(splits.train.x)
    for name, x in reversed(list(samples.items())):
        for panel, seen, drawn in zip(panels, real, moments(splits.schema.encode(x)), strict=True):
            panel.scatter(seen, drawn, s=9, linewidths=0, **style_of(name))
    for panel, title in zip(panels, titles, strict=True):
        panel.axline((0, 0), slope=1, color=DATA_COLOUR, linewidth=0.8, zorder=0)
        panel.set(title=title, xlabel="in the training rows", ylabel="in samples")
    panels[0].legend()
    return figure


def curves(
    x: Any, panels: Mapping[str, Mapping[str, Any]], xlabel: str, ylabel: str = "", rows: Any = None
) -> Figure:
    """Named curves over x in titled panels. One called "truth" is dashed; `rows` become a rug."""
    figure, axes = panel_grid(len(panels), 3, 3.7 if len(panels) > 1 else 6, 3)
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        panel.set_prop_cycle(color=[COLOURS[name] for name in ("ebm", "gmm", "kde", "histogram")])
        for name, y in lines.items():
            style = style_of(name) if name == "truth" else {"label": name}
            panel.plot(x, y, marker="o" if len(x) < 20 else None, **style)
        if rows is not None:
            panel.plot(rows, 0 * rows, "|", color=DATA_COLOUR)
        panel.set(title=title, xlabel=xlabel, ylabel=ylabel)
        panel.legend(fontsize=8)
    return figure


def learning_curve(
    history: Sequence[Sequence[float]],
    baselines: Mapping[str, float],
    measure: str = "validation log-likelihood",
) -> Figure:
    figure, (panel,) = panel_grid(1, 1, 7.5, 3.5)
    steps, values = zip(*history, strict=True)
    panel.plot(steps, values, marker="o", markersize=3, **style_of("ebm"))
    for name, value in baselines.items():
        panel.axhline(value, **style_of(name))
    panel.set(xlabel="step", ylabel=measure)
    figure.legend(loc="outside right upper")
    return figure
