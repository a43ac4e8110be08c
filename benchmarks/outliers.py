"""AUROC of the outlier detector beside nearest neighbours, KDE, GMM and isolation forest.

    python benchmarks/outliers.py FOLDER [--splits 7 8 9] [--contamination 0.02]

FOLDER holds NAME.npz files with the arrays `X` and `y` (1 = outlier). Each model is fitted on a
random half of the normal rows, and tested on the rest and on the outliers. `--contamination`
moves up to half of the outliers into the training rows, to make up that share of them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import ebm


def rival_scores(train, test, seed):
    scaler = StandardScaler().fit(train)
    train, test = scaler.transform(train), scaler.transform(test)
    return {
        "5-NN": NearestNeighbors(n_neighbors=5).fit(train).kneighbors(test)[0].mean(1),
        "KDE": -ebm.baselines.KDE(random_state=seed).fit(train).score_samples(test),
        "GMM": -ebm.baselines.GMM(random_state=seed).fit(train).score_samples(test),
        "forest": -IsolationForest(random_state=seed).fit(train).score_samples(test),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", nargs="+", type=int, default=[7, 8, 9])
    parser.add_argument("--contamination", type=float, default=0.0)
    options, results = parser.parse_args(), []
    for path in sorted(options.folder.glob("*.npz")):
        x, y = (np.load(path)[key] for key in ("X", "y"))
        for seed in options.splits:
            random = np.random.default_rng(seed)
            normal, strange = (random.permutation(np.flatnonzero(y == k)) for k in (0, 1))
            train = normal[: len(normal) // 2]
            left_in = min(round(options.contamination * len(train)), len(strange) // 2)
            train = np.concatenate([train, strange[:left_in]])
            test = np.setdiff1d(np.arange(len(y)), train)
            start = time.perf_counter()
            detector = ebm.OutlierDetector(random_state=seed).fit(x[train])
            seconds = time.perf_counter() - start
            scores = {
                "ebm": -detector.score_samples(x[test]),
                **rival_scores(x[train], x[test], seed),
            }
            alarms = 100 * np.mean(-scores["ebm"][y[test] == 0] < detector.offset_)
            aurocs = {name: 100 * roc_auc_score(y[test], each) for name, each in scores.items()}
            results.append(
                {"set": path.stem, **aurocs, "false alarms %": alarms, "seconds": seconds}
            )
            print(seed, results[-1], flush=True)
    table = pd.DataFrame(results).groupby("set").mean()
    table.loc["mean"] = table.mean()
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
