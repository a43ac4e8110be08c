"""Model three particles on springs, by a network that rotations and permutations leave alone."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import ebm


def bonds(x):
    """The three distances in each row (3 particles, 2 coordinates)."""
    return ((x - x.roll(1, 1)).square().sum(2) + 1e-4).sqrt()


def springs(x):
    return 10 * (bonds(x) - 2).square().sum(1) + x.mean(1).square().sum(1) / 2


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(
            nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        )

    def forward(self, x, sigma):
        shrink = (1 + sigma[:, None] ** 2).rsqrt()
        sharpness = 1 / (0.1 + sigma[:, None] ** 2)  # noise softens a stiff bond soonest
        inputs = torch.stack([2 * bonds(x) * shrink - 3, (sharpness / 5).expand(-1, 3)], 2)
        trap = x.mean(1).square().sum(1) / (2 + 2 * sigma**2 / 3)
        return ((1 + sharpness) * self.pair(inputs)[..., 0]).sum(1) + trap


torch.manual_seed(0)
rows = ebm.Energy(springs, shape=(3, 2)).sample(4000, seed=0)

module = ebm.EnergyModule(Pairs(), loss="dsm", lr=0.01)
trainer = lightning.Trainer(max_steps=600, enable_progress_bar=False)
trainer.fit(module, DataLoader(rows, batch_size=256, shuffle=True))

model = module.to_model(rows)
lengths = bonds(torch.tensor(model.sample(1000, seed=0)))
print(f"Bonds of {lengths.mean():.2f} ± {lengths.std():.2f} in samples,", end=" ")
print(f"and {bonds(rows).mean():.2f} ± {bonds(rows).std():.2f} in the data")
