"""report.html: one self-contained page, with the verdict first."""

import base64
import io
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from ebm.evaluation import summary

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


def _table(table: summary.Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f"<div><table>{row(table[0], 'th')}{body}</table></div>"


def _part(title: str, part: str | summary.Table | Figure) -> str:
    if isinstance(part, Figure):
        part.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
        data = base64.b64encode(png.getvalue()).decode()
        return f'<img alt="{escape(title)}" src="data:image/png;base64,{data}">'
    return f"<p>{escape(part)}</p>" if isinstance(part, str) else _table(part)


def page(verdict: tuple[str, str], sections: Sequence[tuple], data: str) -> str:
    """A section is a title, and then paragraphs, tables and figures."""
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>ebm report</title><style>{STYLE}</style>",
        f'<h1 class="{verdict[0]}">{escape(verdict[1])}</h1>',
    ]
    for title, *parts in sections:
        lines += [f"<h2>{escape(title)}</h2>", *(_part(title, part) for part in parts)]
    return "\n".join([*lines, f"<h2>Data</h2><pre>{escape(data)}</pre></html>"])
