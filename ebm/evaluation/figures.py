"""Pictures of a density, its score and its samples, all in the data's own units."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ebm.data.splits import Splits
from ebm.evaluation.metrics import score_and_laplacian
from ebm.evaluation.summary import LABELS
from ebm.transforms.columns import Column

COLOURS = {
    "ebm": "#d55e00",
    "gmm": "#0072b2",
    "kde": "#009e73",
    "histogram": "#cc79a7",
    "bernoulli_mixture": "#0072b2",
    "independent": "#009e73",
    "truth": "k",
}
DATA_COLOUR = "#8a8f98"
PIXELS, ARROWS, POINTS, MOST_MARGINALS, MOST_PAIRS = 120, 23, 2000, 24, 4
BINS, MOST_PAIRED_BITS = 36, 100

LogProb = Callable[[Tensor], Tensor]


def _panels(count: int, across: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure((across * width, down * height), dpi=90, layout="constrained")
    return figure, [figure.add_subplot(down, across, i + 1) for i in range(count)]


def _style(name: str) -> dict[str, Any]:
    dashed = name == "truth" or name.endswith("_transformed")
    colour = COLOURS[name.removesuffix("_transformed")]
    return {"color": colour, "label": LABELS[name], "linestyle": "--" if dashed else "-"}


def _text(name: object) -> str:
    """Users' names are cut to fit, and a dollar sign must not start a formula."""
    text = str(name)
    return (text if len(text) <= 30 else text[:29] + "…").replace("$", r"\$")


def _span(cells: Tensor, margin: float = 0.12) -> tuple[float, float]:
    low, high = cells[:100_000].quantile(cells.new_tensor([0.002, 0.998])).tolist()
    pad = margin * (high - low) or 0.5
    return low - pad, high + pad


def _grid(splits: Splits, size: int) -> Tensor:
    axes = [torch.linspace(*_span(cells), size, dtype=torch.float64) for cells in splits.train.x.T]
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def _label(panel: Any, columns: Sequence[Column], cells: Tensor, title: str = "") -> None:
    panel.set(xlabel=_text(columns[0].name), xlim=_span(cells[:, 0]), title=title)
    if len(columns) > 1:
        panel.set(ylabel=_text(columns[1].name), ylim=_span(cells[:, 1]))


def has_plain_axes(splits: Splits) -> bool:
    """Whether the density can be drawn: one or two columns whose coordinates are their values."""
    axes = splits.schema.axes
    return len(axes) <= 2 and not any(column.categories or column.atoms for column in axes)


def densities(splits: Splits, log_probs: Mapping[str, LogProb]) -> Figure:
    columns, x = splits.schema.axes, splits.train.x
    if len(columns) == 1:
        figure, (panel,) = _panels(1, 1, 7, 3.5)
        grid = _grid(splits, 600)
        panel.hist(x[:, 0], 60, range=_span(x[:, 0]), density=True, color=DATA_COLOUR, alpha=0.4)
        for name, log_prob in log_probs.items():
            panel.plot(grid, log_prob(grid).exp(), **_style(name))
        _label(panel, columns, x, "Density over the training rows")
        panel.legend()
        return figure
    figure, panels = _panels(len(log_probs), 4, 3.3, 3.2)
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
    figure, (panel,) = _panels(1, 1, 5.5, 5 if len(columns) == 2 else 3.5)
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


def _values(splits: Splits, x: Tensor) -> Tensor:
    return splits.schema.decode(x)[:, splits.schema.modelled]


def _bins(column: Column, cells: Tensor) -> tuple[int, tuple[float, float]]:
    """On a grid, every bin holds the same number of grid points, or the bars would comb."""
    low, high = (column.low, column.high) if column.categories else _span(cells, 0.03)
    if not column.step:
        return BINS, (low, high)
    low, high = column.snap(cells.new_tensor([low, high])).tolist()
    points = round((high - low) / column.step) + 1
    each, start = 1 if column.categories else math.ceil(points / BINS), low - column.step / 2
    bins = math.ceil(points / each)
    return bins, (start, start + bins * each * column.step)


def marginals(splits: Splits, samples: Mapping[str, Tensor]) -> Figure:
    columns, real = splits.schema.axes[:MOST_MARGINALS], _values(splits, splits.train.x)
    drawn = {name: _values(splits, x) for name, x in samples.items()}
    figure, panels = _panels(len(columns), 4, 3.1 if len(columns) > 1 else 7, 2.5)
    for j, (panel, column) in enumerate(zip(panels, columns, strict=True)):
        count = len(column.categories)
        bins, span = _bins(column, real[:, j])
        shape = {"bins": bins, "range": span, "density": True}
        panel.hist(real[:, j], color=DATA_COLOUR, alpha=0.45, label="Training rows", **shape)
        for name, values in drawn.items():
            panel.hist(values[:, j], histtype="step", linewidth=1.4, **shape, **_style(name))
        panel.set(xlabel=_text(column.name), yticks=[])
        if 0 < count <= 12:
            panel.set_xticks(range(count), [_text(level)[:12] for level in column.categories])
            panel.tick_params("x", labelrotation=30 * (count > 3), labelsize=8)
        elif not count:
            panel.locator_params("x", nbins=4, integer=column.kind == "integer")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def scatter(splits: Splits, samples: Mapping[str, Tensor]) -> Figure | None:
    """Rows and samples side by side, for the pairs of numeric columns that are most related."""
    columns, real = splits.schema.axes, _values(splits, splits.train.x[:POINTS])
    numeric = [j for j, column in enumerate(columns) if not column.categories]
    related = real.argsort(0).argsort(0).T.double().corrcoef().abs()
    pairs: list[tuple[int, int]] = []
    for pair in sorted(itertools.combinations(numeric, 2), key=lambda pair: -related[pair]):
        if len(pairs) < MOST_PAIRS and not any(set(pair) & set(other) for other in pairs):
            pairs.append(pair)
    if not pairs:
        return None
    clouds = {"Training rows": (real, DATA_COLOUR)}
    for name, x in samples.items():
        clouds[LABELS[name]] = (_values(splits, x[: max(len(real), 500)]), _style(name)["color"])
    figure, panels = _panels(len(pairs) * len(clouds), len(clouds), 3.1, 3)
    for panel, ((i, j), title) in zip(panels, itertools.product(pairs, clouds), strict=True):
        rows, colour = clouds[title]
        panel.scatter(rows[:, i], rows[:, j], s=4, color=colour, alpha=0.6, linewidths=0)
        _label(panel, [columns[i], columns[j]], real[:, [i, j]], title)
        panel.locator_params(nbins=4)
    return figure


def frequencies(splits: Splits, samples: Mapping[str, Tensor]) -> Figure:
    """Each binary column's mean and each pair's covariance, in samples against rows."""

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x[:, :MOST_PAIRED_BITS].double()
        i, j = torch.triu_indices(x.shape[1], x.shape[1], 1)
        return x.mean(0), torch.atleast_2d(x.T.cov())[i, j]

    figure, panels = _panels(2, 2, 4.4, 4.2)
    titles, real = ("Mean of each column", "Covariance of each pair"), moments(splits.train.x)
    for name, x in reversed(list(samples.items())):
        for panel, seen, drawn in zip(panels, real, moments(x), strict=True):
            panel.scatter(seen, drawn, s=9, linewidths=0, **_style(name))
    for panel, title in zip(panels, titles, strict=True):
        panel.axline((0, 0), slope=1, color=DATA_COLOUR, linewidth=0.8, zorder=0)
        panel.set(title=title, xlabel="in the training rows", ylabel="in samples")
    panels[0].legend()
    return figure


def curves(
    x: Any, panels: Mapping[str, Mapping[str, Any]], xlabel: str, ylabel: str = "", rows: Any = None
) -> Figure:
    """Named curves over x in titled panels. One called "truth" is dashed; `rows` become a rug."""
    figure, axes = _panels(len(panels), 3, 3.7 if len(panels) > 1 else 6, 3)
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        panel.set_prop_cycle(color=[COLOURS[name] for name in ("ebm", "gmm", "kde", "histogram")])
        for name, y in lines.items():
            style = _style(name) if name == "truth" else {"label": name}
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
    figure, (panel,) = _panels(1, 1, 7.5, 3.5)
    steps, values = zip(*history, strict=True)
    panel.plot(steps, values, marker="o", markersize=3, **_style("ebm"))
    for name, value in baselines.items():
        panel.axhline(value, **_style(name))
    panel.set(xlabel="step", ylabel=measure)
    figure.legend(loc="outside right upper")
    return figure
