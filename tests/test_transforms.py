import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ebm.transforms import recognition
from ebm.transforms.columns import Column
from ebm.transforms.transform import KINDS, Transform

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=2000)


def awkward(n=1500):
    z = torch.randn(n, 3).double()
    comb = (4 * z[:, 2]).round() + torch.rand(n) / 5
    return torch.stack([z[:, 0].exp() * 1e4, z[:, 0] + z[:, 1] ** 3, comb], 1)


@pytest.mark.parametrize("kind", KINDS)
def test_inverse_and_log_determinant(kind):
    x = awkward()
    transform = Transform.fit(x, kind)
    rows = torch.cat([x[:20], x[:2] * 50 + 1e3])
    y, log_det = transform.forward(rows)
    torch.testing.assert_close(transform.inverse(y), rows, rtol=1e-6, atol=1e-6)
    jacobian = torch.autograd.functional.jacobian(lambda x: transform.forward(x)[0].sum(0), rows)
    torch.testing.assert_close(jacobian.transpose(0, 1).slogdet().logabsdet, log_det)


def test_relief_flattens_a_comb_and_leaves_smooth_columns_alone():
    x, fresh = awkward(), awkward()

    def likelihood(kind):
        y, log_det = Transform.fit(x, kind).forward(fresh)
        return float((log_det - (y**2).sum(1) / 2).mean())

    assert likelihood("fine") > likelihood("warp") + 0.8  # the comb is worth log 5 = 1.6
    assert Transform.fit(torch.randn(1500, 3).double(), "fine").relief is None


def test_relief_does_not_fling_an_outlier_further():
    x = awkward()
    x[0, 2] = 1e4
    reach = [Transform.fit(x, kind).forward(x)[0].abs().max() for kind in ("warp", "fine")]
    assert reach[1] < 1.2 * reach[0]


def test_whitening_does_not_trust_a_covariance_from_few_rows():
    y = Transform.fit(torch.randn(60, 50).double(), "whiten").forward(
        torch.randn(500, 50).double()
    )[0]
    assert y.var() < 1.3


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (NORMAL, {"kind": "continuous", "step": 0.0, "atoms": []}),
        (NORMAL + 1e9, {"kind": "continuous"}),
        (NORMAL.astype(np.float32), {"kind": "continuous"}),
        (NORMAL.round(1), {"kind": "rounded", "step": 0.1}),
        (NORMAL.round(1).astype(np.float32), {"kind": "rounded", "step": 0.1}),
        (NORMAL.round(5), {"kind": "rounded", "step": 1e-5}),
        ((NORMAL * 8).round() * 25, {"kind": "integer", "step": 25.0}),
        ((NORMAL * 8).round() / 255 + math.pi, {"kind": "rounded", "step": pytest.approx(1 / 255)}),
        (np.r_[NORMAL.round(1), 1 / 3, 0.25], {"step": pytest.approx(0.1)}),
        (((NORMAL * 30).round() / 60).round(3), {"step": pytest.approx(1 / 60, rel=1e-3)}),
        (RANDOM.poisson(2, 2000), {"kind": "integer", "low": 0.0}),
        (NORMAL > 0, {"kind": "categorical", "categories": [0.0, 1.0]}),
        (RANDOM.choice([1, 5, 100], 200), {"kind": "categorical"}),
        (np.maximum(NORMAL, 0), {"atoms": [0.0], "low": 0.0}),
        (np.minimum(NORMAL, 1).round(2), {"atoms": [1.0], "high": 1.0}),
        (np.full(50, 3.5), {"kind": "derived", "origin": 3.5}),
    ],
)
def test_columns_are_recognised(values, expected):
    column = recognition.numeric("a", torch.tensor(np.asarray(values, float)))
    assert {key: getattr(column, key) for key in expected} == expected


@given(
    whole=st.lists(st.integers(-30, 30), min_size=1, max_size=20),
    atoms=st.sets(st.integers(-30, 30), max_size=3),
    position=st.floats(-0.499, 0.499),
    step=st.sampled_from([0.0, 0.5]),
    fill=st.sampled_from([0.5, 1.0]),
)
def test_every_point_of_a_cell_decodes_to_its_value(whole, atoms, position, step, fill):
    heaps = sorted(a / 2 for a in atoms)
    column = Column("a", "rounded", step, atoms=heaps, atom_width=3.0, atom_fill=fill)
    values = torch.tensor(whole).double() / 2
    decoded = column.decode(column.encode(values, torch.full_like(values, position)))
    torch.testing.assert_close(decoded, values)
