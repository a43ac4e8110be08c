"""Deblurring and 4× super-resolution with a trained image model as the prior.

    python benchmarks/inverse.py RUN [--picture docs/inverse.png]

RUN is the folder of `ebm train experiment=mnist`. The rival is the exact posterior mean under a
Gaussian fitted to the same training images. Ours is the mean of a few posterior samples.
"""

import argparse

import torch
from torchvision.transforms.functional import gaussian_blur

import ebm
from ebm import checkpoint
from ebm.cli import objects
from ebm.evaluation.gallery import strips

IMAGES, DRAWS, NOISE, SHOWN = 24, 6, 0.05, 8
OPERATORS = {
    "Blurred": lambda x: gaussian_blur(x, 13, 2.0),
    "4× smaller": lambda x: torch.nn.functional.avg_pool2d(x, 4),
}


def psnr(x, clean):
    return float(-10 * (x - clean).square().flatten(1).mean(1).log10().mean())


def gaussian_posterior_mean(train, operator, seen):
    rows, d = train.flatten(1).double(), train[0].numel()
    matrix = operator(torch.eye(d).view(d, *train.shape[1:])).flatten(1).double()
    mean, covariance = rows.mean(0), rows.T.cov()
    blurred = matrix.T @ covariance @ matrix + NOISE**2 * torch.eye(matrix.shape[1])
    gain = torch.linalg.solve(blurred, matrix.T @ covariance)
    found = mean + (seen.flatten(1) - mean @ matrix) @ gain
    return found.view(-1, *train.shape[1:]).clamp(0, 1).float()


def posterior_draws(prior, operator, seen):
    def likelihood(x):
        return (operator(x) - seen).square().flatten(1).sum(1) / (2 * NOISE**2)

    return (prior + likelihood).sample(DRAWS, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--picture")
    options = parser.parse_args()
    splits = objects.build(checkpoint.read(options.run)["config"]["data"])
    prior, clean = ebm.load(options.run).as_energy(), splits.take(splits.test[:IMAGES])
    torch.manual_seed(0)
    shown = {"Clean": clean}
    for name, operator in OPERATORS.items():
        seen = operator(clean) + NOISE * torch.randn_like(operator(clean))
        theirs = gaussian_posterior_mean(splits.take(splits.train), operator, seen)
        ours = torch.stack([posterior_draws(prior, operator, each).mean(0) for each in seen])
        print(
            f"{name}: ebm {psnr(ours, clean):.2f} dB, Gaussian prior {psnr(theirs, clean):.2f} dB"
        )
        shown[name] = torch.nn.functional.interpolate(seen, clean.shape[2:])
        shown |= {f"{name}: Gaussian": theirs, f"{name}: EBM": ours}
    if options.picture:
        strips({name: x[:SHOWN] for name, x in shown.items()}).savefig(options.picture)


if __name__ == "__main__":
    main()
