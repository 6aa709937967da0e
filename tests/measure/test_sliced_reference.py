"""torch as the reference for reductions over broadcasts, with the limits set low."""

import pytest
import torch
from networks import Function
from torch.utils._python_dispatch import TorchDispatchMode

import fusetune
from fusetune.frontends.torch import broadcasts


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(broadcasts, "_MOST_ELEMENTS", 500)
    monkeypatch.setattr(broadcasts, "_SLICE_ELEMENTS", 200)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.numel())
        return result


def changed_in_place(x, y):
    x = x * 2
    differences = x[:, None] - y
    sizes = differences.abs()
    x.zero_()
    differences *= differences
    return (differences.add_(1) + sizes).sum(-1)


def used_whole(x, y):
    differences = x[:, None] - y
    sizes = differences.abs()
    differences[0] = 1
    return differences.sum(-1), sizes.sum(), sizes.softmax(0), x[:, None] * y


SLICED = [
    lambda x, y: (x[:, None] - y).square().sum(-1),
    lambda x, y: (x[:, None] - y).norm(dim=2, keepdim=True),
    lambda x, y: (x[:, None] + y).min(0),
    lambda x, y: (x[:, None] > y).float().mean((0, -1)),
    lambda x, y: torch.where(x[:, None] > y, x[:, None] * y, 0.5).amax(1),
    changed_in_place,
]


@pytest.mark.parametrize("function", [*SLICED, used_whole])
def test_slices_give_what_torch_gives(function):
    inputs = torch.randn(11, 7), torch.randn(13, 7)
    graph = torch.export.export(Function(function), inputs).graph
    with torch.no_grad(), Largest() as largest, broadcasts.in_slices(graph):
        actual = function(*inputs)
    torch.testing.assert_close(actual, function(*inputs))
    assert (largest.elements < 500) == (function in SLICED)


@pytest.mark.parametrize("ranged", [False, True])
def test_a_build_is_verified_in_slices(ranged, monkeypatch):
    reductions, reduced = [], broadcasts._reduced
    monkeypatch.setattr(broadcasts, "_reduced", lambda *a: reductions.append(1) or reduced(*a))
    network = Function(lambda x, y: (SLICED[0](x, y), x[:, None] * y))
    shapes = ["inputs_0=m,7", "inputs_1=13,7"]
    module = fusetune.build(network, input=shapes, dim="m=2..40" if ranged else "m=11")
    x, y = torch.randn(11, 7), torch.randn(13, 7)
    torch.testing.assert_close(tuple(module(x, y)), network(x, y))
    assert reductions
