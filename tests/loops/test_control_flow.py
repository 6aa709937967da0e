"""Loops and branches that a source spells out, in torch, in ONNX and under torch.compile."""

import json

import numpy as np
import pytest
import torch
import tvm
from compiling import Twins, built  # noqa: F401 - a fixture
from networks import TARGETS, Function, assert_close, randn
from onnx_graphs import assert_outputs, by_onnx_runtime, checked, parsed
from torch import nn
from torch._higher_order_ops import map as each_row
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch.utils._pytree import tree_leaves

import fusetune
from fusetune import FusetuneError
from fusetune.cli.main import main
from fusetune.runtime.profile import Profiler, median_seconds


def assert_agrees(module, network, *inputs):
    with torch.no_grad():
        for own, other in zip(
            tree_leaves(module(*inputs)), tree_leaves(network(*inputs)), strict=True
        ):
            assert_close(own.numpy(), other.numpy())


def runs(module, *inputs):
    """Return how often a call runs each kernel, with its operators."""
    profiler, named = (
        Profiler(module),
        dict(zip((s.name for s in module.inputs), inputs, strict=True)),
    )
    _, counts = median_seconds(profiler.calls(named, 0, 1), len(module.kernels))
    return [(kernel.ops, count) for kernel, count in zip(module.kernels, counts, strict=True)]


def swapping(layer, x):
    def step(carried, row):
        a, b = carried
        return (b.clone(), (layer(a) + row).sin()), a * b

    return scan(step, (x[0] * 1, x[0] * 2), x, reverse=True)


def halving(_layer, x):
    return while_loop(
        lambda n, y: y.abs().max() > 0.1,
        lambda n, y: (n + 1, y / 2),
        (x.new_zeros((), dtype=torch.int64), x),
    )


def counting(_layer, x):
    return while_loop(
        lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * 0.5 + i), (0, x[0] * 1)
    )[1]


def branching(layer, x):
    return torch.cond(x.sum() > 0, lambda y: layer(y).tanh(), lambda y: y.cos(), (x,))


def nested(layer, x):
    def step(h, row):
        h = branching(layer, halving(layer, h + row)[1])
        return h, h * 2

    return scan(step, x[0] * 1, x)


def linear(a, b):
    return a[0] * b[0], b[0] * a[1] + b[1]


SOURCES = {
    "scan": swapping,
    "while": halving,
    "counter": counting,
    "cond": branching,
    "nested": nested,
    "map": lambda layer, x: each_row(lambda row: layer(row).softmax(0), x),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SOURCES)
def test_torchs_loops_and_branches_agree_over_a_range(target, name):
    network = Function(SOURCES[name], nn.Linear(70, 70))
    module = fusetune.build(network, input=["inputs_0=n,2,70"], dim={"n": "2..9"}, target=target)
    for x in torch.randn(5, 2, 70) + 1, torch.randn(5, 2, 70) - 1, torch.randn(2, 2, 70) / 100:
        assert_agrees(module, network, x)


def test_associative_scans_agree_with_plain_loops():
    def generic(a, b):
        return associative_scan(linear, (a, b), 0, combine_mode="generic")[1]

    def whole(a, b):
        return associative_scan_op(lambda *x: linear(x[:2], x[2:]), [a, b], ())[1]

    a, b = torch.rand(11, 3), torch.randn(11, 3)
    expected = torch.stack(
        [sum(b[s] * a[s + 1 : t + 1].prod(0) for s in range(t + 1)) for t in range(11)]
    )
    for function in generic, whole:
        assert_close(fusetune.build(Function(function), (a, b))(a, b).numpy(), expected.numpy())


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_that_would_pass_the_limit_is_an_error(target):
    network = Function(halving, nn.Identity())
    module = fusetune.build(network, torch.randn(3), max_trips=10, target=target)
    assert module(torch.full([3], 100.0))[0] == 10
    for start in 200.0, torch.inf:
        with pytest.raises(FusetuneError, match=r"--max-trips limits, include 11"):
            module(torch.full([3], start))
    assert module(torch.full([3], 0.05))[0] == 0


def test_a_build_does_not_hang_on_inputs_that_never_end_a_loop():
    def doubling(x):
        return while_loop(lambda y: y.min() < 50, lambda y: (y * 2,), (x,))[0]

    module = fusetune.build(Function(doubling), torch.ones(40), max_trips=300)
    assert module(torch.full([40], 3.0)).tolist() == [96] * 40
    with pytest.raises(FusetuneError, match="makes over 300 trips"):
        fusetune.build(Function(doubling), -torch.ones(40), max_trips=300)


def test_only_the_branch_that_is_taken_runs():
    network, x = Function(branching, nn.Linear(70, 70)), torch.rand(90, 70)
    module = fusetune.build(network, x)
    for sign, expected in (1, [1, 0]), (-1, [0, 1]):
        counted = runs(module, sign * x)
        assert [sum(n for ops, n in counted if op in ops) for op in ("matmul", "cos")] == expected


def test_an_index_is_checked_in_the_trips_that_are_made_and_in_no_others():
    body = """body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
        d = Identity (c)  at = Gather (places, i)  row = Gather (x, at)  t = Add (s, row) }"""
    inputs = {
        "n": np.array(3),
        "first": randn(2),
        "x": randn(4, 2),
        "places": np.int64([1, 3, 0, 9]),
    }
    module = checked(parsed(f'Y = Loop <{body}> (n, "", first)', inputs), inputs)
    with pytest.raises(FusetuneError, match="include 9"):
        module.run({**inputs, "n": np.array(4)})


@pytest.mark.parametrize("joining", ["axis = 1, new_axis = 1", "axis = -1"])
def test_a_sequence_that_gets_an_item_in_each_trip_may_follow_a_range(joining):
    body = """body = b (int64 i, bool c, float[2, 3] h, seq(float[2, 3]) s) => (bool d, g, t) {
        d = Identity (c)  row = Gather (x, i)  p = MatMul (h, w)  q = Add (p, row)  g = Tanh (q)
        t = SequenceInsert (s, g) }"""
    lines = f"""size = Shape (x)  n = Gather (size, n0)  none = SequenceEmpty ()
        H, all = Loop <{body}> (n, "", first, none)  Y = ConcatFromSequence <{joining}> (all)"""
    model = parsed(lines, {"x": randn(5, 2, 3), "first": randn(2, 3)}, {"w": randn(3, 3) / 2})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    module = fusetune.build(model, dim={"steps": "1..5000"})
    assert any(kernel.template == "cpu.recurrence" for kernel in module.kernels)
    for inputs in ({"x": randn(n, 2, 3), "first": randn(2, 3, seed=1)} for n in (1, 77)):
        assert_outputs(module, inputs, by_onnx_runtime(model, inputs))


@pytest.mark.parametrize("target", TARGETS)
def test_stock_tvm_runs_the_loops_through_main(tmp_path, target):
    network, x = Function(nested, nn.Linear(70, 70)), torch.randn(4, 70)
    fusetune.build(network, x, target=target).save(tmp_path / "module.so")
    device = tvm.device(target)
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "module.so"), device)
    *outputs, extremes = machine["main"](tvm.runtime.tensor(x.numpy(), device))
    for own, other in zip(outputs, network(x), strict=True):
        assert_close(own.numpy(), other.detach().numpy())
    assert not extremes.numpy().any()


def test_a_profile_counts_each_trip(tmp_path, capsys):
    module = fusetune.build(Function(swapping, nn.Linear(3, 3)), torch.randn(7, 3))
    module.save(tmp_path / "module.so")
    main(["run", str(tmp_path / "module.so"), "--profile", "--json"])
    rows = json.loads(capsys.readouterr().out)["kernels"]
    assert {row["runs"] for row in rows} == {1, 7}


def test_a_loop_is_tuned_as_its_kernels_are(tmp_path):
    def both(layer, cell, x):
        return cell(branching(layer, swapping(layer, x)[1]))

    network, x = Function(both, nn.Linear(70, 70), nn.GRU(70, 20)), torch.randn(7, 3, 70)
    module = fusetune.tune(network, x, trials=16, log=tmp_path / "log.jsonl")
    assert_agrees(module, network, x)
    records = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert {"cpu.matmul", "cpu.recurrence"} <= {each["template"] for each in records}
    assert all("seconds" in each["outcome"] for each in records)


@pytest.mark.parametrize(
    "name", ["scan", "while", "map", pytest.param("nested", marks=pytest.mark.slow)]
)
def test_torch_compile_takes_them_into_its_module(built, name):  # noqa: F811
    twins = Twins(Function(SOURCES[name], nn.Linear(70, 70)))
    for x in torch.randn(5, 2, 70) + 1, torch.randn(5, 2, 70) - 1, torch.randn(8, 2, 70) / 100:
        twins.check(x)
    assert built and not twins.warnings


def test_torch_compile_keeps_a_recurrent_layer_whole(built):  # noqa: F811
    with torch._dynamo.config.patch(allow_rnn=True):
        twins = Twins(Function(lambda layer, x: layer(x)[0] * 2, nn.LSTM(4, 8, 2)))
        for steps in 5, 9, 30:
            twins.check(torch.randn(steps, 2, 4))
    assert not twins.warnings and len(built) == 2
    assert all(any(k.template == "cpu.recurrence" for k in each.kernels) for each in built)


def test_torch_compile_goes_on_past_the_limit_in_torch():
    twins = Twins(Function(halving, nn.Identity()), options={"max_trips": 8})
    twins.check(torch.randn(3)).check(torch.full([3], 1e6))
