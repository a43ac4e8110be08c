"""Seconds to fit a mixed table, and rows sampled a second, beside TabularARGN.

    python benchmarks/synthesis.py TABLE.csv RIVAL_PYTHON

RIVAL_PYTHON is the interpreter of an environment that has mostlyai-engine, which needs a torch of
its own. Each model runs at its defaults, in a fresh process, with its imports outside the clock.
"""

import subprocess
import sys
import tempfile
import time

import pandas as pd


def ours():
    import ebm.training.fit

    return ebm.DensityEstimator(random_state=0)


def theirs():
    from mostlyai.engine import TabularARGN

    return TabularARGN(random_state=0, verbose=0, workspace_dir=FOLDER)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    table, other = sys.argv[1:]
    makers = {"ebm": ours, "TabularARGN": theirs}
    if other not in makers:
        for python, name in zip((sys.executable, other), makers, strict=True):
            subprocess.run([python, __file__, table, name], check=True)
        sys.exit()
    with tempfile.TemporaryDirectory() as FOLDER:
        rows, model, start = pd.read_csv(table), makers[other](), time.perf_counter()
        model.fit(rows)
        fitted = time.perf_counter()
        model.sample(len(rows))
        rate = len(rows) / (time.perf_counter() - fitted)
    print(f"{other}: fit {fitted - start:.1f} s, {rate:.0f} rows a second")
