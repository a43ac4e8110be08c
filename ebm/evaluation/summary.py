"""The metrics in words and table cells, for the terminal and the report alike."""

import math
from typing import Any

LABELS = {
    "ebm": "EBM",
    "gmm": "GMM",
    "kde": "KDE",
    "histogram": "Histogram",
    "gmm_transformed": "GMM on warped columns",
    "kde_transformed": "KDE on warped columns",
    "binned": "Network on binned columns",
    "bernoulli_mixture": "Bernoulli mixture",
    "independent": "Independent bits",
    "training": "Training images",
    "truth": "True density",
    "test_rows": "Test rows",
}
Table = list[list[str]]


def number(value: float | None, form: str = ".3f") -> str:
    return "" if value is None else format(value, form) if math.isfinite(value) else "n/a"


def _models(metrics: dict[str, Any]) -> list[str]:
    return [*metrics["settings"], *["truth"] * ("truth" in metrics["test_log_likelihood"])]


def verdict(metrics: dict[str, Any]) -> tuple[str, str]:
    """One of win, tie, loss and unknown, and a sentence that says so."""
    if failure := metrics["log_z"]["failure"]:
        return "unknown", f"No verdict: log Z has not converged ({failure})."
    baselines = [name for name in metrics["settings"] if name != "ebm"]
    best = max(baselines, key=lambda name: metrics["test_log_likelihood"][name])
    lead, error = metrics["ebm_lead"][best], metrics["ebm_lead_stderr"][best]
    margin = f"{abs(lead):.3f} ± {error:.3f} nats a row"
    if lead > 2 * error:
        return (
            "win",
            f"The EBM beats every baseline. It leads the best, {LABELS[best]}, by {margin}.",
        )
    if lead < -2 * error:
        return "loss", f"A baseline wins: {LABELS[best]} beats the EBM by {margin}."
    side = "ahead of" if lead > 0 else "behind"
    return (
        "tie",
        f"Too close to call: the EBM is {margin} {side} the best baseline, {LABELS[best]}.",
    )


def at_a_glance(metrics: dict[str, Any]) -> list[str]:
    """A few sentences for a reader who knows neither likelihoods nor Markov chains."""
    lines = [
        f"The model learnt from {metrics['rows']['train']:,} rows, and is judged here on "
        f"{metrics['rows']['test']:,} others. The line above compares how probable it and the "
        "usual methods find those rows: a lead of 0.1 nats makes a row about 10% more probable."
    ]
    if skipped := metrics["incomplete_test_rows"]:
        lines[0] += f" Test rows with a gap or a new category ({skipped:,}) are not counted."
    if "classifier_accuracy" in metrics:
        lines.append(
            f"Shown a real row or a sample, a classifier says which it is "
            f"{metrics['classifier_accuracy']['ebm']:.0%} of the time. Guessing gives 50%."
        )
        lines.append(
            f"{metrics['closeness']['ebm']:.0%} of samples lie nearer to a training row than to an "
            "unseen one. About 50% means that they are new; much more, that they are copies."
        )
    if pairs := metrics.get("impossible_pairs"):
        lines.append(
            f"{pairs['ebm']:.1%} of samples pair two common categories that never meet in "
            f"training, as do {pairs['test_rows']:.1%} of the unseen rows."
        )
    return lines


def log_z_line(metrics: dict[str, Any]) -> str:
    log_z = metrics["log_z"]
    found = log_z["diagnostics"].items()
    details = "".join(f", {k.replace('_', ' ')} {v:.{0 if v > 9 else 2}f}" for k, v in found)
    return f"log Z = {log_z['value']:.3f} ± {log_z['stderr']:.3f} ({log_z['method']}{details})"


def with_error(metrics: dict[str, Any], key: str, name: str, form: str = ".3f") -> str:
    if not math.isfinite(metrics[key].get(name, math.nan)):
        return "n/a" * (name in metrics[key])
    return f"{number(metrics[key][name], form)} ± {number(metrics[f'{key}_stderr'][name])}"


def likelihood_table(metrics: dict[str, Any]) -> Table:
    rows = [
        [
            LABELS[name],
            with_error(metrics, "test_log_likelihood", name),
            with_error(metrics, "ebm_lead", name, "+.3f"),
            metrics["settings"].get(name, ""),
        ]
        for name in _models(metrics)
    ]
    return [["Model", "Test log-likelihood", "EBM's lead (paired)", "Chosen on validation"], *rows]


def quality_table(metrics: dict[str, Any]) -> Table:
    columns = {
        "kl": ("KL from the truth", ".4f"),
        "fisher_divergence": ("Fisher divergence", ".3g"),
        "score_matching_loss": ("Score-matching loss", ".4g"),
        "mmd": ("MMD²", ".4f"),
        "classifier_accuracy": ("Classifier accuracy", ".1%"),
        "impossible_pairs": ("Impossible pairs", ".1%"),
        "nearest_training_row": ("Nearest training row", ".3g"),
    }
    return measures_table(metrics, columns, [*_models(metrics), "test_rows"])


def measures_table(
    metrics: dict[str, Any], columns: dict[str, tuple[str, str]], models: list[str]
) -> Table:
    """`columns` gives each metric's title and number format."""
    columns = {key: column for key, column in columns.items() if key in metrics}
    rows = [
        [
            LABELS[name],
            *(number(metrics[key].get(name), form) for key, (_, form) in columns.items()),
        ]
        for name in models
    ]
    return [["Model", *(title for title, _ in columns.values())], *rows]


def sampler_table(metrics: dict[str, Any]) -> Table:
    rows = [
        [
            name.capitalize() if name == "langevin" else name.upper(),
            number(each["acceptance"], ".0%"),
            f"{number(each['effective_sample_size'], '.0f')} of {each['draws']}",
            number(each["r_hat"]),
            "yes" if each["r_hat"] < 1.01 else "no",
        ]
        for name, each in metrics["samplers"].items()
    ]
    return [["Chains", "Acceptance", "Effective samples", "R-hat", "Mixed"], *rows]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
