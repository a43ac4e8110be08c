"""Milliseconds for a loss and its backward pass, beside ebmkit and torchebm, in one run.

    pip install --no-deps --target PEERS ebmkit torchebm
    python benchmarks/losses.py PEERS

ebmkit also imports as `ebm`, which is why the peers live in a folder of their own.
"""

import argparse
import importlib
import statistics
import sys
import time

import torch
from torch import nn

BATCH, DEPTH, ROUNDS, ROUND_SECONDS = 256, 3, 9, 0.15
SHAPES = ((2, 128), (10, 128), (43, 256))


def import_peers(folder):
    sys.path.insert(0, folder)
    peers = [importlib.import_module(name) for name in ("ebm.losses", "torchebm.losses")]
    sys.path.remove(folder)
    for name in [name for name in sys.modules if name.split(".")[0] == "ebm"]:
        del sys.modules[name]
    return peers


class Twin(nn.Module):
    """The MLP's function in plain layers, as a peer's user would write it: their fastest form."""

    def __init__(self, net, epsilon):
        super().__init__()
        d, self.epsilon = net.dim, epsilon
        weights = [net.first[0, :, :d], *net.hidden[:, 0], net.last[0]]
        biases = [
            net.first_bias[0, 0] + net.first[0, :, d:].sum(1),  # σ = 0 makes its features 1
            *net.hidden_bias[:, 0, 0],
            nn.functional.pad(net.last_bias[0, 0], (0, 1)),
        ]
        self.layers = nn.ModuleList(nn.Linear(*reversed(weight.shape)) for weight in weights)
        for layer, weight, bias in zip(self.layers, weights, biases, strict=True):
            layer.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, x):
        a = nn.functional.silu(self.layers[0](x))
        for layer in self.layers[1:-1]:
            a = a + nn.functional.silu(layer(a))
        output = self.layers[-1](a)
        return ((x + output[:, :-1]) ** 2 + self.epsilon * x**2).sum(1) / 2 + output[:, -1]


def race(steps, nets):
    """Median milliseconds of each step, in interleaved rounds so that drift hits all alike."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS + 1):
        for name, step in steps.items():
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
                nets[name != "ebm"].zero_grad()
                step().backward()
                count += 1
            times[name].append(1000 * elapsed / count)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers")
    kit, other = import_peers(parser.parse_args().peers)
    from ebm import losses
    from ebm.nets import MLP
    from ebm.nets.sweeps import EPSILON

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, batch {BATCH}, float32")
    print("| Loss | d | Width | ebm | ebmkit | torchebm | Ratio |\n|---|---|---|---|---|---|---|")
    for d, width in SHAPES:
        torch.manual_seed(0)
        net, x = MLP(d, width, DEPTH), torch.randn(BATCH, d)
        twin = Twin(net, EPSILON)
        torch.testing.assert_close(twin(x), net(x))
        contests = {
            "exact": (
                losses.ExactScoreMatching(),
                kit.ExactScoreMatching(),
                other.ScoreMatching(twin),
            ),
            "sliced": (
                losses.SlicedScoreMatching(),
                kit.SlicedScoreMatching(n_projections=1),
                other.SlicedScoreMatching(twin, n_projections=1),
            ),
            "denoising": (
                losses.DenoisingScoreMatching(0.1),
                kit.DenoisingScoreMatching(0.1),
                other.DenoisingScoreMatching(twin, noise_scale=0.1),
            ),
        }
        for name, contestants in contests.items():
            ours, *peers = race(as_steps(contestants, net, twin, x), (net, twin)).values()
            cells = " | ".join(f"{ms:.2f}" for ms in (ours, *peers))
            print(f"| {name} | {d} | {width} | {cells} | {min(peers) / ours:.1f}× |", flush=True)


def as_steps(contestants, net, twin, x):
    ours, kit, other = contestants
    return {
        "ebm": lambda: ours(net, x),
        "ebmkit": lambda: kit(twin, x).loss,
        "torchebm": lambda: other(x),
    }


if __name__ == "__main__":
    main()
