"""Fill the gaps of training data with plausible draws, by stochastic EM on a Gaussian mixture."""

import torch
from torch import Tensor

from ebm.distributions.bernoulli import BernoulliMixture
from ebm.distributions.em import Statistics, initial_mixture, run_em
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.inference.gaps import fill_once
from ebm.transforms.bins import Bins
from ebm.transforms.transform import Transform

ROUNDS, RIDGE, MOST_COMPONENTS = 8, 1e-3, 32


def fill_bits(splits: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    """The same for a binary table, by a Bernoulli mixture. The training rows come first."""
    if not any(x.isnan().any() for x in splits):
        return splits
    bits = BernoulliMixture(smoothing=1.0, max_components=MOST_COMPONENTS).fit(splits[0]).bits_
    return [bits.filled(x, generator) if len(x) else x for x in splits]


def fill_gaps(
    train: Tensor, others: list[Tensor], ranks: dict[int, Bins], generator: torch.Generator
) -> list[Tensor]:
    """Draws, since means would pile rows onto a surface. Only `train` is learnt from."""
    if not any(x.isnan().any() for x in (train, *others)):
        return [train, *others]
    start = train.clone()
    for cells in start.T:
        seen, empty = cells[~cells.isnan()], cells.isnan()
        cells[empty] = seen[torch.randint(len(seen), (int(empty.sum()),), generator=generator)]
    transform = Transform.fit(start, "warp", ranks)
    gappy, w = transform.columnwise(train)[0], transform.columnwise(start)[0]
    ones = torch.ones_like(w[:, 0])

    def improve(mixture: Mixture, w: Tensor) -> tuple[Mixture, Tensor]:
        for _ in range(ROUNDS):
            mixture = run_em(Statistics(w, ones, False), mixture, ridge, 4, 1e-3)[0]
            w = fill_once(mixture, gappy, generator)
        return mixture, w

    ridge = max(RIDGE, (w.shape[1] / len(w)) ** 2)
    mixture, w = improve(initial_mixture(Statistics(w, ones, False), 1, ridge, generator), w)
    tuned = GMM(
        covariance="full", ridge=ridge, restarts=1, max_components=MOST_COMPONENTS, tol=3e-3
    )
    mixture, w = improve(tuned.fit(w).mixture_, w)
    filled = [w, *(fill_once(mixture, transform.columnwise(x)[0], generator) for x in others)]
    pairs = zip((train, *others), filled, strict=True)
    return [torch.where(x.isnan(), transform.columnwise_inverse(w), x) for x, w in pairs]
