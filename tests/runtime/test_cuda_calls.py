"""A GPU module's calls: one graph launch each, from any stream, thread, capture and device."""

import gc
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from cuda_streams import Stream, needs_emulator, traced, upload
from networks import Function, assert_close, in_float64, randn
from released.test_gpu_formats import FORMAT_1, stored_network
from torch import nn

import fusetune
from fusetune.cli.main import main
from fusetune.runtime.cuda_context import current_device, start_cuda
from fusetune.system import driver

pytestmark = pytest.mark.gpu
WARM_UP = 20


class Subject:
    """A saved module, with inputs for it and what float64 makes of them."""

    def __init__(self, path, network, draw):
        self.path, self.network, self.draw = path, network, draw

    def load(self, **options):
        return fusetune.load(self.path, **options)

    def inputs(self, seed, index=0):
        return [upload(each, index) for each in self.draw(seed)]

    def check(self, outputs, seed):
        expected = in_float64(self.network, list(map(torch.from_numpy, self.draw(seed))))
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual if isinstance(actual, np.ndarray) else actual.numpy(), wanted)


def built(folders, network, draw, **options):
    path = folders.mktemp("module") / "module.so"
    (log := path.with_name("empty.jsonl")).touch()
    fusetune.build(network, options.pop("example", draw(0)), log=log, output=path, **options)
    return Subject(path, network, draw)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if not driver.gpu_here():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return tmp_path_factory


@pytest.fixture(scope="module")
def dense(folders):
    """Its scan keeps a buffer between two launches. Odd seeds draw the second size."""

    scan = Function(lambda x: x.relu().cumsum(1))
    network = nn.Sequential(nn.Linear(24, 32), scan, nn.Linear(32, 8), nn.Softmax(-1)).eval()
    sizes = {"example": None, "input": "input=batch,24", "dim": {"batch": [16, 3]}}
    return built(folders, network, lambda seed: (randn((16, 3)[seed % 2], 24, seed=seed),), **sizes)


def draw_ids(seed):
    return (np.random.default_rng(seed).integers(0, 9, 7),)


@pytest.fixture(scope="module")
def lookup(folders):
    network = Function(lambda table, a, ids: a(table(ids)), nn.Embedding(9, 8), nn.Linear(8, 5))
    return built(folders, network, draw_ids)


@pytest.fixture(scope="module")
def computed_lookup(folders):
    network = Function(lambda table, ids: table(ids + 2), nn.Embedding(11, 8))
    return built(folders, network, draw_ids)


@pytest.fixture
def format_1():
    if driver.local_gpu().isa != "sm_90":
        pytest.skip("it is for sm_90")
    return Subject(FORMAT_1, stored_network()[0], lambda s: np.split(draw_ids(s)[0], [5]))


@pytest.fixture(params=["dense", "format_1"])
def either_format(request):
    return request.getfixturevalue(request.param)


@needs_emulator
def test_a_warm_call_is_one_graph_and_no_copy_wherever_its_tensors_are(dense):
    module, inputs = dense.load(), [dense.inputs(seed) for seed in range(2 * WARM_UP)]
    assert sum(kernel.launches for kernel in module.kernels) > 3
    for each in inputs:
        module(*each)
    for seed, each in enumerate(inputs):
        with traced() as counts:
            output = module(*each)
        assert counts.pop("changed node") <= 2 and counts == {"graph": 1}
        dense.check(output, seed)
        del output


def test_outputs_of_several_sizes_are_kept_across_later_calls_and_past_their_module(dense):
    module, kept = dense.load(), {}
    for seed in range(3 * WARM_UP):
        output = module(*dense.inputs(seed))
        # Some are kept only through DLPack, as another framework would keep them.
        kept |= {seed: tvm_ffi.from_dlpack(output.__dlpack__())} if seed % 3 == 0 else {}
    del module, output
    for seed, output in kept.items():
        dense.check(output, seed)


def test_a_dropped_output_is_not_overwritten_while_another_stream_reads_it(either_format):
    module, writer, reader = either_format.load(), Stream(), Stream()
    inputs = [either_format.inputs(2 * n) for n in range(WARM_UP)]
    copies = [
        tuple(tvm.runtime.empty(s.shape, s.dtype, writer.device) for s in module.outputs)
        for _ in inputs
    ]
    for each, targets in zip(inputs, copies, strict=True):
        outputs = writer.call(module, *each)
        reader.follow(writer)
        list(map(reader.copy, targets, outputs if len(targets) > 1 else [outputs]))
        del outputs
    writer.wait()
    reader.wait()
    for n, targets in enumerate(copies):
        either_format.check(targets, 2 * n)


def test_calls_on_two_streams_take_turns_and_the_first_stream_may_be_gone(either_format):
    module, first, second = either_format.load(), Stream(), Stream()
    inputs = either_format.inputs(0), either_format.inputs(2)
    early = first.call(module, *inputs[0])
    first.device.free_raw_stream(first.handle.value)
    late = second.call(module, *inputs[1])
    second.wait()
    either_format.check(early, 0)
    either_format.check(late, 2)


def test_two_threads_call_two_modules_while_a_third_loads_more(dense, lookup):
    modules = {dense: dense.load(), lookup: lookup.load()}

    def work(first):
        stream = Stream()
        for seed in range(first, first + WARM_UP):
            for subject, module in modules.items():
                inputs = subject.inputs(seed)
                output = stream.call(module, *inputs)
                stream.wait()
                subject.check(output, seed)
                subject.check(module(*subject.draw(seed)), seed)

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(work, [0, 100])
        for seed in range(3):
            dense.check(dense.load()(*dense.draw(seed)), seed)
        list(results)


def test_a_file_that_is_loaded_twice_survives_the_later_load(either_format):
    first, second = either_format.load(), either_format.load()
    del second
    gc.collect()
    either_format.check(first(*either_format.inputs(2)), 2)


def test_a_call_stands_inside_the_callers_capture(dense):
    module, stream, other = dense.load(), Stream(), Stream()
    (x,), (small,), between = dense.inputs(0), dense.inputs(1), dense.inputs(6)
    with stream.capture() as graph:
        outputs = module(x), module(small)
    for seed in (2, 4):
        x.copyfrom(dense.draw(seed)[0])
        stream.replay(graph)
        ordinary = other.call(module, *between)
        other.wait()
        stream.wait()
        dense.check(outputs[0], seed)
        dense.check(ordinary, 6)
    # The graph keeps what it needs.
    del module
    dense.load()
    x.copyfrom(dense.draw(8)[0])
    stream.replay(graph)
    stream.wait()
    dense.check(outputs[0], 8)
    dense.check(outputs[1], 1)
    driver.call("cuGraphExecDestroy", graph)


@needs_emulator
def test_each_live_graph_of_the_callers_has_its_own_memory(dense):
    module, stream, (x,) = dense.load(), Stream(), dense.inputs(0)

    def capture():
        with traced() as counts, stream.capture() as graph:
            module(x)
        return graph, counts["allocation"]

    # One allocation is the output's.
    (first, one), (_, two) = capture(), capture()
    driver.call("cuGraphExecDestroy", first)
    assert (one, two, capture()[1]) == (2, 2, 1)


@needs_emulator
def test_where_the_driver_refuses_a_graph_kernels_are_launched_singly(dense, monkeypatch):
    monkeypatch.setenv("EMULATOR_REFUSES_GRAPHS", "1")
    module, inputs = dense.load(), dense.inputs(0)
    with traced() as counts:
        output = module(*inputs)
    assert counts["graph"] == 0 and counts["launch"] > 3
    dense.check(output, 0)


@pytest.fixture(params=["lookup", "computed_lookup"])
def indexed(request):
    return request.getfixturevalue(request.param)


BAD_IDS = [np.array([1, 2, 3, wrong, 5, 6, 7]) for wrong in (9, -3, 2**40)]


def test_a_bad_index_is_reported_by_its_own_call(indexed):
    module = indexed.load()
    for ids in BAD_IDS:
        with pytest.raises(fusetune.FusetuneError, match=r"in this call, .* must lie from 0 to"):
            module(upload(ids))
        indexed.check(module(*indexed.inputs(0)), 0)


def test_a_deferred_bad_index_is_reported_once_by_a_later_call(indexed):
    module, good = indexed.load(check_indices="deferred"), indexed.inputs(0)
    for ids, report in zip(BAD_IDS, [module.synchronize, lambda: module(*good)], strict=False):
        assert np.isfinite(module(upload(ids)).numpy()).all()
        with pytest.raises(fusetune.FusetuneError, match=r"in an earlier call, .* must lie from"):
            report()
        indexed.check(module(*good), 0)
        module.synchronize()


@needs_emulator
@pytest.mark.parametrize(("when", "waits"), [("immediate", 1), ("deferred", 0)])
def test_index_checks_cost_one_wait_or_none(indexed, when, waits):
    module, inputs = indexed.load(check_indices=when), indexed.inputs(0)
    with traced() as counts:
        for _ in range(WARM_UP):
            module(*inputs)
    assert (counts["wait"], counts["graph"], counts["copy"]) == (waits * WARM_UP, WARM_UP, 0)


def test_a_bad_index_in_a_replay_is_reported_later(lookup):
    module, stream, (ids,) = lookup.load(), Stream(), lookup.inputs(0)
    with pytest.warns(UserWarning, match="check_indices='deferred'"), stream.capture() as graph:
        module(ids)
    ids.copyfrom(BAD_IDS[0])
    stream.replay(graph)
    stream.wait()
    with pytest.raises(fusetune.FusetuneError, match=r"in an earlier call, .* include 9"):
        module.synchronize()
    deferring = lookup.load(check_indices="deferred")
    with warnings.catch_warnings(action="error"), stream.capture():
        deferring(ids)


@pytest.fixture
def second_gpu():
    try:
        driver.local_gpu(1)
    except driver.NoGpuError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("second_gpu")
@pytest.mark.parametrize("has_context", [True, False])
def test_a_module_runs_on_a_second_gpu_and_leaves_the_current_one(either_format, has_context):
    far, near = either_format.inputs(2, 1), either_format.inputs(0)

    def work():
        if has_context:
            start_cuda().sync()
        seen, outputs = [], []
        second = either_format.load(device=torch.device("cuda", 1))
        for _ in range(WARM_UP):
            seen.append(current_device())
            outputs = [second(*far), second(*either_format.draw(4))]
        with pytest.raises(fusetune.FusetuneError, match=r"on GPU 0, and the module on GPU 1"):
            second(*near)
        del second
        return [*seen, current_device()], outputs

    first = either_format.load()
    with ThreadPoolExecutor(1) as thread:
        devices, (resident, fetched) = thread.submit(work).result()
    assert set(devices) == {0}
    assert (resident[0] if isinstance(resident, tuple) else resident).device == start_cuda(1)
    either_format.check(resident, 2)
    either_format.check(fetched, 4)
    either_format.check(first(*near), 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:99"}, "there is no GPU 99"),
        ({"device": "cpu"}, "cannot run on cpu"),
        ({"device": "gpu"}, "such as 'cuda:1'"),
        ({"check_indices": False}, "'immediate' or 'deferred'"),
    ],
)
def test_wrong_options_are_refused(lookup, options, words):
    with pytest.raises(fusetune.FusetuneError, match=words):
        lookup.load(**options)


def test_inputs_may_lie_at_any_address_and_be_of_any_number(folders):
    network = Function(lambda *xs: (torch.stack(xs[2:]).sum(0), xs[0], xs[1], xs[0][:0]))

    def draw(seed):
        flags = randn(2, 4099, seed=seed) > 0
        return flags[0], randn(1027, seed=seed), *randn(70, 3, seed=seed)

    subject = built(folders, network, draw)
    inputs = []
    for array in draw(1):
        padded = upload(np.concatenate([array[:1], array]))
        inputs.append(padded._create_view(array.shape, None, array.itemsize))
    total, flags, same, empty = subject.load()(*inputs)
    assert_close(total.numpy(), np.sum(draw(1)[2:], 0, np.float64))
    assert (flags.numpy() == draw(1)[0]).all() and (same.numpy() == draw(1)[1]).all()
    assert empty.shape == (0,)


def test_stock_tvm_still_runs_main_and_the_profile_times_each_kernel(dense, capsys):
    gpu, inputs = start_cuda(), dense.inputs(0)
    assert main(["run", str(dense.path), "--profile", "--device", "cuda:0"]) == 0
    table = capsys.readouterr().out
    assert all(kernel.name in table for kernel in dense.load().kernels)
    Path("copy.so").write_bytes(dense.path.read_bytes())
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("copy.so"), gpu)
    dense.check(machine["main"](*inputs)[0], 0)


def test_torch_gets_outputs_from_its_own_allocator_on_its_own_stream(dense, monkeypatch):
    """A stand-in, for the emulator. test_cuda_module.py has the tests with torch itself."""

    class Tensor(types.SimpleNamespace):
        is_cuda = True

        def contiguous(self):
            return self

        def __tvm_ffi_object__(self):
            return self.held

    def empty(shape, dtype, device):
        return Tensor(held=upload(np.full(shape, np.nan, dtype), device[1]))

    module, stream, (x,) = dense.load(), Stream(), dense.inputs(0)
    internals = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda index: stream.handle.value)
    stand_in = types.SimpleNamespace(
        Tensor=Tensor, empty=empty, float32="float32", device=lambda *name: name, _C=internals
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", stand_in)
        output = module(Tensor(held=x, shape=x.shape))
    stream.wait()
    dense.check(output.held, 0)
