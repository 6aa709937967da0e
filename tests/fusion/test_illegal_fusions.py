"""Where a fusion would be wrong or slow, the result stays right and `explain` gives the reason."""

import json

import numpy as np
import pytest
import torch
from networks import Function, batch_norm, build_and_check, fused, in_float64, onnx_model, randn
from onnx.helper import make_node
from torch import cat, nn
from torch.nn import functional as f

import fusetune
from fusetune.cli.main import main
from fusetune.core.families import Rows
from fusetune.fusion.kernels.group_kernels import MOST_ARGUMENTS


def checked(network, *shapes):
    """Compare the module with float64, and return the fused graph."""
    build_and_check(network, *shapes)
    return fused(network, *map(torch.randn, shapes))


def reasons(graph, fusion):
    return " | ".join(each.reason for each in graph.refusals if each.fusion == fusion)


def test_a_value_with_another_consumer_is_not_fused_away():
    def shared(linear, x):
        return (y := linear(x)).relu(), y.softmax(0)

    graph = checked(Function(shared, nn.Linear(5, 6)), (3, 5))
    assert "also read by softmax" in reasons(graph, "epilogues")


def test_an_output_is_a_consumer():
    def both(q, k, v):
        return (weights := (q @ k.mT).softmax(-1)) @ v, weights

    graph = checked(Function(both), *[(2, 5, 4)] * 3)
    assert "softmax is also an output of the model" in reasons(graph, "attention")


def test_each_operand_position_counts():
    def twice(linear, x):
        y = linear(x)
        return (y + y).relu(), cat([y, y], 1)

    graph = checked(Function(twice, nn.Linear(5, 6)), (3, 5))
    assert "also read by concat" in reasons(graph, "epilogues")
    assert [len(call.outputs) for call in graph.calls] == [2, 1]


def test_kernels_that_depend_on_each_other_share_no_launch():
    def chain(first, second, x):
        return cat([y := first(x), second(y)], 1)

    graph = checked(Function(chain, nn.LayerNorm(6), nn.LayerNorm(6, eps=0.5)), (3, 6))
    assert [call.workload.family.name for call in graph.calls] == ["rows", "rows"]


def test_two_outputs_never_share_a_buffer():
    def nested(x, y):
        return (inner := cat([z := x.relu(), y], 1)), cat([inner, z], 1), z, z.view(-1)

    graph = checked(Function(nested), (3, 4), (3, 2))
    assert len({result.buffer for result in graph.results}) == 4
    assert "nothing else shares" in reasons(graph, "write-maps")
    assert "already lies elsewhere" in reasons(graph, "concat")


def test_a_shared_weight_is_copied_before_a_norm_folds_into_it():
    network = Function(
        lambda conv, norm, x, y: (norm(conv(x)), conv(y)), nn.Conv2d(3, 5, 1), batch_norm(5)
    )
    first, second = checked(network, (1, 3, 4, 4), (1, 3, 4, 4)).calls
    assert first.inputs[1] != second.inputs[1]


def test_a_norm_before_a_padded_convolution_is_not_folded():
    network = nn.Sequential(batch_norm(4), nn.Conv2d(4, 6, 3, padding=1)).eval()
    graph = checked(network, (1, 4, 5, 5))
    assert len(graph.calls) == 2 and "would miss the padding" in reasons(graph, "batch-norm")


@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, False, False)])
def test_a_pad_does_not_merge_into_a_pool(pool):
    graph = checked(Function(lambda pool, x: pool(f.pad(x, (2, 2, 2, 2))), pool), (1, 3, 5, 5))
    assert "a pool's own padding" in reasons(graph, "padding")


@pytest.mark.parametrize("shape", [(6, 1), (1, 6), (6,), (1, 1)])
def test_broadcasting_is_judged_for_each_axis(shape):
    network = Function(lambda linear, x, y: linear(x) + y, nn.Linear(4, 6))
    assert len(checked(network, (6, 4), shape).calls) == 1


def test_equal_shapes_do_not_make_a_transpose_vanish():
    (call,) = checked(Function(lambda x: x.T + x), (6, 6)).calls
    assert len({operand.view for operand in call.workload.inputs}) == 2


def test_casts_survive():
    graph = checked(Function(lambda x: (x * 9).int().float() + (x * 1000).half().float()), (64,))
    assert {"int32", "float16"} <= {call.workload.output.dtype for call in graph.calls}


def test_epsilon_and_axes_of_a_norm_survive():
    def norm(mean_axis, variance_axis):
        def spelled_out(x):
            centred = x - x.mean(mean_axis, keepdim=True)
            return centred / (centred.square().mean(variance_axis, keepdim=True) + 0.25).sqrt()

        return checked(Function(spelled_out), (6, 6, 6))

    assert norm(1, 1).calls[0].workload.family == Rows("layer_norm", (1,), 0.25)
    assert "different axes" in reasons(norm(1, 2), "norms")


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_nan_never_becomes_a_number(target):
    def everything(x, mask):
        attended = f.scaled_dot_product_attention(x[:, :, :4], x[:, :, 4:], x[:, :, 4:], mask > 0)
        pooled = f.max_pool1d(x.relu(), 3)
        return attended, pooled, x.amax(-1), (x * 2).softmax(-1), f.layer_norm(x, [8]).clamp(0, 1)

    network, inputs = Function(everything), (torch.randn(2, 9, 8), torch.randn(9, 9))
    module = fusetune.build(network, inputs, target=target)
    # One query is NaN, and another may see no key, for which torch gives zeros.
    inputs[0][0, 3, 1], inputs[1][5], inputs[1][3] = torch.nan, -1, 1
    for actual, expected in zip(module(*inputs), in_float64(network, inputs), strict=True):
        assert np.isnan(expected).any()
        np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=True)


def test_a_concat_keeps_its_offsets_when_only_some_inputs_are_fused():
    network = Function(
        lambda linear, x, y: cat([x, z := linear(y), y[:, 1:], z, x], 1), nn.Linear(4, 3)
    )
    graph = checked(network, (5, 2), (5, 4))
    (product,) = (call for call in graph.calls if call.workload.family.name == "matmul")
    assert [each.view.offset for each in product.workload.outputs] == [2, 8]
    assert "the caller's own, which is never written to" in reasons(graph, "concat")
    assert {0, 1}.isdisjoint(buffer for call in graph.calls for buffer in call.outputs)


def test_offsets_and_strides_are_part_of_a_workload():
    def workload(start, width):
        network = Function(lambda m, x: m(x[:, start : start + 8]), nn.Linear(8, 4))
        return checked(network, (12 * 16 // width, width)).calls[0].workload

    assert len({workload(0, 16), workload(1, 16), workload(0, 12), workload(0, 16)}) == 3


def test_slices_are_normalised():
    bounds = {"a": (-3, 99, -1, 1), "b": (-1, -99, 1, -2), "c": (4, 2, 1, 1), "d": (1, 6, -1, 3)}
    nodes = [make_node("Slice", ["x", *(f"{n}{i}" for i in range(4))], [n]) for n in bounds]
    nodes += [make_node("Split", ["x"], ["e", "unused"], axis=1, num_outputs=2)]
    nodes += [make_node("Concat", [*"abcde"], ["z"], axis=-1), make_node("Relu", ["z"], ["y"])]
    weights = {f"{n}{i}": np.array([v]) for n, each in bounds.items() for i, v in enumerate(each)}
    x, module = randn(3, 8), fusetune.build(onnx_model(nodes, {"x": [3, 8]}, ["y"], weights))
    pieces = [x[:, -3:], x[:, ::-2], x[:, 1:6:3], x[:, :4]]
    np.testing.assert_array_equal(module(x), np.concatenate(pieces, 1).clip(0))
    assert len(module.kernels) == 1


def test_merged_matmuls_have_constant_weights_and_biases_that_broadcast_alike():
    def siblings(a, b, c, column, x, weights):
        results = a(x), x @ b, x @ c + column, x @ weights
        return [each.softmax(-1) for each in results]

    constants = nn.Linear(4, 5), torch.randn(4, 3), torch.randn(4, 6), torch.randn(6, 1)
    graph = checked(Function(siblings, *constants), (6, 4), (4, 7))
    products = (p for call in graph.calls for p in call.workload.parts or [call.workload])
    assert sorted(p.output.shape[-1] for p in products if p.family.name == "matmul") == [6, 7, 8]
    assert "not one constant matrix" in reasons(graph, "horizontal")
    assert "broadcasts otherwise" in reasons(graph, "horizontal")


def test_a_grouped_kernels_arguments_fit_the_devices_limit():
    widths = range(2, 42)

    def many(*args):
        *norms, x = args
        return cat([norm(x[:, : norm.weight.numel()]) + 1 for norm in norms], 1)

    graph = checked(Function(many, *(nn.LayerNorm(n, eps=0.1) for n in widths)), (3, 50))
    assert [len(call.workload.parts) for call in graph.calls] == [32, 8]
    assert all(len(call.inputs + call.outputs) <= MOST_ARGUMENTS for call in graph.calls)
    assert f"{MOST_ARGUMENTS} arguments" in reasons(graph, "grouping")


def test_a_costly_producer_is_not_computed_again_for_each_read():
    graph = checked(Function(lambda x, y: x.exp() * y), (6, 1), (6, 50))
    assert "computed again for every read" in reasons(graph, "regions")
    graph = checked(Function(lambda x: x.tanh().softmax(-1)), (6, 50))
    assert "again in each pass" in reasons(graph, "prologues")


def test_explain_gives_the_kernels_the_savings_and_the_reasons(tmp_path, capsys):
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Relu", ["h"], ["r"]),
        make_node("Mul", ["r", "z"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": [8, 4], "z": [3, 8, 5]}, ["y"], {"w": randn(4, 5)})
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    assert main(["explain", "net.onnx", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert [kernel["ops"] for kernel in data["kernels"]] == [["matmul", "relu"], ["multiply"]]
    assert (data["operators"], data["before"]["kernels"], data["after"]["kernels"]) == (3, 3, 2)
    assert data["bytes_saved"] == 2 * 4 * 8 * 5 and data["estimated_speedup"] > 1
    refused, as_program = data["refused"]
    assert (as_program["fusion"], as_program["ops"]) == ("programs", ["relu", "multiply"])

    assert (
        main(["explain", "net.onnx", "--source", "--target", "cuda:sm_80", "--dump-ir", "ir"]) == 0
    )
    text = capsys.readouterr().out
    assert all(each in text for each in (refused["reason"], "an estimate", "__global__"))
    first, *_, last = sorted((tmp_path / "ir").iterdir())
    assert "R.nn.relu" in first.read_text() and len(last.read_text().splitlines()) == 2

    assert main(["explain", "net.onnx", "--no-fuse", "everything"]) == 2
    assert "there is no fusion 'everything'; use all, batch-norm" in capsys.readouterr().err
