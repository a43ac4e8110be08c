"""Every number of metrics.json."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ebm.data.splits import Rows, Splits
from ebm.evaluation import metrics
from ebm.evaluation.baselines import MOST_ROWS, Baseline, distinct
from ebm.models.binary import BinaryDensity
from ebm.models.density import Density
from ebm.models.tabular import TableModel
from ebm.samplers import (
    HMC,
    MALA,
    Gibbs,
    Ladder,
    Langevin,
    effective_sample_size,
    r_hat,
    run_chains,
)
from ebm.samplers.state import Kernel
from ebm.tensors import generator_for
from ebm.transforms.transform import Transform

SAMPLES, SCORE_EVALUATIONS, SCORE_STEP = 2000, 8000, 0.01
CHAINS, WARM_UP, DRAWS = 32, 60, 120
KERNELS: dict[str, Kernel] = {"langevin": Langevin(), "mala": MALA(), "hmc": HMC()}
FEWEST_COMPLETE_ROWS = 30

LogProb = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Comparison:
    metrics: dict[str, Any]
    log_probs: dict[str, LogProb]  # over coordinates x, as are the samples
    samples: dict[str, Tensor]


def compare(
    density: Density, splits: Splits, baselines: dict[str, Baseline], seed: int
) -> Comparison:
    latent, log_z, test = density.latent, density.log_z, _test_rows(splits)
    y = Ladder().draw(latent.target, SAMPLES, generator_for(seed))
    log_probs: dict[str, LogProb] = {"ebm": lambda x: latent.log_density(x) - log_z.value}
    samples, shown = {"ebm": latent.transform.inverse(y)}, distinct(baselines)
    for name, baseline in shown.items():
        log_probs[name], samples[name] = baseline.log_prob, baseline.sample(SAMPLES, seed)
    if splits.truth:
        log_probs["truth"] = splits.truth.log_prob
    found = _likelihoods(density, splits, test, log_probs)
    found |= _scores(splits, test, log_probs) | _two_samples(splits, test, samples, seed)
    for by_model in found.values():
        for name in baselines.keys() - shown.keys():
            if (plain := name.removesuffix("_transformed")) in by_model:
                by_model[name] = by_model[plain]
    found["samplers"] = _samplers(density, y[:CHAINS], seed)
    return Comparison(found | _circumstances(density, splits, test, shown), log_probs, samples)


def compare_bits(
    model: BinaryDensity, splits: Splits, baselines: dict[str, Baseline], seed: int
) -> Comparison:
    log_probs: dict[str, LogProb] = {"ebm": lambda x: -model.level(x) - model.log_z.value}
    drawn = Gibbs().draw_bits(model.level, model.mixture, SAMPLES, generator_for(seed))
    samples, test = {"ebm": drawn.double()}, _test_rows(splits)
    for name, baseline in baselines.items():
        log_probs[name], samples[name] = baseline.log_prob, baseline.sample(SAMPLES, seed)
    found = _likelihoods(model, splits, test, log_probs) | _two_samples(splits, test, samples, seed)
    return Comparison(found | _circumstances(model, splits, test, baselines), log_probs, samples)


def _circumstances(
    model: Density | BinaryDensity, splits: Splits, test: Rows, baselines: dict[str, Baseline]
) -> dict[str, Any]:
    return {
        "log_z": dataclasses.asdict(model.log_z),
        "rows": {"train": len(splits.train), "validation": len(splits.val), "test": len(test)},
        "settings": {"ebm": model.setting}
        | {name: each.setting for name, each in baselines.items()},
    }


def _test_rows(splits: Splits) -> Rows:
    """The complete ones, if enough remain: a filled cell favours the mixture that filled it."""
    complete = splits.schema.encode(splits.test.values).isfinite().all(1)
    return splits.test.take(complete) if complete.sum() >= FEWEST_COMPLETE_ROWS else splits.test


def _likelihoods(
    density: TableModel, splits: Splits, test: Rows, log_probs: dict[str, LogProb]
) -> dict[str, Any]:
    stretch, log_z = (
        splits.schema.log_stretch(test.values) - density.novelty(test.values),
        density.log_z,
    )
    rows = {name: log_prob(test.x) + stretch for name, log_prob in log_probs.items()}
    if not log_z.converged:
        rows["ebm"] = rows["ebm"] * math.nan
    leads = {name: rows["ebm"] - each for name, each in rows.items() if name != "ebm"}
    found = {
        "test_log_likelihood": {name: float(each.mean()) for name, each in rows.items()},
        "test_log_likelihood_stderr": {n: metrics.standard_error(each) for n, each in rows.items()},
        "ebm_lead": {name: float(lead.mean()) for name, lead in leads.items()},
        "ebm_lead_stderr": {
            name: math.hypot(metrics.standard_error(lead), log_z.stderr)
            for name, lead in leads.items()
        },
    }
    if "truth" in rows:
        found["kl"] = {name: float((rows["truth"] - each).mean()) for name, each in rows.items()}
    return found


def _scores(splits: Splits, test: Rows, log_probs: dict[str, LogProb]) -> dict[str, Any]:
    x = test.x[: SCORE_EVALUATIONS // (2 * test.x.shape[1] + 1)]
    steps = SCORE_STEP * splits.train.x.std(0)
    smooth = {name: log_prob for name, log_prob in log_probs.items() if name != "histogram"}
    slopes = {name: metrics.score_and_laplacian(each, x, steps) for name, each in smooth.items()}
    found = {
        "score_matching_loss": {
            name: float((score.square().sum(1) / 2 + laplacian).mean())
            for name, (score, laplacian) in slopes.items()
        }
    }
    if "truth" in slopes:
        found["fisher_divergence"] = {
            name: float((score - slopes["truth"][0]).square().sum(1).mean() / 2)
            for name, (score, _) in slopes.items()
        }
    return found


def _two_samples(
    splits: Splits, test: Rows, samples: dict[str, Tensor], seed: int
) -> dict[str, Any]:
    if len(test) < 2:
        return {}
    scaling = Transform.fit(rows := splits.train.x[:MOST_ROWS], "whiten")
    train, real = scaling.forward(rows)[0], test.x[:SAMPLES]
    held = scaling.forward(real)[0]
    drawn = {name: scaling.forward(x)[0] for name, x in samples.items()}
    # Trees split along axes, so they are shown the whitened rows beside the columns as given.
    views = {name: torch.cat([samples[name], y], 1) for name, y in drawn.items()}
    return {
        "mmd": {name: metrics.mmd(y, held) for name, y in drawn.items()},
        "classifier_accuracy": {
            name: metrics.classifier_accuracy(view, torch.cat([real, held], 1), seed)
            for name, view in views.items()
        },
        "nearest_training_row": {
            name: metrics.nearest_distance(y, train)
            for name, y in (drawn | {"test_rows": held}).items()
        },
    }


def _samplers(density: Density, start: Tensor, seed: int) -> dict[str, dict[str, float]]:
    found = {}
    for name, kernel in KERNELS.items():
        chains = run_chains(density.latent.energy, start, kernel, WARM_UP, DRAWS, seed)
        found[name] = {
            "acceptance": chains.acceptance,
            "draws": CHAINS * DRAWS,
            "effective_sample_size": float(effective_sample_size(chains.draws).min()),
            "r_hat": float(r_hat(chains.draws).max()),
        }
    return found
