"""The posterior of a simulator's parameters, from nothing but its runs.

This is the two-moons task of Greenberg et al. 2019, whose posterior is a pair of thin crescents.
"""

import numpy as np

import ebm


def simulate(theta, random):
    angle = random.uniform(-np.pi / 2, np.pi / 2, len(theta))
    radius = random.normal(0.1, 0.01, len(theta))
    shift = np.c_[-abs(theta[:, 0] + theta[:, 1]), theta[:, 1] - theta[:, 0]] / np.sqrt(2)
    return np.c_[radius * np.cos(angle) + 0.25, radius * np.sin(angle)] + shift


def main(simulations=10_000, max_steps=None):
    random = np.random.default_rng(0)
    theta = random.uniform(-1, 1, (simulations, 2))  # the prior
    posterior = ebm.Regressor(max_steps=max_steps, random_state=0)
    posterior.fit(simulate(theta, random), theta)  # p(theta | x)

    truth = np.array([[0.3, 0.5]])
    observed = simulate(truth, random)
    draws = posterior.sample(observed, 2000, random_state=0)[0]
    print(f"log p of the true parameters: {posterior.log_prob(observed, truth)[0]:.2f}")
    print(f"Share of draws in their crescent: {(draws.sum(1) > 0).mean():.2f} (exactly: 0.50)")
    return draws


if __name__ == "__main__":
    main()
