import numpy as np
import pytest
import torch
from networks import Function, assert_close, in_float64
from torch.nn import functional as f

import fusetune

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 100.0, -100.0]


def test_operators_match_float64_and_keep_nan():
    def everything(x, y):
        positive = y.abs() + 0.5
        return (
            *(x + y, x - y, 2 - x, x * y, x / positive, -x, positive**y, x**2),
            *(torch.maximum(x, y), torch.maximum(y, x), torch.minimum(x, y), torch.minimum(y, x)),
            *(x.clamp(-0.5, 1), x.relu(), f.leaky_relu(x, 0.1), x.abs().sqrt(), positive.rsqrt()),
            *(positive.log(), x.sigmoid(), f.silu(x), f.gelu(x), f.gelu(x, approximate="tanh")),
        )

    network, x, y = Function(everything), torch.randn(101), torch.randn(101)
    module = fusetune.build(network, (x, y))
    x[[3, 100]] = np.nan
    for actual, expected in zip(module(x, y), in_float64(network, [x, y]), strict=True):
        assert_close(actual.numpy(), expected, 1e-6)


@pytest.mark.parametrize(("function", "reach"), [(torch.exp, 87), (torch.erf, 5), (torch.tanh, 10)])
def test_polynomials_are_within_four_ulp(function, reach):
    rng = np.random.default_rng(0)
    tiny = rng.standard_normal(5000) * 10.0 ** rng.uniform(-20, 0, 5000)
    x = np.concatenate([SPECIAL, tiny, rng.uniform(-reach, reach, 200_000)]).astype(np.float32)
    actual = fusetune.build(Function(function), np.zeros_like(x))(x)
    exact = function(torch.tensor(x).double())
    rounded, edge = exact.float().numpy(), len(SPECIAL)
    np.testing.assert_allclose(actual[:edge], rounded[:edge], atol=2.0**-126, equal_nan=True)
    ulps = np.abs(actual[edge:] - exact.numpy()[edge:]) / np.spacing(np.abs(rounded[edge:]))
    assert ulps.max() <= 4


def test_a_softmax_keeps_the_digits_of_its_small_weights():
    gaps = np.concatenate([[np.inf, 1e30, 0], np.random.default_rng(0).uniform(0, 80, 50_000)])
    x = torch.tensor(np.stack([0 * gaps.clip(0, 1), -gaps]), dtype=torch.float32)
    actual, exact = fusetune.build(torch.nn.Softmax(0).eval(), x)(x), x.double().softmax(0)
    assert torch.equal(actual[:, :3], exact[:, :3].float())
    assert (((actual - exact) / exact).abs() / (5e-7 - 1e-7 * x))[:, 3:].max() < 1


def test_sigmoid_is_within_four_ulp():
    x = np.concatenate([SPECIAL, np.random.default_rng(0).uniform(-87, 30, 200_000)])
    x, edge = x.astype(np.float32), len(SPECIAL)
    actual = fusetune.build(Function(torch.sigmoid), np.zeros_like(x))(x)
    exact = torch.tensor(x).double().sigmoid().numpy()
    np.testing.assert_allclose(actual[:edge], exact[:edge], atol=2.0**-126, equal_nan=True)
    assert (np.abs(actual - exact) / np.spacing(exact.astype(np.float32)))[edge:].max() <= 4


def test_gelu_is_within_2e_7_of_its_input_and_exp_reaches_the_largest_float():
    rng = np.random.default_rng(0)
    x = np.concatenate([SPECIAL, [1e30, -1e30, 88.7, 88.8], rng.uniform(-8, 8, 200_000)])
    x = torch.tensor(x).float()
    gelu, exp = fusetune.build(Function(lambda x: (f.gelu(x), x.exp())), torch.zeros_like(x))(x)
    exact = x.double() * torch.special.ndtr(x.double())
    assert ((gelu - exact).abs() <= 2e-7 * x.abs())[x.isfinite()].all()
    torch.testing.assert_close(gelu[:3], exact[:3].float(), equal_nan=True)
    torch.testing.assert_close(exp, x.double().exp().float(), rtol=5e-7, atol=1e-37, equal_nan=True)
