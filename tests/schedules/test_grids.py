"""Independent work gets threads of its own, and `grids` says what is really launched."""

import json
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda_streams import needs_emulator, traced
from networks import Function, fused, onnx_model, randn
from onnx import helper, numpy_helper
from onnxruntime import InferenceSession
from torch import nn
from torch.nn import functional as F
from tvm import s_tir, tirx

import fusetune
from fusetune.backends.targets import resolve_device
from fusetune.cli.main import main
from fusetune.frontends.algebra import loops
from fusetune.schedules.cuda.launches import Launches, holds
from fusetune.search.task import make_tasks
from harness.opinfo_cases import FIXED, VARYING, Calls, choose_samples, operators


def scans_and_sorts(x, places, square):
    return x.cumsum(1), *x.sort(stable=True), x.topk(3).values, x.scatter_add(1, places, x)


def other_statements(x, places, square):
    return (
        torch.searchsorted(x.sort().values, x),
        *x.cummax(1),
        x.logcumsumexp(1),
        F.embedding_bag(places.flatten(), x, 40 * torch.arange(300) + 0 * places[:, 0]),
        torch.special.erfcx(x),
        torch.linalg.det(square),
    )


def draw():
    return torch.randn(300, 40), torch.randint(40, (300, 40)), torch.randn(300, 3, 3)


def detector():
    nodes = [
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap"], ["kept"]),
        helper.make_node("Cast", ["kept"], ["found"], to=1),
        helper.make_node("RoiAlign", ["image", "regions", "owners"], ["pooled"], output_height=3),
    ]
    shapes = {"boxes": [2, 30, 4], "scores": [2, 5, 30], "image": [1, 4, 9, 9], "regions": [6, 4]}
    model = onnx_model(nodes, shapes, ["found", "pooled"])
    constants = {"most": [9], "overlap": np.float32([0.1]), "owners": [0] * 6}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    inputs = {name: abs(randn(*shape, seed=len(name))) for name, shape in shapes.items()}
    return model, inputs | {"regions": np.sort(4 * inputs["regions"])}


@pytest.fixture
def serialised(monkeypatch):
    """The statements that one thread got, though they have a parallel loop or a spatial axis."""
    found, launch = [], Launches._launch

    def is_long(extent):
        return not isinstance(extent, tirx.IntImm) or int(extent) > 1

    def is_parallel(loop):
        return loop.kind == tirx.ForKind.PARALLEL and is_long(loop.extent)

    def is_spatial(block):
        return any(v.iter_type == v.DataPar and is_long(v.dom.extent) for v in block.iter_vars)

    def watched(self, count, body):
        statement = body(tirx.IntImm("int32", 0))
        tests = (tirx.For, is_parallel), (s_tir.SBlock, is_spatial)
        if isinstance(count, int) and count == 1 and any(holds(statement, *each) for each in tests):
            found.append(str(statement))
        return launch(self, count, body)

    monkeypatch.setattr(Launches, "_launch", watched)
    return found


def schedule_for_a_gpu(model, inputs):
    for task in make_tasks([fused(model, *inputs)], resolve_device("cuda:sm_80", None)):
        if task.workload.family.needs_body:
            task.templates[-1].emit(next(iter(task.templates[-1].space)))


def test_every_operator_that_is_written_as_statements_gets_threads(serialised, monkeypatch):
    writers, define = set(), loops.by_statements

    def noting(write, *rest):
        writers.add((write.__module__, write.__qualname__))
        return define(write, *rest)

    monkeypatch.setattr(loops, "by_statements", noting)
    for function in (scans_and_sorts, other_statements):
        schedule_for_a_gpu(Function(function), draw())
    schedule_for_a_gpu(detector()[0], ())
    assert not serialised
    sources = Path(loops.__file__).parent.rglob("*.py")
    calls = sum(each.read_text().count("loops.by_statements(") for each in sources)
    assert len(writers) == calls, "add the new operator to this test"


@pytest.mark.slow
def test_no_operator_of_torch_leaves_independent_work_to_one_thread(serialised):
    scheduled = 0
    for name in operators():
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            kind, samples = choose_samples(name, 2)
            if kind in (FIXED, VARYING):
                try:
                    schedule_for_a_gpu(model := Calls(samples), model.examples())
                except fusetune.FusetuneError:
                    continue
                scheduled += 1
        assert not serialised, name
    assert scheduled > 500


def grids_that_ran(module, inputs, monkeypatch):
    """Return them and the outputs. From the host, no kernel has to copy the tensors."""
    with traced() as counts, monkeypatch.context() as patch:
        patch.setenv("EMULATOR_TRACES_GRIDS", "1")
        outputs = module(*inputs)
    lines = (each.split() for each in counts.elements() if each.startswith("grid"))
    return Counter((int(blocks), int(threads)) for _, blocks, threads in lines), outputs


def grids_of(module):
    return Counter(grid for kernel in module.kernels for grid in kernel.grids)


@pytest.mark.gpu
@needs_emulator
@pytest.mark.parametrize(
    "function", [scans_and_sorts, pytest.param(other_statements, marks=pytest.mark.slow)]
)
def test_their_threads_may_run_in_any_order(function, monkeypatch):
    module = fusetune.build(Function(function), draw(), target="cuda")
    for is_reversed in "01":
        monkeypatch.setenv("EMULATOR_REVERSES", is_reversed)
        ran, outputs = grids_that_ran(module, inputs := draw(), monkeypatch)
        torch.testing.assert_close(outputs, function(*inputs), rtol=1e-4, atol=1e-5)
        assert (1, 1) not in ran
        # The launcher's own two may check indices.
        assert grids_of(module) <= ran and (ran - grids_of(module)).total() <= 2


@pytest.mark.gpu
@pytest.mark.slow
@needs_emulator
def test_a_detectors_threads_may_run_in_any_order(monkeypatch):
    model, inputs = detector()
    module = fusetune.build(model, inputs, target="cuda")
    expected = InferenceSession(model.SerializeToString()).run(None, inputs)
    for is_reversed in "01":
        monkeypatch.setenv("EMULATOR_REVERSES", is_reversed)
        for actual, wanted in zip(module.run(inputs).values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.gpu
@needs_emulator
def test_over_ranges_grids_are_those_of_a_call_at_the_typical_size(monkeypatch):
    network = nn.Sequential(nn.Linear(8, 8), Function(lambda x: x.amax(1))).eval()
    module = fusetune.build(network, input=["input=n,8"], dim={"n": "1..3000"}, target="cuda")
    ran, _ = grids_that_ran(module, [randn(*module.inputs[0].shape)], monkeypatch)
    assert ran == grids_of(module)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_the_commands_give_the_grids_of_the_generated_code(target, capsys):
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x): return x.cumsum(1)\nnet = Net().eval()"
    )

    def kernel(command, *more):
        arguments = ["net.py:net", "--input", "x=700,9", "--target", target, "--json", *more]
        assert main([command, *arguments]) == 0
        (only,) = json.loads(capsys.readouterr().out)["kernels"]
        return only

    explained, built = kernel("explain", "--source"), kernel("build", "-o", "net.so")
    bounds = re.findall(r"__launch_bounds__\((\d+)", explained["source"])
    threads = int(bounds[0]) if bounds else 1
    assert (threads > 1) == (target != "cpu")
    assert explained["grids"] == built["grids"] and len(built["grids"]) == built["launches"]
    assert target == "cpu" or [each[1] for each in built["grids"]] == [threads]
    assert target == "cpu" or 1 < built["grids"][0][0] <= 700
