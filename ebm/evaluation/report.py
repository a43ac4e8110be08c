"""report.html: one self-contained page, with the verdict first."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib.figure import Figure

from ebm.data.splits import Splits
from ebm.evaluation import figures, summary
from ebm.evaluation.comparison import Comparison

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 70rem;
       margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.35rem; padding: .9rem 1.1rem;
     border-left: .4rem solid #9a6700; background: #fff8e1 }
h1.win { border-color: #1a7f37; background: #e9f7ee }
h1.loss, h1.unknown { border-color: #cf222e; background: #fdecec }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem }
p { color: #4a535e; max-width: 48rem; margin: .3rem 0 .8rem }
img { max-width: 100% }
div, pre { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td { white-space: nowrap }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #d8dee4; text-align: right }
th:first-child, td:first-child { text-align: left }
"""
LIKELIHOOD = (
    "Mean nats a row on test rows, in the data's units, ± one standard error; higher is better. "
    "The lead compares the models row by row, and includes the uncertainty of log Z."
)
QUALITY = (
    "Lower is better. A classifier at 50% cannot tell samples from test rows. Samples much nearer "
    "to the training rows than the test rows are would be copies."
)
CHAINS = (
    "Short chains of each local sampler, judged on their worst coordinate. They mix slowly between "
    "separate modes, which is why samples come by default from walking down the noise ladder."
)


def pictures(splits: Splits, comparison: Comparison) -> dict[str, Figure]:
    """By title. Of the baselines, only the better GMM and the better KDE are drawn."""
    likelihood = comparison.metrics["test_log_likelihood"]
    best = [
        max((name for name in comparison.samples if name.startswith(kind)), key=likelihood.get)
        for kind in ("gmm", "kde")
    ]
    samples = {name: comparison.samples[name] for name in ("ebm", *best)}
    drawn: dict[str, Figure | None] = {}
    if figures.has_plain_axes(splits):
        names = [name for name in ("truth", *samples) if name in comparison.log_probs]
        drawn["Density"] = figures.densities(splits, {n: comparison.log_probs[n] for n in names})
        drawn["Score"] = figures.score_field(splits, comparison.log_probs["ebm"])
    drawn["Samples"] = figures.scatter(splits, samples)
    drawn["Marginals"] = figures.marginals(splits, {n: samples[n] for n in ("ebm", best[0])})
    return {title: figure for title, figure in drawn.items() if figure}


def _table(table: summary.Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f"<div><table>{row(table[0], 'th')}{body}</table></div>"


def _image(title: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": None})
    data = base64.b64encode(png.getvalue()).decode()
    return f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{data}">'


def render(splits: Splits, comparison: Comparison, drawn: Mapping[str, Figure]) -> str:
    metrics = comparison.metrics
    outcome, sentence = summary.verdict(metrics)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>ebm report</title><style>{STYLE}</style>",
        f'<h1 class="{outcome}">{escape(sentence)}</h1>',
        f"<h2>Likelihood</h2><p>{LIKELIHOOD}</p>{_table(summary.likelihood_table(metrics))}",
        f"<p>{escape(summary.log_z_line(metrics))}</p>",
        *(_image(title, figure) for title, figure in drawn.items()),
        f"<h2>Other measures</h2><p>{QUALITY}</p>{_table(summary.quality_table(metrics))}",
        f"<h2>Markov chains</h2><p>{CHAINS}</p>{_table(summary.sampler_table(metrics))}",
        f"<h2>Data</h2><pre>{escape(splits.summary())}</pre></html>",
    ]
    return "\n".join(parts)
