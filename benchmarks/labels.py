"""How often a classifier reads a conditional image model's samples as the label asked for.

ebm train experiment=mnist data.conditional=true out=runs/labelled
python benchmarks/labels.py runs/labelled --grid docs/mnist.png
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import ebm
from ebm import checkpoint
from ebm.cli import objects
from ebm.evaluation import features
from ebm.io import pictures

CLASSIFIER_STEPS, SAMPLES, SHOWN = 4000, 100, 10  # longer than a report's, to pass 99% on MNIST


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--guidance", nargs="+", type=float, default=[1.0, 1.5])
    parser.add_argument("--grid", type=Path, help="the first samples at the last guidance")
    asked = parser.parse_args()
    model, splits = ebm.load(asked.run), objects.build(checkpoint.read(asked.run)["config"]["data"])
    with mock.patch.object(features, "MOST_STEPS", CLASSIFIER_STEPS):
        classifier = features.FeatureNetwork(splits, seed=0)
    votes = classifier.chances(splits.take(splits.test)).argmax(1)
    accuracy = (votes == splits.labels[splits.test]).float().mean()
    print(f"The classifier's test accuracy: {accuracy:.2%}")
    real = classifier.features(splits.take(splits.test[: SAMPLES * len(model.classes)]))
    for guidance in asked.guidance:
        drawn = np.stack(
            [
                model.sample(SAMPLES, seed, given={"label": label}, guidance=guidance)
                for seed, label in enumerate(model.classes)
            ]
        )
        x = torch.from_numpy(drawn).flatten(0, 1)
        right = classifier.chances(x).argmax(1) == torch.arange(len(x)) // SAMPLES
        recall = features.coverage(real, classifier.features(x))
        print(f"Guidance {guidance}: {right.float().mean():.1%} as asked; recall {recall:.2f}")
    if asked.grid:
        grid = pictures.tiled(np.concatenate(drawn[:, :SHOWN]), SHOWN)
        pictures.write_png(asked.grid, pictures.to_image(grid))


if __name__ == "__main__":
    main()
