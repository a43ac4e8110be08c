"""The tutorial's code runs, with its assertions. Run as a script, it draws the figures in docs/."""

import contextlib
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
TEXT = (DOCS / "tutorial.md").read_text(encoding="utf-8")


def run_in(folder):
    with contextlib.chdir(folder):
        exec("\n".join(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)), {})


def test_the_tutorial_runs_and_draws_every_figure_that_it_shows(tmp_path):
    run_in(tmp_path)
    shown = set(re.findall(r"!\[.*\]\((.*)\)", TEXT))
    assert shown == {path.name for path in tmp_path.iterdir()}
    assert all((DOCS / name).is_file() for name in shown)


if __name__ == "__main__":
    run_in(DOCS)
