"""How well predictions describe their outcomes, in numbers and in pictures."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ebm.evaluation.figures import panel_grid, plain_text, style_of
from ebm.tensors import uniform_like

NOMINAL = torch.linspace(0, 1, 21, dtype=torch.float64)
RELIABILITY_BINS, MOST_BARS = 10, 8


def crps(samples: Tensor, outcomes: Tensor) -> Tensor:
    """E|Y − y| − ½E|Y − Y′|, without bias, from samples (rows, n, k) and outcomes (rows, k)."""
    n = samples.shape[1]
    ranks = (2 * torch.arange(n) - n + 1).to(samples)[:, None]
    spread = (samples.sort(1).values * ranks).sum(1) / (n * (n - 1))
    return (samples - outcomes[:, None]).abs().mean(1) - spread


def rank_shares(samples: Tensor, outcomes: Tensor, generator: torch.Generator) -> Tensor:
    """Where each outcome falls among its samples. It is uniform if they are calibrated.

    Ties are broken at random, or a rounded target would seem to be covered too often.
    """
    below, tied = (samples < outcomes[:, None]).sum(1), (samples == outcomes[:, None]).sum(1)
    return (below + uniform_like(outcomes, generator) * (tied + 1)) / (samples.shape[1] + 1)


def coverage(shares: Tensor, nominal: float) -> float:
    """Of central intervals, from `rank_shares`."""
    return float(((shares - 0.5).abs() <= nominal / 2).double().mean())


def _against_diagonal(
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], xlabel: str, ylabel: str
) -> Figure:
    figure, (panel,) = panel_grid(1, 1, 6.0, 4.2)
    panel.plot([0, 1], [0, 1], color="k", linewidth=0.8, linestyle=":", label="Calibrated")
    for name, curve in curves.items():
        panel.plot(*curve, marker="o", markersize=3, **style_of(name))
    panel.set(xlabel=xlabel, ylabel=ylabel, aspect="equal")
    figure.legend(loc="outside right upper")
    return figure


def interval_figure(shares: Mapping[str, Tensor]) -> Figure:
    nominal = NOMINAL.tolist()
    curves = {name: (nominal, [coverage(s, c) for c in nominal]) for name, s in shares.items()}
    return _against_diagonal(curves, "central interval", "share of outcomes within it")


def reliability_figure(chances: Mapping[str, Tensor], codes: Tensor) -> Figure:
    """Rows are grouped by the probability of their likeliest category."""
    curves = {}
    for name, each in chances.items():
        confidence, guesses = each.max(1)
        right = (guesses == codes).double()
        groups = confidence.argsort().chunk(min(RELIABILITY_BINS, len(codes) // 20 + 1))
        curves[name] = (
            [float(confidence[group].mean()) for group in groups],
            [float(right[group].mean()) for group in groups],
        )
    return _against_diagonal(curves, "probability of the likeliest category", "share that is right")


def _with_legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def density_figure(
    grids: Tensor, densities: Mapping[str, Tensor], outcomes: Tensor, target: str
) -> Figure:
    """A panel for each row of `grids` and `densities`, both (rows, points)."""
    figure, panels = panel_grid(len(grids), 3, 3.6, 2.6)
    for row, panel in enumerate(panels):
        for name, each in densities.items():
            panel.plot(grids[row], each[row], **style_of(name))
        panel.axvline(float(outcomes[row]), color="k", label="Outcome")
        panel.set(xlabel=plain_text(target), yticks=[])
        panel.set_ylim(bottom=0)
    return _with_legend(figure)


def cloud_figure(samples: Mapping[str, Tensor], outcomes: Tensor, targets: Sequence[str]) -> Figure:
    """A panel for each row, of its samples of the first two targets."""
    figure, panels = panel_grid(len(outcomes), 3, 3.6, 3.2)
    for row, panel in enumerate(panels):
        for name, each in reversed(list(samples.items())):
            panel.plot(
                *each[row].T[:2], marker=".", markersize=3, **style_of(name) | {"linestyle": ""}
            )
        panel.plot(*outcomes[row, :2], "k*", markersize=12, label="Outcome")
        panel.set(xlabel=plain_text(targets[0]), ylabel=plain_text(targets[1]))
    return _with_legend(figure)


def chances_figure(chances: Tensor, codes: Tensor, categories: Sequence[object]) -> Figure:
    """A panel for each row, of its likeliest categories."""
    figure, panels = panel_grid(len(codes), 3, 3.6, 2.2)
    for panel, row, code in zip(panels, chances, codes.tolist(), strict=True):
        top = row.topk(min(MOST_BARS, len(row))).indices.flip(0).tolist()
        labels = [plain_text(categories[j]) for j in top]
        panel.barh(
            range(len(top)), row[top].tolist(), tick_label=labels, color=style_of("ebm")["color"]
        )
        panel.set(xlim=(0, 1), title=f"Outcome: {plain_text(categories[code])}")
    return figure
