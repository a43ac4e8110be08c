"""Small networks and shortcuts that several test files use."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from ebm.cli.main import main
from ebm.data.preparing import split_frame
from ebm.data.targets import with_targets
from ebm.nets import MLP
from ebm.training import fit
from ebm.training.plan import Plan, build


def command(name, *arguments):
    main(name, [str(argument) for argument in arguments])


def failure(*arguments):
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def splits_of(x, seed=0):
    return split_frame(pd.DataFrame(np.asarray(x, float)).rename(columns=str), seed)


def splits_for(loss, x):
    """Rows from 0 to 1, as the kind of table that `loss` suits."""
    if "classification" in loss.suits:
        return with_targets(splits_of(x.round()), ["0"], {})
    return splits_of(x.round() if "binary" in loss.suits else x)


def trained(
    splits, steps, model=None, loss=None, noise=None, kind="auto", seed=0, anchor=False, **arguments
):
    chosen = Plan(model, arguments, loss, noise, kind, seed=seed, max_steps=steps, anchor=anchor)
    module = build(splits, chosen)
    fit.run(module)
    return fit.finish(module)


def scrambled(net, std=0.5):
    """A new MLP is nearly quadratic, which would hide mistakes."""
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=std)
    return net


class Quadratic(nn.Module):
    """E = ½ Σ θⱼ xⱼ²."""

    def __init__(self, theta=(1.0,)):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(theta))

    def forward(self, x):
        return (self.theta * x**2).flatten(1).sum(1) / 2


class Plain(nn.Module):
    def __init__(self, dim, middle=nn.SiLU):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(dim, 32), middle(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        )

    def forward(self, x):
        return self.layers(x)[:, 0]


class Conditioned(Plain):
    def __init__(self, dim):
        super().__init__(dim + 1)

    def forward(self, x, sigma):
        shrink = (1 + sigma[:, None] ** 2).rsqrt()
        inputs = torch.cat([3 * x * shrink, sigma[:, None].clamp(min=0.01).log()], 1)
        return super().forward(inputs) + ((x * shrink) ** 2).sum(1) / 2


def small(dim):
    return MLP(dim, width=8, depth=1)
