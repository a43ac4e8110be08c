"""A transform and a mixture fitted quickly, to guide the training and sampling of an energy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebm.baselines.gmm import GMM
from ebm.baselines.mixture import Mixture
from ebm.transforms.transform import Transform

MOST_ROWS, MOST_VALUES, FEWEST_ROWS = 20_000, 2**24, 2000


def rough_fit(
    x: Tensor,
    held: Tensor,
    kinds: Sequence[str],
    seed: int | None,
    weights: Tensor | None = None,
    held_weights: Tensor | None = None,
) -> tuple[Transform, Mixture]:
    """The kind of transform behind which a mixture fits `held` best, and that mixture."""
    transforms = [Transform.fit(x, kind) for kind in kinds]
    if "warp" in kinds:  # a fine transform that found no relief is the warp again
        transforms = [each for each in transforms if each.kind != "fine" or each.relief]
    held_weights = torch.ones_like(held[:, 0]) if held_weights is None else held_weights
    # Full covariances cost d² a row, so in many dimensions they see fewer rows.
    full_rows = min(MOST_ROWS, max(FEWEST_ROWS, MOST_VALUES // x.shape[1] ** 2))
    fits = []
    for transform in transforms:
        y, (held_y, log_det) = transform.forward(x[:MOST_ROWS])[0], transform.forward(held)
        for covariance, n in (("full", full_rows), ("diag", MOST_ROWS)):
            gmm = GMM(None, covariance, restarts=1, max_components=48, tol=4e-3, random_state=seed)
            gmm.fit(y[:n], held_y, None if weights is None else weights[:n])
            score = float((gmm.score_samples(held_y) + log_det) @ held_weights)
            fits.append((score, transform, gmm.mixture_))
    return max(fits, key=lambda fit: fit[0])[1:]
