"""When a module makes its graphs, and that it harms nobody's capture or wait."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cuda_streams import RELAXED, Stream, needs_emulator, traced, upload
from networks import assert_close, randn
from torch import nn
from tvm.script import tirx as T

import fusetune
from fusetune.system import driver

pytestmark = [pytest.mark.gpu, needs_emulator]
WEIGHT = randn(8, 8, seed=7)


def expected(x):
    powers = np.exp(x.astype(np.float64) @ WEIGHT.T)
    return powers / powers.sum(0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    if not driver.gpu_here():
        pytest.skip("there is no GPU")
    network = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Softmax(0)).eval()
    network[0].weight.data = torch.from_numpy(WEIGHT)
    path = tmp_path_factory.mktemp("module") / "module.so"
    (log := path.with_name("empty.jsonl")).touch()
    fusetune.build(network, input=["input=n,8"], dim={"n": "1..512"}, log=log, output=path)
    return path


@pytest.fixture
def module(path):
    module = fusetune.load(path)
    module(randn(512, 8))
    return module


def counted(module, sizes):
    with traced() as counts:
        for rows in sizes:
            assert_close(module(x := randn(rows, 8, seed=rows)), expected(x))
    return counts["new graph"], counts["graph"]


def test_sizes_that_seldom_recur_get_few_graphs(module):
    made, _ = counted(module, np.random.default_rng(0).integers(1, 513, 1000))
    assert made < 30


def test_a_size_gets_its_graph_at_the_third_call_and_few_graphs_are_kept(module):
    assert counted(module, [5, 6, 5, 6]) == (0, 0)
    assert counted(module, [5, 5, 5]) == (1, 3)
    counted(module, range(10, 73))
    assert counted(module, [5]) == (0, 1)
    counted(module, range(100, 164))
    assert counted(module, [5]) == (0, 0)


def test_kernels_use_tensors_on_the_gpu_where_they_lie(module, monkeypatch):
    """Queued calls keep their own tensors. A refusal to move a node loses nothing."""
    counted(module, [7] * 3)
    stream, arrays = Stream(), [randn(7, 8, seed=seed) for seed in range(5)]
    inputs = list(map(upload, arrays))
    with traced() as counts:
        outputs = [stream.call(module, each) for each in inputs[:4]]
    assert (counts["graph"], counts["launch"], counts["changed node"]) == (4, 0, 4 * 2)
    monkeypatch.setenv("EMULATOR_REFUSES_GRAPHS", "1")
    outputs.append(stream.call(module, inputs[4]))
    stream.wait()
    for x, own, output in zip(arrays, inputs, outputs, strict=True):
        assert_close(output.numpy(), expected(x))
        np.testing.assert_array_equal(own.numpy(), x)


def test_another_thread_may_wait_for_the_whole_device_at_any_time(module, path):
    done = threading.Event()

    def wait_again_and_again():
        driver.call("cuCtxSetCurrent", driver.primary_context(0))
        while not done.is_set():
            driver.call("cuCtxSynchronize")

    with ThreadPoolExecutor(1) as other, traced() as counts:
        waiting = other.submit(wait_again_and_again)
        try:
            for rows in [*range(1, 30)] * 3:
                assert_close(module(upload(x := randn(rows, 8))).numpy(), expected(x))
            fusetune.load(path)
        finally:
            done.set()
        waiting.result()
    assert (counts["capture"], counts["new graph"]) == (0, 29)


def test_a_call_gets_its_outputs_while_another_stream_is_being_captured(module):
    """Older modules capture a stream of their own. The fence for reused outputs then fails."""
    capturing, stream, inputs = Stream(), Stream(), upload(x := randn(3, 8))
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), capturing.capture(RELAXED):
        for _ in range(100):
            stream.call(module, inputs)
        output = stream.call(module, inputs)
    stream.wait()
    assert_close(output.numpy(), expected(x))


def test_a_call_that_waits_leaves_another_threads_capture_whole(module):
    with ThreadPoolExecutor(1) as other, Stream().capture():
        output = other.submit(module, x := randn(9, 8)).result()
    assert_close(output, expected(x))


@pytest.mark.parametrize("is_own_thread", [True, False])
def test_a_module_that_is_collected_during_a_capture_leaves_it_whole(module, path, is_own_thread):
    stream, inputs, doomed = Stream(), upload(x := randn(9, 8)), [fusetune.load(path)]
    doomed[0](x)
    # TVM's own tensors, which earlier tests may have left in cycles, would spoil the capture.
    gc.collect()

    def collect():
        doomed.clear()
        gc.collect()

    with ThreadPoolExecutor(1) as other, stream.capture() as graph:
        output = module(inputs)
        with traced() as during:
            collect() if is_own_thread else other.submit(collect).result()
    with traced() as later:
        kept = fusetune.load(path)
    stream.replay(graph)
    stream.wait()
    assert_close(output.numpy(), expected(x))
    assert_close(kept(x), expected(x))
    # Inside this thread's own capture, its memory is kept until the next load.
    assert (bool(during["free"]), bool(later["free"])) == (not is_own_thread, is_own_thread)
    driver.call("cuGraphExecDestroy", graph)


@pytest.mark.slow
def test_a_float_that_the_host_computes_reaches_a_node():
    @T.prim_func(s_tir=True)
    def scale(x: T.Buffer((300,), "float32"), y: T.Buffer((300,), "float32")):
        factor: T.let[T.float32] = T.call_extern("float32", "expf", T.float32(0.3))
        for i in T.parallel(300):
            y[i] = x[i] * factor

    assert_close(fusetune.build(scale, target="cuda")(x := randn(300)), x * np.exp(0.3))
