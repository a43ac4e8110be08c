"""Synthetic rows, likelihood, imputation and wrong cells, on tables of numbers and categories.

    python benchmarks/mixed.py FOLDER JUDGE [--tables adult ...] [--seeds 0 1 2] [--only fidelity]

FOLDER holds NAME.train.csv.gz and NAME.test.csv.gz. JUDGE is a Python file with the functions
detection(test, synthetic), efficacy(test, synthetic, target) and closeness(train, test, synthetic).
`--synthetic` judges another synthesiser's NAME.csv files too. `gaps` needs miceforest, with
lightgbm 4.5.
"""

import argparse
import runpy
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import ebm

TARGETS = {
    "adult": "income",
    "shoppers": "Revenue",
    "default": "default_payment_next_month",
    "taxis": "payment",
}
HIDDEN_SHARE, MOST_GAPPY_ROWS, MOST_SCORED_ROWS = 0.2, 6000, 4000


def judged(judge, train, test, synthetic, target):
    synthetic = pd.DataFrame(synthetic, columns=train.columns)
    return {
        "detection": judge["detection"](test, synthetic),
        "efficacy": judge["efficacy"](test, synthetic, target),
        "closeness": judge["closeness"](train, test, synthetic),
    }


def fidelity(train, test, target, seed, judge):
    start = time.perf_counter()
    model = ebm.DensityEstimator(random_state=seed).fit(train).density_
    fitted = time.perf_counter()
    synthetic = model.sample(len(train), seed=seed)
    speeds = {"fit s": fitted - start, "rows/s": len(train) / (time.perf_counter() - fitted)}
    known = test[test[target].notna()]
    chances = model.probabilities(known, target).iloc[:, 0]
    scores = {"nats": model.log_prob(test).mean()}
    scores["target AUC"] = roc_auc_score(known[target] == chances.name, chances)
    return judged(judge, train, test, synthetic, target) | scores | speeds


def gaps(train, test, target, seed, judge):
    """Errors in standard deviations, and the share of categories that are wrong."""
    import miceforest

    truth = train[:MOST_GAPPY_ROWS]
    hidden = pd.DataFrame(np.random.default_rng(seed).random(truth.shape) < HIDDEN_SHARE)
    hidden = hidden.set_axis(truth.columns, axis=1) & truth.notna()
    numbers = truth.select_dtypes("number").columns
    labels, gappy = truth.columns.difference(numbers), truth.mask(hidden)
    ours, lower, upper = ebm.Imputer(random_state=seed).fit(gappy).density_.impute(gappy)
    found = {}
    typed = gappy.astype(dict.fromkeys(labels, "category"))
    fills = {"ebm": ours}
    # Its usual matching fails on rare categories.
    matching = dict.fromkeys(numbers, "normal") | dict.fromkeys(labels, "fast")
    for name, candidates in (("miceforest", 5), ("miceforest, no matching", 0)):
        kernel = miceforest.ImputationKernel(
            typed, mean_match_strategy=matching, mean_match_candidates=candidates, random_state=seed
        )
        kernel.mice(3)
        fills[name] = kernel.complete_data()
    for name, filled in fills.items():
        errors = ((filled[numbers] - truth[numbers]) / truth[numbers].std()).to_numpy(float)
        wrong = (filled[labels].astype(object) != truth[labels].astype(object)).to_numpy()
        found[f"{name}: numbers"] = np.sqrt(np.mean(errors[hidden[numbers]] ** 2))
        found[f"{name}: categories"] = wrong[hidden[labels]].mean()
    inside = (lower[numbers] <= truth[numbers]) & (truth[numbers] <= upper[numbers])
    return found | {"coverage": inside.to_numpy()[hidden[numbers]].mean()}


def with_swapped_cells(rows, random):
    """Each row with one cell replaced by a different value from another row, and which."""
    swapped, places = rows.copy(), np.full(len(rows), -1)
    while (due := np.flatnonzero(places < 0)).size:
        columns, donors = (
            random.integers(rows.shape[1], size=len(due)),
            random.choice(len(rows), len(due)),
        )
        for j, name in enumerate(rows):
            chosen, new = due[columns == j], rows[name].to_numpy()[donors[columns == j]]
            differs = new != rows[name].to_numpy()[chosen]
            swapped.iloc[chosen[differs], j], places[chosen[differs]] = new[differs], j
    return swapped, places


def cells(train, test, target, seed, judge):
    clean = test.dropna()[:MOST_SCORED_ROWS].reset_index(drop=True)
    swapped, places = with_swapped_cells(clean, np.random.default_rng(seed))
    rows, wrong = pd.concat([clean, swapped]), np.arange(2 * len(clean)) >= len(clean)
    model = ebm.OutlierDetector(random_state=seed).fit(train).density_
    points, numbers = pd.concat([train, rows]), train.select_dtypes("number").columns
    points[numbers] = (points[numbers] - train[numbers].mean()) / train[numbers].std()
    points = pd.get_dummies(points).to_numpy(float)
    neighbours = NearestNeighbors(n_neighbors=5).fit(points[: len(train)])
    return {
        "AUROC": roc_auc_score(wrong, model.outlier_score(rows)),
        "neighbours": roc_auc_score(wrong, neighbours.kneighbors(points[len(train) :])[0].mean(1)),
        "blamed": np.mean(model.blame(swapped).argmax(1) == places),
    }


def main():
    parts = {part.__name__: part for part in (fidelity, gaps, cells)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("judge")
    parser.add_argument("--tables", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--synthetic", type=Path)
    options = parser.parse_args()
    judge = runpy.run_path(options.judge)
    warnings.filterwarnings("ignore", module="miceforest")
    for table in options.tables:
        train, test = (
            pd.read_csv(options.folder / f"{table}.{k}.csv.gz") for k in ("train", "test")
        )
        if options.synthetic:
            theirs = pd.read_csv(options.synthetic / f"{table}.csv")
            print(table, options.synthetic.name, judged(judge, train, test, theirs, TARGETS[table]))
        for name in options.only:
            runs = [parts[name](train, test, TARGETS[table], seed, judge) for seed in options.seeds]
            print(table, name, pd.DataFrame(runs).mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
