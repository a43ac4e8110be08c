"""ebm.Regressor beside NGBoost and a conditional spline flow, and on the two-moons posterior.

python benchmarks/regression.py DATA [--sets concrete two_moons] [--models ebm] [--splits 5]

DATA holds regression/NAME.npz and simulators/two_moons.npz. The rivals need `pip install ngboost
zuko`. Every model holds out a tenth of the training rows to choose when to stop.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import KFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier

import ebm
from ebm.evaluation.calibration import crps

SETS = ("concrete", "energy", "kin8nm", "protein", "two_moons")
SAMPLES = 500


def energy(X, y, seed, **options):
    fitted = ebm.Regressor(random_state=seed, **options).fit(X, y)
    return fitted.log_prob, lambda rows: fitted.sample(rows, SAMPLES, seed)


def score_matching_alone(X, y, seed):
    return energy(X, y, seed, contrastive=0.0)


def ngboost(X, y, seed):
    """As in its paper: depth 3, rate 0.01 (0.1 on a large set), and a refit on all the rows."""
    from ngboost import NGBRegressor

    def booster(trees):
        rate = 0.01 if len(X) < 20_000 else 0.1
        return NGBRegressor(
            n_estimators=trees, learning_rate=rate, verbose=False, random_state=seed
        )

    train_X, val_X, train_y, val_y = train_test_split(X, y, test_size=0.1, random_state=seed)
    trial = booster(2000).fit(train_X, train_y, val_X, val_y, early_stopping_rounds=50)
    fitted = booster(trial.best_val_loss_itr + 1).fit(X, y)

    def sample(rows):
        normal = fitted.pred_dist(rows)
        return np.random.default_rng(seed).normal(normal.loc, normal.scale, (SAMPLES, len(rows))).T

    return lambda rows, outcomes: fitted.pred_dist(rows).logpdf(outcomes), sample


def flow(X, y, seed):
    """zuko's NSF: 3 transforms of 128 × 128, averaged weights, early stopping."""
    import zuko

    def context(rows):
        return torch.tensor((rows - X.mean(0)) / X.std(0)).float()

    def target(outcomes):
        return torch.tensor((outcomes - y.mean()) / y.std()).float()[:, None]

    torch.manual_seed(seed)
    parts = train_test_split(context(X), target(y), test_size=0.1, random_state=seed)
    train_X, val_X, train_y, val_y = parts
    net = zuko.flows.NSF(1, X.shape[1], transforms=3, hidden_features=(128, 128))
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    averaged = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=average)
    optimizer = torch.optim.AdamW(net.parameters(), 2e-3, fused=True)
    best, best_step, kept = -np.inf, 0, net
    for step in range(1, 12_001):
        picks = torch.randint(len(train_X), (128 if len(X) < 20_000 else 512,))
        optimizer.zero_grad()
        (-net(train_X[picks]).log_prob(train_y[picks]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        averaged.update_parameters(net)
        if step % 50 == 0:
            with torch.no_grad():
                likelihood = float(averaged(val_X).log_prob(val_y).mean())
            if likelihood > best:
                best, best_step, kept = likelihood, step, copy.deepcopy(averaged.module)
            if step - best_step >= 750:
                break
    kept.requires_grad_(False)

    def log_prob(rows, outcomes):
        return kept(context(rows)).log_prob(target(outcomes)).numpy() - np.log(y.std())

    def sample(rows):
        draws = [kept(part).sample((SAMPLES,))[..., 0].T for part in context(rows).split(64)]
        return torch.cat(draws).double().numpy() * y.std() + y.mean()

    return log_prob, sample


MODELS = {"ebm": energy, "ngboost": ngboost, "flow": flow, "no_contrast": score_matching_alone}


def regression(file, model, splits):
    data, results = np.load(file), []
    for split in range(splits):
        train, test = data["train"][split], data["test"][split]
        start = time.perf_counter()
        log_prob, sample = MODELS[model](data["X"][train], data["y"][train], split)
        seconds, X, y = time.perf_counter() - start, data["X"][test], data["y"][test]
        draws = sample(X)
        low, high = np.quantile(draws, [0.05, 0.95], axis=1)
        score = crps(torch.tensor(draws)[..., None], torch.tensor(y)[:, None]).mean()
        results.append([-log_prob(X, y).mean(), score, ((low <= y) & (y <= high)).mean(), seconds])
        print(f"  split {split}: {np.round(results[-1], 4).tolist()}", flush=True)
    nll, score, covered, seconds = np.mean(results, 0)
    print(
        f"{file.stem} {model}: NLL {nll:.3f}, CRPS {score:.4g}, 90% intervals cover {covered:.1%}, "
        f"{seconds:.0f} s a fit",
        flush=True,
    )


def two_moons(file):
    """How well a classifier tells posterior draws from the reference; 0.5 is best."""
    data, start = np.load(file), time.perf_counter()
    fitted = ebm.Regressor(random_state=0).fit(data["x"], data["theta"])
    seconds, accuracies = time.perf_counter() - start, []
    drawn = fitted.sample(data["observations"], data["reference"].shape[1], random_state=0)
    for ours, reference in zip(drawn, data["reference"], strict=True):
        rows = (np.concatenate([reference, ours]) - reference.mean(0)) / reference.std(0)
        classifier = MLPClassifier((20, 20), max_iter=10_000, random_state=1)
        folds = KFold(5, shuffle=True, random_state=1)
        labels = np.repeat([0, 1], len(ours))
        accuracies.append(cross_val_score(classifier, rows, labels, cv=folds).mean())
    print(f"two_moons: {np.mean(accuracies):.3f}, {seconds:.0f} s; {np.round(accuracies, 3)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--models", nargs="+", default=["ebm", "ngboost", "flow"], choices=MODELS)
    parser.add_argument("--splits", type=int, default=5)
    asked = parser.parse_args()
    for name in asked.sets:
        if name == "two_moons":
            two_moons(asked.data / "simulators/two_moons.npz")
        else:
            for model in asked.models:
                regression(asked.data / f"regression/{name}.npz", model, asked.splits)


if __name__ == "__main__":
    main()
