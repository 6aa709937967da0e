"""Each test checks both the kernels that result and their numbers."""

import numpy as np
import pytest
import torch
from networks import Function, batch_norm, build_and_check, fused
from torch import nn
from torch.nn import functional as f

import fusetune


def ops(module):
    return [list(kernel.ops) for kernel in module.kernels]


def test_conv_norm_residual_and_relu_are_one_kernel_with_the_norm_in_the_weights():
    network = Function(
        lambda conv, norm, x: f.relu(norm(conv(x)) + x),
        nn.Conv2d(8, 8, 3, padding=1),
        batch_norm(8),
    )
    assert ops(build_and_check(network, (1, 8, 9, 9))) == [
        ["conv2d", "add", "batch_norm", "add", "relu"]
    ]
    (call,) = fused(network, torch.randn(1, 8, 9, 9)).calls
    assert [step.op for step in call.workload.epilogue] == ["add", "add", "relu"]


def test_a_norm_folds_into_a_linear_layer():
    network = nn.Sequential(nn.Linear(7, 9), batch_norm(9, nn.BatchNorm1d)).eval()
    assert len(build_and_check(network, (5, 7)).kernels) == 1
    (call,) = fused(network, torch.randn(5, 7)).calls
    assert [step.op for step in call.workload.epilogue] == ["add"]


def test_a_norm_over_the_rows_of_a_linear_layer_stays_in_the_epilogue():
    network = nn.Sequential(nn.Linear(6, 6), batch_norm(6, nn.BatchNorm1d)).eval()
    assert len(build_and_check(network, (2, 6, 6)).kernels) == 1


def test_a_value_that_is_also_an_output_is_kept():
    def both(conv, norm, x):
        raw = conv(x)
        return raw, f.relu(norm(raw))

    module = build_and_check(Function(both, nn.Conv2d(3, 5, 3), batch_norm(5)), (1, 3, 6, 6))
    assert ops(module) == [["conv2d", "add"], ["batch_norm", "relu"]]


def test_a_value_read_twice_inside_an_epilogue_is_fused():
    def gated(linear, x):
        y = linear(x)
        return y * y.sigmoid() + y

    assert len(build_and_check(Function(gated, nn.Linear(6, 10)), (3, 6)).kernels) == 1


def test_grouping_makes_no_cycle():
    def around(first, second, x):
        y = first(x).relu()
        return y + second(y)

    module = build_and_check(Function(around, nn.Linear(6, 6), nn.Linear(6, 6)), (3, 6))
    assert ops(module) == [["matmul", "add", "relu"], ["matmul", "add", "add"]]


def test_an_operator_that_broadcasts_the_anchor_is_not_its_epilogue():
    network = Function(lambda linear, x, y: linear(x) * y, nn.Linear(4, 1))
    assert len(build_and_check(network, (6, 4), (6, 6), no_fuse="programs").kernels) == 2


def test_convolutions_and_pools_pass_channels_last_with_no_conversion_kernel():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 6, 1)).eval()
    assert len(build_and_check(network, (1, 3, 10, 10)).kernels) == 3
    workloads = [call.workload for call in fused(network, torch.randn(1, 3, 10, 10)).calls]
    assert [each.output.view.order[-1] for each in workloads] == [1, 1, 3]


def test_a_flattened_channels_last_image_is_read_in_place():
    network = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(5 * 4 * 3, 7)).eval()
    assert len(build_and_check(network, (2, 3, 6, 5)).kernels) == 2


def test_an_epilogue_continues_through_a_transpose():
    network = Function(
        lambda m, x, y: (m(x).view(5, 2, 6).permute(1, 2, 0) + y).relu(), nn.Linear(3, 12)
    )
    assert len(build_and_check(network, (5, 3), (6, 1)).kernels) == 1


def test_a_view_that_no_map_can_express_is_copied():
    network = Function(lambda x, y: x.T.reshape(4, 6) @ y)
    assert len(build_and_check(network, (4, 6), (6, 5)).kernels) == 2


def test_splits_are_read_in_place():
    network = Function(lambda x: torch.mul(*x.chunk(2, -1)))
    assert len(build_and_check(network, (3, 10)).kernels) == 1


def test_an_empty_slice_adds_nothing_to_a_concat():
    network = Function(lambda x: torch.cat([x[:, 3:3], x[:, 1:], x[:, 9:]], 1))
    assert len(build_and_check(network, (3, 5)).kernels) == 1


def test_a_long_epilogue_of_a_generic_operator_gets_its_own_kernel():
    network = Function(lambda x: f.gelu(f.gelu(x.sin() * 30 - 1)))
    assert ops(build_and_check(network, (4, 9), no_fuse="programs")) == [
        ["sin", "multiply", "subtract"],
        ["gelu", "gelu"],
    ]


def test_operators_with_several_results_work():
    module = build_and_check(Function(lambda x: (x.cumsum(1), *x.topk(2), x.argmax(0))), (4, 9))
    assert [spec.dtype for spec in module.outputs] == ["float32", "float32", "int64", "int64"]


def test_outputs_never_share_memory():
    def repeated(weight, x):
        y = x + 1
        return y, y.view(-1), x, weight

    x = np.ones((2, 3), np.float32)
    module = fusetune.build(Function(repeated, torch.randn(3)), x)
    arrays = [x, *module(x), *module(x)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize("swap", [False, True])
def test_equal_layers_are_one_workload(swap):
    def twice(first, second, x):
        x = first(x) + x
        return x + second(x) if swap else second(x) + x

    graph = fused(Function(twice, nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8))
    assert (len(graph.calls), len(graph.functions)) == (2, 1)
