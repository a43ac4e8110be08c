"""ebmkit and torchebm, the same networks in the form that suits them, and a fair stopwatch."""

import importlib
import statistics
import sys
import time

import torch
from torch import nn

ROUNDS, ROUND_SECONDS = 7, 0.12


def import_peers(folder):
    """Call before importing this project: ebmkit also imports as `ebm`."""
    sys.path.insert(0, folder)
    names = ("ebm.losses", "ebm.samplers", "ebm.ais", "torchebm.losses")
    peers = [importlib.import_module(name) for name in names]
    sys.path.remove(folder)
    for name in [name for name in sys.modules if name.split(".")[0] == "ebm"]:
        del sys.modules[name]
    return peers


class Twin(nn.Module):
    """A one-member MLP at one σ in plain layers, as a peer's user would write it."""

    def __init__(self, net, sigma=0.0):
        from ebm.nets.sweeps import EPSILON

        super().__init__()
        d, self.epsilon = net.dim, EPSILON
        features = 2 * (sigma**2 * net.knees[:, 0] + 1).rsqrt() - 1
        weights = [net.first[0, :, :d], *net.hidden[:, 0], net.last[0]]
        biases = [
            net.first_bias[0, 0] + net.first[0, :, d:] @ features,
            *net.hidden_bias[:, 0, 0],
            nn.functional.pad(net.last_bias[0, 0], (0, 1)),
        ]
        self.layers = nn.ModuleList(nn.Linear(*reversed(weight.shape)) for weight in weights)
        for layer, weight, bias in zip(self.layers, weights, biases, strict=True):
            layer.load_state_dict({"weight": weight, "bias": bias})
        self.to(net.first.device)

    def forward(self, x):
        a = nn.functional.silu(self.layers[0](x))
        for layer in self.layers[1:-1]:
            a = a + nn.functional.silu(layer(a))
        output = self.layers[-1](a)
        return ((x + output[:, :-1]) ** 2 + self.epsilon * x**2).sum(1) / 2 + output[:, -1]


class AtLevel(nn.Module):
    """A network at one σ. Its forward is plain torch, which is all that the peers use."""

    def __init__(self, net, sigma):
        super().__init__()
        self.net, self.sigma = net, sigma

    def forward(self, x):
        return self.net(x, x.new_full((len(x),), self.sigma))


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work):
    start = clock()
    return work(), clock() - start


def race(steps, rounds=ROUNDS):
    """Median seconds of each step, in interleaved rounds so that drift hits all alike."""
    times = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start, count = clock(), 0
            while (elapsed := clock() - start) < ROUND_SECONDS:
                step()
                count += 1
            times[name].append(elapsed / count)
    return {name: statistics.median(each[1:]) for name, each in times.items()}
