"""A model of targets beside the conditionals of a joint GMM and of a KDE."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ebm.baselines.conditional import ConditionalGMM, ConditionalKDE
from ebm.data.targets import Pairs, TargetSplits
from ebm.errors import EBMError, NormalizerError
from ebm.evaluation import calibration, figures, report, summary
from ebm.evaluation.metrics import standard_error
from ebm.evaluation.results import Results
from ebm.models.conditional import ConditionalCategory, ConditionalDensity
from ebm.models.features import Features
from ebm.tensors import generator_for, in_chunks

MOST_TRAINING_ROWS, MOST_ROWS, SAMPLES, SHOWN, GRID = 20_000, 2000, 200, 6, 200
CHUNK_VALUES, COVERAGE, SMOOTHING = 2**17, 0.9, 1e-3
LIKELIHOOD = (
    "Mean log p(targets | other columns) of {count} test rows, in nats and the data's units, ± one "
    "standard error; higher is better. The lead compares the models row by row."
)
ERRORS = (
    f"From {SAMPLES} samples a row. CRPS and RMSE are in the target's units; lower is better. "
    f"Calibrated {COVERAGE:.0%} intervals hold {COVERAGE:.0%} of the outcomes."
)
VOTES = "The Brier score is the squared error of the probabilities; lower is better."
Baseline = ConditionalGMM | ConditionalKDE


class _TargetEvaluator:
    """The baselines see the same contexts and the same targets as the network does."""

    def __init__(self, splits: TargetSplits, preprocessing: tuple[Features, Any], seed: int):
        self.splits, (self.features, self.targets), self.seed = splits, preprocessing, seed
        self.val, self.test = splits.val.first(MOST_ROWS), splits.test.first(MOST_ROWS)
        if not len(self.test.weights):
            raise EBMError("No test row has every target, so the model cannot be evaluated.")
        generator = generator_for(seed, "baselines")
        x, y, held_x, held_y = (
            part
            for pairs in (splits.train.first(MOST_TRAINING_ROWS), self.val)
            for part in (self._context(pairs), self.targets.encode(pairs.targets, generator)[0])
        )
        self.baselines: dict[str, Baseline] = {
            "gmm": ConditionalGMM(x, y, held_x, held_y, seed),
            "kde": ConditionalKDE.fit(x, y, held_x, held_y),
        }
        self.validation_scores = {
            name: self.val.mean(self._log_prob(baseline, self.val))
            for name, baseline in self.baselines.items()
        }

    def _context(self, pairs: Pairs) -> Tensor:
        return self.features(pairs.given).double()

    def _each(self, baseline: Baseline, pairs: Pairs, work: Any) -> Tensor:
        """`work` on the mixtures and the targets of a few rows at a time."""
        x, size = self._context(pairs), CHUNK_VALUES // (baseline.components * self.targets.dim)
        return in_chunks(
            lambda rows: work(baseline.given(x[rows]), pairs.targets[rows]),
            torch.arange(len(x)),
            min(size, CHUNK_VALUES // SAMPLES),
        )

    def _log_prob(self, baseline: Baseline, pairs: Pairs) -> Tensor:
        raise NotImplementedError

    def _log_probs(self, model: Any, pairs: Pairs) -> dict[str, Tensor]:
        found = {name: self._log_prob(each, pairs) for name, each in self.baselines.items()}
        return {"ebm": model.log_prob_values(pairs.given, pairs.targets)} | found

    def _measures(self, model: Any) -> tuple[dict[str, Any], tuple, dict[str, Figure]]:
        """Metrics beside the likelihood, the report's section on them, and figures by title."""
        raise NotImplementedError

    def results(self, model: Any, history: Sequence[Sequence[float]]) -> Results:
        curve = {"Training": figures.learning_curve(history, self.validation_scores)}
        try:
            log_probs = self._log_probs(model, self.test)
            measures, section, drawn = self._measures(model)
        except NormalizerError as error:
            verdict = "unknown", f"No verdict: {error}"
            page = report.page(verdict, list(curve.items()), self.splits.summary())
            failed = {"test_log_likelihood": {}, "log_z": {"failure": str(error)}}
            return Results(failed, curve, page, verdict[1])
        leads = {name: log_probs["ebm"] - log_probs[name] for name in self.baselines}
        settings = {"ebm": f"sigma {model.sigma:.2g}" if hasattr(model, "sigma") else ""}
        metrics = measures | {
            "test_log_likelihood": {name: self.test.mean(v) for name, v in log_probs.items()},
            "test_log_likelihood_stderr": {n: standard_error(v) for n, v in log_probs.items()},
            "ebm_lead": {name: self.test.mean(lead) for name, lead in leads.items()},
            "ebm_lead_stderr": {name: standard_error(lead) for name, lead in leads.items()},
            "settings": settings | {name: each.setting for name, each in self.baselines.items()},
            "log_z": {"failure": None},
        }
        table, verdict, drawn = (
            summary.likelihood_table(metrics),
            summary.verdict(metrics),
            drawn | curve,
        )
        text = LIKELIHOOD.format(count=len(self.test.weights))
        sections = [("Likelihood", text, table), section, *drawn.items()]
        closing = "\n\n".join([summary.as_text(table), summary.as_text(section[-1]), verdict[1]])
        page = report.page(verdict, sections, self.splits.summary())
        return Results(metrics, drawn, page, f"\n{closing}")


class RegressionEvaluator(_TargetEvaluator):
    def _log_prob(self, baseline: Baseline, pairs: Pairs) -> Tensor:
        return self._each(baseline, pairs, lambda q, y: self.targets.log_prob(y, q.log_prob))

    def _samples(self, model: ConditionalDensity, pairs: Pairs) -> dict[str, Tensor]:
        """(rows, n, k) from each model."""
        generator = generator_for(self.seed, "samples")
        samples = {"ebm": model.sample_values(pairs.given, SAMPLES, self.seed)}
        for name, baseline in self.baselines.items():
            y = self._each(
                baseline, pairs, lambda q, _: q.sample(SAMPLES, generator).transpose(0, 1)
            )
            samples[name] = self.targets.decode(self.targets.unscaled(y))
        return samples

    def _predictions(self, model: ConditionalDensity, pairs: Pairs) -> Figure:
        """The first few rows, which are in random order."""
        pairs, names = pairs.first(SHOWN), self.splits.targets.names
        samples = self._samples(model, pairs)
        if len(names) > 1:
            return calibration.cloud_figure(samples, pairs.targets, names)
        seen = torch.cat([samples["ebm"][..., 0], pairs.targets], 1)
        low, high = seen.amin(1, keepdim=True), seen.amax(1, keepdim=True)
        column = self.splits.targets.columns[0]
        margin = 0.3 * (high - low).clamp(min=column.step)
        low, high = (low - margin).clamp(min=column.low), (high + margin).clamp(max=column.high)
        grids = low + (high - low) * torch.linspace(0, 1, GRID)
        given, _, weights = (part.repeat_interleave(GRID, 0) for part in pairs)
        log_probs = self._log_probs(model, Pairs(given, grids.view(-1, 1), weights))
        densities = {name: each.exp().view_as(grids) for name, each in log_probs.items()}
        return calibration.density_figure(grids, densities, pairs.targets[:, 0], names[0])

    def progress_pictures(self, model: ConditionalDensity) -> dict[str, Figure]:
        try:
            return {"predictions": self._predictions(model, self.val)}
        except NormalizerError:  # which further training may mend
            return {}

    def _measures(
        self, model: ConditionalDensity
    ) -> tuple[dict[str, Any], tuple, dict[str, Figure]]:
        outcomes, generator = self.test.targets, generator_for(self.seed, "ties")
        table = [["Model", "Target", "CRPS", "RMSE", f"{COVERAGE:.0%} intervals cover"]]
        metrics: dict[str, Any] = {"crps": {}, "rmse": {}, "coverage": {}, "by_target": {}}
        shares = {}
        for name, samples in self._samples(model, self.test).items():
            shares[name] = calibration.rank_shares(samples, outcomes, generator)
            scores = calibration.crps(samples, outcomes).mean(0)
            errors = (samples.mean(1) - outcomes).square().mean(0).sqrt()
            metrics["crps"][name], metrics["rmse"][name] = (
                float(scores.mean()),
                float(errors.mean()),
            )
            metrics["coverage"][name] = calibration.coverage(shares[name], COVERAGE)
            for j, target in enumerate(self.splits.targets.names):
                score, error = float(scores[j]), float(errors[j])
                covered = calibration.coverage(shares[name][:, j], COVERAGE)
                found = {"crps": score, "rmse": error, "coverage": covered}
                metrics["by_target"].setdefault(target, {})[name] = found
                cells = [f"{score:.4g}", f"{error:.4g}", f"{covered:.1%}"]
                table.append([summary.LABELS[name], target, *cells])
        drawn = {
            "Calibration": calibration.interval_figure(shares),
            "Predictions": self._predictions(model, self.test),
        }
        return metrics, ("Errors and intervals", ERRORS, table), drawn


class ClassificationEvaluator(_TargetEvaluator):
    def _chances(self, baseline: Baseline, pairs: Pairs) -> Tensor:
        """The conditional mean of the one-hot target, kept away from zero."""
        means = self._each(baseline, pairs, lambda q, _: q.mean)
        floored = means.clamp(min=SMOOTHING / self.targets.dim)
        return floored / floored.sum(1, keepdim=True)

    def _log_prob(self, baseline: Baseline, pairs: Pairs) -> Tensor:
        return self._chances(baseline, pairs).gather(1, pairs.targets.long())[:, 0].log()

    def _predictions(self, model: ConditionalCategory, pairs: Pairs) -> Figure:
        given, codes, _ = pairs.first(SHOWN)
        chances = model.category_log_probs(given).exp()
        return calibration.chances_figure(chances, codes[:, 0].long(), model.categories)

    def progress_pictures(self, model: ConditionalCategory) -> dict[str, Figure]:
        return {"predictions": self._predictions(model, self.val)}

    def _measures(
        self, model: ConditionalCategory
    ) -> tuple[dict[str, Any], tuple, dict[str, Figure]]:
        codes = self.test.targets[:, 0].long()
        chances = {"ebm": model.category_log_probs(self.test.given).exp()}
        chances |= {name: self._chances(each, self.test) for name, each in self.baselines.items()}
        outcomes = torch.nn.functional.one_hot(codes, self.targets.dim)
        metrics = {
            "accuracy": {n: self.test.mean(p.argmax(1) == codes) for n, p in chances.items()},
            "brier": {
                n: self.test.mean((p - outcomes).square().sum(1)) for n, p in chances.items()
            },
        }
        columns = {"accuracy": ("Accuracy", ".1%"), "brier": ("Brier score", ".4f")}
        drawn = {
            "Calibration": calibration.reliability_figure(chances, codes),
            "Predictions": self._predictions(model, self.test),
        }
        table = summary.measures_table(metrics, columns, list(chances))
        return metrics, ("Errors", VOTES, table), drawn
