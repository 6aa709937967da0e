"""Python's loops, which tracing unrolls, become loops again."""

import pytest
import torch
from networks import TARGETS, Function, assert_close, in_float64
from torch import nn
from torch.utils._pytree import tree_leaves

import fusetune


def state_space(steps, a, x):
    state, rows = x.new_zeros(8, 8), []
    for t in range(steps):
        state = (-x[t, :, None].abs() * a.weight.abs()).exp() * state + x[t, :, None] * x[t]
        rows.append(state @ x[t])
    return torch.stack(rows)


def two_layers(steps, layer, x):
    rows = list(x[:steps])
    for _ in range(2):
        h, later = x[0] * 0.5, []
        for row in reversed(rows):
            later.append(h := (layer(h) + row * 0.5).tanh())
        rows = later
    return torch.stack(rows, 1), h


def solver(steps, _layer, x):
    matrix, y = x[:8] @ x[:8].T / 80, x[8]
    for _ in range(steps):
        y = x[9] - matrix @ y / (1 + y.square().sum().sqrt())
    return y


def sampler(steps, layer, x):
    for t in range(steps, 0, -1):
        x = (x - layer(x + (layer.bias * t).sin()).relu() * (t / steps / 10)) / (1 + t / 1000)
    return x


def leapfrog(steps, _layer, x):
    before, now = x[0], x[1]
    for _ in range(steps):
        before, now = now, 1.9 * now - before + 0.05 * now.roll(1).sin()
    return before, now


def filling(steps, _layer, x):
    out = x.new_zeros(steps + 1, 8)
    for t in range(steps):
        out[t + 1] = (out[t] * 0.5 + x[t]).tanh()
    return out


def built(function, steps, **options):
    network, x = (
        Function(lambda *given: function(steps, *given), nn.Linear(8, 8)),
        torch.randn(48, 8),
    )
    module = fusetune.build(network, x, **options)
    for own, other in zip(tree_leaves(module(x)), in_float64(network, [x]), strict=True):
        assert_close(own.numpy(), other, 1e-4)
    return module


@pytest.mark.parametrize(
    "function",
    [
        state_space,
        solver,
        sampler,
        filling,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (two_layers, leapfrog)),
    ],
)
def test_more_steps_take_no_more_kernels(function):
    few, many = (built(function, steps).kernels for steps in (24, 48))
    assert len(few) == len(many) < 24


@pytest.mark.parametrize("target", TARGETS)
def test_a_state_space_layer_is_one_kernel(target):
    assert len(built(state_space, 20, target=target).kernels) <= 2


def test_the_loop_stays_unrolled_when_asked():
    rolled, unrolled = (built(solver, 20, no_fuse=off).kernels for off in ([], ["loops"]))
    assert max(each.repeats for each in rolled) > 15 and {each.repeats for each in unrolled} == {1}


def test_layers_with_weights_of_their_own_stay_apart():
    network = nn.Sequential(*(each for _ in range(20) for each in (nn.Linear(8, 8), nn.Tanh())))
    kernels = fusetune.build(network.eval(), torch.randn(2, 8)).kernels
    assert [each.repeats for each in kernels] == [1] * 20


def test_a_step_that_differs_in_a_number_or_a_slice_is_not_taken_for_the_others():
    def irregular(steps, layer, x):
        h = x[0]
        for t in range(steps):
            h = layer(h).clamp(-1, 0.1 if t == 30 else 1) + x[t if t != 14 else 0]
        return h

    built(irregular, 44)


def test_a_large_stencil_takes_several_steps_in_each_trip():
    def smoothed(u):
        for _ in range(33):
            padded = nn.functional.pad(u, (1, 1, 1, 1))
            u = (padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]) / 4
        return u

    u = torch.randn(300, 300)
    module = fusetune.build(Function(smoothed), u)
    assert_close(module(u).numpy(), smoothed(u.double()).numpy())
    assert max(each.repeats for each in module.kernels) == 8
