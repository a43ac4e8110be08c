"""Where on two moons is a point whose distance from a beacon was measured?"""

import torch
from sklearn.datasets import make_moons

import ebm

rows, _ = make_moons(3000, noise=0.08, random_state=0)
prior = ebm.DensityEstimator(max_steps=800, random_state=0).fit(rows).density_.as_energy()


def likelihood(x):
    """−log p(the distance read 0.9 | x), for an error of 0.05."""
    distance = (x - torch.tensor([-0.5, -0.3])).norm(dim=1)
    return -torch.distributions.Normal(distance, 0.05).log_prob(torch.tensor(0.9))


posterior = prior + likelihood
draws, evidence = posterior.sample(2000, seed=0), posterior.log_z()
print(f"The point is left of the beacon with chance {(draws[:, 0] < -0.5).float().mean():.2f}.")
print(f"log p(reading) = {evidence.value:.3f} ± {evidence.stderr:.3f}")
