"""A table's model beside its baselines, and the evaluator that suits each kind of data."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from ebm.data.splits import Splits
from ebm.evaluation import figures, report, summary
from ebm.evaluation.baselines import Baseline, distinct, fit_baselines, fit_binary_baselines
from ebm.evaluation.comparison import Comparison, compare, compare_bits
from ebm.evaluation.images import ImageEvaluator
from ebm.evaluation.results import Evaluator, Results
from ebm.models.binary import BinaryDensity
from ebm.models.density import Density
from ebm.normalizer.importance import importance_log_weights, log_mean_weight
from ebm.samplers import Gibbs, Ladder
from ebm.tensors import generator_for

PICTURED_SAMPLES, PICTURE_DRAWS = 1000, 4000
LIKELIHOOD = (
    "Mean nats a row on test rows, in the data's units, ± one standard error; higher is better. "
    "The lead compares the models row by row, and includes the uncertainty of log Z."
)
QUALITY = (
    "Lower is better. A classifier at 50% cannot tell samples from test rows. Samples much nearer "
    "to the training rows than the test rows are would be copies."
)
CHAINS = (
    "Short chains of each local sampler, judged on their worst coordinate. They mix slowly between "
    "separate modes, which is why samples come by default from walking down the noise ladder."
)


def evaluator_for(splits: Any, preprocessing: Any, seed: int) -> Evaluator:
    if splits.kind == "images":
        return ImageEvaluator(splits, seed)
    if splits.kind == "binary":
        return TableEvaluator(splits, fit_binary_baselines(splits, seed), seed)
    return TableEvaluator(splits, fit_baselines(splits, preprocessing[0], seed), seed)


class TableEvaluator:
    def __init__(self, splits: Splits, baselines: dict[str, Baseline], seed: int) -> None:
        self.splits, self.baselines, self.seed = splits, baselines, seed
        self.validation_scores = {
            n: r.mean_log_prob(splits, splits.val) for n, r in distinct(baselines).items()
        }

    def progress_pictures(self, model: Density | BinaryDensity) -> dict[str, Figure]:
        splits, generator = self.splits, generator_for(0)
        if isinstance(model, BinaryDensity):
            x = Gibbs(sweeps=1).draw_bits(model.level, model.mixture, PICTURED_SAMPLES, generator)
            return {"frequencies": figures.frequencies(splits, {"ebm": x})}
        latent = model.latent
        y = Ladder(levels=12, moves=1, jumps=4).draw(latent.target, PICTURED_SAMPLES, generator)
        samples = {"ebm": latent.transform.inverse(y)}
        if not figures.has_plain_axes(splits):
            return {"marginals": figures.marginals(splits, samples)}
        draws = latent.target.proposal.sample(PICTURE_DRAWS, generator)
        log_z, _ = log_mean_weight(
            importance_log_weights(latent.energy, latent.target.proposal, draws)
        )

        def log_prob(x: Tensor) -> Tensor:
            return latent.log_density(x) - log_z

        return {
            "density": figures.densities(splits, {"ebm": log_prob}),
            "score": figures.score_field(splits, log_prob),
            "samples": figures.scatter(splits, samples) or figures.marginals(splits, samples),
        }

    def results(
        self, model: Density | BinaryDensity, history: Sequence[Sequence[float]]
    ) -> Results:
        splits = self.splits
        if isinstance(model, BinaryDensity):
            comparison = compare_bits(model, splits, self.baselines, self.seed)
            drawn = {"Frequencies": figures.frequencies(splits, comparison.samples)}
        else:
            comparison = compare(model, splits, self.baselines, self.seed)
            drawn = self._pictures(comparison)
        drawn["Training"] = figures.learning_curve(history, self.validation_scores)
        metrics = comparison.metrics
        likelihoods, log_z = summary.likelihood_table(metrics), summary.log_z_line(metrics)
        sections: list[tuple] = [("Likelihood", LIKELIHOOD, likelihoods, log_z), *drawn.items()]
        sections.append(("Other measures", QUALITY, summary.quality_table(metrics)))
        if "samplers" in metrics:
            sections.append(("Markov chains", CHAINS, summary.sampler_table(metrics)))
        verdict = summary.verdict(metrics)
        closing = "\n".join(["", summary.as_text(likelihoods), log_z, "", verdict[1]])
        return Results(metrics, drawn, report.page(verdict, sections, splits.summary()), closing)

    def _pictures(self, comparison: Comparison) -> dict[str, Figure]:
        """By title. Of the baselines, only the better GMM and the better KDE are drawn."""
        splits, likelihood = self.splits, comparison.metrics["test_log_likelihood"]
        best = [
            max((name for name in comparison.samples if name.startswith(kind)), key=likelihood.get)
            for kind in ("gmm", "kde")
        ]
        samples = {name: comparison.samples[name] for name in ("ebm", *best)}
        drawn: dict[str, Figure | None] = {}
        if figures.has_plain_axes(splits):
            names = [name for name in ("truth", *samples) if name in comparison.log_probs]
            drawn["Density"] = figures.densities(
                splits, {n: comparison.log_probs[n] for n in names}
            )
            drawn["Score"] = figures.score_field(splits, comparison.log_probs["ebm"])
        drawn["Samples"] = figures.scatter(splits, samples)
        drawn["Marginals"] = figures.marginals(splits, {n: samples[n] for n in ("ebm", best[0])})
        return {title: figure for title, figure in drawn.items() if figure}
