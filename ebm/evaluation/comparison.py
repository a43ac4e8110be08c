"""Every number of a table's metrics.json."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ebm.data.splits import Rows, Splits, log_rest
from ebm.evaluation import fidelity, metrics
from ebm.evaluation.baselines import MOST_ROWS, Baselines
from ebm.inference.latent import Latent
from ebm.models.density import Density
from ebm.parallel import second_thread
from ebm.samplers import HMC, MALA, Langevin, effective_sample_size, r_hat, run_chains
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
    log_probs: dict[str, LogProb]  # over the coordinates x
    samples: dict[str, Tensor]  # values of the variables


def compare(model: Density, splits: Splits, baselines: Baselines, seed: int) -> Comparison:
    latent, log_z, test, schema = model.latent, model.log_z, _test_rows(splits), splits.schema
    log_probs: dict[str, LogProb] = {"ebm": lambda x: latent.log_density(x) - log_z.value}
    log_probs |= {name: baseline.log_prob for name, baseline in baselines.distinct.items()}
    if splits.truth:
        log_probs["truth"] = splits.truth.log_prob
    samples = {"ebm": schema.expanded(model.sample_values(SAMPLES, seed))}
    samples |= baselines.samples(model.joint, SAMPLES, generator_for(seed, "baselines"))
    rest = log_rest(schema, model.discrete, test)
    rows = {name: log_prob(test.x) + rest for name, log_prob in log_probs.items()}
    rows = {
        n: each - model.novelty(test.values)
        for n, each in (rows | baselines.binned_rows(test)).items()
    }
    found, chains = _likelihoods(model, rows), {}
    with second_thread() as aside:
        two_samples = aside(partial(_two_samples, splits, test, samples, seed))
        if isinstance(latent, Latent):
            found |= _scores(splits, test, log_probs)
            chains["samplers"] = _samplers(latent, schema.encode(samples["ebm"][:CHAINS]), seed)
        found |= two_samples()
    for by_model in found.values():
        for name in baselines.on_axes.keys() - baselines.distinct.keys():
            if (plain := name.removesuffix("_transformed")) in by_model:
                by_model[name] = by_model[plain]
    found |= chains | _pairs_and_gaps(model, splits, test, samples, seed)
    found |= {
        "log_z": dataclasses.asdict(log_z),
        "rows": {"train": len(splits.train), "validation": len(splits.val), "test": len(test)},
        "incomplete_test_rows": len(splits.test) - len(test),
        "settings": {"ebm": latent.setting} | baselines.settings,
    }
    return Comparison(found, log_probs, samples)


def _test_rows(splits: Splits) -> Rows:
    """The complete ones, if enough remain: a filled cell favours the mixture that filled it."""
    schema, values = splits.schema, splits.test.values
    complete = (values.isfinite() & ~schema.unseen(values))[
        :, schema.modelled + schema.discrete
    ].all(1)
    return splits.test.take(complete) if complete.sum() >= FEWEST_COMPLETE_ROWS else splits.test


def _likelihoods(model: Density, rows: dict[str, Tensor]) -> dict[str, Any]:
    if not model.log_z.converged:
        rows["ebm"] = rows["ebm"] * math.nan
    leads = {name: rows["ebm"] - each for name, each in rows.items() if name != "ebm"}
    found = {
        "test_log_likelihood": {name: float(each.mean()) for name, each in rows.items()},
        "test_log_likelihood_stderr": {n: metrics.standard_error(each) for n, each in rows.items()},
        "ebm_lead": {name: float(lead.mean()) for name, lead in leads.items()},
        "ebm_lead_stderr": {
            name: math.hypot(metrics.standard_error(lead), model.log_z.stderr)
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
    schema, real = splits.schema, test.values[:SAMPLES]
    scaling = Transform.fit(splits.train.x[:MOST_ROWS], "whiten")

    def whitened(values: Tensor) -> Tensor:
        return scaling.forward(schema.encode(values))[0].nan_to_num()

    def seen(values: Tensor) -> Tensor:
        """Trees split along axes, so they are shown the whitened numbers beside the cells."""
        return torch.cat([fidelity.written(schema, values), whitened(values)], 1)

    def placed(values: Tensor) -> Tensor:
        return torch.cat([whitened(values), values[:, schema.discrete].nan_to_num(-1)], 1)

    train, held = placed(splits.train.values[:MOST_ROWS]), whitened(real)
    return {
        "mmd": {name: metrics.mmd(whitened(values), held) for name, values in samples.items()},
        "classifier_accuracy": {
            name: metrics.classifier_accuracy(seen(values), seen(real), seed)
            for name, values in samples.items()
        },
        "nearest_training_row": {
            name: metrics.nearest_distance(placed(values), train, len(schema.modelled))
            for name, values in (samples | {"test_rows": real}).items()
        },
        "closeness": {"ebm": fidelity.closeness(schema, splits.train.values, real, samples["ebm"])},
    }


def _pairs_and_gaps(
    model: Density, splits: Splits, test: Rows, samples: dict[str, Tensor], seed: int
) -> dict[str, Any]:
    schema, train, found = splits.schema, splits.train.values, dict[str, Any]()
    if len(fidelity.categorical(schema, train)) > 1:
        rows = samples | {"test_rows": test.values}
        pairs = {name: fidelity.unseen_pairs(schema, train, each) for name, each in rows.items()}
        found["impossible_pairs"] = {name: share for name, (share, _) in pairs.items()}
        found["commonest_impossible_pairs"] = dict(pairs["ebm"][1])
    if model.discrete and model.discrete.gappy:
        empty = model.discrete.gaps(schema, samples["ebm"], generator_for(seed)).double().mean(0)
        found["gaps"] = {
            schema.names[j]: {
                "train": float(train[:, j].isnan().double().mean()),
                "ebm": float(empty[j]),
            }
            for j in model.discrete.gappy
        }
    return found


def _samplers(latent: Latent, x: Tensor, seed: int) -> dict[str, dict[str, float]]:
    found, start = {}, latent.transform.forward(x)[0].float()
    for name, kernel in KERNELS.items():
        chains = run_chains(latent.energy, start, kernel, WARM_UP, DRAWS, seed)
        found[name] = {
            "acceptance": chains.acceptance,
            "draws": CHAINS * DRAWS,
            "effective_sample_size": float(effective_sample_size(chains.draws).min()),
            "r_hat": float(r_hat(chains.draws).max()),
        }
    return found
