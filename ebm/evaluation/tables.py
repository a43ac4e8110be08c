"""A table's model beside its baselines, and the evaluator that suits each kind of data."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from ebm.data.splits import Splits
from ebm.distributions.proposal import importance_log_weights
from ebm.evaluation import figures, report, summary
from ebm.evaluation.baselines import Baselines
from ebm.evaluation.comparison import Comparison, compare
from ebm.evaluation.conditional import ClassificationEvaluator, RegressionEvaluator
from ebm.evaluation.images import ImageEvaluator
from ebm.evaluation.results import Evaluator, Results
from ebm.inference.completion import Preprocessing
from ebm.inference.latent import Latent
from ebm.models.density import Density
from ebm.normalizer.importance import log_mean_weight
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
PAIRS = (
    "The commonest pairs in 2,000 samples that no training row has, though both values are common."
)
GAPS = "How often each column is empty, in the data and in samples drawn with gaps=true."
CHAINS = (
    "Short chains of each local sampler, judged on their worst coordinate. They mix slowly between "
    "separate modes, which is why the default sampler does not rest on them."
)


def evaluator_for(splits: Any, preprocessing: Any, seed: int) -> Evaluator:
    if splits.kind == "images":
        return ImageEvaluator(splits, seed)
    if splits.kind == "regression":
        return RegressionEvaluator(splits, preprocessing, seed)
    if splits.kind == "classification":
        return ClassificationEvaluator(splits, preprocessing, seed)
    return TableEvaluator(splits, preprocessing, seed)


class TableEvaluator:
    def __init__(self, splits: Splits, preprocessing: Preprocessing, seed: int) -> None:
        self.splits, self.seed = splits, seed
        self.baselines = Baselines.fit(splits, preprocessing.transform, seed)
        self.validation_scores = self.baselines.mean_log_probs(splits.val, preprocessing.discrete)

    def progress_pictures(self, model: Density) -> dict[str, Figure]:
        splits, latent, generator = self.splits, model.latent, generator_for(0)
        blank = splits.train.values[:1] * math.nan
        quick = Ladder(levels=12, moves=1, jumps=4) if isinstance(latent, Latent) else Gibbs(1)
        x = latent.draw(splits.schema.encode(blank), PICTURED_SAMPLES, quick, generator)
        samples = {"ebm": model.joint.finished(blank, x, generator)}
        if not isinstance(latent, Latent):
            return {"frequencies": figures.frequencies(splits, samples)}
        if not figures.has_plain_axes(splits):
            return {"marginals": figures.marginals(splits, samples)}
        draws = latent.target.proposal.sample(PICTURE_DRAWS, generator)
        log_weights = importance_log_weights(latent.energy, latent.target.proposal, draws)

        def log_prob(x: Tensor) -> Tensor:
            return latent.log_density(x) - log_mean_weight(log_weights)[0]

        return {
            "density": figures.densities(splits, {"ebm": log_prob}),
            "score": figures.score_field(splits, log_prob),
            "samples": figures.scatter(splits, samples) or figures.marginals(splits, samples),
        }

    def results(self, model: Density, history: Sequence[Sequence[float]]) -> Results:
        comparison = compare(model, self.splits, self.baselines, self.seed)
        drawn, metrics = self._pictures(comparison), comparison.metrics
        drawn["Training"] = figures.learning_curve(history, self.validation_scores)
        likelihoods, log_z = summary.likelihood_table(metrics), summary.log_z_line(metrics)
        sections: list[tuple] = [("At a glance", *summary.at_a_glance(metrics))]
        sections += [("Likelihood", LIKELIHOOD, likelihoods, log_z), *drawn.items()]
        if pairs := metrics.get("commonest_impossible_pairs"):
            rows = [[pair, str(count)] for pair, count in pairs.items()]
            sections.append(("Impossible combinations", PAIRS, [["Pair", "Samples"], *rows]))
        if gaps := metrics.get("gaps"):
            rows = [
                [name, *(f"{share:.1%}" for share in each.values())] for name, each in gaps.items()
            ]
            sections.append(("Gaps", GAPS, [["Column", "Training rows", "Samples"], *rows]))
        sections.append(("Other measures", QUALITY, summary.quality_table(metrics)))
        if "samplers" in metrics:
            sections.append(("Markov chains", CHAINS, summary.sampler_table(metrics)))
        verdict = summary.verdict(metrics)
        closing = "\n".join(["", summary.as_text(likelihoods), log_z, "", verdict[1]])
        page = report.page(verdict, sections, self.splits.summary())
        return Results(metrics, drawn, page, closing)

    def _pictures(self, comparison: Comparison) -> dict[str, Figure]:
        """By title. Of the baselines, only the better GMM and the better KDE are drawn."""
        splits, likelihood = self.splits, comparison.metrics["test_log_likelihood"]
        if splits.kind == "binary":
            return {"Frequencies": figures.frequencies(splits, comparison.samples)}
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
        drawn["Marginals"] = figures.marginals(splits, {n: samples[n] for n in ("ebm", best[0])})
        drawn["Pairs of categories"] = figures.category_pairs(splits, samples["ebm"])
        drawn["Samples"] = figures.scatter(splits, samples)
        return {title: figure for title, figure in drawn.items() if figure}
