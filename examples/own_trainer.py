"""Learn a 75/25 mixture with your own DataLoader and Trainer."""

import lightning
import torch
from torch.utils.data import DataLoader

import ebm

torch.manual_seed(0)
rows = torch.randn(10_000, 2) + torch.where(torch.rand(10_000, 1) < 0.75, -3.0, 3.0)

module = ebm.EnergyModule(ebm.nets.MLP(dim=2, width=64), loss="ssm")
trainer = lightning.Trainer(max_steps=3000, enable_progress_bar=False)
trainer.fit(module, DataLoader(rows, batch_size=256, shuffle=True))

model = module.to_model(rows)
nats, share = model.log_prob(rows).mean(), (model.sample(4000, seed=0)[:, 0] < 0).mean()
print(f"{nats:.3f} nats a row (the truth has -3.400), and {share:.1%} of samples on the left")
