"""A transform and a mixture fitted quickly, from which an energy is trained and sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebm.distributions.bernoulli import BernoulliMixture, BitMixture
from ebm.distributions.em import Statistics, em_step, run_em
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.parallel import side_by_side
from ebm.tensors import generator_for
from ebm.transforms.bins import Bins
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.transform import Transform

MOST_ROWS, MOST_VALUES, FEWEST_ROWS = 20_000, 2**24, 2000
# In nats: a mixture can follow heaps without their ranks, but a network cannot.
RANKLESS_HANDICAP = 0.5
JUDGED_HEAVY_SHARE = 0.01
FEWEST_SHELL_AXES, ROWS_A_SHELL, SHELL_RIDGE = 40, 300, 1e-8
MOST_COMPONENTS, MOST_COVARIANCE_VALUES = 48, 2**23


def fit_transformed_mixture(
    x: Tensor,
    held: Tensor,
    kinds: Sequence[str | Transform],
    seed: int | None,
    weights: Tensor | None = None,
    held_weights: Tensor | None = None,
    ranks: dict[int, Bins] | None = None,
) -> tuple[Transform, Mixture]:
    """The kind of transform behind which a mixture fits `held` best, and that mixture."""
    transforms: list[Transform] = []
    for kind in kinds:
        known = transforms[-1].warp if transforms else None
        transforms.append(Transform.fit(x, kind, ranks, known) if isinstance(kind, str) else kind)
    # A fine transform that found no relief is the warp again.
    if any(each.kind == "warp" for each in transforms):
        transforms = [each for each in transforms if each.kind != "fine" or each.relief]
    held_weights = torch.ones_like(held[:, 0]) if held_weights is None else held_weights
    # Full covariances cost d² a row, so in many dimensions they see fewer rows.
    full_rows = min(MOST_ROWS, max(FEWEST_ROWS, MOST_VALUES // x.shape[1] ** 2))
    weights = torch.ones_like(x[:, 0]) if weights is None else weights
    most = min(MOST_COMPONENTS, MOST_COVARIANCE_VALUES // x.shape[1] ** 2)
    seed = generator_for(None).initial_seed() if seed is None else seed

    def fit(trial: tuple[Transform, str, int]) -> tuple[float, Transform, Mixture]:
        transform, covariance, n = trial
        y, (held_y, log_det) = transform.forward(x[:n])[0], transform.forward(held)
        if covariance == "shells":
            statistics = Statistics(y, weights[:n], diagonal=True)
            mixture = pooled(_shells(statistics), statistics, SHELL_RIDGE)
        else:
            gmm = GMM(
                None, covariance, restarts=1, max_components=most, tol=4e-3, random_state=seed
            )
            gmm.fit(y, held_y, weights[:n])
            statistics = Statistics(y, weights[:n], covariance == "diag")
            mixture = pooled(gmm.mixture_, statistics, gmm.ridge_ * gmm.scale_**2)
        # With the tails that it is used with, so that one far row cannot decide.
        score = float((log_det - HeavyTailed(mixture, JUDGED_HEAVY_SHARE)(held_y)) @ held_weights)
        if ranks and not transform.ranks:
            score -= RANKLESS_HANDICAP * float(held_weights.sum())
        return score, transform, mixture

    shapes = [("full", full_rows), ("diag", MOST_ROWS)]
    if x.shape[1] >= FEWEST_SHELL_AXES and len(x) >= 2 * ROWS_A_SHELL:
        shapes.append(("shells", MOST_ROWS))
    fits = side_by_side(fit, [(each, *shape) for shape in shapes for each in transforms])
    return max(fits, key=lambda fit: fit[0])[1:]


def _shells(statistics: Statistics) -> Mixture:
    """Diagonal components that start as shells about the median.

    In many dimensions, rows that differ in scale alone have no clusters for k-means to find.
    """
    y = statistics.x
    order = (y - y.median(0).values).norm(dim=1).argsort()
    shells = [y[rows] for rows in order.chunk(min(MOST_COMPONENTS, len(y) // ROWS_A_SHELL))]
    start = Mixture(
        y.new_ones(len(shells)) / len(shells),
        torch.stack([shell.mean(0) for shell in shells]),
        torch.stack([shell.var(0) + SHELL_RIDGE for shell in shells]).diag_embed(),
    )
    return run_em(statistics, start, SHELL_RIDGE, 30, 4e-3)[0]


def crowded(shares: Tensor) -> Tensor:
    """Which components rest on enough rows to be stored, from responsibilities (rows, K)."""
    support = (shares.sum(0) / shares.amax(0)).nan_to_num()
    return (support >= FEWEST_POOLED) | (torch.arange(len(support)) == support.argmax())


def pooled(mixture: Mixture, statistics: Statistics, ridge: float | Tensor) -> Mixture:
    """The mixture without the components that sit on a few rows, after one more step of EM."""
    y, weights = statistics.x, statistics.weights
    while not (kept := crowded(mixture.log_joint(y).softmax(1) * weights[:, None])).all():
        shares = mixture.weights[kept]
        mixture = Mixture(shares / shares.sum(), mixture.means[kept], mixture.covariances[kept])
    return em_step(statistics, mixture, ridge)[0]


def fit_bit_mixture(x: Tensor, held: Tensor, seed: int | None) -> BitMixture:
    """The same for a binary table."""
    fitted = BernoulliMixture(smoothing=1.0, max_components=100, random_state=seed)
    bits = fitted.fit(x[:MOST_ROWS], held).bits_
    kept = crowded(bits.log_joint(x[:MOST_ROWS]).softmax(1))
    return BitMixture(bits.log_weights[kept].log_softmax(0), bits.logits[kept])
