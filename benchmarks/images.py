"""What a run's report does not say of two image models: how well each spots the other's images.

ebm train experiment=mnist out=runs/mnist
ebm train experiment=fashion_mnist out=runs/fashion
python benchmarks/images.py runs/mnist runs/fashion
"""

import argparse
import time

import numpy as np
from sklearn.metrics import roc_auc_score

import ebm
from ebm import checkpoint
from ebm.cli import objects

SCORED, LIKELIHOODS = 3000, 100


def auroc(score, ordinary, strangers):
    labels = [0] * len(ordinary) + [1] * len(strangers)
    return roc_auc_score(labels, np.concatenate([score(ordinary), score(strangers)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2)
    runs = parser.parse_args().runs
    splits = [objects.build(checkpoint.read(run)["config"]["data"]) for run in runs]
    # From the end of the test images: the first ones calibrate the p-values.
    tests = [each.take(each.test[-SCORED:]) for each in splits]
    for run, own, other in zip(runs, tests, tests[::-1], strict=True):
        model, start = ebm.load(run), time.perf_counter()
        model.sample(1000, seed=0)
        print(f"{run}: 1,000 samples in {time.perf_counter() - start:.0f} s")
        print(f"  AUROC of the outlier score: {auroc(model.outlier_score, own, other):.4f}")
        few = own[:LIKELIHOODS], other[:LIKELIHOODS]
        print(f"  AUROC of the likelihood: {auroc(lambda x, m=model: -m.log_prob(x), *few):.3f}")
        print(f"  Own images flagged at 5%: {(model.p_value(own[:1000]) <= 0.05).mean():.1%}")


if __name__ == "__main__":
    main()
