"""An image model beside a GMM and a KDE."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ebm.baselines.images import PixelKDE, PrincipalGMM
from ebm.data.images import ImageSplits
from ebm.evaluation import figures, gallery, report, summary
from ebm.evaluation.features import FeatureNetwork, coverage, frechet_distance
from ebm.evaluation.metrics import standard_error
from ebm.evaluation.results import Results
from ebm.models.images import ImageModel
from ebm.normalizer.flow import STEPS, flow_log_density
from ebm.operations import Bound
from ebm.tensors import generator_for, moved, normal_like, uniform_like

SIGMA, LEVELS, SHOWN = 0.3, 255, 12
MOST_SAMPLES, MOST_DENOISED, MOST_LIKELIHOODS, CHECKED_LIKELIHOODS = 2000, 2000, 128, 8
GMM_VALUES, KDE_VALUES, MOST_GMM_IMAGES = 2**25, 2**23, 20_000
CONFIDENT = 0.9
MOST_LABELS, SAMPLES_A_LABEL = 20, 50
QUALITY = (
    "Fréchet distance, precision and recall are taken between {count} samples and as many test "
    "images, in the features of {name} (test accuracy {accuracy:.1%}). This is not FID. Training "
    "images show what that many real images score. The KDE's samples are training images with "
    "speckle. PSNR is the mean over images, for Gaussian noise of {sigma} on pixels of 0 to 1. "
    "Bits per dimension are for dequantised 8-bit pixels; the EBM's come from its probability-flow "
    "ODE."
)


class ImageEvaluator:
    def __init__(self, splits: ImageSplits, seed: int) -> None:
        self.splits, self.seed, self.values = splits, seed, math.prod(splits.shape)
        self.validation_scores: dict[str, float] = {}

    def _noisy(self, x: Tensor) -> Tensor:
        return x + SIGMA * normal_like(x, generator_for(self.seed, "denoising"))

    def _dequantised(self, indices: Tensor) -> Tensor:
        x = self.splits.take(indices)
        return x + (uniform_like(x, generator_for(self.seed, "dequantising")) - 0.5) / LEVELS

    def progress_pictures(self, model: ImageModel) -> dict[str, Figure]:
        samples, x = (
            torch.from_numpy(model.sample(64, 0)),
            self.splits.take(self.splits.val[:SHOWN]),
        )
        pairs = {"Clean": x, "Noisy": (noisy := self._noisy(x))}
        return {
            "samples": gallery.grids({"EBM": samples}),
            "denoising": gallery.strips(pairs | {"EBM": torch.tensor(model.denoise(noisy, SIGMA))}),
            "nearest": gallery.nearest_training_images(self.splits, samples[:SHOWN]),
        }

    def _baselines(self) -> dict[str, Any]:
        def rows(indices: Tensor, count: int) -> Tensor:
            return self._dequantised(indices[: max(count, 100)]).flatten(1).double()

        train, val = self.splits.train, self.splits.val
        most = min(MOST_GMM_IMAGES, GMM_VALUES // self.values)
        return {
            "gmm": PrincipalGMM(self.seed).fit(rows(train, most), rows(val, most // 8)),
            "kde": PixelKDE().fit(rows(train, KDE_VALUES // self.values), rows(val, 100)),
        }

    def results(self, model: ImageModel, history: Sequence[Sequence[float]]) -> Results:
        splits, baselines, classifier = (
            self.splits,
            self._baselines(),
            FeatureNetwork(self.splits, self.seed),
        )
        # Large images cost more, so fewer of them are drawn.
        share = min(1.0, 3072 / self.values)
        test = splits.take(splits.test[: round(MOST_SAMPLES * share)])
        count, noisy = max(len(test), 64), self._noisy(test[:MOST_DENOISED])
        samples = {"ebm": torch.from_numpy(model.sample(count, self.seed))}
        denoised = {"ebm": torch.from_numpy(model.denoise(noisy, SIGMA))}
        for name, baseline in baselines.items():
            samples[name] = baseline.sample(count, self.seed).view(-1, *splits.shape).clamp(0, 1)
            denoised[name] = (
                baseline.denoise(noisy.flatten(1).double(), SIGMA).view_as(noisy).clamp(0, 1)
            )
        errors = {
            name: (x - test[: len(x)]).square().mean((1, 2, 3)).clamp(1e-12)
            for name, x in denoised.items()
        }
        metrics = self._likelihoods(model, baselines, math.ceil(MOST_LIKELIHOODS * share))
        metrics |= _sample_quality(
            classifier, samples | {"training": splits.take(splits.train[:count])}, test
        )
        metrics |= {
            "denoising_psnr": {n: float(-10 * each.log10().mean()) for n, each in errors.items()},
            "pooled_denoising_psnr": {
                n: -10 * math.log10(each.mean()) for n, each in errors.items()
            },
            "feature_network": {
                "name": classifier.name,
                "accuracy": classifier.accuracy,
                "images": len(test),
            },
            "settings": {"ebm": ""}
            | {name: baseline.setting for name, baseline in baselines.items()},
        }
        shown = {"Clean": test, "Noisy": noisy} | {
            summary.LABELS[n]: x for n, x in denoised.items()
        }
        drawn = {
            "Samples": gallery.grids(
                {"Test images": test, "EBM": samples["ebm"], "GMM": samples["gmm"]}
            ),
            "Nearest training images": gallery.nearest_training_images(
                splits, samples["ebm"][:SHOWN]
            ),
            "Denoising": gallery.strips({name: x[:SHOWN] for name, x in shown.items()}),
            "Training": figures.learning_curve(history, {}, "mean validation PSNR, dB"),
        }
        if model.classes:
            metrics["label_accuracy"], by_label = self._by_label(model, classifier)
            drawn = {"Samples by label": by_label} | drawn
        table, verdict = _table(metrics), _verdict(metrics)
        text = QUALITY.format(count=len(test), sigma=SIGMA, **metrics["feature_network"])
        page = report.page(verdict, [("Measures", text, table), *drawn.items()], splits.summary())
        return Results(metrics, drawn, page, f"\n{summary.as_text(table)}\n\n{verdict[1]}")

    def _by_label(
        self, model: ImageModel, classifier: FeatureNetwork
    ) -> tuple[dict[str, float], Figure]:
        """The share of samples that the classifier reads as the label asked for, and some."""
        samples = {
            name: torch.from_numpy(
                model.sample(SAMPLES_A_LABEL, self.seed + label, given={"label": name})
            )
            for label, name in enumerate(model.classes[:MOST_LABELS])
        }
        votes = torch.stack([classifier.chances(x).argmax(1) for x in samples.values()])
        accuracy = float((votes == torch.arange(len(votes))[:, None]).float().mean())
        shown = {name.replace("$", r"\$"): x[:SHOWN] for name, x in samples.items()}
        return {"ebm": accuracy}, gallery.strips(shown)

    def _likelihoods(
        self, model: ImageModel, baselines: dict[str, Any], count: int
    ) -> dict[str, Any]:
        x = self._dequantised(self.splits.test[:count])
        nats = {"ebm": torch.from_numpy(model.log_prob(x))}
        nats |= {
            name: baseline.score_samples(x.flatten(1).double())
            for name, baseline in baselines.items()
        }
        # With one probe throughout, the two solutions differ only by the error of the steps.
        y = ((x[:CHECKED_LIKELIHOODS] - model.mean) / model.scale).to(next(model.net.parameters()))
        probe = normal_like(y, generator_for(self.seed)).sign()
        energy = Bound(model.net, context=moved(model.context, y.device))
        coarse, fine = (
            flow_log_density(energy, y, model.ends, probe.__getitem__, n)
            for n in (STEPS, 3 * STEPS)
        )
        errors = {name: standard_error(each) for name, each in nats.items()}
        solver = abs(float((coarse - fine).mean()))
        errors["ebm"], bits = math.hypot(errors["ebm"], solver), 1 / (self.values * math.log(2))
        return {
            "test_log_likelihood": {name: float(each.mean()) for name, each in nats.items()},
            "test_log_likelihood_stderr": errors,
            "bits_per_dimension": {
                n: math.log2(LEVELS) - float(e.mean()) * bits for n, e in nats.items()
            },
            "bits_per_dimension_stderr": {name: error * bits for name, error in errors.items()},
            "log_z": {"value": 0.0, "stderr": solver, "method": "probability flow"},
        }


def _sample_quality(
    classifier: FeatureNetwork, samples: dict[str, Tensor], test: Tensor
) -> dict[str, Any]:
    real = classifier.features(test)
    drawn = {name: classifier.features(x[: len(test)]) for name, x in samples.items()}
    found: dict[str, Any] = {
        "frechet_distance": {name: frechet_distance(each, real) for name, each in drawn.items()},
        "precision": {name: coverage(each, real) for name, each in drawn.items()},
        "recall": {name: coverage(real, each) for name, each in drawn.items()},
    }
    if classifier.labelled:
        votes = {name: classifier.chances(x).max(1) for name, x in samples.items()}
        found["confident"] = {
            n: float((v.values > CONFIDENT).float().mean()) for n, v in votes.items()
        }
        found["class_shares"] = {
            name: (vote.indices.bincount(minlength=classifier.classes) / len(vote.indices)).tolist()
            for name, vote in votes.items()
        }
    return found


def _table(metrics: dict[str, Any]) -> summary.Table:
    columns = {
        "frechet_distance": ("Fréchet distance", ".1f"),
        "precision": ("Precision", ".2f"),
        "recall": ("Recall", ".2f"),
        "denoising_psnr": ("PSNR, dB", ".2f"),
        "label_accuracy": ("Label as asked", ".1%"),
    }
    table = summary.measures_table(metrics, columns, ["ebm", "gmm", "kde", "training"])
    table[0] += ["Bits per dimension", "Chosen on validation"]
    for row, name in zip(table[1:], ("ebm", "gmm", "kde", "training"), strict=True):
        row += [
            summary.with_error(metrics, "bits_per_dimension", name),
            metrics["settings"].get(name, ""),
        ]
    return table


def _verdict(metrics: dict[str, Any]) -> tuple[str, str]:
    """By likelihood and by samples together: either alone is easy to win."""
    bits, distances = metrics["bits_per_dimension"], metrics["frechet_distance"]
    best = min(bits["gmm"], bits["kde"])
    wins = [bits["ebm"] < best, distances["ebm"] < distances["gmm"]]
    outcome, opening = [
        ("loss", "The baselines win"),
        ("tie", "A split result"),
        ("win", "The EBM beats the baselines"),
    ][sum(wins)]
    return outcome, (
        f"{opening}: {bits['ebm']:.2f} bits per dimension against {best:.2f}, and a Fréchet "
        f"distance of {distances['ebm']:.1f} against the GMM's {distances['gmm']:.1f}."
    )
