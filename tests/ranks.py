"""Run under torchrun: train briefly with every loss, and save what each rank ends with."""

import sys

import torch
from helpers import splits_for

from ebm import catalog
from ebm.training import fit
from ebm.training.plan import Plan, build

OPTIONS = {"strategy": "ddp", "accelerator": "cpu"}

if __name__ == "__main__":
    processes, found = fit.join_processes(fit.make_trainer(**OPTIONS)), {}
    x = torch.rand(300, 2, generator=torch.Generator().manual_seed(0))
    for name, loss in catalog.classes("loss").items():
        splits = splits_for(loss, x)
        transform = "whiten" if "real" in loss.suits else "auto"
        module = build(
            splits, Plan(loss=loss(), transform=transform, max_steps=12), processes=processes
        )
        fit.run(module, **OPTIONS)
        found[name] = [p.detach() for p in module.parameters()], module.last_terms["score"].item()
    torch.save(found, f"{sys.argv[1]}/{processes.rank}.pt")
