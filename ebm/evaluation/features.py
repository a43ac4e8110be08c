"""The network in whose features samples are compared with test images."""

import math

import torch
from torch import Tensor, nn

from ebm.data.images import ImageSplits
from ebm.tensors import in_chunks, seeded

MOST_STEPS, BATCH, RATE, FEATURES = 1500, 128, 4e-3, 128
NEIGHBOURS = 3


class FeatureNetwork:
    """A small convolutional classifier, trained here on the training images.

    It learns their labels or, if they have none, which way an image has been flipped. Its features
    need no download and suit the data, but distances in them compare only within one data set.
    """

    def __init__(self, splits: ImageSplits, seed: int) -> None:
        self.splits, self.labelled = splits, splits.labels is not None
        self.classes = 4 if splits.labels is None else int(splits.labels.max()) + 1
        with seeded(seed), torch.enable_grad():
            self._train()
        test = splits.test[:5000]
        x, labels = self._examples(test, torch.arange(len(test)) % 4)
        self.accuracy = float((self.chances(x).argmax(1) == labels).float().mean())

    @property
    def name(self) -> str:
        task = "the class labels" if self.labelled else "to tell which way an image is flipped"
        return f"a three-layer convolutional classifier, trained {'on ' * self.labelled}{task}"

    def _examples(self, indices: Tensor, flips: Tensor) -> tuple[Tensor, Tensor]:
        x = self.splits.take(indices)
        if self.splits.labels is not None:
            return x, self.splits.labels[indices]
        for bit, axis in ((1, 2), (2, 3)):
            x = torch.where((flips & bit).bool().view(-1, 1, 1, 1), x.flip(axis), x)
        return x, flips

    def _train(self) -> None:
        (channels, *size), train = self.splits.shape, self.splits.train
        pooling, layers = math.ceil(max(size) / 32), []
        for fan_in, fan_out in ((channels, 32), (32, 64), (64, 64)):
            layers += [nn.Conv2d(fan_in, fan_out, 3, 2, 1), nn.BatchNorm2d(fan_out), nn.ReLU()]
        body = nn.Sequential(nn.AvgPool2d(pooling, ceil_mode=True), *layers, nn.Flatten())
        flat = body(self.splits.take(train[:2])).shape[1]
        self.net = nn.Sequential(
            *body, nn.Linear(flat, FEATURES), nn.ReLU(), nn.Linear(FEATURES, self.classes)
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(self.net.parameters(), RATE, fused=True)
        steps = min(MOST_STEPS, 20 + len(train) // 8)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 20, 1 - step / steps)
            picks = train[torch.randint(len(train), (BATCH,))]
            x, labels = self._examples(picks, torch.randint(4, (BATCH,)))
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(x), labels).backward()
            optimizer.step()
        self.net.eval().requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        return in_chunks(self.net[:-1], x.float(), 512).double()

    def chances(self, x: Tensor) -> Tensor:
        return in_chunks(self.net, x.float(), 512).softmax(1)


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """‖μₐ − μᵦ‖² + tr(Σₐ + Σᵦ − 2(ΣₐΣᵦ)^½), between Gaussians fitted to two sets of rows."""
    first, second = (torch.atleast_2d(rows.T.cov(correction=int(len(rows) > 1))) for rows in (a, b))
    values, vectors = torch.linalg.eigh(first)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ second @ root).clamp(min=0).sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + (first + second).trace() - 2 * shared)


def coverage(rows: Tensor, by: Tensor) -> float:
    """The share of `rows` that some row of `by` has within reach of its third neighbour.

    Of samples by real rows, this is precision; the other way, recall (Kynkäänniemi et al. 2019).
    """
    reach = torch.cdist(by, by).kthvalue(min(NEIGHBOURS + 1, len(by))).values
    return float((torch.cdist(rows, by) <= reach).any(1).float().mean())
