"""Train a discrete network by likelihood, with averaged weights and early stopping."""

from dataclasses import replace

import torch
from torch import Tensor

from ebm.distributions.discrete import Cells, Classes, DiscreteNetwork, Dropout
from ebm.tensors import in_chunks

WIDTH, BATCH, RATE, DROPOUT, WEIGHT_DECAY = 128, 256, 0.008, 0.1, 0.1
MOST_STEPS, MOST_EPOCHS, CHECKS, PATIENCE = 2500, 120, 25, 3
FEWEST_STEPS, MOST_VARIABLE_STEPS = 200, 80_000  # a wide table gets fewer steps
MOST_HELD_OUT, CHUNK_VALUES = 3000, 2**19
HIDDEN_SHARE = 0.05


def cell_log_probs(network: DiscreteNetwork, cells: Cells) -> Tensor:
    rows = CHUNK_VALUES // (len(network.variables) * WIDTH)
    indices = torch.arange(len(cells.bins))
    return in_chunks(lambda part: network.log_probs(cells.take(part)), indices, max(32, rows))


def fit_network(
    variables: list[Classes],
    first: int,
    leave_one_out: bool,
    train: Cells,
    weights: Tensor,
    held_out: Cells,
    generator: torch.Generator,
    effort: float = 1.0,  # a share of the usual steps
) -> DiscreteNetwork:
    network = DiscreteNetwork.untrained(variables, first, leave_one_out, WIDTH, generator)
    steps = 100 + MOST_EPOCHS * len(weights) // BATCH
    affordable = min(MOST_STEPS, MOST_VARIABLE_STEPS // len(variables))
    steps = min(steps, max(FEWEST_STEPS, round(effort * affordable)))
    average = {name: weight.clone() for name, weight in network.weights.items()}
    trained = [weight.requires_grad_() for weight in network.weights.values()]
    optimizer = torch.optim.AdamW(trained, RATE, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True)
    held_out, interval = held_out.take(slice(MOST_HELD_OUT)), max(10, steps // CHECKS)

    def snapshot() -> tuple[float, DiscreteNetwork]:
        frozen = replace(network, weights={name: w.clone() for name, w in average.items()})
        return float(cell_log_probs(frozen, held_out).sum(1).mean()), frozen

    best, misses = snapshot(), 0
    batches = torch.multinomial(weights, steps * BATCH, True, generator=generator).view(steps, -1)
    for step, rows in enumerate(batches, start=1):
        optimizer.param_groups[0]["lr"] = RATE * min(step / 20, 1, 2 * (1 - step / steps) + 0.02)
        kept = (torch.rand(BATCH, WIDTH, generator=generator) > DROPOUT) / (1 - DROPOUT)
        shown = torch.rand(len(variables), BATCH, 1, generator=generator) > HIDDEN_SHARE
        with torch.enable_grad():
            optimizer.zero_grad()
            (-network.log_probs(train.take(rows), Dropout(kept, shown)).sum() / BATCH).backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*average.values()], trained, min(1.0, 8 / step))
        if step % interval == 0 or step == steps:
            found = snapshot()
            best, misses = (found, 0) if found[0] > best[0] else (best, misses + 1)
            if misses >= PATIENCE:
                break
    return best[1]
