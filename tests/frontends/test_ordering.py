"""Sorts, top-k and scans, which are kernels of our own on every device."""

import numpy as np
import pytest
import torch
from networks import TARGETS, Function, assert_close

import fusetune


def untidy(*shape):
    """Many ties, both zeros, both infinities, and NaN of either sign."""
    x = (torch.randn(shape) * 4).round()
    odd = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0])
    return torch.where(torch.rand(shape) < 0.1, odd[torch.randint(5, shape)], x)


@pytest.mark.parametrize("target", TARGETS)
def test_sorts_are_stable_and_put_nan_last(target):
    def orders(long, short, integers):
        return (
            *long.sort(stable=True),
            *short.sort(dim=1, descending=True, stable=True),
            *integers.sort(stable=True),
        )

    def draw():
        return untidy(2, 333), untidy(3, 7, 5), torch.randint(-(2**62), 2**62, (65,))

    module, inputs = fusetune.build(Function(orders), draw(), target=target), draw()
    for actual, expected in zip(module(*inputs), orders(*inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_top_k_takes_the_earlier_of_equal_values(target):
    network = Function(lambda x: (*x.relu().topk(5), *x.relu().topk(140, largest=False)))
    module, x = fusetune.build(network, torch.randn(3, 301), target=target), untidy(3, 301)
    largest = [each[:, :5] for each in x.relu().sort(descending=True, stable=True)]
    smallest = [each[:, :140] for each in x.relu().sort(stable=True)]
    for actual, expected in zip(module(x), largest + smallest, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 17, 128, 129, 1000, 70_001])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bool])
def test_every_length_and_type_sorts(length, dtype):
    x = untidy(length).to(dtype)
    module = fusetune.build(Function(lambda x: x.sort(descending=True, stable=True)), x)
    for actual, expected in zip(module(x), x.sort(descending=True, stable=True), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_long_running_sum_or_product_stays_exact():
    def running(x):
        return x.cumsum(0), (1 + x * 1e-5).cumprod(0)

    x = torch.full((3_000_000,), 0.1)
    sums, products = fusetune.build(Function(running), torch.rand(len(x)))(x)
    assert_close(sums.numpy(), x.double().cumsum(0).numpy(), 1e-6)
    assert_close(products.numpy(), (1 + x * 1e-5).double().cumprod(0).numpy(), 1e-6)
