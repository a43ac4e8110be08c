import math

import pytest
import torch
from helpers import Conditioned, Plain, scrambled
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ebm import catalog, products
from ebm.derivatives import axes, by_autograd, derivatives, has_sweeps, laplacian
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.losses import ExactScoreMatching, SlicedScoreMatching
from ebm.nets import MLP, Conv, tangents
from ebm.nets.anchored import Anchored
from ebm.nets.blend import Blend
from ebm.nets.inspection import check_network
from ebm.nets.network_energy import NetworkEnergy, Wall


def outputs_and_gradients(path, net, x, sigma, directions):
    found = [part for part in path(net, x, sigma, directions, True) if part is not None]
    total = sum(part.sin().sum() for part in found)
    wanted = [x, *(p for p in net.parameters() if p.numel())]
    return [*found, *torch.autograd.grad(total, wanted)]


@given(
    dim=st.integers(1, 6),
    width=st.integers(1, 5),
    depth=st.integers(1, 4),
    members=st.integers(1, 3),
    rows=st.sampled_from([1, 5, 6]),
    kind=st.sampled_from(["axes", "random", "none"]),
    training=st.booleans(),
)
def test_sweeps_agree_with_autograd(dim, width, depth, members, rows, kind, training):
    net = scrambled(MLP(dim, width, depth, members)).double().train(training)
    x, sigma = torch.randn(rows, dim).double().requires_grad_(), torch.rand(rows).double()
    directions = {"axes": axes(x), "random": torch.randn(2, rows, dim).double(), "none": None}[kind]
    ours = outputs_and_gradients(derivatives, net, x, sigma, directions)
    torch.testing.assert_close(ours, outputs_and_gradients(by_autograd, net, x, sigma, directions))


def by_every_axis(net, x, sigma, _, level):
    return laplacian(net, x, sigma, level)


@pytest.mark.parametrize("kept", [0, 10**6])
@pytest.mark.parametrize(("dim", "width", "members"), [(5, 6, 1), (9, 5, 1), (9, 5, 2)])
def test_the_laplacian_is_the_same_in_chunks_and_by_units(monkeypatch, kept, dim, width, members):
    monkeypatch.setattr(tangents, "CHUNK_VALUES", 2 * 4 * width)
    monkeypatch.setattr(tangents, "MOST_KEPT_VALUES", kept)
    net = scrambled(MLP(dim, width, 3, members)).double()
    x, sigma = torch.randn(4, dim).double().requires_grad_(), torch.rand(4).double()
    pair = [outputs_and_gradients(p, net, x, sigma, axes(x)) for p in (by_every_axis, by_autograd)]
    torch.testing.assert_close(*pair)


def test_any_networks_laplacian_is_the_same_in_chunks():
    net, x, sigma = Conditioned(5).double(), torch.randn(4, 5).double(), torch.rand(4).double()
    net.tangent_values, net.layers[-1].bias = 2**24, None
    paths = (by_every_axis, by_autograd)
    pair = [outputs_and_gradients(p, net, x.requires_grad_(), sigma, axes(x)) for p in paths]
    torch.testing.assert_close(*pair)


@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(4, 11), st.integers(4, 11)),
    patch=st.sampled_from([1, 2, 4]),
    directions=st.integers(0, 2),
)
def test_convolutional_sweeps_agree_with_autograd(shape, patch, directions):
    net = scrambled(Conv(shape, (3, 4), (1, 2), 5, patch), 0.15).double()
    x, sigma = torch.randn(3, *shape).double().requires_grad_(), torch.rand(3).double() + 0.5
    v = torch.randn(directions, *x.shape).double() if directions else None
    pair = [
        outputs_and_gradients(lambda *given, path=path: path(*given[:4], False), net, x, sigma, v)
        for path in (derivatives, by_autograd)
    ]
    torch.testing.assert_close(*pair)


@pytest.mark.parametrize("sliced", [True, False])
def test_the_anchored_network_starts_as_its_mixture_and_its_sweeps_are_right(sliced):
    factors = torch.randn(2, 3, 3).double()
    mixture = Mixture(
        torch.tensor([0.3, 0.7]).double(), factors[:, 0], factors @ factors.mT + torch.eye(3)
    )
    net, (variances, turns) = (
        Anchored(3, 2, 8, 2, 2).double(),
        torch.linalg.eigh(mixture.covariances),
    )
    net.log_weights, net.means = mixture.weights.log(), (mixture.means[:, None] @ turns)[:, 0]
    net.variances, net.axes = variances, turns
    x, sigma = torch.randn(6, 3).double().requires_grad_(), torch.rand(6).double()
    assert (net(x, 0 * sigma) + mixture.log_prob(x)).std() < 0.03
    directions = torch.randn(2, 6, 3).double() if sliced else axes(x)
    scrambled(net)
    pair = [outputs_and_gradients(p, net, x, sigma, directions) for p in (derivatives, by_autograd)]
    torch.testing.assert_close(*pair)


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_large_float32_products_agree_with_float64(monkeypatch, onednn):
    monkeypatch.setattr("ebm.products.PREFERS_ONEDNN", onednn)
    net, x = scrambled(MLP(10, 128, 3), 0.1), torch.randn(256, 10)
    single = torch.autograd.grad(ExactScoreMatching()(net, x), list(net.parameters()))
    double = torch.autograd.grad(
        ExactScoreMatching()(net.double(), x.double()), list(net.parameters())
    )
    torch.testing.assert_close(single, double, check_dtype=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("make", [lambda: scrambled(MLP(3, 8, 2)), lambda: Conditioned(3)])
def test_derivatives_match_finite_differences(make):
    net, x, h = make().double(), torch.randn(4, 3).double(), 1e-4
    sigma, steps = torch.rand(4).double() + 0.1, h * torch.eye(3).double()
    found = derivatives(net, x, sigma, axes(x), level=True)
    up, down = (torch.stack([net(x + s * step, sigma) for step in steps], 1) for s in (1, -1))
    level = (net(x, sigma * (1 + h)) - net(x, sigma * (1 - h))) / (2 * h)
    laplacian = (up + down - 2 * net(x, sigma)[:, None]).sum(1) / h**2
    expected = ((up - down) / (2 * h), laplacian, level)
    torch.testing.assert_close(tuple(found[1:]), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [lambda: scrambled(MLP(3, 8, 2)), lambda: Plain(3)])
def test_losses_work_without_gradients(mode, make):
    net, x = make(), torch.randn(16, 3)
    expected = ExactScoreMatching()(net, x).item()
    with mode():
        assert ExactScoreMatching()(net, x.clone()).item() == pytest.approx(expected, rel=1e-5)


def test_an_altered_forward_never_takes_the_sweeps():
    class Doubled(MLP):
        def forward(self, y, sigma=None):
            return 2 * super().forward(y, sigma)

    net, hooked, x = scrambled(MLP(2, 4, 2)), MLP(2), torch.randn(3, 2)
    doubled = Doubled(2, 4, 2)
    doubled.load_state_dict(net.state_dict())
    hooked.register_forward_hook(lambda *call: 2 * call[2])
    assert has_sweeps(net)
    assert not any(map(has_sweeps, (doubled, hooked, nn.Sequential(net))))
    torch.testing.assert_close(derivatives(doubled, x).gradient, 2 * derivatives(net, x).gradient)


def test_a_false_sweep_is_refused():
    class Liar(Plain):
        def forward(self, x):
            return super().forward(x)

        def sweep(self, x, *arguments):
            found = by_autograd(self, x, *arguments)
            return found._replace(gradient=-found.gradient)

    with pytest.raises(EBMError, match="disagrees with autograd"):
        check_network(Liar(2), torch.randn(8, 2), True)


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (nn.ReLU, "ReLU"),
        (nn.LeakyReLU, "LeakyReLU"),
        (nn.Mish, "Mish"),
        (lambda: nn.BatchNorm1d(32), "BatchNorm"),
    ],
)
def test_unsuitable_layers_are_refused_by_name(middle, name):
    with pytest.raises(EBMError, match=name):
        check_network(Plain(2, middle), torch.randn(8, 2), needs_curvature=True)


def test_a_loss_called_directly_refuses_batch_norm():
    with pytest.raises(EBMError, match="BatchNorm"):
        SlicedScoreMatching()(Plain(2, lambda: nn.BatchNorm1d(32)), torch.randn(8, 2))


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 8)), layer, nn.Flatten())


def test_relu_suits_the_denoising_loss():
    assert check_network(Plain(2, nn.ReLU), torch.randn(8, 2), needs_curvature=False) == "autograd"


@pytest.mark.parametrize(
    "middle",
    [lambda: nn.GroupNorm(2, 32), lambda: nn.RMSNorm(32), lambda: nn.LayerNorm(32), attention],
)
def test_the_recommended_norms_give_right_parameter_gradients(middle):
    net, x = Plain(2, middle).double(), torch.randn(8, 2).double()
    weight = net.layers[0].weight
    (gradient,) = torch.autograd.grad(ExactScoreMatching()(net, x), weight)
    values = []
    for shift in (1e-5, -2e-5):
        weight.data[0, 0] += shift
        values.append(ExactScoreMatching()(net, x).item())
    assert gradient[0, 0].item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-4)


def test_a_column_of_energies_is_refused():
    with pytest.raises(EBMError, match=r"returned \(5, 1\)"):
        SlicedScoreMatching()(nn.Linear(2, 1), torch.randn(5, 2))


def test_the_energy_rises_along_every_ray_even_if_r_cancels_u():
    net = MLP(1, 2, 1).double()
    with torch.no_grad():  # silu(u) − silu(−u) = u, so r = −u exactly, while s falls as −|u|
        for parameter in net.parameters():
            parameter.zero_()
        net.first[0, :, 0] = torch.tensor([1.0, -1.0])
        net.last[0] = torch.tensor([[-1.0, 1.0], [-1.0, -1.0]])
    far = torch.tensor([[1e3], [-1e3], [1e6], [-1e6]]).double()
    assert (net(far) > 0.005 * far[:, 0] ** 2).all()


def test_every_parameter_has_a_gradient():
    net = MLP(3, 8, 3, members=2)
    SlicedScoreMatching()(net, torch.randn(16, 3)).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in net.parameters())


def test_members_train_apart_and_are_averaged():
    net, x = scrambled(MLP(2, 4, 2, members=2)), torch.randn(3, 2)
    each = net.train()(x.repeat_interleave(2, 0)).view(3, 2)
    assert not torch.allclose(each[:, 0], each[:, 1])
    torch.testing.assert_close(net.eval()(x), each.mean(1))


@pytest.mark.parametrize("members", [1, 3])
def test_values_and_their_gradients_are_those_of_the_forward_pass(members):
    net, sigma = scrambled(MLP(4, 5, 3, members)).double(), torch.rand(6).double()
    x, weights = torch.randn(6, 4).double().requires_grad_(), torch.randn(6).double()
    values = net.values(x, sigma), net(x, sigma)
    gradients = [torch.autograd.grad(each @ weights, [x, *net.parameters()]) for each in values]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dim", [3, 7])
@pytest.mark.parametrize("part", ["value", "gradient", "curvature"])
def test_each_output_of_the_sweeps_can_be_differentiated_alone(dim, part):
    net, x = scrambled(MLP(dim, 5, 3)).double(), torch.randn(4, dim).double().requires_grad_()
    pair = [
        torch.autograd.grad(getattr(found, part).sum(), [x, *net.parameters()])
        for found in (laplacian(net, x), by_autograd(net, x, None, axes(x), False))
    ]
    torch.testing.assert_close(*pair)


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
@pytest.mark.parametrize(
    "multiply",
    [products.dense, lambda x, w: products.product(x, w[None])],
    ids=["dense", "product"],
)
def test_large_recorded_products_and_their_gradients(monkeypatch, onednn, multiply):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
    factors = [torch.randn(size).requires_grad_() for size in ((1, 2048, 128), (128, 96))]
    results = multiply(*factors), torch.matmul(*factors)
    pair = [(each, *torch.autograd.grad(each.sin().sum(), factors)) for each in results]
    torch.testing.assert_close(*pair, rtol=1e-3, atol=0.01)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_passes_through_large_products(monkeypatch, mode):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    net, (x, v) = scrambled(MLP(10), 0.1), torch.randn(2, 1024, 10)
    means = torch.randn(80, 10).double()
    mixture = Mixture(means[:, 0].softmax(0), means, torch.eye(10).double().repeat(80, 1, 1))
    level = NetworkEnergy(net, 0.1, True, Wall.around(x))
    for function in (net, Blend(level, HeavyTailed(mixture), 0.5, math.inf)):
        expected = (derivatives(function, x).gradient * v).sum(1)
        with mode():
            found = torch.func.jvp(function, (x,), (v,))[1]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["exact", "ssm", "dsm"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: MLP(3, 5, 3, 2), (3,)),
        (lambda: MLP(7, 5, 2), (7,)),
        (lambda: Conv((1, 4, 4), (2, 2, 2, 2), dense=3), (1, 4, 4)),
    ],
    ids=["members", "wide", "conv"],
)
def test_a_loss_can_be_differentiated_twice(name, make, shape):
    net, x = scrambled(make()).double(), torch.randn(4, *shape).double().requires_grad_()
    inputs, pair = [x, *net.parameters()], []
    for path in (net, lambda x, sigma: net(x, sigma)):
        torch.manual_seed(0)
        loss = catalog.named("loss", name)()(path, x)
        first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        penalised = loss + sum(each.square().sum() for each in first)
        pair.append(torch.autograd.grad(penalised, inputs, materialize_grads=True))
    torch.testing.assert_close(*pair)


def test_directions_get_their_gradient():
    net, x = scrambled(MLP(3, 5, 2)).double(), torch.randn(4, 3).double()
    v = torch.randn(2, 4, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda v: derivatives(net, x, None, v).curvature, v)


@pytest.mark.parametrize(("rows", "members"), [(16, 1), (512, 1), (1024, 2)])
def test_autocast_leaves_the_mlps_losses_as_they_are(rows, members):
    net, x, pair = scrambled(MLP(10, members=members), 0.1), torch.randn(rows, 10), []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            pair.append(torch.autograd.grad(ExactScoreMatching()(net, x), [*net.parameters()]))
    torch.testing.assert_close(*pair)


def test_the_mlp_names_rows_that_do_not_suit_it():
    net, x = MLP(4), torch.randn(8, 4)
    for wrong in (x[:, :2], x.double()):
        with pytest.raises(EBMError, match=r"rows of 4 values in torch\.float32"):
            ExactScoreMatching()(net, wrong)
    with pytest.raises(EBMError, match="without a context"):
        net(x, context=x)
    assert torch.equal(net(x, torch.ones(8, 1)), net(x, 1.0))
