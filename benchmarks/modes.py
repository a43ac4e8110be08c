"""The share of the large mode of the 80/20 mixture, in the density and in the samples.

python benchmarks/modes.py
"""

import numpy as np

from ebm.data.toys import toy
from ebm.training import fit, plan

SPACING = 0.05

if __name__ == "__main__":
    axis = np.arange(-12, 12, SPACING)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    for seed in range(3):
        # By score matching alone: a mixture would know the weights.
        module = plan.build(toy("separated", seed=seed), plan.Plan(seed=seed, anchor=False))
        fit.run(module)
        model = fit.finish(module)
        mass = np.exp(model.log_prob(grid)) * SPACING**2
        density, samples = (
            mass[grid.sum(1) < 0].sum(),
            (model.sample(20_000, seed).sum(1) < 0).mean(),
        )
        print(
            f"seed {seed}: total {mass.sum():.3f}, density {density:.3f}, samples {samples:.3f}",
            flush=True,
        )
