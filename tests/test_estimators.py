import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ebm


def small(dim):
    return ebm.nets.MLP(dim, width=8, depth=1)


@pytest.mark.parametrize(
    "estimator",
    [
        ebm.DensityEstimator(small, transform_kind="whiten", max_steps=2),
        ebm.OutlierDetector(model=small, max_steps=2),
        ebm.Imputer(small, transform_kind="whiten", max_steps=2),
    ],
    ids=["density", "detector", "imputer"],
)
def test_scikit_learns_checks(estimator, monkeypatch):
    monkeypatch.setattr("ebm.transforms.warp.STEPS", 20)  # the checks fit some seventy times
    monkeypatch.setattr("ebm.normalizer.choice.EXPLORERS", 600)
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert not {
        each["check_name"]: each["exception"] for each in results if each["status"] == "failed"
    }


def test_a_search_over_a_pipeline_is_quiet_and_writes_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    z = np.random.default_rng(0).normal(size=(600, 2))
    x = np.c_[z[:, 0], z[:, 1] / 5 + z[:, 0] ** 2]
    pipeline = make_pipeline(StandardScaler(), ebm.DensityEstimator(random_state=0))
    search = GridSearchCV(pipeline, {"densityestimator__max_steps": [1, 200]}, cv=2).fit(x)
    assert search.best_params_ == {"densityestimator__max_steps": 200}
    assert pickle.loads(pickle.dumps(search)).score(x) == search.score(x)
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_sample_weights_move_the_mass():
    x = np.random.default_rng(0).normal(size=(2000, 1)) + np.tile([[-2.5], [2.5]], (1000, 1))
    fitted = ebm.DensityEstimator(max_steps=1200, random_state=0).fit(
        x, None, np.tile([3, 1], 1000)
    )
    assert (fitted.sample(4000, random_state=0) < 0).mean() == pytest.approx(0.75, abs=0.04)


def test_frames_keep_their_names_types_and_total_probability():
    random = np.random.default_rng(0)
    on, colour = random.random(600) < 0.3, random.choice(["red", "blue", "green"], 600)
    frame = pd.DataFrame({"on": on, "colour": pd.Categorical(colour)})
    fitted = ebm.DensityEstimator(max_steps=200, random_state=0).fit(frame)
    draws = fitted.sample(2000, random_state=0)
    assert draws["on"].dtype == bool and set(draws["colour"]) == set(colour)
    probabilities = np.exp(fitted.score_samples(frame.drop_duplicates()[["colour", "on"]]))
    assert probabilities.sum() == pytest.approx(1, abs=0.06)


def test_a_large_heap_keeps_its_share_in_samples_and_in_probability():
    x = np.random.default_rng(0).gamma(3, 2, (2000, 1)) * (np.arange(2000) % 5 > 1)[:, None]
    fitted = ebm.DensityEstimator(max_steps=900, random_state=0).fit(x)
    share, chance = (fitted.sample(8000, 0) == 0).mean(), np.exp(fitted.score([[0.0]]))
    assert share == pytest.approx(0.4, abs=0.05) and chance == pytest.approx(share, abs=0.025)


def test_the_detector_flags_exactly_the_small_p_values():
    random = np.random.default_rng(0)
    detector = ebm.OutlierDetector(max_steps=50, random_state=0).fit(random.normal(size=(3000, 3)))
    fresh = random.normal(size=(4000, 3))
    flagged = detector.predict(fresh) == -1
    assert np.array_equal(flagged, detector.p_values(fresh) <= 0.05)
    assert flagged.mean() == pytest.approx(0.05, abs=0.025)
    assert detector.predict([[0, 0, 9], [0, 0, 1e300]]).tolist() == [-1, -1]


COLUMNS = {
    "normal": lambda z: z,
    "huge": lambda z: z * 1e100,
    "minute": lambda z: z * 1e-100,
    "constant": lambda z: 0 * z + 2,
    "binary": lambda z: z > 1,
    "counts": lambda z: np.exp(z).round(),
    "heavy": lambda z: z / np.roll(z, 1) ** 3,
    "mostly zero": lambda z: z * (z > 1),
    "mostly empty": lambda z: np.where(z > 0.8, z, np.nan),
}


@settings(max_examples=15)
@given(
    rows=st.sampled_from([5, 12, 80]),
    columns=st.lists(
        st.tuples(st.sampled_from(list(COLUMNS)), st.integers(0, 2)), min_size=1, max_size=4
    ),
)
def test_odd_tables_end_in_a_finite_model_or_a_clear_error(rows, columns):
    z = np.random.default_rng(rows).normal(size=(3, rows))
    x = np.stack([COLUMNS[name](z[source]) for name, source in columns], 1).astype(float)
    try:
        fitted = ebm.DensityEstimator(small, max_steps=5, random_state=0).fit(x)
    except ebm.EBMError as error:
        assert any(cause in str(error) for cause in ("varies", "no values", "at least", "too few"))
    else:
        assert np.isfinite(fitted.score_samples(x)).all()
        assert np.isfinite(fitted.sample(20, random_state=0)).all()
