import math

import pytest
import torch

from ebm.evaluation import metrics
from ebm.evaluation.summary import verdict


def test_finite_differences_give_a_gaussians_score():
    x, theta = torch.randn(10, 2).double(), torch.tensor([1.0, 9.0]).double()
    found = metrics.score_and_laplacian(lambda x: -(x * x) @ theta / 2, x, 0.01 / theta)
    torch.testing.assert_close(found, (-theta * x, torch.full((10,), -10.0).double()))


def test_two_sample_measures_tell_only_different_laws_apart():
    a, b, shifted = (
        torch.randn(800, 2),
        torch.randn(800, 2),
        torch.randn(800, 2) + torch.tensor([2, 0]),
    )
    assert abs(metrics.mmd(a, b)) < 0.003 < 0.05 < metrics.mmd(shifted, b)
    assert metrics.classifier_accuracy(a, b, 0) == pytest.approx(0.5, abs=0.05)
    best = (1 + math.erf(1 / math.sqrt(2))) / 2
    assert metrics.classifier_accuracy(shifted, b, 0) == pytest.approx(best, abs=0.04)
    assert metrics.nearest_distance(a[:50], a) < 0.002 < metrics.nearest_distance(b, a)


@pytest.mark.parametrize(
    ("lead", "failure", "words"),
    [
        (0.5, None, "The EBM beats every baseline. It leads the best, KDE, by 0.500"),
        (-0.5, None, "A baseline wins: KDE"),
        (-0.1, None, "Too close to call"),
        (0.5, "why", "No verdict"),
    ],
)
def test_the_verdict_is_plain(lead, failure, words):
    found = {
        "log_z": {"failure": failure},
        "settings": dict.fromkeys(["ebm", "gmm", "kde"]),
        "test_log_likelihood": {"gmm": -2, "kde": -1},
        "ebm_lead": {"kde": lead},
        "ebm_lead_stderr": {"kde": 0.1},
    }
    assert verdict(found)[1].startswith(words)
